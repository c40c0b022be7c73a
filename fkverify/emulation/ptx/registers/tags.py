"""Tags: 32 bits beside every byte of a register or of memory, which travel with that byte.

PTX has no types at run time: floats move as `b32`, as packed pairs and as bytes. A tag follows them through all that.
It has one meaning in a run, and 0 is always "none".

- `TaintTags`: which unwritten or racing read the byte came from.
- `UnroundedTags`: on a float's top two bytes, its value with the roundings off, as the halves of an fp64 number.
  A float of one byte has an fp32 number.
- `TapeTags`: on those bytes, its number on the tape of `explain`.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from fkverify.emulation.ptx.engine.state import LOG_ROWS, MachineState
from fkverify.emulation.ptx.opcodes import FLOATS, bits_of, is_float
from fkverify.emulation.ptx.registers.encoding import decoded, encoded
from fkverify.emulation.ptx.registers.lanes import WIDTH, Lanes, active_mask, larger, smaller, where
from fkverify.emulation.ptx.registers.semantics import Semantics

_ROW = 4 * WIDTH  # bytes
_LOW_SEVEN = 0x7F  # of a byte: all but what may be a sign
# A 16-bit float with no tag is a constant, or was built from bits. With more significant bits than fp8 has, and with
# a fraction, it was probably rounded where nothing could see it.
_BITS_OF_FP8 = 4
_EXTREMES = "fmin", "fmax", "minimum", "maximum"  # these give one of their operands, whole


class Datum(NamedTuple):
    """An operand or a result, or one half of a pair."""

    type: str
    bits: Lanes
    tags: Sequence[Lanes] = ()  # of each byte, from the lowest

    def value(self) -> Lanes:
        return decoded(self.bits, self.type) if is_float(self.type) else self.bits.signed(self.type[0] == "s")


def bytes_of(kind: str) -> int:
    return max(1, bits_of(kind) // 8)


def _several(results: Any) -> tuple[Lanes, ...]:
    return results if isinstance(results, tuple) else (results,)


def _byte(x: Lanes, at: int) -> Lanes:
    return (x.signed(False) >> 8 * at).resized(32) & 0xFF


def _largest(tags: Sequence[Lanes]) -> Lanes:
    return reduce(larger, tags)


def _as_bits(semantics: Semantics, kind: str, value: Lanes, rounding: str) -> Lanes:
    return encoded(value, kind, rounding, semantics.saturates) if is_float(kind) else value.signed(False)


@dataclass(frozen=True)
class Untagged:
    """A run with no tags. The others extend it."""

    def apply(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        values = _several(semantics.function(*(operand.value() for operand in operands)))
        pairs = zip(kinds, values, strict=False)
        return [Datum(kind, _as_bits(semantics, kind, value, semantics.rounding)) for kind, value in pairs]

    def makes_tags(self, semantics: Semantics) -> bool:
        """Whether a result may have tags where no operand has."""
        return False


def _with_bits(semantics: Semantics, operands: list[Datum], changed: dict[int, Lanes]) -> Lanes:
    """An integer instruction's result, if some operands had other bits."""
    others = (operand._replace(bits=changed.get(at, operand.bits)) for at, operand in enumerate(operands))
    return _several(semantics.function(*(operand.value() for operand in others)))[0].signed(False)


def _moved(semantics: Semantics, operands: list[Datum]) -> list[int]:
    return [at for at in semantics.moves if at < len(operands)]


def _selected(semantics: Semantics, operands: list[Datum], result: Datum) -> list[Lanes]:
    """The tags of an instruction that chooses among whole operands: it chooses among their tags."""
    return [
        _with_bits(semantics, operands, {at: operands[at].tags[byte] for at in semantics.moves})
        for byte in range(bytes_of(result.type))
    ]


