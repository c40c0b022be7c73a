"""The plugin, in pytest runs of a user's own."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from fkverify import Run

FORMAT_1 = Path(__file__).parents[2] / "data" / "format-1.json"
HEAD = """\
import os, signal, pytest, torch, fkverify
pytestmark = pytest.mark.accuracy

def right(gate, up):
    return (torch.nn.functional.silu(gate.double()) * up).to(gate.dtype)

def check(target=right, shard=(0, 99)):
    fkverify.check("swiglu", target, dtypes="bf16", shard=shard).assert_ok()
"""
SHARDS = """
@pytest.mark.parametrize("shard", range(3))
def test_shard(shard):
    check(shard=(shard, 48))
"""


@pytest.fixture
def project(tmp_path):
    def run(tests, *arguments, **environment):
        (tmp_path / "test_mine.py").write_text(tests)
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "fkverify.pytest_plugin",
            "-m",
            "accuracy",
            "--fk-profile=quick",
        ]
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
        path = os.pathsep.join([str(Path(__file__).parents[3]), os.environ.get("PYTHONPATH", "")])
        done = subprocess.run(
            [*command, "--fk-json", "out/run.json", *arguments],
            cwd=tmp_path,
            env={**inherited, "PYTHONPATH": path, **environment},
            capture_output=True,
            text=True,
            timeout=600,
        )
        (tmp_path / "out/run.json").rename(tmp_path / "last.json")
        return done, Run.load(tmp_path / "last.json")

    return run


def test_workers_merge_to_the_rows_of_a_serial_run(project):
    (done, serial), (_, parallel) = project(HEAD + SHARDS), project(HEAD + SHARDS, "-n2")
    assert done.returncode == 0 and "catches" in done.stdout and "VERIFIED" in done.stdout
    assert serial.ok and serial == parallel and serial.environment["profile"] == "quick"


def test_failures_and_skips_reach_the_file(project):
    tests = "def test_a(): check('torch')\ndef test_b(): assert 1 == 2\ndef test_c(): pytest.skip('no reason')\n"
    done, run = project(HEAD + tests, "--fk-arch=sm_80", "--fk-arch=gfx942")
    assert run.complete and {"budget", "test"} <= {finding.kind for finding in run.findings}
    assert {row.device for row in run.rows} == {"emulated sm_80", "emulated gfx942"}
    assert (
        "skipped: no reason" in [gap.reason for gap in run.not_covered]
        and "fkverify replay out/run.json" in done.stdout
    )


def test_a_run_of_skips_verifies_nothing(project):
    assert project("import pytest\n@pytest.mark.accuracy\ndef test_a(): pytest.skip()")[1].exit_code == 2


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_is_incomplete(project, stop):
    _, run = project(BY_HAND + f"def test_a(): check()\ndef test_b(): signal.raise_signal(signal.{stop})\n")
    assert not run.complete and bool(run.rows) == (stop == "SIGINT")


def test_each_worker_takes_its_own_gpu(project):
    test = """\
import os, pytest
@pytest.mark.accuracy
@pytest.mark.parametrize("n", range(4))
def test_gpu(n, worker_id):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == {"gw0": "5", "gw1": "7"}[worker_id]
"""
    assert "4 passed" in project(test, "-n2", CUDA_VISIBLE_DEVICES="5,7")[0].stdout


# These make their runs by hand, so that no process starts torch.
BY_HAND = f"""\
import dataclasses, os, signal, subprocess, sys, types, pytest
from fkverify import CannotVerify, Run
from fkverify.running.storing import recording
pytestmark = pytest.mark.accuracy

def check(target="triton", json=None, budget="strict", cases=50):
    stored, run = Run.load({str(FORMAT_1)!r}), Run()
    with recording.recorded(run, json):
        for name in ("checks", "rows", "findings"):
            setattr(run, name, [each for each in getattr(stored, name) if each.target == target])
        run.checks = [dataclasses.replace(each, budget=budget) for each in run.checks]
        run.rows = [dataclasses.replace(row, cases=cases) for row in run.rows]
    return run
