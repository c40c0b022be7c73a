"""Blackwell's tensor memory and its tensor core. The manual's section 9.7.16. No GPU has confirmed this.

Tensor memory has 128 lanes of 512 columns of 32 bits. Here it lies column by column, so that the 16 lanes which an
instruction takes together are neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ir import ptx
from fkverify.emulation.ptx import faults, table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import LANES, Is, Region, StateSpace, Unit
from fkverify.emulation.ptx.lowering import memory, warps
from fkverify.emulation.ptx.opcodes import Opcode, bits_of
from fkverify.emulation.ptx.regions import Bytes
from fkverify.emulation.ptx.steps import RegisterValue
from fkverify.emulation.ptx.units import mbarriers, products, swizzles
from fkverify.emulation.ptx.units.calls import UnitCall, each_lane, lanes_of
from fkverify.emulation.ptx.units.swizzles import CHUNK
from fkverify.errors import Deadlock, OutOfBounds

_LANES, _COLUMNS, _RUN = 128, 512, 16  # a run is the lanes of one column that are checked together
_COLUMN_BYTES, _RUN_BYTES, _ROW_BYTES = 4 * _LANES, 4 * _RUN, 32
_GROUP = r"cta_group::(\d)"
_EIGHT_BITS = ("e4m3", "e5m2", "", "e2m3", "e3m2", "e2m1")
# By a product's kind: the operands' types, as its instruction descriptor numbers them.
_TYPES = {
    "f16": ("f16", "bf16"),
    "tf32": ("", "", "tf32"),
    "i8": ("u8", "s8"),
    **dict.fromkeys(("f8f6f4", "mxf8f6f4"), _EIGHT_BITS),
    **dict.fromkeys(("mxf4", "mxf4nvf4"), ("", "e2m1")),
}
# By a load's shape: a register's lane and column, from its thread and its number.
_SHAPES = {
    "32x32b": lambda thread, i: (thread + 0 * i, i + 0 * thread),
    "16x64b": lambda thread, i: (8 * (thread % 2) + thread // 4 + 0 * i, thread // 2 % 2 + 2 * i),
    "16x128b": lambda thread, i: (thread // 4 + 8 * (i % 2), thread % 4 + 4 * (i // 2)),
    "16x256b": lambda thread, i: (thread // 4 + 8 * (i // 2 % 2), 2 * (thread % 4) + i % 2 + 8 * (i // 4)),
    "16x32bx2": lambda thread, i: (thread % 16 + 0 * i, i + 0 * thread),
}


@dataclass
class _TensorMemory:
    memory: Bytes | None = None
    allocated: dict[int, tuple[int, int]] = field(default_factory=dict)  # by first column: how many, and at which step
    is_allocated: Array = field(default_factory=lambda: np.zeros(_COLUMNS + 1, np.bool_))

    def at_the_end(self, run: Any) -> None:
        for _, pc in self.allocated.values():
            what = "its block ends without `tcgen05.dealloc`, so a later one may wait for ever for these columns"
            raise Deadlock(f"{what} {faults.ending(run, pc)}")


def _describe(offset: int) -> str:
    return f"column {offset // _COLUMN_BYTES}, lane {offset % _COLUMN_BYTES // 4} of tensor memory"


def _of_block(call: UnitCall, rank: int) -> _TensorMemory:
    state = call.state(_TensorMemory, rank)
    if state.memory is None:
        record = Region(start=(1 + rank) << 32)
        state.memory = call.storage.memory(
            record, _COLUMNS * _COLUMN_BYTES, _describe, "tensor", _RUN_BYTES.bit_length() - 1
        )
        call.run.add_memory(state.memory)
    return state


@dataclass
class _Issued:
    """Counts a warp's waits and commits, as the epoch of its accesses."""

    count: int = 0


def _access(call: UnitCall, unit: Unit, flags: int = 0) -> tuple[int, int, int]:
    return call.agent(unit), Is.IN_ORDER | flags, call.state(_Issued, call.index).count


