"""Finds offsets that are multiplied out in 32 bits, and so wrap in a tensor of more than 2**31 elements.

Generated cases reach such offsets through large strides. They cannot for a contiguous result, which this reads off the
kernel's IR instead.
"""

from __future__ import annotations

from dataclasses import dataclass

from fkverify.emulation.ir.dataflow import Frames
from fkverify.emulation.ir.ttir import Module, Operation, entry, walk

_BOUNDING = ("arith.remsi", "arith.remui", "arith.andi", "arith.minsi", "arith.minui")


@dataclass(frozen=True)
class _Value:
    argument: bool = False  # it is, or follows from, a size or a stride of the launch
    index: bool = False  # it grows with the grid, or was loaded
    quotient_of: str = ""  # the divisor, if multiplying by that only rounds down
    divides_argument: bool = False  # then that product is a size again
    wraps_at: tuple[int, ...] = ()  # the operations that may have overflowed on the way


def _value(op: Operation, operands: list[_Value], number: int) -> _Value:
    wraps = tuple(dict.fromkeys(at for each in operands for at in each.wraps_at))
    if op.name in ("tt.get_program_id", "tt.load"):
        return _Value(index=True)
    if op.name in _BOUNDING and not all(each.index for each in operands):
        return _Value(wraps_at=wraps)
    if op.name == "arith.muli" and op.types[-1].element == "i32":
        a, b = operands
        rounds = op.operands[1] == a.quotient_of or op.operands[0] == b.quotient_of
        if rounds and (a.divides_argument or b.divides_argument):
            return _Value(argument=True, index=a.index or b.index, wraps_at=wraps)
        wraps += (number,) * (not rounds and (a.index or b.index or a.argument or b.argument))
    divides = op.name in ("arith.divsi", "arith.divui")
    return _Value(
        argument=not divides and any(each.argument for each in operands),  # a count of tiles times their size fits
        index=any(each.index for each in operands),
        quotient_of=op.operands[1] if divides else "",
        divides_argument=divides and operands[0].argument,
        wraps_at=wraps,
    )


def narrow_offsets(module: Module) -> list[Frames]:
    """The 32-bit products of an index or a stride that end up in an address."""
    body = module.functions[module.kernel]
    operations, found = list(walk(body)), dict[int, None]()
    values = dict.fromkeys(entry(body).parameters, _Value(argument=True))
    for number, op in enumerate(operations):
        operands = [values.get(name, _Value()) for name in op.operands]
        if op.name == "tt.addptr":
            found |= dict.fromkeys(operands[1].wraps_at)
        # Names are reused in sibling regions. What a loop or a reduction yields is taken as bounded.
        values |= dict.fromkeys(op.bound, _Value())
        if op.name == "scf.for":  # a persistent program counts its tiles from its own number
            values[op.bound[0]] = _Value(index=operands[0].index)
        values |= dict.fromkeys(op.results, _Value() if op.regions else _value(op, operands, number))
    return [module.source_lines(operations[number]) for number in found]
