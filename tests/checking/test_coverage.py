"""Faults that only some cases can show."""

import math
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Op, ops
from fkverify.declaring.choice import Extent
from fkverify.generating.space import Space
from fkverify.records import profiles, text

ROWS = {"x": "rows cols"}
SCALE = Op.from_reference("scale", lambda x, factor=2.0: x * x * factor, ROWS, {"factor": [2.0, 0.5]})
FIRST_CASE = {"profile": "quick", "dtypes": "fp32", "shard": (0, 99)}


def cases(op, profile):
    space = Space(op, tuple(op.meaning.defaults), "bf16", profiles.load(profile), seed=0)
    return [space.case(choice) for choice in space.choices()]


@pytest.mark.parametrize("op", [*map(ops.load, ops.NAMES), SCALE], ids=lambda op: op.name)
def test_ci_has_thousands_of_narrow_rows(op):
    shapes = [case.tensors[op.meaning.positional[0]].shape for case in cases(op, "ci")]
    assert any(math.prod(shape[:-1]) > 4224 and shape[-1] <= 16 for shape in shapes)


def test_a_capped_grid_is_found(judged):
    def capped(x):
        return torch.cat([x[:528] * x[:528] * 2, torch.zeros_like(x[528:])])

    assert (
        judged(SCALE, capped, SCALE.cases.large[1], extent=Extent.LARGE).problems and not judged(SCALE, capped).problems
    )


def test_a_size_that_costs_its_square_is_kept_affordable_and_that_is_said():
    op = Op.from_reference("gram", lambda x: (x @ x.T).sum(-1), ROWS)
    assert (
        max(settings["rows"] for settings in op.cases.large) == 1031
        and max(settings["cols"] for settings in op.cases.large) == 50257
    )
    assert "sizes past rows = 1031" in {gap.what for gap in fkverify.check(op, "torch", **FIRST_CASE).not_covered}


def windowed(x, window=300):
    return x * (torch.arange(len(x), device=x.device) <= window)[:, None]


def test_sizes_pass_an_integer_option():
    op = Op.from_reference("window", windowed, ROWS, {"window": [300]}, sizes={"cols": [8]}, differentiable=[])
    run = fkverify.check(op, lambda x, window=300: windowed(x, window - 1), profile="quick", dtypes="bf16")
    assert run.findings and all(finding.case.tensors["x"].shape[0] > 300 for finding in run.findings)


def test_an_option_that_no_listed_size_passes_is_not_covered():
    op = Op.from_reference("window", windowed, ROWS, {"window": [300]}, sizes={"rows": [64], "cols": [8]})
    assert "sizes past window = 300" in op.cases.untried


@pytest.mark.parametrize("asked", ["fp16", None], ids=["asked for", "forced by refusals"])
def test_quick_in_one_dtype_has_every_value_of_every_axis(asked):
    def target(x):
        assert x.dtype == torch.float16
        shapes.add(x.shape)
        return x * 2

    op, shapes = Op.from_reference("double", lambda x: x * 2, ROWS, differentiable=[]), set()
    fkverify.check(op, target, profile="quick", dtypes=asked).assert_ok()
    assert {rows for rows, _ in shapes} >= set(op.cases.axes["rows"].values)
    assert {cols for _, cols in shapes} >= set(op.cases.axes["cols"].values)


def stateful(shared):
    """`shared` names what two calls have in common."""
    common = {}

    def place(name, own):
        return common if name == shared else own

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            ctx.own = {}
            place("input", ctx.own)["x"], place("option", ctx.own)["factor"] = x.clone(), factor
            out = place("output", ctx.own).setdefault(("out", x.shape), torch.zeros_like(x))
            return out.copy_(x * x * factor).detach()

        @staticmethod
        def backward(ctx, upstream):
            x, factor = place("input", ctx.own)["x"], place("option", ctx.own)["factor"]
            gradient = place("gradient", ctx.own).setdefault(("d_x", x.shape), torch.zeros_like(x))
            return gradient.copy_(2 * factor * x * upstream).detach(), None

    return lambda x, factor=2.0: Scale.apply(x, factor)


@pytest.mark.parametrize(
    ("shared", "output"), [("input", "d_x"), ("option", "d_x"), ("output", "out"), ("gradient", "d_x")]
)
def test_what_two_calls_share_is_found_and_replays(shared, output, tmp_path):
    run = fkverify.check(SCALE, stateful(shared), **FIRST_CASE, json=tmp_path / "run.json")
    assert [(finding.kind, finding.output) for finding in run.findings] == [("interleaved", output)]
    assert fkverify.replay(tmp_path / "run.json", target=stateful(shared)).findings[0].kind == "interleaved"
    assert fkverify.replay(tmp_path / "run.json", target=stateful(None)).ok


def test_a_case_keeps_its_digest_of_format_1():
    case = cases(ops.load("swiglu"), "quick")[0]
    assert case.digest() == 44617840640383 != replace(case, between=case).digest()


@triton.autotune([triton.Config({"BLOCK": 256}), triton.Config({"BLOCK": 512})], key=[])
@triton.jit
def _square(x, out, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, at < count)
    tl.store(out + at, value * value * 2, at < count)


def test_autotune_configurations_that_did_not_run_are_listed():
    def target(x):
        out = torch.empty_like(x)
        _square[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel())
        return out

    run = fkverify.check(SCALE, target, **FIRST_CASE)
    reason = next(gap.reason for gap in run.not_covered if gap.what == "autotune configurations of _square")
    assert run.ok and reason.startswith("1 of 2") and "no Triton kernel" not in text.verdict(run)


def test_the_verdict_says_that_a_compiled_target_ran_no_triton_kernel():
    run = fkverify.check(SCALE, torch.compile(lambda x: x * x * 2, backend="eager"), **FIRST_CASE)
    torch.compiler.reset()
    assert run.ok and "ran no GPU kernel" in text.verdict(run) and "torch.compile" in run.not_covered[-1].reason
