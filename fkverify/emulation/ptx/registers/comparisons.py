"""Comparisons and selections. The manual's sections 9.7.6 and 9.7.7."""

from __future__ import annotations

import operator
from collections.abc import Callable

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.opcodes import Opcode, bits_of, element_of, is_float, is_pair
from fkverify.emulation.ptx.registers.encoding import flushed
from fkverify.emulation.ptx.registers.integers import LOGIC, untyped
from fkverify.emulation.ptx.registers.lanes import Lanes, where
from fkverify.emulation.ptx.registers.semantics import Semantics

_RELATIONS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    **{name: getattr(operator, name) for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b) if a.is_float else a != b,
    "lo": operator.lt,
    "ls": operator.le,
    "hi": operator.gt,
    "hs": operator.ge,
    # These are true of a NaN.
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": operator.ne,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "nan": lambda a, b: a.is_nan() | b.is_nan(),
    "num": lambda a, b: ~(a.is_nan() | b.is_nan()),
}


def _comparison(op: Opcode) -> Callable[..., tuple[Lanes, Lanes]]:
    """A function that gives the relation's truth and its opposite, each joined to any third predicate."""
    op.require(relation := op.which(*_RELATIONS))
    join, flushes = LOGIC.get(op.which(*LOGIC)), op.has("ftz")

    def compare(a: Lanes, b: Lanes, *other: Lanes) -> tuple[Lanes, Lanes]:
        holds = _RELATIONS[relation](*(flushed(x, element_of(op.type)) if flushes else x for x in (a, b)))
        return (join(holds, *other), join(~holds, *other)) if join else (holds, ~holds)

    return compare


@table.computes("setp")
def _set_predicate(op: Opcode) -> Semantics:
    """`setp`. Of a pair, the two predicates are those of its halves."""
    compare, operands = _comparison(op), (op.type, op.type, "pred")
    if is_pair(op.type):
        return Semantics(first := lambda *args: compare(*args)[0], ("pred",), operands, exact=first)
    return Semantics(compare, ("pred", "pred"), operands, exact=compare if is_float(op.type) else None)


@table.computes("set")
def _set(op: Opcode) -> Semantics:
    """Truth is 1.0 in a float, and all ones in an integer or in each half of one."""
    compare, result = _comparison(op), op.types[0]
    if is_pair(op.type) and not is_float(result):
        result = "b16x2"

    def as_number(*args: Lanes) -> Lanes:
        holds = compare(*args)[0]
        return holds.to_float("float") if is_float(result) else holds.signed().resized(bits_of(element_of(result)))

    return Semantics(as_number, (result,), (op.type, op.type, "pred"), exact=as_number if is_float(op.type) else None)


@table.computes("selp")
def _select(op: Opcode) -> Semantics:
    kind = untyped(op.type)
    return Semantics(lambda a, b, holds: where(holds, a, b), (kind,), (kind, kind, "pred"), moves=(0, 1), selects=True)


@table.computes("slct")
def _select_by_sign(op: Opcode) -> Semantics:
    kind, flushes = untyped(op.types[0]), op.has("ftz")

    def select(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return where((flushed(c) if flushes else c) >= 0, a, b)

    return Semantics(select, (kind,), (kind, kind, op.type), moves=(0, 1), selects=True)
