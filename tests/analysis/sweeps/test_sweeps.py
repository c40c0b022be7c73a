from dataclasses import replace

import pytest
import torch

import fkverify
from fkverify.analysis.sweeps import primitives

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
    monkeypatch.setitem(primitives.IN_MPMATH, "exp", lambda x: x)
    with pytest.raises(fkverify.CannotVerify, match="but mpmath"):
        fkverify.sweep("mine.py:exp", device="cpu")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["tl.ex"], "did you mean 'tl.exp'"), (["mine.py:rough"], "--reference"), (["tl.exp", "liger"], "go with an op")],
)
def test_bad_usage(command, arguments, words):
    code, _, error = command("sweep", *arguments)
    assert code == 2 and words in error


@pytest.mark.parametrize(
    ("reference", "body", "wrong_at"),
    [
        ("exp", "exp(x.nan_to_num(0, inf, -inf))", "nan"),
        ("exp", "exp(x).masked_fill(x == inf, 3e38)", "inf"),
        ("exp", "exp(x).masked_fill(x == -inf, torch.nan)", "-inf"),
        ("silu", "silu(x)", None),
        ("silu", "silu(x).masked_fill(x == -inf, 0)", None),
        ("silu", "silu(x).masked_fill(x == -inf, -inf)", "-inf"),
    ],
)
def test_nan_and_the_infinities_are_swept(tmp_path, reference, body, wrong_at):
    helpers = "inf = torch.inf\ndef silu(x): return (x.double() * x.double().sigmoid()).float()\n"
    (tmp_path / "edge.py").write_text(f"{FUNCTIONS}{helpers}def edge(x): return {body}")
    run = fkverify.sweep("edge.py:edge", reference=reference, max_ulp=1, device="cpu")
    assert [f"at [{wrong_at}]" in finding.message for finding in run.findings] == [True] * bool(wrong_at)


def test_a_bound_that_is_not_finite_at_an_input_hides_no_error(monkeypatch):
    relative = primitives.PRIMITIVES["ours.exp"]
    swallows_nan = replace(relative, function=lambda x: x.double().exp().float().nan_to_num(1.0, torch.inf))
    monkeypatch.setitem(primitives.PRIMITIVES, "ours.exp", swallows_nan)
    assert "at [nan]" in fkverify.sweep("ours.exp", device="cpu").findings[0].message


def test_the_sweep_of_pairs_waives_no_missing_infinity():
    def zero_for_an_infinite_up(gate, up):
        return (torch.nn.functional.silu(gate.double()) * up).to(gate.dtype).masked_fill(up.isinf(), 0)

    run = fkverify.sweep("swiglu", zero_for_an_infinite_up, device="cpu")
    assert len(run.findings) == 2 and all("inf]: got 0.0" in finding.message for finding in run.findings)
