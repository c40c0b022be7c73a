"""Reductions and scans, in the order in which a GPU's threads combine the elements.

That order follows from the tensor's layout. The functions here take arrays of the shape (programs, axis, the rest).
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.triton.lowering import Layout

Values = list[Array]
Combine = Callable[[Values, Values], Values]


def default_layout(length: int) -> Layout:
    """A layout for operations whose order does not matter. Halving from the top is the quickest."""
    return Layout(registers=(), lanes=tuple(range(length.bit_length() - 1)), warps=(), folds_in_turn=False)


def _halves(values: Values, bit: int) -> tuple[Values, Values]:
    """The elements whose index has that bit clear, and set."""
    parts = [x.reshape(len(x), -1, 2, x.shape[2] << bit) for x in values]
    return [x[:, :, 0] for x in parts], [x[:, :, 1] for x in parts]


def _by_register(values: Values, registers: tuple[int, ...]) -> Values:
    """The values, with a new first axis that counts a thread's registers."""
    programs, length, rest = values[0].shape
    bits = length.bit_length() - 1
    axes = [bits - bit for bit in reversed(registers)]  # of an array that has one for each bit, the top one first
    split = (np.moveaxis(x.reshape(programs, *(2,) * bits, rest), axes, range(len(axes))) for x in values)
    return [x.reshape(1 << len(axes), programs, -1, rest) for x in split]


def reduce(
    values: Values, layout: Layout, combine: Combine, factors: Values, fused: Callable[[Values, Values], Values]
) -> Values:
    """A thread combines its own elements. Then lanes exchange them, the furthest first, and then warps.

    If a sum is of the products of `factors`, its first additions are `fused(the left one's factors, the right one)`.
    """
    programs, length, rest = values[0].shape
    remaining, order = list(range(length.bit_length() - 1)), [*layout.lanes[::-1], *layout.warps[::-1]]
    if layout.folds_in_turn and layout.registers:
        values, factors = _by_register(values, layout.registers), factors and _by_register(factors, layout.registers)
        first, second = ([x[at] for x in values] for at in (0, 1))
        total = fused([x[0] for x in factors], second) if factors else combine(first, second)
        for at in range(2, len(values[0])):
            total = fused([x[at] for x in factors], total) if factors else combine(total, [x[at] for x in values])
        values, factors, remaining = total, [], sorted(order)
    else:
        order = [*layout.registers, *order]
    for bit in order:
        place = remaining.index(bit)
        remaining.remove(bit)
        left, right = _halves(values, place)
        total = fused(_halves(factors, place)[0], right) if factors else combine(left, right)
        values, factors = [x.reshape(programs, -1, rest) for x in total], []
    return values


def _carry(values: Values, into: tuple[slice | int, ...], earlier: Values, combine: Combine) -> None:
    """Combines `earlier` into a part of `values`."""
    later = [x[into] for x in values]
    if later[0].size:
        for x, new in zip(later, combine([np.broadcast_to(x, later[0].shape) for x in earlier], later), strict=True):
            x[...] = new


def scan(values: Values, layout: Layout, combine: Combine) -> Values:
    """A scan in a GPU's order.

    Each thread scans its run of neighbours. A warp scans the runs' totals, reaching twice as far in each round.

    The warps' totals are then added up in turn, and each element takes in all that came before its run.
    """
    programs, length, rest = values[0].shape
    run = 1 << next(bit for bit in range(length.bit_length()) if bit not in layout.registers)
    lanes, whole = 1 << len(layout.lanes), slice(None)
    # By warp, lane and place in the run.
    values = [np.moveaxis(x.reshape(programs, -1, lanes, run, rest), 0, 3).copy() for x in values]
    for at in range(1, run):
        _carry(values, (whole, whole, at), [x[:, :, at - 1] for x in values], combine)
    ends = [x[:, :, -1] for x in values]
    for reach in (1 << bit for bit in range(len(layout.lanes))):
        _carry(ends, (whole, slice(reach, None)), [x[:, :-reach].copy() for x in ends], combine)
    totals = [x[:, -1].copy() for x in ends]
    for warp in range(1, len(totals[0])):
        _carry(totals, (warp,), [x[warp - 1] for x in totals], combine)
    _carry(ends, (slice(1, None),), [x[:-1, None] for x in totals], combine)
    runs = [x.reshape(-1, run, programs, rest) for x in values]
    _carry(runs, (slice(1, None), slice(-1)), [x[:-1, -1:] for x in runs], combine)
    return [np.moveaxis(x.reshape(length, programs, rest), 0, 1) for x in runs]
