"""Matrices: the moves of `ldmatrix` and its kin, and products on the tile emulator's model of a tensor core."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from fkverify.emulation.arithmetic.compiled import products
from fkverify.emulation.ptx.engine.pointers import (
    compiled,
    doubles_on_the_stack,
    f32,
    f64,
    i32,
    inlined,
    plan_at,
    shaped,
    tags_of,
    u8,
    u16,
    u32,
    word_of,
)
from fkverify.emulation.ptx.engine.state import LANES, WORD, MachineState, MatrixPlan, StepRecord, Warp

_ROWS, _COLUMNS = 16, 8
_MOST = 32 * _ROWS  # elements of an operand
_TF32 = 0xFFFF_E000
_SMALLEST_NORMAL, _OVERFLOW = 2.0**-126, 2.0**128


@inlined
def _address(start: int, words: int, offset: int) -> int:
    """`words` are those of an `mma`'s step, or 0."""
    return start + (i32(words)[offset >> 7] + (offset & WORD - 1) if words else offset)


@numba.njit(inline="always")
def _decode(plan: MatrixPlan, places: tuple[int, int, int], count: int, table: int, into: tuple[Any, Any]) -> None:
    """`places` are the operand's start, its step's words and its offsets. It goes `into` values and binades."""
    start, words, offsets = places
    values, binades = into
    if not table:
        for at in range(count):
            values[at] = np.uint32(u32(_address(start, words, i32(offsets)[at]))[0] & _TF32).view(np.float32)
            binades[at] = products.binade_of(values[at], _SMALLEST_NORMAL)
        return
    is_wide = plan.bits == 16
    for at in range(count):
        address = _address(start, words, i32(offsets)[at])
        pattern = u16(address)[0] if is_wide else u8(address)[0]
        values[at], binades[at] = f32(table)[2 * pattern], f32(table)[2 * pattern + 1]


@numba.njit(inline="always")
def _multiply(plan: MatrixPlan, shape: tuple[int, int], starts: tuple[int, int, int], words: int, room: Any) -> None:
    """`room` has arrays for each operand's values and binades, the totals, and three more rows of them."""
    rows, columns = shape
    left, left_binades, right, right_binades, totals, work = room
    depth, addend, result = plan.depth, plan.addend, plan.result
    _decode(plan, (starts[0], words, plan.left), rows * depth, plan.left_values, (left, left_binades))
    _decode(plan, (starts[1], words, plan.right), depth * columns, plan.right_values, (right, right_binades))
    for at in range(rows * depth if plan.sign < 0 else 0):
        left[at] = -left[at]
    for at in range(rows * columns):
        totals[at] = f32(_address(starts[2], words, i32(addend)[at]))[0] if addend else 0.0
    for start in range(0, depth, plan.products):
        products.truncating_step(
            (shaped(left, (rows, depth)), shaped(left_binades, (rows, depth))),
            (shaped(right, (depth, columns)), shaped(right_binades, (depth, columns))),
            shaped(totals, (rows, columns)),
            range(start, start + plan.products, 1),
            (plan.last_bit, plan.least_binade),
            (plan.result_bit, _SMALLEST_NORMAL, _OVERFLOW),
            False,
            shaped(work, (3, columns)),
        )
    for at in range(rows * columns):
        bits = 0x7FFF_FFFF if np.isnan(totals[at]) else np.float32(totals[at]).view(np.uint32)
        u32(_address(starts[2], words, i32(result)[at]))[0] = bits


@compiled
def multiply(m: MachineState, w: Warp, step: StepRecord) -> None:
    """`mma` of shape 16 x 8, transposed so that the longer side is the inner loop's."""
    left, left_binades = doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    right, right_binades = doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    room = left, left_binades, right, right_binades, doubles_on_the_stack(_MOST), doubles_on_the_stack(_MOST)
    _multiply(plan_at(step.number), (_COLUMNS, _ROWS), (w.registers, w.registers, w.registers), step.words, room)


@compiled
def multiply_for_a_unit(plan: MatrixPlan, address: int) -> None:
    of_left, of_right = 8 * plan.rows * plan.depth, 8 * plan.depth * plan.columns
    right = address + 2 * of_left
    work = right + 2 * of_right
    totals = work + 3 * 8 * plan.columns
    room = f64(address), f64(address + of_left), f64(right), f64(right + of_right), f64(totals), f64(work)
    _multiply(plan, (plan.rows, plan.columns), (plan.left_start, plan.right_start, plan.result_start), 0, room)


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
