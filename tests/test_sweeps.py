import pytest

import fkverify
from fkverify.sweeps import primitives

FUNCTIONS = """\
import torch

def exp(x):
    return x.double().exp().float()

def rough(x):
    return torch.where((x > 3) & (x < 3.1), exp(x) * (1 + 2**-20), exp(x))
"""


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(FUNCTIONS)


def test_a_users_function_and_its_worst_input(command):
    assert command("sweep", "mine.py:exp", "--max-ulp", "0.51")[0] == 0
    code, out, _ = command("sweep", "mine.py:rough", "--reference", "exp", "--max-ulp", "2", "--json", "run.json")
    (swept,) = fkverify.Run.load("run.json").sweeps
    assert code == 1 and "of the bound, 2 ULP" in out and 3 < swept.at[0] < 3.1 and 10 < swept.max_ulp < 12.5


def test_without_a_limit_or_a_gpu_it_says_so(command):
    _, out, _ = command("sweep", "mine.py:exp", "--device", "cpu")
    assert "MEASURED: no limit" in out and "takes a sample" in out


def test_a_second_rounding_fails_the_sweep_of_pairs():
    run = fkverify.sweep("swiglu", "torch", device="cpu")
    assert {finding.dtype for finding in run.findings} == {"bf16", "fp16"}
    assert fkverify.sweep("swiglu", "torch", budget="relaxed", device="cpu").ok


def test_mpmath_must_confirm_the_worst_input(monkeypatch):
    monkeypatch.setitem(primitives.TWINS, "exp", lambda x: x)
    with pytest.raises(fkverify.CannotVerify, match="but mpmath"):
        fkverify.sweep("mine.py:exp", device="cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["tl.ex"], "did you mean 'tl.exp'"), (["mine.py:rough"], "--reference"), (["tl.exp", "liger"], "go with an op")],
)
def test_bad_usage(command, arguments, words):
    code, _, error = command("sweep", *arguments)
    assert code == 2 and words in error
