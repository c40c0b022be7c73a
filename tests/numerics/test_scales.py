"""The scales that `Op.from_reference` derives, held against those that references/ derives by hand.

The two share only the errors of single instructions. They count different steps of one formula, so they cannot be
equal. But a rule that dropped a term, or compounded one, would part them by far more than the factors here.
"""

import pytest
import torch
import torch.nn.functional as F

from fkverify import Op, ops
from fkverify.declaring.meaning import Call
from fkverify.references.model import Arithmetic, U

FP32, EAGER = Arithmetic("fp32", torch.float32), Arithmetic("eager", torch.bfloat16)
# How far apart the scales of the median element may be. In eager arithmetic the derived scale also rounds each step
# inside a fused op to bf16, such as those of silu's gradient, which the hand-derived one rounds once.
TYPICAL_FACTOR = {"fp32": 3, "eager": 8}
# And of any element. Where terms cancel, as in 1 - sigmoid(x), it matters which of them a derivation takes as exact.
WORST_FACTOR = 32
each_arithmetic = pytest.mark.parametrize("arithmetic", [FP32, EAGER], ids=lambda arithmetic: arithmetic.name)


def swiglu(gate, up, gate_multiplier=1.0, down_multiplier=1.0):
    return F.silu(gate * gate_multiplier) * up * down_multiplier


def cross_entropy(logits, target, reduction="none", label_smoothing=0.0):
    return F.cross_entropy(logits, target, reduction=reduction, label_smoothing=label_smoothing)


def stable_cross_entropy(logits, target):
    """For rows that their target leads."""
    others = (logits - logits.gather(1, target[:, None])).exp().scatter(1, target[:, None], 0.0)
    return others.sum(1).log1p()


def derived_loss(reference, options=None):
    shapes = {"logits": "rows classes", "target": "rows"}
    return Op.from_reference("loss", reference, shapes, options, integers={"target": "classes"}, outputs=["loss"])


def ratios(derived, built_in, arguments, upstream, arithmetic):
    """By result: each element's derived scale over its hand-derived one."""
    call = Call(arguments=arguments, upstream=upstream, arithmetic=arithmetic, results={})
    by_rule, by_hand = (
        {piece.output: piece.exact for piece in op.meaning.reference(call)} for op in (derived, ops.load(built_in))
    )
    assert by_rule.keys() == by_hand.keys()
    for name, exact in by_hand.items():  # or the scales would be of different things
        assert ((by_rule[name].value - exact.value).abs() <= 1e-3 * U * exact.scale).all()
    return {name: by_rule[name].scale / exact.scale for name, exact in by_hand.items()}


def assert_close(ratio, arithmetic):
    typical = TYPICAL_FACTOR[arithmetic.name]
    assert 1 / typical < ratio.median() < typical
    assert ratio.min() > 1 / WORST_FACTOR and ratio.max() < WORST_FACTOR


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@each_arithmetic
@pytest.mark.parametrize(("gate_multiplier", "down_multiplier"), [(1.0, 1.0), (0.7, -1.7)])
def test_swiglu(arithmetic, gate_multiplier, down_multiplier):
    options = {"gate_multiplier": gate_multiplier, "down_multiplier": down_multiplier}
    shapes, listed = dict.fromkeys(("gate", "up"), "rows cols"), {name: [value] for name, value in options.items()}
    derived = Op.from_reference("swiglu", swiglu, shapes, listed)
    gate, up, d_out = torch.randn(3, 32, 129).to(arithmetic.storage)
    found = ratios(derived, "swiglu", {"gate": 3 * gate, "up": up, **options}, {"out": d_out}, arithmetic)
    assert found.keys() == {"out", "d_gate", "d_up"}
    for ratio in found.values():
        assert_close(ratio, arithmetic)


@each_arithmetic
@pytest.mark.parametrize("classes", [129, 4097])
@pytest.mark.parametrize(("reduction", "label_smoothing"), [("none", 0.0), ("mean", 0.1)])
def test_cross_entropy(arithmetic, classes, reduction, label_smoothing):
    options = {"reduction": reduction, "label_smoothing": label_smoothing}
    derived = derived_loss(cross_entropy, {name: [value] for name, value in options.items()})
    tensors = {"logits": 3 * torch.randn(16, classes).to(arithmetic.storage), "target": torch.randint(classes, (16,))}
    d_loss = torch.randn(16 if reduction == "none" else ())
    found = ratios(derived, "cross_entropy", tensors | options, {"loss": d_loss}, arithmetic)
    assert found.keys() == {"loss", "d_logits"}
    for ratio in found.values():
        assert_close(ratio, arithmetic)


def test_a_confident_loss_is_held_as_tightly_only_by_a_stable_reference():
    """PyTorch's formula adds the other terms to the leader's 1, and so loses them. Its derived scale says so."""
    logits, target = torch.randn(16, 129), torch.randint(129, (16,))
    arguments = {"logits": logits.scatter(1, target[:, None], 20.0), "target": target, "reduction": "none"}
    plain, stable = (
        ratios(derived_loss(reference), "cross_entropy", arguments, {}, FP32)["loss"]
        for reference in (cross_entropy, stable_cross_entropy)
    )
    assert plain.min() > 1e5
    assert_close(stable, FP32)
