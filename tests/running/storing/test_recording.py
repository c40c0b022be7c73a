"""What happens to the file that `--json` names."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import fkverify
from fkverify import CannotVerify, Run
from fkverify.errors import CannotSave
from fkverify.records.results import Finding
from fkverify.running.storing.recording import recorded

FAULT = Finding("crash", "swiglu", "out", None, "boom")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.json"


@pytest.mark.parametrize("content", [b"def kernel(): ...\n", b'{"format": 1}', b"[]", b"\x80\xff"])
def test_a_file_that_is_no_run_is_left_alone(path, content):
    path.write_bytes(content)
    with pytest.raises(CannotVerify, match="is not a run file, so it is left"), recorded(Run(), path):
        pass
    assert path.read_bytes() == content and list(path.parent.iterdir()) == [path]


def test_an_empty_file_or_an_earlier_run_is_replaced(path):
    path.touch()
    for findings in ([FAULT], []):
        with recorded(Run(findings=findings), path):
            assert not Run.load(path).complete
        assert Run.load(path) == Run(findings=findings) and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "start",
    [
        lambda json: fkverify.audit("swiglu", arch="sm_75", json=json),
        lambda json: fkverify.sweep("tl.ex", json=json),
        lambda json: fkverify.sweep("tl.exp", device="tpu", json=json),
    ],
)
def test_a_failed_start_leaves_no_passing_run(path, start):
    Run().save(path)
    with pytest.raises(CannotVerify, match="unknown"):
        start(path)
    assert not Run.load(path).complete


def test_the_file_stays_where_it_was_named(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    os.mkdir("elsewhere")
    with recorded(Run(findings=[FAULT]), path.name):
        os.chdir("elsewhere")
    assert Run.load(path).findings == [FAULT] and not os.listdir()


def test_findings_are_told_if_the_file_cannot_be_written(path):
    run = Run()
    with pytest.raises(CannotSave, match=r"(?s)cannot write.*crash: boom") as caught, recorded(run, path) as checkpoint:
        path.unlink()
        path.mkdir()
        run.findings.append(FAULT)
        checkpoint()
    assert caught.value.run is run and run.complete


def test_a_new_finding_is_written_at_once(path):
    with recorded(run := Run(), path) as checkpoint:
        checkpoint()
        run.findings.append(FAULT)
        checkpoint()
        assert Run.load(path).findings == [FAULT]


def test_runs_that_overlap_lose_no_failure(path):
    with recorded(Run(), path):
        with recorded(Run(findings=[FAULT]), path):
            pass
        assert not Run.load(path).complete
    assert Run.load(path) == Run(findings=[FAULT]) and list(path.parent.iterdir()) == [path]


def test_a_killed_run_spoils_those_beside_it_and_no_later_one(path):
    code = (
        "import os, sys, fkverify; from fkverify.running.storing import recording\n"
        "with recording.recorded(fkverify.Run(), sys.argv[1]): os._exit('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, path]
    with recorded(Run(), path):
        subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    assert not Run.load(path).complete
    subprocess.run(command, cwd=Path(__file__).parents[3], check=True)
    with recorded(Run(), path):
        pass
    assert Run.load(path).complete


def test_a_folder_that_is_cleared_meanwhile_is_made_again(tmp_path):
    with recorded(Run(findings=[FAULT]), tmp_path / "out/run.json"):
        shutil.rmtree(tmp_path / "out")
    assert Run.load(tmp_path / "out/run.json").findings == [FAULT]
