import pytest
import safetensors.torch
import torch

import fkverify
from fkverify import CannotVerify, Run, ops
from fkverify.generating import captures
from fkverify.targets import pytorch


@pytest.fixture
def captured(tmp_path):
    torch.manual_seed(0)
    gate, up = (torch.nn.Linear(8, 40, dtype=torch.bfloat16) for _ in range(2))
    with fkverify.capture("swiglu", tmp_path / "mlp.safetensors", gate=gate, up=up, gate_multiplier=0.7, calls=2):
        for rows in (3, 5, 7):
            x = torch.randn(2, rows, 8, dtype=torch.bfloat16)
            gate(x).zero_(), up(x)  # what the model does with them later must not matter
    return tmp_path / "mlp.safetensors"


def test_a_capture_is_checked_and_replayed(captured, command, tmp_path):
    run = fkverify.check("swiglu", inputs=captured)
    assert run.ok and [(row.dtype, row.elements) for row in run.rows] == [("bf16", 2 * 8 * 40)] * 3
    assert run.rows[0].worst.case.options["gate_multiplier"] == 0.7 and run.rows[0].max_ulp > 0.4
    code, out, _ = command("check", "swiglu", "torch", "--inputs", captured, "--json", tmp_path / "run.json")
    assert code == 1 and "captured 0.gate" in out
    assert len(fkverify.replay(tmp_path / "run.json").findings) == len(Run.load(tmp_path / "run.json").findings)
    safetensors.torch.save_file({"0.gate": torch.ones(6, 40), "0.up": torch.ones(6, 40)}, captured)
    assert "has changed since" in command("replay", tmp_path / "run.json")[2]


def test_a_file_is_read_once_however_many_calls_it_has(captured, monkeypatch):
    opened, real = [], safetensors.safe_open
    monkeypatch.setattr(safetensors, "safe_open", lambda *args: opened.append(args) or real(*args))
    run = fkverify.check("swiglu", "torch", inputs=captured, dtypes=["bf16", "fp16"])
    assert sum(check.cases for check in run.checks) == 4 and len(opened) == 1
    assert fkverify.replay(run).findings and len(opened) == 2


def test_a_wrapped_function_is_recorded_even_if_the_block_fails(tmp_path):
    with pytest.raises(ZeroDivisionError), fkverify.capture("cross_entropy", tmp_path / "loss.safetensors") as record:
        record.wrap(pytorch.cross_entropy)(torch.randn(4, 9), torch.tensor([1, 2, -100, 8]), torch.rand(9), softcap=5.0)
        raise ZeroDivisionError
    run = fkverify.check("cross_entropy", inputs=tmp_path / "loss.safetensors", dtypes=["fp16", "fp32"])
    assert run.ok and {row.dtype for row in run.rows} == {"fp16", "fp32"} and "weight" in run.rows[0].worst.case.tensors
    with pytest.raises(CannotVerify, match="sets softcap, which the target's signature does not name"):
        fkverify.check("cross_entropy", lambda x, t: x, inputs=tmp_path / "loss.safetensors")


def test_capturing_nothing_is_an_error(tmp_path):
    with pytest.raises(CannotVerify, match="gave no gate, up"), fkverify.capture("swiglu", tmp_path / "x"):
        pass
    assert not (tmp_path / "x").exists()


def test_a_pt_file_with_an_option(tmp_path):
    torch.save({"logits": torch.randn(2, 3, 8), "top_k": 2}, tmp_path / "route.pt")
    assert fkverify.check("route", inputs=tmp_path / "route.pt").rows[0].elements == 12


def test_an_option_that_is_saved_as_a_tensor_is_read(tmp_path):
    op, path = ops.load("swiglu"), tmp_path / "inputs.safetensors"
    tensors = {"gate": torch.ones(2, 3), "up": torch.ones(2, 3), "gate_multiplier": torch.tensor(0.5)}
    safetensors.torch.save_file(tensors | {f"{n}.down_multiplier": torch.tensor(n + 2.0) for n in range(2)}, path)
    expected = [{"gate_multiplier": 0.5, "down_multiplier": value} for value in (2.0, 3.0)]
    assert [case.options for case in captures.cases(op, path, None, tuple(op.meaning.defaults))] == expected
    with pytest.raises(CannotVerify, match="sets gate_multiplier, which the target's signature does not name"):
        captures.cases(op, path, None, ())
    with fkverify.capture("swiglu", path, down_multiplier=torch.tensor(2.0)) as record:
        record(**tensors)
    assert captures.cases(op, path, None, tuple(op.meaning.defaults))[0].options == expected[0]


def test_a_capture_with_some_numbers_is_checked(tmp_path):
    one_bad_row = torch.tensor([[1.0, 2.0], [torch.nan, 0.0]])
    calls = {"0.logits": one_bad_row, "1.logits": one_bad_row * torch.nan, "target": torch.tensor([0, 1])}
    torch.save(calls, tmp_path / "inputs.pt")
    assert len(captures.cases(ops.load("cross_entropy"), tmp_path / "inputs.pt", None, ())) == 2


class Code:
    def __reduce__(self):
        return print, ("it ran",)


LOGITS, TARGET = torch.ones(2, 3), torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"logits": LOGITS}, "has no tensor 'target', which cross_entropy needs; it has logits"),
        ({"logits": LOGITS, "target": torch.tensor([0, 3])}, "cannot take logits [2, 3], target [2]: Target 3"),
        ({"logits": LOGITS, "target": torch.ones(2)}, "needs integers"),
        ({"logits": LOGITS.double(), "target": torch.tensor([0, 1])}, "is in fp64"),
        ({"logits": LOGITS, "target": torch.tensor([0, 1]), "softcpa": 1.0}, "did you mean 'softcap'"),
        ({"logits": LOGITS, "target": TARGET, "weights": torch.ones(3)}, "did you mean 'weight'"),
        ({"0.logits": LOGITS, "0.target": TARGET, "0.wieght": torch.ones(3)}, "did you mean 'weight'"),
        ({"logits": LOGITS, "target": TARGET, "weight": [1.0, 2.0, 3.0]}, "weight must be a tensor, a number"),
        ({"logits": LOGITS, "target": TARGET, "softcap": torch.ones(3)}, "softcap must be one number"),
        ({"logits": LOGITS * torch.nan, "target": TARGET}, "verifies nothing in fp32"),
        ({"logits": LOGITS * torch.inf, "target": TARGET}, "verifies nothing in fp32"),
        ({"logits": LOGITS[:0], "target": TARGET[:0]}, "verifies nothing in fp32"),
        ({"logits": Code()}, "more than tensors"),
        (LOGITS, "must hold a dict"),
    ],
)
def test_a_bad_file(tmp_path, command, content, words):
    torch.save(content, tmp_path / "inputs.pt")
    code, out, error = command("check", "cross_entropy", "--inputs", tmp_path / "inputs.pt")
    assert code == 2 and words in error and "it ran" not in out


def test_a_cut_off_file_or_another_op(captured, command):
    assert "is a capture of swiglu, not of route" in command("check", "route", "--inputs", captured)[2]
    captured.write_bytes(captured.read_bytes()[:-9])
    assert "it is damaged" in command("check", "swiglu", "--inputs", captured)[2]