def _runs(call: UnitCall, rank: int, lanes: Array, columns: Array) -> tuple[Bytes, Array]:
    """The offsets of the runs of these lanes, by column."""
    state = _of_block(call, rank)
    if lanes.max() >= _LANES or lanes[0] % _RUN or not state.is_allocated[np.minimum(columns, _COLUMNS)].all():
        what = f"lanes {lanes.min()} to {lanes.max()} of the columns {columns.min()} to {columns.max()}"
        raise OutOfBounds(f"it touches {what}, which are not all allocated tensor memory {call.ending()}")
    assert state.memory
    return state.memory, (columns[:, None] * _COLUMN_BYTES + 4 * lanes[::_RUN]).ravel()


def _read(call: UnitCall, rank: int, lanes: Array, columns: Array, access: tuple[int, ...]) -> Elements:
    """Words, by lane and column."""
    data, tags = call.read(*_runs(call, rank, lanes, columns), _RUN_BYTES, *access)
    return Elements("b32", data, tags).changed(lambda x: x.reshape(len(columns), len(lanes), 4).swapaxes(0, 1))


def _write(call: UnitCall, rank: int, lanes: Array, columns: Array, words: Elements, access: tuple[int, ...]) -> None:
    """An element of 16 bits takes a word's lower half."""

    def in_runs(x: Array) -> Array:
        wide = x if x.shape[-1] == 4 else np.concatenate([x, np.zeros_like(x)], -1)
        return (
            np.ascontiguousarray(np.ascontiguousarray(wide).view(f"V{4 * x.itemsize}")[..., 0].T)
            .view(x.dtype)
            .reshape(-1, _RUN_BYTES)
        )

    call.write(*_runs(call, rank, lanes, columns), *words.changed(in_runs)[1:], *access)


def _allocate(call: UnitCall) -> None:
    state, count = _of_block(call, call.rank), call.get(1)
    if count not in (32, 64, 128, 256, 512):
        raise OutOfBounds(f"tensor memory cannot be allocated in {count} columns {call.ending()}")
    free = [first for first in range(0, _COLUMNS, count) if not state.is_allocated[first : first + count].any()]
    if not free:
        return call.block(call.mask, lambda: f"{count} free columns of tensor memory")
    state.allocated[free[0]], state.is_allocated[free[0] : free[0] + count] = (count, call.pc), True
    data, offset = np.array([[free[0]]], np.uint32).view(np.uint8), call.shared(call.get(0), is_cluster_wide=False)[1]
    return call.write(call.storage.shared[call.rank], np.array([offset]), data, None, *call.as_a_thread())


@table.lowers("tcgen05.alloc")
def _allocation(out: Assembler, op: Opcode, place: str, count: str) -> None:
    op.has("sync", "aligned")
    op.numbers(_GROUP)
    warps.meet(out)
    out.unit(_allocate, out.generic_address(place, memory.space_of(op)), out.value(count))
    warps.meet(out)


def _free(call: UnitCall) -> None:
    """It counts as a write, so whatever may still use the columns races with it."""
    state, first, count = _of_block(call, call.rank), call.get(0) & 0xFFFF, call.get(1)
    if state.allocated.get(first, (0,))[0] != count:
        raise OutOfBounds(f"{count} columns of tensor memory from {first} on were not allocated so {call.ending()}")
    garbage = Elements("b32", np.full((_LANES, count, 4), 0xFF, np.uint8))
    _write(call, call.rank, np.arange(_LANES), first + np.arange(count), garbage, call.as_a_thread())
    state.is_allocated[first : first + count] = False
    del state.allocated[first]
    call.run.wake()


@table.lowers("tcgen05.dealloc")
def _deallocation(out: Assembler, op: Opcode, address: str, count: str) -> None:
    op.has("sync", "aligned")
    op.numbers(_GROUP)
    warps.meet(out)
    out.unit(_free, out.value(address), out.value(count))


