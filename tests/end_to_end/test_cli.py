import json
import sys

import pytest
import torch

import fkverify
from fkverify.running.storing import recording

QUICK = "--profile", "quick", "--dtype", "bfloat16"
KERNEL = """\
import torch

def swiglu(gate, up):
    return (torch.nn.functional.silu(gate.{}) * up).to(gate.dtype)
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(KERNEL.format("clone()"))
    return tmp_path


def test_a_finding_is_printed_stored_replayed_and_mended(folder, command):
    code, out, _ = command("check", "swiglu", "mine.py:swiglu", *QUICK, "--json", "my run.json")
    assert (
        code == 1
        and "FAIL  swiglu  mine.py:swiglu  out  bf16" in out
        and "replay: fkverify replay 'my run.json'" in out
    )
    stored = json.loads((folder / "my run.json").read_text(), parse_constant=pytest.fail)
    assert stored["format"] == 1 and stored["environment"]["torch"] and stored["rows"] and stored["not_covered"]
    first = stored["findings"][0]
    assert {"kind", "op", "output", "case", "message"} <= first.keys()

    code, out, _ = command("replay", "my run.json", "--only", first["id"])
    assert code == 1 and first["message"] in out
    (folder / "mine.py").write_text(KERNEL.format("double()"))
    assert command("replay", "my run.json")[0] == 0


def test_a_run_survives_its_file(folder):
    run = fkverify.check("cross_entropy", "torch", profile="quick", dtypes="fp16", shard=(0, 8), json="run.json")
    fkverify.Run.load("run.json").save("again.json")
    assert run.findings and (folder / "run.json").read_text() == (folder / "again.json").read_text()


def test_an_interrupted_run_is_kept_and_marked(folder, command):
    (folder / "stops.py").write_text(
        KERNEL.format("double()")
        + "    \ndef f(gate, up):\n    if gate.dim() == 3: raise KeyboardInterrupt\n    return swiglu(gate, up)\n"
    )
    assert command("check", "swiglu", "stops.py:f", *QUICK, "--json", "run.json")[0] == 2
    run = fkverify.Run.load("run.json")
    assert run.rows and not run.complete and run.exit_code == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["check", "swigl"], "did you mean 'swiglu'"),
        (["check", "swiglu", "ligr"], "did you mean 'liger'"),
        (["check", "swiglu", "absent.py:f"], "no such file"),
        (["check", "swiglu", "absent.module:f"], "cannot import"),
        (["check", "swiglu", "mine.py:g"], "has no 'g'"),
        (["check", "swiglu", "mine.py:torch"], "must be a function"),
        (["check", "swiglu", "os.path:isfile"], "cannot be called as swiglu(gate, up"),
        (["check", "mine.py:swiglu"], "not an fkverify.Op"),
        (["check", "swiglu", "--dtype", "fp8"], "unknown dtype 'fp8'"),
        (["check", "swiglu", "--profile", "fast"], "unknown profile"),
        (["check", "swiglu", "--device", "cuda:99"], "there is no cuda:99"),
        (["check", "swiglu", "--budget", "mine.py"], "not valid TOML"),
        (["check", "swiglu", "--budget", "lax"], "is not a file"),
        (["check", "swiglu", "--json", "mine.py/run.json"], "cannot write"),
        (["replay", "absent.json"], "cannot read"),
        (["replay", "mine.py"], "not valid JSON"),
        (["bench", "nothing"], "unknown benchmark"),
    ],
)
def test_bad_usage_is_one_line_and_exit_2(folder, command, arguments, words):
    code, out, error = command(*arguments)
    assert (code, out, error.count("\n")) == (2, "", 1) and words in error


def test_a_users_text_cannot_drive_the_terminal(folder, command):
    (folder / "loud.py").write_text("def f(gate, up):\n    raise KeyError if 0 else OSError('[red]\\x1b[2J')\n")
    _, out, _ = command("check", "swiglu", "loud.py:f", *QUICK)
    assert "[red]\\x1b[2J" in out and "\x1b" not in out


def test_bench_without_a_gpu(command, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    code, _, error = command("bench")
    assert code == 2 and "needs a GPU" in error


def test_a_killed_check_leaves_what_it_had(tmp_path, monkeypatch):
    def look(what, done, total):
        if done == 3:
            seen.append(fkverify.Run.load(tmp_path / "run.json"))
            raise KeyboardInterrupt

    seen = []
    monkeypatch.setattr(recording, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        fkverify.check("swiglu", "torch", profile="quick", json=tmp_path / "run.json", progress=look)
    assert seen[0].rows and not seen[0].complete


@pytest.mark.parametrize("arguments", [("bench", "--plots", "figures"), ("study", "router-precision")])
def test_what_draws_says_that_it_needs_matplotlib(command, monkeypatch, arguments):
    import fkverify.studies.benchmarks

    monkeypatch.delattr(fkverify.studies.benchmarks, "plots", raising=False)
    for name in ("fkverify.studies.benchmarks.plots", "fkverify.studies.router_precision"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    code, _, error = command(*arguments)
    assert code == 2 and "pip install matplotlib" in error and "Traceback" not in error
