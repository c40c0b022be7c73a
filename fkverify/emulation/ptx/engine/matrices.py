"""A warp's matrices: the moves of `ldmatrix` and its kin, and `mma` on the tile emulator's model of a tensor core."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from fkverify.emulation.arithmetic.compiled import products
from fkverify.emulation.ptx.engine.pointers import (
    compiled,
    doubles_on_the_stack,
    f32,
    i32,
    plan_at,
    shaped,
    tags_of,
    u8,
    u16,
    u32,
    word_of,
)
from fkverify.emulation.ptx.engine.state import LANES, WORD, MachineState, StepRecord, Warp

_ROWS, _COLUMNS = 16, 8
_MOST = 32 * _ROWS  # elements of an operand
_TF32 = 0xFFFF_E000
_SMALLEST_NORMAL, _OVERFLOW = 2.0**-126, 2.0**128


@numba.njit(inline="always")
def _decode(w: Warp, step: StepRecord, places: int, count: int, table: int, values: Any, binades: Any) -> None:
    """`places` has the elements' of an operand, in the order of `values`."""
    mask = (1 << plan_at(step.number).bits) - 1
    for at in range(count):
        place = i32(places)[at]
        pattern = u32(word_of(w, step, place >> 16))[place >> 8 & 0xFF] >> (place & 0xFF) & mask
        if table:
            values[at], binades[at] = f32(table)[2 * pattern], f32(table)[2 * pattern + 1]
        else:
            values[at] = np.uint32(pattern & _TF32).view(np.float32)
            binades[at] = products.binade_of(values[at], _SMALLEST_NORMAL)


@compiled
def multiply(m: MachineState, w: Warp, step: StepRecord) -> None:
    """Of shape 16 x 8, into fp32. Its words are those of D, A, B and C."""
    plan, totals, work = plan_at(step.number), doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    a, a_binades = doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    b, b_binades = doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    depth, places = plan.depth, i32(plan.c)
    _decode(w, step, plan.a, depth * _ROWS, plan.a_values, a, a_binades)
    _decode(w, step, plan.b, _COLUMNS * depth, plan.b_values, b, b_binades)
    for at in range(_COLUMNS * _ROWS):
        totals[at] = f32(word_of(w, step, step.count - 4 + (places[at] >> 16)))[places[at] >> 8 & 0xFF]
    for start in range(0, depth, plan.products):
        products.truncating_step(
            (shaped(b, (_COLUMNS, depth)), shaped(b_binades, (_COLUMNS, depth))),
            (shaped(a, (depth, _ROWS)), shaped(a_binades, (depth, _ROWS))),
            shaped(totals, (_COLUMNS, _ROWS)),
            range(start, start + plan.products, 1),
            (plan.last_bit, plan.least_binade),
            (plan.result_bit, _SMALLEST_NORMAL, _OVERFLOW),
            False,
            shaped(work, (3, _ROWS)),
        )
    for at in range(_COLUMNS * _ROWS):
        bits = 0x7FFF_FFFF if np.isnan(totals[at]) else np.float32(totals[at]).view(np.uint32)
        u32(word_of(w, step, places[at] >> 16))[places[at] >> 8 & 0xFF] = bits


@compiled
def rearrange(m: MachineState, w: Warp, step: StepRecord) -> None:
    """Fills the step's first `count` words in pieces of `size` bytes.

    Its table says where each comes from: 128 times the number of one of its words, plus an offset in that.
    """
    size, table = step.size, i32(step.number)
    for number in range(step.count):
        goal, first = word_of(w, step, number), number * (WORD // size)
        for at in range(WORD // size):
            source = word_of(w, step, table[first + at] >> 7) + (table[first + at] & WORD - 1)
            if size == 4:
                u32(goal)[at] = u32(source)[0]
            elif size == 2:
                u16(goal)[at] = u16(source)[0]
            else:
                u8(goal)[at] = u8(source)[0]
        for at in range(WORD * m.has_tags):
            place = table[first + at // size] + at % size
            tag = u32(tags_of(w, step, place >> 7))[LANES * (place & 3) + (place >> 2 & LANES - 1)]
            u32(tags_of(w, step, number))[LANES * (at & 3) + (at >> 2)] = tag
