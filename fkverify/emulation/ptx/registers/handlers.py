"""Compiles a form of an instruction to a function that the engine calls for a warp.

A register takes one or more words. A word is 32 lanes of 32 bits, and has four such rows of tags, one for each byte.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import cache, reduce
from typing import NamedTuple

from fkverify.emulation.ptx import native, table
from fkverify.emulation.ptx.engine.state import WORD
from fkverify.emulation.ptx.opcodes import bits_of, element_of, is_pair
from fkverify.emulation.ptx.registers.lanes import Code, Lanes, active_mask, has_own_bit, where
from fkverify.emulation.ptx.registers.semantics import Semantics
from fkverify.emulation.ptx.registers.tags import Datum, Untagged, bytes_of

_SOURCES = ("ptx/registers/*.py", "ptx/opcodes.py", "ptx/engine/state.py")


class OperandShape(NamedTuple):
    pieces: int = 1  # more than 1 for a vector in braces, which is packed into one value
    words: int = 1  # of each piece's register
    is_negated: bool = False


class InstructionForm(NamedTuple):
    opcode: str
    results: tuple[OperandShape, ...]
    operands: tuple[OperandShape, ...]


def _joined(parts: list[Lanes], bits: int) -> Lanes:
    """The first is the lowest, and each has `bits` bits."""
    whole = (part.signed(False).resized(bits).resized(bits * len(parts)) << bits * at for at, part in enumerate(parts))
    return reduce(operator.or_, whole)


def _part(datum: Datum, kind: str, at: int) -> Datum:
    bits = bits_of(kind)
    tags = datum.tags[at * bits // 8 :][: bytes_of(kind)]
    return Datum(kind, (datum.bits >> at * bits).resized(bits), tags)


def _whole(kind: str, parts: list[Datum]) -> Datum:
    zero = parts[0].bits.code.constant(0)
    tags = [tag for part in parts for tag in part.tags or [zero] * bytes_of(part.type)]
    return Datum(kind, _joined([part.bits for part in parts], parts[0].bits.bits), tags[: bytes_of(kind)])


class _Writer:
    def __init__(self, form: InstructionForm, tagging: Untagged) -> None:
        self._code, self._form, self._tagging = Code(), form, tagging
        self._semantics: Semantics = table.semantics_of(form.opcode)
        self._has_tags = type(tagging) is not Untagged
        self._next_word = 0
        self._destinations = [self._words(shape) for shape in form.results]

    def _words(self, shape: OperandShape) -> list[list[tuple[str, str]]]:
        """The addresses of the next operand's words and of their tags, by piece."""
        code, words = self._code, []
        for at in range(self._next_word, self._next_word + shape.pieces * shape.words):
            offset = code.value(f"zext i32 {code.load_scalar('%words', 4 * at, 'i32')} to i64")
            tags = code.value(f"add i64 %tags, {code.value(f'shl i64 {offset}, 2')}")
            words.append((code.value(f"add i64 %registers, {offset}"), tags))
        self._next_word += len(words)
        return [words[at : at + shape.words] for at in range(0, len(words), shape.words)]

    def _read(self, shape: OperandShape, kind: str) -> Datum:
        code, pieces = self._code, []
        piece_kind = kind if shape.pieces == 1 else f"b{bits_of(kind) // shape.pieces}"
        for words in self._words(shape):
            words = words[: -(-bits_of(piece_kind) // 32)]
            bits = _joined([code.load(word) for word, _ in words], 32)
            bits = (
                ((bits == 0) if shape.is_negated else bits != 0)
                if kind == "pred"
                else bits.resized(bits_of(piece_kind))
            )
            places = [(tags, byte) for _, tags in words for byte in range(4)][: bytes_of(piece_kind) * self._has_tags]
            tags = [code.load(tags, WORD * byte) for tags, byte in places]
            pieces.append(Datum(piece_kind, bits, tags + [code.constant(0)] * (bytes_of(piece_kind) - len(tags))))
        return _whole(kind, pieces)

    def _stores(self, results: list[Datum]) -> Iterator[tuple[Lanes, str, int]]:
        """A result is extended to its whole register."""
        for result, pieces in zip(results, self._destinations, strict=False):
            for at, words in enumerate(pieces):
                piece = _part(result, f"b{bits_of(result.type) // len(pieces)}", at) if len(pieces) > 1 else result
                bits = piece.bits.signed(piece.type[0] == "s" and not is_pair(piece.type)).resized(32 * len(words))
                tags = [*piece.tags, *[self._code.constant(0)] * 4 * len(words)]
                for number, (word, of_tags) in enumerate(words):
                    yield (bits >> 32 * number).resized(32), word, 0
                    for byte in range(4 * self._has_tags):
                        yield tags[4 * number + byte], of_tags, WORD * byte

    def _results(self, tagging: Untagged, operands: list[Datum]) -> list[Datum]:
        semantics = self._semantics
        kinds = [element_of(kind) for kind in semantics.results]
        if not any(map(is_pair, (*semantics.results, *semantics.operands))):
            return tagging.apply(semantics, operands, kinds[: len(self._destinations)])
        halves = []
        for half in (0, 1):
            if any(is_pair(operand.type) for operand in operands):
                given = [_part(x, element_of(x.type), half) if is_pair(x.type) else x for x in operands]
            else:  # a conversion of two floats to a pair takes the upper one first
                given = [operands[1 - half]]
            halves += tagging.apply(semantics, given, kinds)
        return [_whole(semantics.results[0], halves)] if is_pair(semantics.results[0]) else halves

    def _finish(self, tagging: Untagged, operands: list[Datum], label: str) -> None:
        code, stores = self._code, list(self._stores(self._results(tagging, operands)))
        code.do(f"br i1 {code.value('icmp eq i32 %mask, -1')}, label %{label}.all, label %{label}.some")
        code.do(f"{label}.all:")
        for value, address, offset in stores:
            code.store(value, address, offset)
        code.do(f"ret void\n{label}.some:")
        is_active = has_own_bit(active_mask(code))
        for value, address, offset in stores:
            code.store(where(is_active, value, code.load(address, offset)), address, offset)
        code.do("ret void")

    def write(self, name: str) -> str:
        code, kinds = self._code, self._semantics.operands
        operands = [self._read(shape, kinds[min(at, len(kinds) - 1)]) for at, shape in enumerate(self._form.operands)]
        if self._has_tags and not self._tagging.makes_tags(self._semantics):
            is_tagged = reduce(operator.or_, (tag for operand in operands for tag in operand.tags)) != 0
            code.do(f"br i1 {code.value(f'icmp eq i32 {is_tagged.as_mask()}, 0')}, label %clean, label %tagged\nclean:")
            self._finish(Untagged(), operands, "clean")
            code.do("tagged:")
        self._finish(self._tagging, operands, "tagged")
        head = f"define void @{name}(i64 %registers, i64 %words, i32 %mask, i64 %machine, i64 %tags) nounwind {{"
        return "\n".join([*sorted(code.declarations), head, *code.allocations, *code.lines, "}"])


@cache
def address_of(form: InstructionForm, tagging: Untagged) -> int:
    return native.function((form, tagging), _SOURCES, lambda name: _Writer(form, tagging).write(name))