@dataclass(frozen=True)
class TaintTags(Untagged):
    def _reached(self, semantics: Semantics, operands: list[Datum], result: Datum) -> list[Lanes]:
        """A byte of the result is tainted if it changes when the tainted bytes are all zeros or all ones."""
        moved, masks = _moved(semantics, operands), {}
        for at in moved:
            bits = operands[at].bits
            marks = ((tag != 0).signed().resized(bits.bits) for tag in operands[at].tags)
            masks[at] = reduce(operator.or_, (mark & 0xFF << 8 * byte for byte, mark in enumerate(marks)))
        changes = result.bits.like(0)
        for ones in itertools.product((False, True), repeat=len(moved)):
            forced = {
                at: operands[at].bits | masks[at] if one else operands[at].bits & ~masks[at]
                for at, one in zip(moved, ones, strict=True)
            }
            changes |= _with_bits(semantics, operands, forced) ^ result.bits
        origin = _largest([tag for at in moved for tag in operands[at].tags])
        return [where(_byte(changes, byte) != 0, origin, 0) for byte in range(bytes_of(result.type))]

    def apply(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        results = super().apply(semantics, operands, kinds)
        others = (operand for at, operand in enumerate(operands) if at not in semantics.moves)
        origin = _largest([operands[0].tags[0].like(0), *(tag for operand in others for tag in operand.tags)])
        if semantics.is_collective:
            members = operands[-1].bits & active_mask(origin.code)  # each lane names its own
            origin = _largest([where(members & 1 << lane != 0, origin.of_lane(lane), 0) for lane in range(WIDTH)])
        if not semantics.moves:
            return [result._replace(tags=[origin] * bytes_of(result.type)) for result in results]
        tags = (_selected if semantics.selects else self._reached)(semantics, operands, results[0])
        return [results[0]._replace(tags=[larger(tag, origin) for tag in tags])]


def is_followed(kind: str) -> bool:
    """fp64 needs no wider value, and a float of less than a byte has no room for one."""
    return kind in FLOATS and kind != "f64" and 1 + FLOATS[kind].exponent_bits + FLOATS[kind].fraction_bits >= 8


def _on_top(result: Datum, top: Lanes, second: Lanes) -> Datum:
    count = bytes_of(result.type)
    return result._replace(tags=([top.like(0)] * count + [second, top])[-count:])


def _is_intact(operand: Datum) -> Lanes:
    """Whether the float's top bytes have tags, as they do if they have stayed together."""
    return reduce(operator.and_, (tag != 0 for tag in operand.tags[-2:]))


@dataclass(frozen=True)
class FloatTags(Untagged):
    """Tags that floats get from arithmetic, and keep while integer instructions leave their value about as it was."""

    def _compute(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        raise NotImplementedError

    def _with_their_bytes(self, semantics: Semantics, operands: list[Datum], result: Datum) -> list[Lanes]:
        """A byte has moved to a place if it is found there, and if flipping it flips that one."""
        tags = [operands[0].tags[0].like(0)] * bytes_of(result.type)
        for at in _moved(semantics, operands):
            operand = operands[at]
            for source, tag in enumerate(operand.tags):
                flips = _with_bits(semantics, operands, {at: operand.bits ^ _LOW_SEVEN << 8 * source}) ^ result.bits
                for goal in range(len(tags)):
                    is_there = (_byte(result.bits, goal) ^ _byte(operand.bits, source)) & _LOW_SEVEN == 0
                    tags[goal] = where(is_there & (_byte(flips, goal) & _LOW_SEVEN == _LOW_SEVEN), tag, tags[goal])
        return tags

    def _if_near(self, operands: list[Datum], result: Datum) -> list[Lanes]:
        """A float that is rounded by adding to its bits stays within 1 in the top 16 of them."""
        tags = [operands[0].tags[0].like(0)] * bytes_of(result.type)
        for top in range(1, len(tags), 2):
            size = (result.bits >> 8 * (top - 1)).resized(32) & 0x7FFF
            for operand in (operand for operand in operands if operand.bits.bits == result.bits.bits):
                before = (operand.bits >> 8 * (top - 1)).resized(32) & 0x7FFF
                is_near = (size - before + 1 <= 2) & (operand.tags[top] != 0) & (tags[top - 1] == 0)
                tags[top - 1 : top + 1] = [where(is_near, operand.tags[at], tags[at]) for at in (top - 1, top)]
        return tags

    def apply(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        if not semantics.moves and any(map(is_float, [*kinds, *(operand.type for operand in operands)])):
            return self._compute(semantics, operands, kinds)
        result, *others = results = super().apply(semantics, operands, kinds)
        if result.type == "pred" or semantics.is_collective:
            return results
        if semantics.selects:
            tags = _selected(semantics, operands, result)
        elif semantics.moves:
            tags = self._with_their_bytes(semantics, operands, result)
        else:
            tags = self._if_near(operands, result)
            for operand in (each for each in operands if each.bits.bits == result.bits.bits):  # as a maximum is
                is_same = (operand.bits == result.bits) & _is_intact(operand)
                tags = [where(is_same, *pair) for pair in zip(operand.tags, tags, strict=True)]
        return [result._replace(tags=tags), *others]

    def makes_tags(self, semantics: Semantics) -> bool:
        return any(map(is_float, (*semantics.results, *semantics.operands)))


def _is_magic(x: Lanes) -> Lanes:
    """Whether adding this constant is meant to round, as in `wide_mode.is_magic`."""
    exponent, has_few_bits = x.bitcast() >> 23 & 0xFF, x.bitcast() & 0x3F_FFFF == 0
    return (exponent <= 127 + 24) & ((exponent >= 127 + 23) | (exponent >= 127 + 15) & has_few_bits)


def _unless_meant_to_round(semantics: Semantics, operands: list[Datum], result: Datum) -> Datum:
    """A sum with a magic number has no tags: it is exactly what its bits say."""
    if result.type != "f32" or semantics.formula not in ("add", "sub", "fma", "fms"):
        return result
    rounds = reduce(operator.or_, (_is_magic(term.value()) & ~_is_intact(term) for term in operands[2:] or operands))
    return result._replace(tags=[where(rounds, 0, tag) for tag in result.tags])


def _either(holds: Lanes, first: Datum, second: Datum) -> Datum:
    tags = [where(holds, *pair) for pair in zip(first.tags, second.tags, strict=True)]
    return Datum(second.type, where(holds, first.bits, second.bits), tags)


@dataclass(frozen=True)
class UnroundedTags(FloatTags):
    """A result's bits are its unrounded value, rounded. So signs can be read from the bits, and changed there."""

    kept_formats: tuple[str, ...] = ()  # to which casts still round

    def _wide(self, operand: Datum) -> Lanes:
        stored = operand.value()
        if not is_followed(operand.type):
            return stored.to_float("double") if stored.is_float else stored
        kind, size = FLOATS[operand.type], abs(stored)
        # Every bit is stored inverted, so that 0.0 has a tag too.
        *second, top = [(~tag).signed(False) for tag in operand.tags[-2:]]
        wide = (top.resized(64) << 32 | second[0].resized(64) if second else top).bitcast().to_float("double")
        high = wide.to_float("float")
        # Bits may have been put to another use. A tag counts if they are no further from it than a bf16 would be.
        slack = abs(high) * 2.0 ** -min(kind.fraction_bits, 6) + 2.0 ** (
            kind.least_exponent - min(kind.fraction_bits, 7)
        )
        is_near = abs(smaller(abs(high), kind.largest) - smaller(size, kind.largest)) <= slack
        if kind.bits == 16:
            is_fine = stored.bitcast() & (1 << 24 - _BITS_OF_FP8) - 1 != 0
            self._lose(~_is_intact(operand) & is_fine & (size.call("floor") < size))
        stored = stored.to_float("double")
        return where(_is_intact(operand) & is_near, wide.call("copysign", stored), stored)

    def _lose(self, is_lost: Lanes) -> None:
        """Notes the instruction, if any lane that runs it has met a value that was rounded unseen."""
        code = is_lost.code
        is_any = code.value(f"icmp ne i32 {code.value(f'and i32 {is_lost.as_mask()}, %mask')}, 0")
        pc, noted = (
            code.load_scalar("%machine", field.offset, "i64") for field in (MachineState.pc, MachineState.lost_at)
        )
        code.store_scalar(
            code.value(f"select i1 {is_any}, i64 {pc}, i64 {noted}"), "%machine", MachineState.lost_at.offset, "i64"
        )

    def _tagged(self, semantics: Semantics, kind: str, wide: Lanes) -> Datum:
        if not is_followed(kind) or (FLOATS[kind].format in self.kept_formats):
            return Datum(kind, _as_bits(semantics, kind, wide, semantics.rounding))
        wide = wide.to_float("double")
        high = wide.to_float("float")
        result, bits = Datum(kind, _as_bits(semantics, kind, high, "rn")), wide.bitcast()
        top = high.bitcast() if bytes_of(kind) == 1 else (bits >> 32).resized(32)
        return _on_top(result, where(high.is_nan(), 0, ~top), ~bits.resized(32) | 1)

    def _compute(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        if semantics.exact is None:
            return Untagged.apply(self, semantics, operands, kinds)
        values = _several(semantics.exact(*(wides := list(map(self._wide, operands)))))
        results = [self._tagged(semantics, kind, value) for kind, value in zip(kinds, values, strict=False)]
        if semantics.formula in _EXTREMES and results[0].tags:
            (chosen,) = Untagged.apply(self, semantics, operands, kinds)
            winners = [(wide == values[0], operand) for wide, operand in zip(wides, operands, strict=True)]
            # A sort may keep an index in the low bits. Those settle a tie.
            for wins, operand in winners + [(wins & (each.bits == chosen.bits), each) for wins, each in winners]:
                results[0] = _either(wins, operand, results[0])
        return [_unless_meant_to_round(semantics, operands, results[0]), *results[1:]]


@dataclass(frozen=True)
class TapeTags(FloatTags):
    """Tags for `explain`'s tape.

    Each result is written to the log, in an entry of `LOG_ROWS` rows with a word for each lane.

    The rows are the instruction and its mask, the result, and each operand's value and then its number. A float that
    the launch makes has a negative number, made of its entry and its lane.
    """

    def _compute(self, semantics: Semantics, operands: list[Datum], kinds: list[str]) -> list[Datum]:
        result, *others = results = Untagged.apply(self, semantics, operands, kinds)
        if not (semantics.formula and semantics.exact and is_followed(result.type)):
            return results
        code = result.bits.code
        load: Callable[[Any], str] = lambda field: code.load_scalar("%machine", field.offset, "i64")  # noqa: E731
        count = load(MachineState.log_count)
        entry = code.value(f"add i64 {load(MachineState.log)}, {code.value(f'mul i64 {count}, {LOG_ROWS * _ROW}')}")
        # A full log keeps writing its last entry.
        has_room = code.value(
            f"zext i1 {code.value(f'icmp slt i64 {count}, {load(MachineState.log_capacity)}')} to i64"
        )
        code.store_scalar(code.value(f"add i64 {count}, {has_room}"), "%machine", MachineState.log_count.offset, "i64")
        code.store_scalar(code.value(f"trunc i64 {load(MachineState.pc)} to i32"), entry, 0, "i32")
        code.store_scalar("%mask", entry, 4, "i32")
        code.store(result.value(), entry, _ROW)
        for at, operand in enumerate(operands):
            code.store(operand.value().to_float("float"), entry, (2 + 2 * at) * _ROW)
            number = where(_is_intact(operand), operand.tags[-1], 0) if is_followed(operand.type) else code.constant(0)
            code.store(number, entry, (3 + 2 * at) * _ROW)
        number = ~(code.splat(code.value(f"trunc i64 {count} to i32")) * WIDTH + code.constant(range(WIDTH)))
        return [_unless_meant_to_round(semantics, operands, _on_top(result, number, number)), *others]
