"""Only a deliberate refusal is "not covered", and enough must be left."""

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Op
from fkverify.emulation.triton.machine import Machine

FEW_SIZES = {"rows": [3], "cols": [65, 1025]}
DOUBLE = Op.from_reference(
    "double", lambda x, factor=2: x * factor, {"x": "rows cols"}, {"factor": [2, -1]}, sizes=FEW_SIZES
)
FORWARD = Op.from_reference("double", lambda x: x * 2, {"x": "rows cols"}, differentiable=[])
NARROW_OR_WIDE = Op.from_reference("double", lambda x: x * 2, {"x": "rows cols"}, sizes=FEW_SIZES, differentiable=[])


def check(target, op=FORWARD, **options):
    return fkverify.check(op, target, **{"profile": "quick", "dtypes": "bf16", "device": "cpu", **options})


def gaps(run):
    return {gap.what: gap.reason for gap in run.not_covered}


def kinds(run):
    return {finding.kind for finding in run.findings}


@triton.jit(debug=True)
def _double(x, out, count, stored, ASSERTED: tl.constexpr, LIMIT: tl.constexpr):
    tl.static_assert(LIMIT, "too wide")
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.device_assert(count <= ASSERTED, "too many")
    tl.store(out + at, tl.load(x + at, at < count) * 2, at < stored)


def double(x, stray=0, asserted=2**30, static=True, depth=1):
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    grid = (triton.cdiv(x.numel(), 1024), depth)
    _double[grid](x.contiguous(), out, x.numel(), x.numel() + stray, asserted, static, sanitize_overflow=False)
    return out


def only(takes):
    def target(x):
        assert takes(*x.shape), "not this size"
        seen.append(x.shape)
        return x * 2

    seen = target.seen = []
    return target


@pytest.mark.parametrize(
    "takes",
    [
        lambda rows, cols: cols % 8 == 0,
        lambda rows, cols: cols <= 128,
        lambda rows, cols: cols in (768, 1536),
        lambda rows, cols: rows % 128 == 0,  # none of the listed sizes
        lambda rows, cols: rows % 16 == 0 and cols % 64 == 0,
    ],
)
def test_a_refused_size_is_counted_and_other_sizes_are_drawn(takes):
    run = check(target := only(takes))
    assert run.ok and run.checks[0].refused and "not this size" in gaps(run)["some sizes"]
    assert len(set(target.seen)) >= 4 and run.rows[0].sampled >= 1024


@pytest.mark.parametrize("takes", [lambda rows, cols: (rows, cols) == (7, 65), lambda rows, cols: rows * cols < 500])
def test_too_little_left_is_no_pass(takes):
    run = check(only(takes))
    assert run.exit_code == 2 and "most cases could not be checked" in run.why_unverified()


def test_a_fault_is_found_in_the_sizes_that_are_taken():
    def wrong_when_wide(x):
        assert x.shape[1] % 8 == 0
        return x * (2 if x.shape[1] < 1024 else 3)

    assert "budget" in kinds(run := check(wrong_when_wide)) and "crash" not in kinds(run)


def test_a_static_assertion_is_a_refusal():
    run = check(lambda x: double(x, static=x.shape[1] <= 1024))
    assert run.ok and "some sizes" in gaps(run)


def test_a_refused_option_is_not_covered():
    def target(x, factor=2):
        if factor != 2:
            raise fkverify.Unsupported("only 2")
        return x * 2

    run = check(target, DOUBLE)
    assert run.ok and "only 2" in gaps(run)["factor -1"]


def test_refusing_values_is_a_crash():
    def target(x):
        assert not x.numel() or x.abs().max() < 100
        return x * 2

    assert kinds(check(target, NARROW_OR_WIDE)) == {"crash"}


@triton.jit
def _whole_row(WIDTH: tl.constexpr):
    tl.arange(0, WIDTH)


def wrapped(x):
    try:
        _whole_row[(1,)](x.shape[1])
    except Exception as error:
        raise RuntimeError("the launch failed") from error
    return x * 2


def checks_itself(x):
    out = double(x)
    out[:, 1024:] = 0
    assert torch.equal(out, x * 2)
    return out


def passed_on(x):
    try:
        return double(x, depth=1 if x.shape[1] < 1024 else 70000)
    except RuntimeError as error:
        raise NotImplementedError("too wide") from error


@pytest.mark.parametrize(
    "target",
    [
        lambda x: double(x, asserted=2**30 if x.is_contiguous() else 0),
        lambda x: double(x, asserted=2**30 if x.dtype == torch.float32 else 0),
        lambda x: double(x, depth=1 if x.shape[1] < 1024 else 70000),
        passed_on,
        wrapped,
        checks_itself,
    ],
    ids=[
        "assertion on a layout",
        "assertion on a dtype",
        "grid",
        "grid, passed on",
        "a compile error, wrapped",
        "a test of its own result",
    ],
)
def test_a_fault_of_the_launch_is_no_refusal(target):
    run = check(target, NARROW_OR_WIDE)
    assert kinds(run) == {"crash"} and not run.checks[0].refused


@pytest.mark.parametrize(("fault", "kind"), [({"stray": 1}, "out-of-bounds"), ({"asserted": 0}, "crash")])
def test_a_swallowed_fault_is_a_finding(fault, kind):
    def falls_back(x):
        try:
            return double(x, **fault)
        except Exception:
            return x * 2

    assert kinds(check(falls_back, shard=(0, 99))) == {kind}


def test_the_emulators_own_error_is_neither_a_crash_nor_a_refusal_nor_swallowed(monkeypatch):
    def broken(*arguments):
        raise ValueError("a bug of ours")

    def falls_back(x):
        try:
            return double(x)
        except Exception:
            return x * 2

    with fkverify.emulate():  # its probe must see the real machine
        monkeypatch.setattr(Machine, "launch", broken)
    for target in (lambda x: double(x), falls_back):
        run = check(target, shard=(0, 99))
        assert run.exit_code == 2 and "emulation failed on the kernel _double" in run.why_unverified()


@pytest.mark.parametrize(
    "step", [torch.linalg.qr, lambda x: torch.nn.functional.layer_norm(x, x.shape[1:], x[0].half())]
)
def test_an_error_of_pytorchs_cpu_back_end_is_no_crash(step):
    def target(x):
        step(x)
        return x * 2

    run = check(target, shard=(0, 99))
    assert run.exit_code == 2 and "PyTorch needs a GPU" in run.why_unverified()


def test_a_skip_in_the_target_is_a_finding():
    assert kinds(check(lambda x: pytest.skip("no"), shard=(0, 99))) == {"crash"}