"""
PASSING = """
@pytest.mark.xdist_group("one")
@pytest.mark.parametrize("n", range(3))
def test_passing(n):
    assert check()
"""
KILLED = "@pytest.mark.xdist_group('one')\ndef test_a(): os._exit(0)\n"
POISONED = """
@pytest.mark.xdist_group("one")
def test_a():
    sys.modules["fkverify.running.devices"] = types.SimpleNamespace(any_lost=lambda: True)
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

@pytest.fixture(autouse=True)
def needs_the_gpu():
    assert "fkverify.running.devices" not in sys.modules
"""
ILLEGAL = """
import triton, triton.language as tl

@triton.jit
def wild(x, far):
    tl.store(x + far, 1.0)

def test_a(): check(lambda gate, up: wild[(1,)](gate, 1 << 44))
"""


@pytest.mark.parametrize(
    ("first", "mode"),
    [
        *(pytest.param(KILLED, mode, id=f"killed-{mode}") for mode in ("load", "loadgroup", "worksteal", "each")),
        pytest.param(POISONED, "loadgroup", id="poisoned"),
    ],
)
def test_a_lost_worker_costs_one_finding(project, first, mode):
    done, run = project(BY_HAND + first + PASSING, "-n1", "--dist", mode)
    assert done.returncode == 1 and "1 failed, 3 passed" in done.stdout, done.stdout
    assert run.complete and len(run.findings) == 1 and run.rows[0].cases == 150


def test_a_new_worker_starts_on_tests_that_are_in_no_group(project):
    tests = re.sub(r"@pytest.mark.xdist_group.*", "", KILLED + PASSING)
    done, _ = project(BY_HAND + tests, "-n1", "--dist", "loadgroup")
    assert "1 failed, 3 passed" in done.stdout, done.stdout


@pytest.mark.gpu
def test_an_illegal_access_costs_one_finding(project):
    done, run = project(HEAD + ILLEGAL + SHARDS, "-n1", "--dist", "loadgroup")
    assert "1 failed, 3 passed" in done.stdout, done.stdout
    assert run.complete and len(run.findings) == 1 and run.rows


LOOKING = """
def test_bad_ignored(): check("torch")
def test_bad_asserted(): assert check("torch")
def test_bad_verified_nothing(): check("nobody")
def test_bad_skipped(): check("torch"), pytest.skip()
def test_bad_file_unread(tmp_path): check("torch", json=tmp_path / "a.json")
def test_bad_file_replaced(tmp_path):
    check("torch", json=tmp_path / "a.json"), check(json=tmp_path / "a.json"), Run.load(tmp_path / "a.json")

@pytest.fixture
def forgotten(): return check("torch")
def test_bad_fixture(forgotten): pass

@pytest.fixture(scope="module")
def shared(): return check("torch")
def test_good_first_to_share(shared): pass
def test_good_second_to_share(shared): assert shared.findings

def test_good_passed(): check()
def test_good_negated(): assert not check("torch")
def test_good_raises():
    with pytest.raises(AssertionError): check("torch").assert_ok()
def test_good_file_read(tmp_path):
    check("torch", json=tmp_path / "a.json")
    assert "budget" in (tmp_path / "a.json").read_text()
def test_good_file_given_away(tmp_path):
    check("torch", json=tmp_path / "a.json")
    subprocess.run(["grep", "-q", "budget", tmp_path / "a.json"], check=True)
def test_good_bad_usage():
    with pytest.raises(CannotVerify), recording.recorded(Run(), None): raise CannotVerify("unknown op")
