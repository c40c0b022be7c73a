"""Barriers, what a warp's lanes do together, and `ldmatrix` with its kin."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import LANES, WORD, Do, Is
from fkverify.emulation.ptx.lowering import memory
from fkverify.emulation.ptx.opcodes import Opcode
from fkverify.emulation.ptx.steps import Register, RegisterValue


def meet(out: Assembler, members: str | None = None, flags: int = 0) -> None:
    """The lanes of a mask, or else the whole warp, wait for each other. That orders their accesses too."""
    out.emit(Do.MEET, words=out.value(members or -1).words[:1], flags=flags | Is.WHOLE_WARP * (members is None))


@table.lowers("bar.warp.sync")
def _warp_barrier(out: Assembler, op: Opcode, members: str) -> None:
    meet(out, members, Is.ANYWHERE)


@table.lowers("bar", "barrier")
def _barrier(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has("cta")
    op.require(action := op.which("sync", "arrive", "red"))
    is_aligned = op.has("aligned") or op.name == "bar"
    result, vote = (operands[0], operands[-1]) if action == "red" else ("", "0")
    number, count = (*(operands[1:-1] if result else operands), "0")[:2]
    holds, tally = out.value(vote, "pred"), out.temporary()
    if holds.is_negated:
        out.compute("mov.pred", holds := out.temporary(1), vote)
    words = [out.value(number).words[0], out.value(count).words[0], *holds.words, *tally.words]
    flags = Is.WHOLE_WARP | Is.WAITS * (action != "arrive") | Is.ANYWHERE * (not is_aligned and not result)
    out.emit(Do.BARRIER, words=words, results=tally.words, flags=flags)
    if result:
        op.require(reduction := op.which("popc", "and", "or"))
        out.compute("and.b32", trues := out.value(result) if reduction == "popc" else out.temporary(), tally, 0xFFFF)
        if reduction == "or":
            out.compute("setp.ne.u32", result, trues, 0)
        elif reduction == "and":
            out.compute("shr.u32", everyone := out.temporary(), tally, 16)
            out.compute("setp.eq.u32", result, trues, everyone)


@table.lowers("vote.sync", "match.any.sync", "match.all.sync", "redux.sync", "elect.sync")
def _together(out: Assembler, op: Opcode, result: str, *operands: str) -> None:
    op.has(*op.text.split("."))  # its row in `registers.votes` looks at them
    meet(out, operands[-1])
    out.compute(op.text, result, *operands)


@table.lowers("activemask")
def _active_mask(out: Assembler, op: Opcode, result: str) -> None:
    out.compute(op.text, result, 0)


@table.lowers("shfl.sync")
def _shuffle(out: Assembler, op: Opcode, result: str, value: str, lane: str, limits: str, members: str) -> None:
    goal, *in_range = map(out.value, result.split("|"))
    meet(out, members)
    out.compute(
        f"shuffle_source.{op.which('up', 'down', 'bfly', 'idx')}", [source := out.temporary(), *in_range], lane, limits
    )
    out.emit(Do.SHUFFLE, words=[goal.words[0], out.value(value).words[0], *source.words], results=goal.words)


# For a byte of a fragment, by its word, its lane and its place in the word: the row in memory, and the byte of that.
Fragment = Callable[[Array, Array, Array], tuple[Array, Array]]
_FRAGMENTS: dict[tuple[str, bool], Fragment] = {
    ("m8n8", False): lambda word, lane, byte: (8 * word + lane // 4, 4 * (lane % 4) + byte),
    ("m8n8", True): lambda word, lane, byte: (8 * word + 2 * (lane % 4) + byte // 2, 2 * (lane // 4) + byte % 2),
    ("m16n16", True): lambda word, lane, byte: (16 * (word // 2) + 4 * (lane % 4) + byte, lane // 4 + 8 * (word % 2)),
    ("m16n8", True): lambda word, lane, byte: (8 * word + 2 * (lane % 4) + byte % 2, lane // 4 + 8 * (byte // 2)),
}


@cache
def _places(shape: str, is_transposed: bool, words: int) -> Array:
    """Where each byte of a fragment lies among four words, in which lane `r` holds row `r`."""
    row, byte = _FRAGMENTS[shape, is_transposed](*np.ogrid[:words, :LANES, :4])
    return np.asarray(WORD * (byte // 4) + 4 * row + byte % 4).ravel()


def _rearrange(out: Assembler, goal: RegisterValue, source: RegisterValue, places: Array) -> None:
    """Emits a step that moves bytes from one value to another.

    `places` has, for each byte of the goal, its offset in the source.
    """
    size = next(
        size
        for size in (4, 2, 1)
        if (np.diff(places.reshape(-1, size)) == 1).all() and not (places[::size] % size).any()
    )
    moves = (places[::size] + WORD * len(goal.words)).astype(np.int32)
    words = [*goal.words, *source.words]
    out.emit(
        Do.REARRANGE,
        words=words,
        results=goal.words,
        count=len(goal.words),
        size=size,
        number=moves.ctypes.data,
        kept=moves,
    )


@table.lowers("ldmatrix", "stmatrix")
def _move_matrices(out: Assembler, op: Opcode, *operands: str) -> None:
    """Lowers `ldmatrix` and `stmatrix`. Each of the first lanes gives the address of a row of 16 bytes."""
    op.has("sync", "aligned", "x1", "x2", "x4")
    is_load, layout = op.name == "ldmatrix", (op.which("m8n8", "m16n16", "m16n8"), op.has("trans"))
    op.require(layout in _FRAGMENTS and op.types in (["b16"], ["b8"]))
    registers, place = operands if is_load else operands[::-1]
    fragment, rows, guard = out.value(registers), RegisterValue(tuple(Register(32) for _ in range(4))), out.guard
    places, address = _places(*layout, len(fragment.words)), out.address(place, memory.space_of(op))
    meet(out)
    if not is_load:
        sources = np.zeros(4 * WORD, np.int64) + np.arange(4 * WORD) % 4
        sources[places] = np.arange(len(places))
        _rearrange(out, rows, fragment, sources)
    if (count := 8 * len(fragment.words)) < LANES:
        out.guard = None
        out.compute("setp.lt.and.u32", has_a_row := out.temporary(1), "%laneid", count, guard or 1)
        out.guard = has_a_row
    memory.access(out, Do.LOAD if is_load else Do.STORE, address, rows, "b32")
    out.guard = guard
    meet(out)
    if is_load:
        _rearrange(out, fragment, rows, places)


@table.lowers("movmatrix")
def _transpose(out: Assembler, op: Opcode, result: str, source: str) -> None:
    op.require(op.has("sync", "aligned") and op.has("m8n8") and op.has("trans"))
    in_memory = np.argsort(plain := _places("m8n8", False, 1))
    meet(out)
    places = in_memory[np.searchsorted(np.sort(plain), _places("m8n8", True, 1))]
    _rearrange(out, transposed := out.temporary(), out.value(source), places)
    out.compute("mov.b32", result, transposed)
