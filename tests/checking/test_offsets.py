"""Offsets that wrap in 32 bits are found with their line and size, and no vast tensor takes memory."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Contract, ops, targets
from fkverify.checking import offsets
from fkverify.checking.judge import Judge
from fkverify.declaring.comparing import subjects
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.generating.space import Space
from fkverify.records import budgets, profiles
from fkverify.records.cases import Case
from fkverify.records.runs import Run
from fkverify.running import devices


@triton.jit
def _double_rows(x, out, slots, n, WIDE: tl.constexpr, GATHERS: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    source = tl.load(slots + row) if GATHERS else tl.program_id(0)
    if WIDE:
        source = source.to(tl.int64)
    values = tl.load(x + source * n + columns, columns < n)
    tl.store(out + row * n + columns, 2 * values, columns < n)


def doubled(x, slots=None, wide=False):
    x, n = x.contiguous(), x.shape[1]
    out = x.new_empty(len(x if slots is None else slots), n)
    _double_rows[(len(out),)](x, out, slots, n, wide, slots is not None, triton.next_power_of_2(n))
    return out


def twice(x, slots=None):
    return 2 * (x if slots is None else x[slots.long()])


def checked(kernel, example=None, huge=None, sizes=None):
    torch.manual_seed(0)
    run, device = Run(), devices.load("cpu")
    with device.active():
        subject = subjects.of(kernel, twice, example or (torch.randn(8, 100),), None, sizes, __name__)
        declaration = Declaration(subject, Contract(), 0)
        judge = Judge(declaration.op, declaration.target, budgets.load("measured"), device, Contract(huge=huge))
        offsets.check(judge, declaration, Case(declaration.op.name, "fp32", {}, {}), run)
    return run


def is_quiet(run):
    return not (run.findings or run.warnings or run.not_covered)


def test_by_default_a_wrap_is_a_warning_with_its_line_and_size():
    run = checked(lambda x: doubled(x))
    (warning,) = run.warnings
    assert not run.findings and "[33554432, 100]" in warning.message and "huge=False" in warning.message
    assert "source * n" in warning.lines[0].text and f"test_offsets.py:{warning.lines[0].line}" in warning.message


def test_a_comparison_makes_the_check():
    contract = Contract(huge=True, strided=False, empty=False, other_sizes=False, keep=["x"])
    arguments = twice, lambda rows: (torch.randn(rows, 100),)
    run = fkverify.compare(lambda x: doubled(x), *arguments, sizes={"rows": [8]}, contract=contract, profile="quick")
    assert [finding.kind for finding in run.findings] == ["overflow"] and "source * n" in str(run)
    assert [finding.kind for finding in fkverify.replay(run).findings] == ["overflow"]


@pytest.mark.parametrize("is_wide", [False, True])
def test_so_does_the_check_of_a_declared_op(is_wide):
    op, run = ops.load("swiglu"), Run()
    target = targets.load(op, lambda gate, up: doubled(gate.flatten(0, -2), wide=is_wide))
    space = Space(op, target.options, "bf16", profiles.load("quick"), 0)
    with (device := devices.load("cpu")).active():
        offsets.check(Judge(op, target, budgets.load("strict"), device), None, space.case(space.usual()), run)
    assert len(run.warnings) == (not is_wide) and not run.not_covered


def test_the_contract_makes_it_a_finding_or_leaves_it_out():
    assert [finding.kind for finding in checked(lambda x: doubled(x), huge=True).findings] == ["overflow"]
    run = checked(lambda x: doubled(x), huge=False)
    assert not run.warnings and "huge=False" in run.not_covered[0].reason


@pytest.mark.parametrize(("rows", "is_reached"), [(16384, False), (16385, True)])
def test_it_is_a_finding_if_the_sizes_reach_it(rows, is_reached):
    run = checked(lambda x: doubled(x), lambda m, n: (torch.randn(m, n),), sizes={"m": [4, rows], "n": [9, 131072]})
    assert (len(run.findings), len(run.warnings)) == (is_reached, not is_reached)


def test_a_host_that_picks_64_bits_for_vast_tensors_is_right():
    assert is_quiet(checked(lambda x: doubled(x, wide=x.numel() >= 2**31), huge=True))
    assert checked(lambda x: doubled(x, wide=x.numel() >= 2**33), huge=True).findings


def test_a_host_that_refuses_them_has_declined():
    def kernel(x):
        assert x.numel() < 2**31, "too large"
        return doubled(x)

    run = checked(kernel, huge=True)
    (gap,) = run.not_covered
    assert not run.findings and not gap.blocking and "too large" in gap.reason


def cache_and_slots(lines=50, tokens=5):
    return torch.randn(lines, 64), torch.randint(lines, (tokens,), dtype=torch.int32)


@pytest.mark.parametrize("is_plain", [True, False])
def test_through_an_index_that_was_loaded(is_plain):
    given = {"example": cache_and_slots()} if is_plain else {"example": cache_and_slots, "sizes": {"lines": [9, 50]}}
    assert checked(lambda x, slots: doubled(x, slots), huge=True, **given).findings
    assert is_quiet(checked(lambda x, slots: doubled(x, slots, wide=True), huge=True, **given))


class _WrapsBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x, wide=True)

    @staticmethod
    def backward(ctx, gradient):
        return doubled(gradient * 1.0)


def test_in_a_backward_pass():
    assert checked(lambda x: _WrapsBackward.apply(x.float() + 0), (torch.randn(8, 100, requires_grad=True),)).warnings


def test_the_target_keeps_nothing_of_it():
    seen = []
    checked(lambda x: seen.append(len(x)) or doubled(x))
    assert not seen


def test_inputs_that_must_take_memory_are_not_covered_and_block_a_promise(monkeypatch):
    monkeypatch.setattr("fkverify.running.forking._MOST_BYTES", 200 << 20)

    def inputs(rows):
        return (torch.from_numpy(np.ones((rows, 100), np.float32)),)

    (gap,) = checked(lambda x: doubled(x), inputs, huge=True, sizes={"rows": [8]}).not_covered
    assert gap.blocking and "memory" in gap.reason.lower()


def test_sizes_that_reach_it_and_cannot_be_searched_block_a_pass():
    def in_chunks(x):
        return torch.cat([doubled(x[at : at + 8], wide=True) for at in range(0, len(x), 8)])

    run = checked(in_chunks, lambda m, n: (torch.randn(m, n),), sizes={"m": [4, 16385], "n": [9, 131072]})
    (gap,) = run.not_covered
    assert gap.blocking and "over 100 launches" in gap.reason