"""


def test_a_failing_run_fails_its_test_unless_it_is_looked_at(project):
    done, run = project(BY_HAND + LOOKING)
    failed = set(re.findall(r"(?m)^(?:FAILED|ERROR) test_mine.py::(\w+)", done.stdout))
    assert failed == set(re.findall(r"test_bad\w+", LOOKING)), done.stdout
    assert "nothing looked at it" in done.stdout and run.complete


def test_a_run_that_verified_nothing_is_not_hidden_by_others(project):
    _, run = project(BY_HAND + PASSING + "def test_a(): check('nobody').assert_ok()")
    assert run.exit_code == 2 and "nothing was checked" in run.why_unverified()


def test_an_error_after_a_failing_run_is_a_finding_too(project):
    _, run = project(BY_HAND + "def test_a(): check('torch').findings[99]")
    assert "test" in {finding.kind for finding in run.findings}


KNOWN = """\
[[known]]
kind = ["budget", "rms", "bias", "nonfinite"]
op = "swiglu"
reason = "eager rounds silu"

[[known]]
kind = "test"
target = "test_old"
reason = "it never worked"
"""


def test_known_findings_fail_no_test_and_stay_in_the_file(project, tmp_path):
    (tmp_path / "known.toml").write_text(KNOWN)
    tests = "def test_a(): check('torch').assert_ok(), check().assert_ok()\ndef test_old(): assert 1 == 2\n"
    done, run = project(BY_HAND + tests, "--fk-known=known.toml")
    assert done.returncode == 0 and "1 passed, 1 xfailed" in done.stdout and "ACCEPTED" in done.stdout
    assert {"budget", "test"} <= {each.kind for each in run.findings} and "triton" in {row.target for row in run.rows}


@pytest.mark.parametrize(
    ("known", "test", "words"),
    [
        (KNOWN.replace('"rms", ', ""), "check('torch').assert_ok()", "rms: RMS error"),
        (KNOWN, "check('torch', cases=2).assert_ok()", "too little was measured"),
        (KNOWN.replace("swiglu", "swigul"), "check()", "unknown op 'swigul'"),
    ],
)
def test_what_a_known_file_does_not_excuse(project, tmp_path, known, test, words):
    (tmp_path / "known.toml").write_text(known)
    done, _ = project(BY_HAND + f"def test_a(): {test}", "--fk-known=known.toml")
    assert done.returncode != 0 and words in done.stdout


def test_a_limit_that_selected_nothing_is_listed(project, tmp_path):
    entry = '[[limit]]\nop = "{}"\nmax_ulp = 1\nreason = "r"\n'
    (tmp_path / "budget.toml").write_text(entry.format("swiglu") + entry.format("my_other_op"))
    done, _ = project(BY_HAND + "def test_a(): check(budget='budget.toml')")
    assert done.returncode == 0 and re.findall(r"unused  budget.toml: limit (\d)", done.stdout) == ["2"]


@pytest.mark.parametrize(
    ("file", "content", "arguments"),
    [
        ("notes.txt", "", ["--no-such-option"]),
        ("notes.txt", "", ["--fk-profile=slow"]),
        ("notes.txt", "", ["--fk-arch=sm_75"]),
        ("notes.txt", "", ["--fk-known=absent.toml"]),
        ("conftest.py", "import absent", []),
        ("test_other.py", "import absent", []),
        ("test_other.py", "import absent", ["-n1"]),
        ("test_other.py", BY_HAND + "def test_a(): pytest.exit('bye', returncode=0)", []),
    ],
    ids=["option", "profile", "arch", "known", "conftest", "collection", "collection in a worker", "pytest.exit"],
)
def test_tests_that_did_not_all_run_leave_no_passing_run(project, tmp_path, file, content, arguments):
    Run().save(tmp_path / "out/run.json")
    (tmp_path / file).write_text(content)
    done, run = project(BY_HAND + PASSING, *arguments)
    assert done.returncode != 0 and not run.complete


def test_a_failure_outlives_a_test_that_ends_the_process(project):
    _, run = project(BY_HAND + "def test_0(): assert check('torch')\n" + KILLED)
    assert run.findings and not run.complete


def test_the_run_file_never_replaces_another_file(tmp_path):
    (tmp_path / "mine.py").write_text("kernel = 1")
    command = [sys.executable, "-m", "pytest", f"--fk-json={tmp_path}/mine.py", "tests/records/test_budgets.py"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert "is not a run file" in done.stderr and (tmp_path / "mine.py").read_text() == "kernel = 1"