@cache
def _places(shape: str, count: int, second_half: int, is_packed: bool) -> tuple[Array, Array, Array]:
    """The lanes and the columns that a warp's registers cover, and each one's flat place among them."""
    lane, column = _SHAPES[shape](*np.ogrid[:LANES, :count][:2])
    column = column * (1 + is_packed) + np.arange(LANES)[:, None] // 16 * second_half
    column = np.stack([column, column + 1], -1).reshape(LANES, -1) if is_packed else column
    columns, among = np.unique(column, return_inverse=True)
    return (
        np.arange(lane.max() + 1),
        columns,
        (lane.repeat(1 + is_packed, 1) * len(columns) + among.reshape(LANES, -1)).ravel(),
    )


def _move(is_load: bool, shape: str, second_half: int, is_packed: bool, call: UnitCall) -> None:
    """Its operands are the registers and the address."""
    first_lane, first_column = divmod(call.get(1), 1 << 16)
    lanes, columns, places = _places(shape, len(call.step.values[0].pieces), second_half, is_packed)
    if not 0 <= first_lane - LANES * (call.warp.index % 4) <= LANES - len(lanes):
        what = (
            f"warp {call.warp.index} can reach only its own 32 lanes of tensor memory, and asks for lane {first_lane}"
        )
        raise OutOfBounds(f"{what} {call.ending()}")
    where, size = (call, call.rank, first_lane + lanes, first_column + columns), 2 if is_packed else 4
    if is_load:
        words = _read(*where, _access(call, Unit.TENSOR_LOADS))
        call.set_elements(0, words.changed(lambda x: x.reshape(-1, 4).take(places, 0)[None, :, :size]))
    else:
        registers = call.elements(0, f"b{8 * size}")
        words = registers.changed(
            lambda x: x.reshape(-1, size).take(np.argsort(places), 0).reshape(len(lanes), -1, size)
        )
        _write(*where, words, _access(call, Unit.TENSOR_STORES))


def _wait(unit: Unit, call: UnitCall) -> None:
    call.state(_Issued, call.index).count += 1
    call.acquire(call.done(call.agent(unit)))


@table.lowers("tcgen05.ld", "tcgen05.st")
def _load_or_store(out: Assembler, op: Opcode, *operands: str) -> None:
    op.has("sync", "aligned")
    op.numbers(r"x(\d+)")
    op.require(shape := op.which(*_SHAPES))
    is_load = op.name == "tcgen05.ld"
    registers, place, *half = operands if is_load else (operands[-1], *operands[:-1])
    move = partial(_move, is_load, shape, int(half[0], 0) if half else 0, op.has("pack::16b", "unpack::16b"))
    warps.meet(out)
    out.unit(move, value := out.value(registers), _address(out, place), results=is_load)
    if is_load:  # ptxas waits for a register before its first use
        out.before_a_use(value, partial(out.unit, partial(_wait, Unit.TENSOR_LOADS)))


@table.lowers("tcgen05.wait::ld", "tcgen05.wait::st")
def _waiting(out: Assembler, op: Opcode) -> None:
    op.has("sync", "aligned")
    warps.meet(out)
    out.unit(partial(_wait, Unit.TENSOR_LOADS if op.name.endswith("ld") else Unit.TENSOR_STORES))


def _address(out: Assembler, place: str) -> RegisterValue:
    return out.generic_address(place, StateSpace.GLOBAL)


