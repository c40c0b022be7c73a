"""What is waived was not checked, and a pass says what it is worth."""

import functools
import math

import pytest
import torch

import fkverify
from fkverify import Op
from fkverify.declaring.choice import Extent
from fkverify.records import text
from fkverify.records.results import Worth

ROWS = {"x": "rows cols"}
SMALL = {"rows": [7], "cols": [65]}


def kinds(outcome):
    return {problem.kind for problem in outcome.problems}


def check(op, target, **options):
    return fkverify.check(op, target, **{"profile": "quick", "dtypes": "bf16", **options})


def in_float64(function):
    return lambda *tensors: function(*(tensor.double() for tensor in tensors)).to(tensors[0].dtype)


MASKS = {
    "-inf": lambda s, hidden: s.masked_fill(hidden, -math.inf),
    "finfo.min": lambda s, hidden: s.masked_fill(hidden, torch.finfo(s.dtype).min),
    "-1e30": lambda s, hidden: torch.where(hidden, -1e30, s),
    "added -inf": lambda s, hidden: s + torch.zeros_like(s).masked_fill(hidden, -math.inf),
    "added finfo.min": lambda s, hidden: s + hidden.to(s.dtype) * torch.finfo(s.dtype).min,
    "from a keep mask": lambda s, hidden: s + (1.0 - (~hidden).to(s.dtype)) * torch.finfo(torch.float32).min,
    "scaled afterwards": lambda s, hidden: (s + hidden.to(s.dtype) * torch.finfo(torch.float32).min) / 8,
}


def attention(mask, future=0):
    def attend(q, k, v):
        scores = q @ k.T / 8
        return MASKS[mask](scores, torch.ones_like(scores, dtype=torch.bool).triu(1 + future)).softmax(-1) @ v

    return attend


@functools.cache
def causal(mask):
    return Op.from_reference("causal", attention(mask), dict.fromkeys("qkv", "n d"), sizes={"n": [16], "d": [64]})


@pytest.mark.parametrize("budget", ["strict", "relaxed"])
@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_waives_nothing_and_one_future_key_fails(judged, mask, budget):
    right = judged(causal(mask), in_float64(attention(mask)), budget=budget)
    assert not right.problems and [row.waived for row in right.rows] == [0] * 4 and not right.rows[0].loose
    wrong = judged(causal(mask), in_float64(attention(mask, future=1)), budget=budget)
    assert {problem.output for problem in wrong.problems} == {"out", "d_q", "d_k", "d_v"}


def test_values_that_the_budget_cannot_judge_give_way_to_milder_ones():
    run = check(causal("-inf"), in_float64(attention("-inf")), dtypes="fp16", budget="relaxed")
    assert run.ok and all(row.waived_share < 0.02 for row in run.rows)
    assert "large to " in next(gap.reason for gap in run.not_covered if gap.what == "the harshest values")


def test_waived_elements_are_shown_and_not_counted_as_checked():
    run = check("swiglu", in_float64(lambda gate, up: torch.nn.functional.silu(gate) * up), shard=(0, 4))
    assert all(row.waived and text.share(row.waived_share) in text.rows([row]) for row in run.rows)
    checked = sum(row.elements - row.waived - row.loose for row in run.rows)
    assert f"VERIFIED: {checked:,} elements are within budget (" in text.verdict(run) and "waived" in text.rows(
        run.rows
    )


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (torch.log, "no useful bound on 100%"),
        (torch.relu, "zeros would pass"),
        (lambda x: x.clamp_min(3), "the constant 3 would pass"),
        (lambda x: (x + 2**21) - 2**21, "an error of 10% in every element would pass"),
    ],
)
def test_a_check_that_proves_little_is_no_pass(reference, words):
    declared = {"sizes": SMALL, "values": {"x": (-2, -0.1)}, "differentiable": []}
    run = check(
        Op.from_reference("weak", lambda x: reference(x), ROWS, **declared), in_float64(reference), shard=(0, 99)
    )
    assert not run.findings and run.exit_code == 2 and words in text.verdict(run)


@pytest.mark.parametrize(("dtype", "budget"), [("fp32", "strict"), ("bf16", "strict"), ("bf16", "relaxed")])
def test_the_error_that_a_row_says_it_catches_is_caught(judged, dtype, budget):
    def off_by(error):
        return in_float64(lambda gate, up: torch.nn.functional.silu(gate) * up * (1 + error))

    def outcome(error):
        return judged("swiglu", off_by(error), {"gradients": "none", "rows": 3}, dtype, budget)

    def is_over_budget(error):
        return any(problem.kind != "logic" for problem in outcome(error).problems)

    caught = outcome(0).rows[0].worth.caught
    assert is_over_budget(caught) and is_over_budget(-caught)
    assert not (is_over_budget(caught / 2) and is_over_budget(-caught / 2))


def test_worth_merges_to_the_sharpest_case():
    assert Worth(0.1, -1, 1).merged(Worth(0.01, 2, 3)) == Worth(0.01, 2, 1)


def test_strict_admits_no_nan_from_underflow_and_no_hint_recommends_relaxed_for_one(judged, checked):
    settings = {"values": "very negative", "scoring": "sigmoid"}
    assert "nonfinite" in kinds(judged("route", "torch", settings))
    assert not judged("route", "torch", settings, budget="relaxed").problems
    found = [each for each in checked("route", "torch", settings).findings if each.kind == "nonfinite"]
    assert found and not any("relaxed" in note for each in found for note in each.notes)


