"""The plugin, in pytest runs of a user's own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fkverify import Run

HEAD = """\
import os, signal, pytest, torch, fkverify
pytestmark = pytest.mark.accuracy

def right(gate, up):
    return (torch.nn.functional.silu(gate.double()) * up).to(gate.dtype)

def check(target=right, **options):
    fkverify.check("swiglu", target, dtypes="bf16", **options).assert_ok()
"""
SHARDS = """
@pytest.mark.parametrize("shard", range(3))
def test_shard(shard):
    check(shard=(shard, 3))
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
        path = os.pathsep.join([str(Path(__file__).parent.parent), os.environ.get("PYTHONPATH", "")])
        done = subprocess.run(
            [*command, "--fk-json", "out/run.json", *arguments],
            cwd=tmp_path,
            env={**inherited, "PYTHONPATH": path, **environment},
            capture_output=True,
            text=True,
        )
        (tmp_path / "out/run.json").rename(tmp_path / "last.json")
        return done, Run.load(tmp_path / "last.json")

    return run


def test_workers_merge_to_the_rows_of_a_serial_run(project):
    (done, serial), (_, parallel) = project(HEAD + SHARDS), project(HEAD + SHARDS, "-n2")
    assert done.returncode == 0 and "budget used" in done.stdout and "VERIFIED" in done.stdout
    assert serial.ok and serial == parallel and serial.environment["profile"] == "quick"


def test_failures_and_skips_reach_the_file(project):
    tests = "def test_a(): check('torch')\ndef test_b(): assert 1 == 2\ndef test_c(): pytest.skip('no reason')\n"
    done, run = project(HEAD + tests)
    assert run.complete and {"budget", "test"} <= {finding.kind for finding in run.findings}
    assert (
        "skipped: no reason" in [gap.reason for gap in run.not_covered]
        and "fkverify replay out/run.json" in done.stdout
    )


def test_a_run_of_skips_verifies_nothing(project):
    assert project("import pytest\n@pytest.mark.accuracy\ndef test_a(): pytest.skip()")[1].exit_code == 2


@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_is_incomplete(project, stop):
    _, run = project(HEAD + f"def test_a(): check()\ndef test_b(): signal.raise_signal(signal.{stop})\n")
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


KILLED = "def test_a(): os._exit(3)\n"
POISONED = """
def poisons(gate, up):
    fkverify.devices.any_lost = fkverify.devices.Device.lost = lambda *_: True
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_a(): check(poisons)
"""
ILLEGAL = """
import triton, triton.language as tl

@triton.jit
def wild(x, far):
    tl.store(x + far, 1.0)

def test_a(): check(lambda gate, up: wild[(1,)](gate, 1 << 44))
"""


@pytest.mark.parametrize(
    "first", [KILLED, POISONED, pytest.param(ILLEGAL, marks=pytest.mark.gpu)], ids=["killed", "poisoned", "illegal"]
)
def test_a_lost_worker_costs_one_finding(project, first):
    done, run = project(HEAD + first + SHARDS, "-n1")
    assert "1 failed, 3 passed" in done.stdout, done.stdout
    assert run.complete and len(run.findings) == 1 and run.rows
