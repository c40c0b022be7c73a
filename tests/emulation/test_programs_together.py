"""Programs that wait for each other, and pointers that are read from memory."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.emulation.core import launches
from fkverify.errors import EmulationUnsupported, OutOfBounds


@triton.jit
def _relay(flags, order, turn, STEP: tl.constexpr):
    """Each program waits for its neighbour, `STEP` further on."""
    program = tl.program_id(0)
    while tl.atomic_cas(flags + 1 + program + STEP, 1, 1) == 0:
        pass
    tl.store(order + program, tl.atomic_add(turn, 1))
    tl.atomic_xchg(flags + 1 + program, 1)


def relay(step, programs=5):
    flags, order = torch.tensor([1, *[0] * programs, 1], dtype=torch.int32), torch.empty(programs, dtype=torch.int32)
    _relay[(programs,)](flags, order, torch.zeros(1, dtype=torch.int32), step)
    return order.tolist()


def test_a_program_may_wait_for_an_earlier_or_a_later_one(emulated):
    assert (relay(-1), relay(1)) == ([0, 1, 2, 3, 4], [4, 3, 2, 1, 0])


@pytest.mark.parametrize(("step", "programs"), [(0, 5), (0, 1000), (1, 1000)])
def test_a_wait_that_cannot_be_served_is_named(emulated, step, programs):
    with pytest.raises(EmulationUnsupported, match=r"wait.*test_programs_together.py:\d+"):
        relay(step, programs)


@triton.jit
def _sum_of_each(table, out, COUNT: tl.constexpr):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(out + tl.program_id(0), tl.sum(tl.load(source + tl.arange(0, COUNT))))


def test_a_table_of_pointers_is_followed_and_checked(emulated):
    tensors, out = [torch.ones(8), torch.arange(6.0)[2:]], torch.empty(2)
    table = torch.tensor([tensor.data_ptr() for tensor in tensors])
    _sum_of_each[(2,)](table, out, 4)
    assert out.tolist() == [4, 14]
    with pytest.raises(OutOfBounds, match="a tensor in a table of pointers"):
        _sum_of_each[(2,)](table, out, 8)


@triton.jit
def _one_branch_of_two(out, count):
    if tl.program_id(0) < count:
        tl.store(out, 1.0)
    else:
        tl.store(out + 1, 2.0)


def test_a_launch_lists_the_lines_that_ran():
    memories = []
    with fkverify.emulate(), launches.observed(lambda kernel, memory: memories.append(memory)):
        for count in (9, 2):
            _one_branch_of_two[(3,)](torch.zeros(2), count)
    first, second = ({linecache.getline(*line).strip() for line in memory.lines_run} for memory in memories)
    assert "tl.store(out, 1.0)" in first and "tl.store(out + 1, 2.0)" in second - first