def _from_shared(
    call: UnitCall, rank: int, descriptor: int, kind: str, outer: int, is_transposed: bool, is_padded: bool
) -> Elements:
    if descriptor >> 52 & 1:
        raise call.lacks("a matrix descriptor with an absolute leading address")
    offsets = swizzles.chunks_of(descriptor, outer, _ROW_BYTES, is_transposed * max(1, bits_of(kind) // 8)).ravel()
    chunks = call.read(call.storage.shared[rank], offsets, CHUNK, *_access(call, Unit.PRODUCTS, Is.ASYNC_PROXY))
    return swizzles.operand(kind, *chunks, outer, is_transposed, is_padded)


def _joined(parts: list[Elements], axis: int) -> Elements:
    tags = None if parts[0].tags is None else np.concatenate([part.tags for part in parts], axis)  # type: ignore[arg-type]
    return Elements(parts[0].type, np.concatenate([part.data for part in parts], axis), tags)


def _cut(words: Elements, kind: str) -> Elements:
    _, data, tags = words.changed(lambda x: x.reshape(len(x), -1))
    return Elements.from_bytes(kind, data, tags)


@dataclass(frozen=True)
class _TensorMemoryProduct:
    """Its operands are D, A, B, the instruction descriptor, whether D is added, and the addresses of the scales."""

    blocks: int
    family: str
    is_a_shared: bool
    scale_count: int  # along the sum; 0 for a product without scales
    halvings: int  # of D

    def _scales(self, call: UnitCall, rank: int, operand: int, count: int, first_byte: int, kind: str) -> Elements:
        """Those of 32 rows take a column, and each quarter of the lanes has a copy."""
        columns = (call.get(operand) & 0xFFFF) + np.arange(-(-count // LANES))
        words = _read(call, rank, np.arange(LANES), columns, _access(call, Unit.PRODUCTS))
        chosen = words.changed(
            lambda x: x.swapaxes(0, 1).reshape(-1, 4)[:count, first_byte : first_byte + self.scale_count, None]
        )
        return chosen._replace(type=kind)

    def __call__(self, call: UnitCall) -> None:
        described, is_scaled, access = call.get(3), self.scale_count > 0, _access(call, Unit.PRODUCTS)

        def bits(first: int, count: int = 1) -> int:
            return described >> first & (1 << count) - 1

        if bits(2) or (is_scaled and bits(31)):
            raise call.lacks("sparse products, and fp4 products 96 deep")
        a_kind, b_kind = (
            _TYPES[self.family][bits(first, 2 if self.family.startswith("mxf4") else 3)] for first in (7, 10)
        )
        result, is_padded = "f32" if is_scaled else ("f16", "f32", "s32")[bits(4, 2)], self.family.endswith("f8f6f4")
        rows, width = (bits(27, 2) << 7 if is_scaled else bits(24, 5) << 4) // self.blocks, bits(17, 6) << 3
        ranks = [call.rank] if self.blocks == 1 else [call.rank & ~1, call.rank | 1]
        halves = [
            _from_shared(call, rank, call.get(2), b_kind, width // self.blocks, bool(bits(16)), is_padded)
            for rank in ranks
        ]
        b = _joined(halves, 0).changed(lambda x: x.swapaxes(0, 1))
        # With 64 rows, one block uses half of each warp's lanes. A pair folds D's second half into the upper lanes.
        is_folded, (first_lane, first_column) = (rows, self.blocks) == (64, 2), divmod(call.get(0), 1 << 16)
        lanes = np.arange(_LANES) if rows == _LANES or is_folded else np.arange(rows) // 16 * 32 + np.arange(rows) % 16
        where = first_lane + lanes, first_column + np.arange(width // (1 + is_folded))
        for rank in ranks:
            if self.is_a_shared:
                a = _from_shared(call, rank, call.get(1), a_kind, rows, bool(bits(15)), is_padded)
            else:
                lane, column = divmod(call.get(1), 1 << 16)
                a = _cut(
                    _read(call, rank, lane + lanes[:rows], column + np.arange(_ROW_BYTES // 4), access),
                    "b8" if is_padded else a_kind,
                )
                a = a._replace(type=a_kind, data=a.data >> 2 & 0xF if is_padded and a_kind == "e2m1" else a.data)
            a = products.negated(a) if bits(13) != bits(14) else a
            if bool(call.get(4)) == call.step.values[4].is_negated:
                c = products.zeros(result, rows, width)
            else:
                c = (
                    _read(call, rank, *where, access)
                    .changed(lambda x: x[..., : bits_of(result) // 8])
                    ._replace(type=result)
                )
                c = c.changed(lambda x: np.concatenate([x[:rows], x[rows:]], 1)) if is_folded else c
            if self.halvings:
                factor = Elements.of(result, np.full((1, 1), 2.0**-self.halvings, np.float32))
                c = call.run.follower.compute(call.pc, "mul", (c, factor), np.multiply, result)
            if is_scaled:
                kind = "ue8m0" if bits(23) else "ue4m3"
                scales = [
                    self._scales(call, rank, 5, rows, bits(29, 2), kind),
                    self._scales(call, rank, 6, width, bits(4, 2), kind),
                ]
                d = products.multiply_scaled(call, a, b, c, scales, is_fp4=not is_padded)
            else:
                d = products.multiply(call, a, b, c, result, bool(bits(3)))
            d = d.changed(lambda x: np.concatenate(np.split(x, 2, 1))) if is_folded else d
            _write(call, rank, *where, d, access)


def _require_all_lanes(call: UnitCall) -> None:
    if any(call.get(0, piece=at) for at in range(len(call.step.values[0].pieces))):
        raise call.lacks("a product with lanes that are turned off")


@table.lowers("tcgen05.mma")
def _multiply(out: Assembler, op: Opcode, d: str, a: str, b: str, described: str, *rest: str) -> None:
    op.require(family := op.which(*(f"kind::{name}" for name in _TYPES)).removeprefix("kind::"))
    op.has(*(f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")))
    scale_count, scales = 0, list[RegisterValue]()
    if op.has("block_scale"):
        depth, (block,) = 64 if family.startswith("mxf4") else 32, op.numbers(r"block(\d+)") or (32,)
        (scale_count,) = op.numbers(r"scale_vec::(\d)X") or (depth // block,)
        scales, rest = [_address(out, place) for place in rest[:2]], rest[2:]
    elif rest[0][0] == "{":
        if any(item != "0" for item in ptx.items(rest[0])):
            out.unit(_require_all_lanes, out.value(rest[0]))
        rest = rest[1:]
    product = _TensorMemoryProduct(
        op.numbers(_GROUP)[0], family, a[0] != "[", scale_count, int(rest[1], 0) if rest[1:] else 0
    )
    left = out.value(a, "b64") if product.is_a_shared else _address(out, a)
    values = _address(out, d), left, out.value(b, "b64"), out.value(described), out.value(rest[0], "pred")
    out.unit(partial(each_lane, product), *values, *scales)


def _copy(blocks: int, rows: int, row_bytes: int, spreading: str, call: UnitCall) -> None:
    """Its operands are the address and the descriptor."""
    lane = np.arange(_LANES)
    source = {"": lane, "warpx4": lane % 32, "warpx2::02_13": lane % 64, "warpx2::01_23": lane // 64 * 32 + lane % 32}[
        spreading
    ]
    offsets, columns = (
        swizzles.chunks_of(call.get(1), rows, row_bytes).ravel(),
        (call.get(0) & 0xFFFF) + np.arange(row_bytes // 4),
    )
    for rank in [call.rank] if blocks == 1 else [call.rank & ~1, call.rank | 1]:
        chunks = call.read(call.storage.shared[rank], offsets, CHUNK, *_access(call, Unit.PRODUCTS, Is.ASYNC_PROXY))
        words = Elements("b32", *chunks).changed(lambda x: x.reshape(rows, -1, 4)[source])
        _write(call, rank, lane, columns, words, _access(call, Unit.PRODUCTS))


@table.lowers("tcgen05.cp")
def _copying(out: Assembler, op: Opcode, place: str, descriptor: str) -> None:
    (rows, bits), spreading = op.numbers(r"(\d+)x(\d+)b"), op.which("warpx4", "warpx2::02_13", "warpx2::01_23")
    op.require(rows >= LANES)
    copy = partial(_copy, op.numbers(_GROUP)[0], rows, bits // 8, spreading)
    out.unit(partial(each_lane, copy), _address(out, place), out.value(descriptor, "b64"))


def _commit(call: UnitCall) -> None:
    call.state(_Issued, call.index).count += 1
    (own, offset), node = call.shared(call.get(0)), call.done(call.agent(Unit.PRODUCTS))
    for rank in lanes_of(call.get(1) & 0xFFFF or 1 << own):
        mbarriers.at(call, rank, offset).count(call, 1, 0, node)


@table.lowers("tcgen05.commit")
def _committing(out: Assembler, op: Opcode, place: str, ranks: str = "0") -> None:
    op.has("mbarrier::arrive::one", "multicast::cluster")
    op.numbers(_GROUP)
    out.unit(partial(each_lane, _commit), out.generic_address(place, memory.space_of(op)), out.value(ranks))
