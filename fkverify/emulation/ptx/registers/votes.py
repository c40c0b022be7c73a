"""What the lanes of a warp compute together, once they have met. The manual's sections 9.7.9.6 and 9.7.13.9 to 14."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial, reduce

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.opcodes import Opcode, is_float
from fkverify.emulation.ptx.registers.floats import extremum
from fkverify.emulation.ptx.registers.integers import LOGIC
from fkverify.emulation.ptx.registers.lanes import WIDTH, Lanes, active_mask, larger, smaller, where
from fkverify.emulation.ptx.registers.semantics import Semantics


def _present(members: Lanes) -> Lanes:
    return members & active_mask(members.code)


def _lowest(mask: Lanes) -> Lanes:
    return mask.call("cttz", flag=True)


@table.computes("activemask")
def _active_mask(op: Opcode) -> Semantics:
    """`activemask`. It is given an operand, for which it has no use."""
    return Semantics(lambda unused: active_mask(unused.code), ("b32",), ("b32",))


@table.computes("vote.sync")
def _vote(op: Opcode) -> Semantics:
    tallies: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
        "ballot": lambda ayes, present: ayes,
        "any": lambda ayes, present: ayes != 0,
        "all": lambda ayes, present: ayes == present,
        "uni": lambda ayes, present: (ayes == 0) | (ayes == present),
    }
    op.require(mode := op.which(*tallies))

    def vote(holds: Lanes, members: Lanes) -> Lanes:
        return tallies[mode](holds.code.splat(holds.as_mask()) & _present(members), _present(members))

    return Semantics(vote, (op.type,), ("pred", "b32"), is_collective=True)


@table.computes("elect.sync")
def _elect(op: Opcode) -> Semantics:
    def elect(members: Lanes) -> tuple[Lanes, Lanes]:
        leader = _lowest(_present(members))
        return leader, leader == members.code.constant(range(WIDTH))

    return Semantics(elect, ("u32", "pred"), ("b32",))


@table.computes("match.any.sync", "match.all.sync")
def _match(op: Opcode) -> Semantics:
    def match(a: Lanes, members: Lanes) -> tuple[Lanes, Lanes]:
        alike = reduce(operator.or_, ((a == a.of_lane(lane)).resized(32) << lane for lane in range(WIDTH)))
        alike, are_all = alike & _present(members), alike & _present(members) == _present(members)
        return alike if "any" in op.name else where(are_all, alike, 0), are_all

    return Semantics(match, ("b32", "pred"), (op.type, "b32"), is_collective=True)


@table.computes("redux.sync")
def _reduce(op: Opcode) -> Semantics:
    of_integers = {"add": operator.add, "min": smaller, "max": larger, **LOGIC}
    op.require(name := op.which(*of_integers))
    combine = partial(extremum, name == "max", op.has("NaN")) if is_float(op.type) else of_integers[name]
    of_sizes = op.has("abs")

    def over_members(a: Lanes, members: Lanes) -> Lanes:
        total = a = abs(a) if of_sizes else a
        others = _present(members) & ~a.code.constant([1 << lane for lane in range(WIDTH)])
        for lane in range(WIDTH):
            total = where(others & 1 << lane != 0, combine(total, a.of_lane(lane)), total)
        return total

    exact = over_members if is_float(op.type) else None
    return Semantics(over_members, (op.type,), (op.type, "b32"), is_collective=True, exact=exact)


@table.computes("shuffle_source")
def _shuffle_source(op: Opcode) -> Semantics:
    """The lane that `shfl` reads, and whether it is in range."""
    op.require(mode := op.which("up", "down", "bfly", "idx"))

    def source(b: Lanes, c: Lanes) -> tuple[Lanes, Lanes]:
        lane, b, segment = b.code.constant(range(WIDTH), is_signed=True), b & 31, c >> 8 & 31
        first = lane & segment
        last = first | c & 31 & ~segment
        wanted = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": first | b & ~segment}[mode]
        is_in_range = wanted >= last if mode == "up" else wanted <= last
        return where(is_in_range, wanted, lane), is_in_range

    return Semantics(source, ("s32", "pred"), ("s32",))
