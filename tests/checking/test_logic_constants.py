"""The logic test tells the rounding of a kernel's constants from a wrong constant."""

import math

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Op
from fkverify.checking import logic
from fkverify.emulation.unrounded import RoundingsOff

SIZES = {"rows": [16], "cols": [32]}
SOFTMAX = Op.from_reference("softmax", lambda x: x.softmax(-1), {"x": "rows cols"}, sizes=SIZES, differentiable=[])


@triton.jit
def _from_its_log_sum(x, out, log2_e, LOG2_E: tl.constexpr):
    """As attention's backward pass does. The argument stays a double with roundings off, and the constant is fp32."""
    at = tl.program_id(0) * 32 + tl.arange(0, 32)
    row = tl.load(x + at).to(tl.float32)
    highest = tl.max(row * LOG2_E)
    log_sum = highest + tl.log2(tl.sum(tl.exp2(row * LOG2_E - highest)))
    tl.store(out + at, tl.exp2(row * log2_e - log_sum))


def softmax_with(log2_e):
    def softmax(x):
        out = torch.empty_like(x)
        _from_its_log_sum[(len(x),)](x, out, math.log2(math.e), log2_e)
        return out

    return softmax


@pytest.mark.parametrize(
    ("log2_e", "nudges", "is_found"), [(1.44269504, 3, False), (1.44269504, 0, True), (1.4427, 3, True)]
)
def test_a_rounded_constant_is_no_fault_however_much_it_is_magnified(judged, monkeypatch, log2_e, nudges, is_found):
    monkeypatch.setattr(logic, "_NUDGES", nudges)
    outcome = judged(SOFTMAX, softmax_with(log2_e), {"values": "one offset"})
    assert ("logic" in {problem.kind for problem in outcome.problems}) == is_found


def test_constants_that_are_each_others_inverse_do_not_cancel_in_every_nudge():
    def product(nudge):
        pair = np.array([math.log(2), math.log2(math.e)], np.float32)
        return float(RoundingsOff((), nudge).constant(pair, "fp32", str).prod())

    assert abs(product(-1) - product(None)) > 2.0**-24 > abs(product(0) - product(None))


def test_values_that_the_budget_cannot_judge_give_no_logic_finding(judged):
    def causal(mask):
        def attend(q, k):
            scores = q @ k.T
            return (scores + torch.full_like(scores, mask).triu(1)).softmax(-1)

        return attend

    def leaks(q, k):  # once scores differ by a million
        return causal(-1e6)(q.double(), k.double()).to(q.dtype)

    shapes, sizes = dict.fromkeys("qk", "n d"), {"n": [16], "d": [64]}
    op = Op.from_reference("causal", causal(-math.inf), shapes, sizes=sizes, differentiable=[])
    assert "logic" in {problem.kind for problem in judged(op, leaks, {"values": "offset"}, "fp16", "relaxed").problems}
    fkverify.check(op, leaks, profile="quick", dtypes="fp16", budget="relaxed").assert_ok()
