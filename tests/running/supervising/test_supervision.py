"""A target that dies costs one finding, and the run goes on."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import fkverify
from fkverify import Run
from fkverify.records.files import sources

TARGET = """\
import ctypes, os, pathlib, signal, time
import fkverify, pytest, torch

SIZES = {{"rows": [3], "cols": [16, 8, 1024, 2048]}}
OP = fkverify.Op.from_reference("double", lambda x: x * 2, {{"x": "rows cols"}}, sizes=SIZES, differentiable=[])

def lose_the_gpu():
    from fkverify.running import devices
    devices.Device.lost = lambda self: True
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def double(x):
    if x.shape[1] > 1000:
        {}
    return x * (3 if {wrong} else 2)
"""
CHECK = "check", "mine.py:OP", "mine.py:double", "--profile=quick", "--dtype=bf16", "--dtype=fp16", "--json=run.json"
ILLEGAL = "torch.zeros(1, device=x.device)[torch.tensor([9], device=x.device)].item()"


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda statement, wrong=False: Path("mine.py").write_text(TARGET.format(statement, wrong=wrong))


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("os._exit(0)", "exit code 0"),
        ("ctypes.string_at(0)", "Segmentation fault"),
        ("os.abort()", "Aborted"),
        ("signal.raise_signal(signal.SIGKILL)", "memory runs out"),
        ("time.sleep(1e6)", "did not return within 2 s"),
        ("lose_the_gpu()", "illegal memory access"),
        pytest.param(ILLEGAL, "CUDA error", marks=pytest.mark.gpu),
    ],
)
def test_a_death_is_one_finding_with_its_case(write, command, statement, words):
    write(statement)
    code, out, _ = command(*CHECK, *(["--timeout=2"] if "sleep" in statement else []))
    run = Run.load("run.json")
    assert code == 1 and words in out and run.complete and len(run.findings) == 1
    assert run.findings[0].case.tensors["x"].shape == [3, 1024] and run.why_unverified() is None
    assert [row.dtype for row in run.rows if row.cases > 8] == ["bf16", "fp16"]


def test_a_death_replays_and_hides_no_other_fault(write, command):
    write("os._exit(0)", wrong="not x.is_contiguous()")
    assert command(*CHECK)[0] == 1
    assert {finding.kind for finding in Run.load("run.json").findings} == {"crash", "layout"}
    code, out, _ = command("replay", "run.json")
    assert code == 1 and "exit code 0" in out


@pytest.mark.parametrize("statement", ["import os; os._exit(0)", "import pytest; pytest.skip()"])
@pytest.mark.parametrize("name", ["check", "sweep", "audit"])
def test_a_death_on_import_is_no_pass(tmp_path, command, statement, name):
    (tmp_path / "dies.py").write_text(statement)
    code, out, _ = command(name, "swiglu", f"{tmp_path / 'dies.py'}:f", "--json", tmp_path / "run.json")
    assert (code, out) == (2, "") and not Run.load(tmp_path / "run.json").complete


def test_one_worker_serves_all_cases_and_a_call_of_check_has_none(write, command):
    write("with open('pids', 'a') as pids: print(os.getpid(), file=pids)")
    assert command(*CHECK)[0] == 0
    pids = Path("pids").read_text().split()
    assert len(pids) > 2 and len(set(pids)) == 1 and int(pids[0]) != os.getpid()
    Path("pids").unlink()
    assert fkverify.check("mine.py:OP", sources.load("mine.py:double"), profile="quick", dtypes="bf16")
    assert set(Path("pids").read_text().split()) == {str(os.getpid())}


def test_a_timeout_must_be_positive(command):
    assert "--timeout must be" in command("check", "swiglu", "--timeout=0")[2]


def test_sigterm_keeps_what_was_found_and_leaves_no_worker(write):
    write("pathlib.Path('pid').write_text(str(os.getpid())); time.sleep(1e6)", wrong="x.shape[1] == 16")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("[16, 8,", "[16,"))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    process = subprocess.Popen([sys.executable, "-m", "fkverify", *CHECK], env=environment, stdout=subprocess.PIPE)
    while not (Path("pid").exists() and Path("pid").read_text()) and process.poll() is None:
        time.sleep(0.05)
    process.send_signal(signal.SIGTERM)
    assert b"FAIL  double" in process.communicate()[0] and process.returncode == 2
    run = Run.load("run.json")
    assert run.findings and run.rows and not run.complete
    with pytest.raises(ProcessLookupError):
        os.kill(int(Path("pid").read_text()), 0)


def test_a_program_may_call_a_command_after_autograd_has_started_threads(write):
    write("pass")
    Path("mine.py").write_text(Path("mine.py").read_text().replace(", differentiable=[]", ""))
    program = f"""\
import sys, torch, fkverify.cli
with torch._subclasses.FakeTensorMode():
    torch.ones(1, device="cuda")
torch.ones((), requires_grad=True).backward()
sys.exit(fkverify.cli.main({list(CHECK[:5])}))
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_swept_function_that_hangs_is_no_pass(tmp_path, command):
    (tmp_path / "slow.py").write_text("import time\ndef exp(x): time.sleep(1e6)")
    code, _, error = command("sweep", f"{tmp_path / 'slow.py'}:exp", "--timeout=0.2")
    assert code == 2 and "did not return within 0.2 s" in error


def test_a_replay_that_cannot_start_leaves_no_older_run_and_keeps_its_own_file(write, command):
    write("pass")
    assert command(*CHECK)[0] == 0
    assert command("replay", "run.json", "--only=absent", "--json=run.json")[0] == 2 and Run.load("run.json").ok
    assert command("replay", "absent.json", "--json=run.json")[0] == 2 and not Run.load("run.json").ok


def test_findings_are_printed_if_the_file_cannot_be_written(write, command):
    write("os.path.isfile('run.json') and (os.remove('run.json'), os.mkdir('run.json'))", wrong=True)
    code, out, error = command(*CHECK)
    assert code == 2 and "FAIL  double" in out and "cannot write" in error and error.count("FAIL") == 0