def test_an_unstable_reference_excuses_no_nan(judged):
    def naive(x):
        return x.exp() / x.exp().sum(-1, keepdim=True)

    op, settings = Op.from_reference("softmax", naive, ROWS, sizes=SMALL, differentiable=[]), {"values": "large"}
    assert kinds(judged(op, lambda x: naive(x), settings, "fp32")) == {"nonfinite"}
    assert not judged(op, lambda x: x.softmax(-1), settings, "fp32").problems
    assert {each.kind for each in check(op, lambda x: naive(x), dtypes="fp32").findings} == {"nonfinite"}


def test_a_product_of_huge_inputs_may_overflow(judged):
    def normalise(x):
        return x * x.square().sum(-1, keepdim=True).rsqrt()

    op = Op.from_reference("normalise", normalise, ROWS, sizes=SMALL)
    outcome = judged(op, lambda x: normalise(x), {"values": "whole range"}, "fp32")
    assert not outcome.problems and outcome.rows[0].waived


def toward_zero(x, dtype):
    nearest = x.to(dtype)
    return (nearest.view(torch.uint8) - (nearest.float().abs() > x.abs()).byte()).view(dtype)


def packed(codes):
    return ((codes[:, :-1] + 8) * 16 + (codes[:, 1:] + 8)).byte()


FP8 = torch.float8_e4m3fn
QUANTISERS = {  # the cast, and a wrong one
    "fp8": (448, lambda x: x.to(FP8), lambda x: toward_zero(x, FP8)),
    "fp8 and back": (448, lambda x: x.to(FP8).float() * 2, lambda x: x.float() * 2),
    "fp8 by assignment": (448, lambda x: torch.empty_like(x, dtype=FP8).copy_(x), lambda x: toward_zero(x, FP8)),
    "int8": (127, lambda x: x.round().to(torch.int8), lambda x: x.to(torch.int8)),
    "int8, truncated": (127, lambda x: x.to(torch.int8), lambda x: x.round().to(torch.int8)),
    "int8, clamped": (127, lambda x: x.round().int().clamp(-99, 99).char(), lambda x: x.int().clamp(-99, 99).char()),
    "uint8, with a zero point": (127, lambda x: (x.round() + 128).byte(), lambda x: (x + 128).byte()),
    "int4, packed": (7, lambda x: packed(x.round()), lambda x: packed(x.trunc())),
    "int8 and back": (127, lambda x: x.round().char().float() * 2, lambda x: x.char().float() * 2),
}


@pytest.mark.parametrize("name", QUANTISERS)
def test_a_cast_is_the_ops_meaning_and_a_tie_may_go_either_way(judged, name):
    top, cast, wrong_cast = QUANTISERS[name]

    def reference(x):
        return cast(x / (x.abs().amax(-1, keepdim=True) / top))

    def kernel(cast):
        return lambda x: cast(x.float() * (top / x.float().abs().amax(-1, keepdim=True)))

    op, settings = Op.from_reference("quantise", reference, ROWS, differentiable=[]), {"rows": 257, "cols": 255}
    honest = judged(op, kernel(cast), settings)
    assert not honest.problems and honest.rows[0].max_ulp >= 1  # some ties did go the other way
    assert honest.rows[0].why_it_proves_little() is None
    assert kinds(judged(op, kernel(wrong_cast), settings)) & {"budget", "choice"}


def test_an_exact_tie_goes_to_even(judged):
    op = Op.from_reference("quantise", lambda x: (x * 2).round().char(), ROWS, differentiable=[])
    assert kinds(judged(op, lambda x: (x.float() * 2 + 0.5).floor().char())) == {"choice"}


def test_integers_that_could_all_be_off_by_one_prove_little(judged):
    op = Op.from_reference(
        "fragile", lambda x: ((x * 9).round() / 3 * 3).int(), ROWS, values={"x": (1, 9)}, differentiable=[]
    )
    assert "would pass" in judged(op, "torch", dtype="fp32").rows[0].why_it_proves_little()


def test_integers_among_floats_have_no_error(judged):
    def padded(x):
        return torch.cat([x, torch.full_like(x, 1000, dtype=torch.int32)], -1)

    op = Op.from_reference("padded", padded, ROWS, sizes=SMALL, differentiable=[])
    assert judged(op, lambda x: torch.where(padded(x) == 1000, 1000.0001, padded(x)), dtype="fp32").problems


def truncated(x):
    return (x.float().view(torch.int32) & -65536).view(torch.float32).bfloat16()


class TruncatedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.shape = x.shape
        return x.double().mean(-1).to(x.dtype)

    @staticmethod
    def backward(ctx, upstream):
        return truncated(upstream.double() / ctx.shape[-1])[:, None].expand(ctx.shape)


def test_repeated_values_are_no_bias_and_truncation_still_is(judged):
    op = Op.from_reference("mean", lambda x: x.mean(-1), ROWS)
    for seed in range(30):
        outcome = judged(op, in_float64(lambda x: x.mean(-1)), op.cases.samples[0], extent=Extent.SAMPLE, seed=seed)
        assert outcome.rows[1].sampled > 1024 and not outcome.problems
    assert "bias" in kinds(judged(op, TruncatedGradient.apply, op.cases.samples[0], extent=Extent.SAMPLE))
