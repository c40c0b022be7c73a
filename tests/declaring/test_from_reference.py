import pytest
import torch
import torch.nn.functional as F

import fkverify
from fkverify import CannotVerify, Op

ROWS = {"x": "rows cols"}
SMALL = {"rows": [7], "cols": [65]}


def in_fp32(function):
    """The same steps in plain fp32, rounded once."""

    def target(*tensors):
        results = function(*(each.float() if each.is_floating_point() else each for each in tensors))
        rounded = [
            each.to(tensors[0].dtype) if each.is_floating_point() else each
            for each in (results if isinstance(results, tuple) else [results])
        ]
        return tuple(rounded) if len(rounded) > 1 else rounded[0]

    return target


def check(op, target, dtypes=("fp32", "bf16"), **options):
    return fkverify.check(op, target, profile="quick", dtypes=dtypes, device="cpu", **options)


def rope(x, angle):
    first, second = x.chunk(2, -1)
    return torch.cat([first * angle.cos() - second * angle.sin(), second * angle.cos() + first * angle.sin()], -1)


def in_place(x):
    y = x.float() * 3
    y[:, :1] += x[:, -1:]
    return y.mul_(0.1).to(x.dtype)


OPS = {
    "layer_norm": (lambda x, w, b: F.layer_norm(x, w.shape, w, b), {"x": "rows cols", "w": "cols", "b": "cols"}, {}),
    "log_softmax": (lambda x: x.log_softmax(-1), ROWS, {}),
    "gelu": (lambda x: F.gelu(x), ROWS, {}),
    "cumsum": (lambda x: x.cumsum(-1), ROWS, {}),
    "rope": (rope, {"x": "rows 2*cols", "angle": "rows cols"}, {"values": {"angle": (-3.2, 3.2)}}),
    "in_place": (in_place, ROWS, {}),
    "embedding": (
        lambda table, at: table[at],
        {"table": "words cols", "at": "rows"},
        {"integers": {"at": "words"}, "sizes": {"cols": [8, 33]}},
    ),
    "two_outputs": (lambda x: (x.logsumexp(-1), (x > 0).sum(-1)), ROWS, {"outputs": ["lse", "count"]}),
    "attention": (
        lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
        {"q": "2 queries width", "k": "2 keys width", "v": "2 keys width"},
        {"sizes": {"width": [16, 33], "keys": [9, 1, 130]}},
    ),
}


@pytest.mark.parametrize("name", OPS)
def test_honest_fp32_passes_and_a_small_error_does_not(judged, name):
    function, shapes, more = OPS[name]
    op = Op.from_reference(name, function, shapes, **more)
    run = check(op, in_fp32(function), shard=(0, 3))
    run.assert_ok()
    assert {row.output for row in run.rows} >= {f"d_{each}" for each in op.meaning.gradients}

    def off(first, *rest):
        return in_fp32(function)(first + (first.detach().half().float().nan_to_num(0, 0, 0) - first.detach()), *rest)

    assert "budget" in {problem.kind for problem in judged(op, off, dtype="fp32").problems}


def test_eager_16_bit_steps_need_relaxed(judged):
    op = Op.from_reference("rope", rope, OPS["rope"][1], **OPS["rope"][2])
    assert judged(op, "torch").problems and check(op, "torch", "bf16", budget="relaxed", shard=(0, 3)).ok


def test_a_one_pass_variance_is_found():
    def one_pass(x):
        mean = x.mean(-1, keepdim=True)
        return (x - mean) * (x.square().mean(-1, keepdim=True) - mean * mean + 1e-5).rsqrt()

    op = Op.from_reference("normalise", lambda x: F.layer_norm(x, x.shape[-1:]), ROWS, sizes=SMALL, differentiable=[])
    assert any("values: offset" in finding.needs for finding in check(op, one_pass, "fp32").findings)


def test_a_wrong_integer_output_is_a_finding(judged):
    op = Op.from_reference("two", *OPS["two_outputs"][:2])
    outcome = judged(op, lambda x: (x.logsumexp(-1), (x >= 0).sum(-1)), {"values": "ties"}, "fp32")
    assert {problem.kind for problem in outcome.problems} == {"choice", "logic"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"shapes": {"y": "rows"}}, "unknown argument"),
        ({"shapes": {"x": "rows, cols"}}, "must look like"),
        ({"shapes": ROWS, "options": {"eps": 1e-6}}, "needs a list of values"),
        ({"shapes": ROWS, "sizes": {"columns": [1]}}, "unknown size"),
        ({"shapes": ROWS, "outputs": ["a", "b"]}, "returns 1 tensors"),
        ({"shapes": {"x": "cols"}}, r"raised IndexError on x \[65\]"),
    ],
)
def test_a_bad_declaration(arguments, words):
    with pytest.raises(CannotVerify, match=words):
        Op.from_reference("op", lambda x, eps=0.0: x.sum(1), **arguments)


def test_an_op_without_a_rule_cannot_be_verified():
    op = Op.from_reference("inverse", lambda x: torch.linalg.matrix_exp(x), {"x": "n n"}, sizes={"n": [2]})
    with pytest.raises(CannotVerify, match="no error bound can be derived through"):
        check(op, "torch", "fp32")


def test_a_listed_size_runs_or_nothing_is_verified():
    def checked(cols, target):
        op = fkverify.Op.from_reference(
            "total", lambda x: x.sum(-1), {"x": "rows cols"}, sizes={"cols": [64, cols]}, differentiable=[]
        )
        return fkverify.check(op, target, profile="quick", dtypes="fp32", budget="relaxed", shard=(0, 50))

    assert checked(70000, lambda x: x[:, :65536].sum(-1)).exit_code == 1
    assert "the size cols = 16777216" in checked(1 << 24, lambda x: x.sum(-1)).why_unverified()
