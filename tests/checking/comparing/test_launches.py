"""Faults that show only in some orders of a launch's programs, or only while it is autotuned."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

from fkverify import Contract


@triton.jit
def _add_the_next_row(x, out, WIDTH: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
    tl.store(out + at, tl.load(x + at) + tl.load(x + at + WIDTH, row + 1 < tl.num_programs(0), 0.0))


@pytest.mark.parametrize(
    ("in_place", "arch", "words"),
    [(False, "sm_90", ""), (True, "sm_90", "nothing orders the two blocks"), (True, "gfx942", "programs may race")],
)
def test_a_race_between_programs(quick, in_place, arch, words):
    """AMD has no PTX, so there it shows only as two orders of the programs that differ."""

    def kernel(x):
        x = x.clone(memory_format=torch.contiguous_format)
        _add_the_next_row[(len(x),)](x, out := x if in_place else torch.empty_like(x), 16)
        return out

    run = quick(
        kernel,
        lambda x: x + F.pad(x[1:], (0, 0, 0, 1)),
        (torch.randn(20, 16),),
        contract=Contract(other_sizes=False),
        arch=arch,
    )
    assert run.exit_code == in_place
    assert [words in found.message and not found.lines for found in run.findings] == [True] * in_place


@triton.jit
def _accumulate(x, out, BLOCK: tl.constexpr):
    tl.atomic_add(out + tl.arange(0, 16), tl.load(x + tl.program_id(0) * 16 + tl.arange(0, 16)))


@pytest.mark.parametrize("undoing", [{}, {"reset_to_zero": ["out"]}, {"restore_value": ["out"]}], ids=str)
def test_an_autotuner_must_undo_its_trials(quick, undoing):
    tuned = triton.autotune([triton.Config({"BLOCK": size}) for size in (1, 2)], key=[], **undoing)(_accumulate)

    def kernel(x):
        tuned[(len(x),)](x.contiguous(), out := x.new_zeros(16))
        return out

    contract = Contract(deterministic=False, other_sizes=False)
    run = quick(kernel, lambda x: x.sum(0), (torch.randn(4, 16),), contract=contract, device="cpu")
    assert run.ok == bool(undoing)
    assert ["reset_to_zero" in found.message for found in run.findings] == [True] * (not undoing)
