"""Blackwell's tensor memory and its tensor core. The manual's section 9.7.16. No GPU has confirmed this.

Tensor memory has 128 lanes of 512 columns of 32 bits. Here it lies column by column, so that the 16 lanes which an
instruction takes together are neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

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
from fkverify.emulation.ptx.units import mbarriers, plans, products, swizzles
from fkverify.emulation.ptx.units.calls import UnitCall, each_lane, lanes_of
from fkverify.emulation.ptx.units.swizzles import CHUNK, ROW_BYTES
from fkverify.errors import Deadlock, OutOfBounds

_LANES, _COLUMNS, _RUN = 128, 512, 16  # a run is the lanes of one column that are checked together
_COLUMN_BYTES, _RUN_BYTES = 4 * _LANES, 4 * _RUN
_IN_ORDER, _ASYNC_PROXY, _WRITE = map(int, (Is.IN_ORDER, Is.ASYNC_PROXY, Is.WRITE))
_GROUP = r"cta_group::(\d)"
_EIGHT_BITS = ("e4m3", "e5m2", "", "e2m3", "e3m2", "e2m1")
_BYTES_BEFORE_PADDING = {"e2m1": 8, "e2m3": 12, "e3m2": 12}  # in a chunk of 16 elements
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
    taken: int = 0  # a bit for each column that is allocated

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
    return call.agent(unit), _IN_ORDER | flags, call.state(_Issued, call.index).count


class _TensorMemoryTile:
    """Some lanes of some columns. Kernels use the same few again and again, so each is worked out once."""

    def __init__(self, lanes: Array, columns: Array) -> None:
        self.lanes, self.columns = lanes, columns
        self.is_inside = lanes.max() < _LANES and not lanes[0] % _RUN and columns.max() < _COLUMNS
        self.column_bits = sum(1 << column for column in columns.tolist())
        self.runs = (columns[:, None] * _COLUMN_BYTES + 4 * lanes[::_RUN]).ravel()  # their offsets, by column
        self.words = 4 * lanes[:, None] + columns * _COLUMN_BYTES  # likewise, by lane and column


@lru_cache(maxsize=1 << 10)
def _rectangle(address: int, rows: int, width: int) -> _TensorMemoryTile:
    """With 64 rows, it has the first half of each warp's lanes."""
    first_lane, first_column = divmod(address, 1 << 16)
    lanes = np.arange(rows) // 16 * 32 + np.arange(rows) % 16 if rows == 64 else np.arange(rows)
    return _TensorMemoryTile(first_lane + lanes, first_column + np.arange(width))


@lru_cache(maxsize=1 << 10)
def _elements_of(tile: _TensorMemoryTile, size: int) -> plans.ElementOffsets:
    """As a matrix of elements of `size` bytes."""
    return plans.ElementOffsets.of((tile.words[..., None] + np.arange(0, 4, size)).reshape(len(tile.lanes), -1))


def _memory_of(call: UnitCall, rank: int, tile: _TensorMemoryTile) -> Bytes:
    state, lanes, columns = _of_block(call, rank), tile.lanes, tile.columns
    if not tile.is_inside or tile.column_bits & ~state.taken:
        what = f"lanes {lanes.min()} to {lanes.max()} of the columns {columns.min()} to {columns.max()}"
        raise OutOfBounds(f"it touches {what}, which are not all allocated tensor memory {call.ending()}")
    assert state.memory
    return state.memory


def _check(
    call: UnitCall, rank: int, tile: _TensorMemoryTile, access: tuple[int, int, int], is_write: bool = False
) -> Bytes:
    """For an access that its caller makes itself. A write is taken to change its bytes."""
    memory, (agent, flags, epoch) = _memory_of(call, rank, tile), access
    if is_write:
        call.run.workspace.marks[: len(tile.runs)] = 1
        call.machine.changes += 1
    call.check(memory, tile.runs, _RUN_BYTES, agent, flags | _WRITE * is_write, epoch)
    return memory


def _read(call: UnitCall, rank: int, tile: _TensorMemoryTile, access: tuple[int, ...]) -> Elements:
    """Words, by lane and column."""
    data, tags = call.read(_memory_of(call, rank, tile), tile.runs, _RUN_BYTES, *access)
    return Elements("b32", data, tags).changed(lambda x: x.reshape(-1, len(tile.lanes), 4).swapaxes(0, 1))


def _write(call: UnitCall, rank: int, tile: _TensorMemoryTile, words: Elements, access: tuple[int, ...]) -> None:
    """An element of 16 bits takes a word's lower half."""

    def in_runs(x: Array) -> Array:
        wide = x if x.shape[-1] == 4 else np.concatenate([x, np.zeros_like(x)], -1)
        by_column = np.ascontiguousarray(wide).view(f"V{4 * x.itemsize}")[..., 0].T
        return np.ascontiguousarray(by_column).view(x.dtype).reshape(-1, _RUN_BYTES)

    call.write(_memory_of(call, rank, tile), tile.runs, *words.changed(in_runs)[1:], *access)


def _span(first: int, count: int) -> int:
    return (1 << count) - 1 << first


def _allocate(call: UnitCall) -> None:
    state, count = _of_block(call, call.rank), call.get(1)
    if count not in (32, 64, 128, 256, 512):
        raise OutOfBounds(f"tensor memory cannot be allocated in {count} columns {call.ending()}")
    free = [first for first in range(0, _COLUMNS, count) if not state.taken & _span(first, count)]
    if not free:
        return call.block(call.mask, lambda: f"{count} free columns of tensor memory")
    state.allocated[free[0]] = count, call.pc
    state.taken |= _span(free[0], count)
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
    """Runs a `tcgen05.dealloc`. It counts as a write, so whatever may still use the columns races with it."""
    state, first, count = _of_block(call, call.rank), call.get(0) & 0xFFFF, call.get(1)
    if state.allocated.get(first, (0,))[0] != count:
        raise OutOfBounds(f"{count} columns of tensor memory from {first} on were not allocated so {call.ending()}")
    garbage = Elements("b32", np.full((_LANES, count, 4), 0xFF, np.uint8))
    _write(call, call.rank, _rectangle(first, _LANES, count), garbage, call.as_a_thread())
    state.taken &= ~_span(first, count)
    del state.allocated[first]
    call.run.wake()


@table.lowers("tcgen05.dealloc")
def _deallocation(out: Assembler, op: Opcode, address: str, count: str) -> None:
    op.has("sync", "aligned")
    op.numbers(_GROUP)
    warps.meet(out)
    out.unit(_free, out.value(address), out.value(count))


@lru_cache(maxsize=1 << 10)
def _places(
    address: int, shape: str, count: int, second_half: int, is_packed: bool
) -> tuple[_TensorMemoryTile, Array, Array]:
    """The tile that a warp's registers cover, and each one's flat place in it, by lane.

    Unless they are packed, also each one's word of tensor memory, by register.
    """
    lane, column = _SHAPES[shape](*np.ogrid[:LANES, :count][:2])
    column = column * (1 + is_packed) + np.arange(LANES)[:, None] // 16 * second_half
    column = np.stack([column, column + 1], -1).reshape(LANES, -1) if is_packed else column
    columns, among = np.unique(column, return_inverse=True)
    tile = _TensorMemoryTile((address >> 16) + np.arange(lane.max() + 1), (address & 0xFFFF) + columns)
    places = lane.repeat(1 + is_packed, 1) * len(columns) + among.reshape(LANES, -1)
    return tile, places.ravel(), np.ascontiguousarray(tile.words.take(places).T // 4)


def _move(is_load: bool, shape: str, second_half: int, is_packed: bool, call: UnitCall) -> None:
    """Runs a `tcgen05.ld` or `tcgen05.st`. Its operands are the registers and the address."""
    address, size = call.get(1), 2 if is_packed else 4
    tile, places, words = _places(address, shape, len(call.step.values[0].pieces), second_half, is_packed)
    if not 0 <= (address >> 16) - LANES * (call.warp.index % 4) <= LANES - len(tile.lanes):
        what = f"warp {call.warp.index} can reach only its own 32 lanes of tensor memory"
        raise OutOfBounds(f"{what}, and asks for lane {address >> 16} {call.ending()}")
    access = _access(call, Unit.TENSOR_LOADS if is_load else Unit.TENSOR_STORES)
    if not (is_packed or call.machine.has_tags):
        stored = _check(call, call.rank, tile, access, not is_load).data.view(np.uint32)
        if is_load:
            call.storage.registers[call.index, call.places(0)] = stored.take(words)
        else:
            stored[words] = call.storage.registers[call.index].take(call.places(0), 0)
    elif is_load:
        loaded = _read(call, call.rank, tile, access)
        call.set_elements(0, loaded.changed(lambda x: x.reshape(-1, 4).take(places, 0)[None, :, :size]))
    else:
        order, registers = np.unique(places, return_index=True)[1], call.elements(0, f"b{8 * size}")
        by_lane = registers.changed(lambda x: x.reshape(-1, size).take(order, 0).reshape(len(tile.lanes), -1, size))
        _write(call, call.rank, tile, by_lane, access)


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


def _chunks(call: UnitCall, descriptor: int, kind: str, outer: int, is_transposed: bool) -> Array:
    if descriptor >> 52 & 1:
        raise call.lacks("a matrix descriptor with an absolute leading address")
    return swizzles.chunks_of(descriptor, outer, ROW_BYTES, is_transposed * max(1, bits_of(kind) // 8)).ravel()


def _joined(parts: list[Elements], axis: int) -> Elements:
    tags = None if parts[0].tags is None else np.concatenate([part.tags for part in parts], axis)  # type: ignore[arg-type]
    return Elements(parts[0].type, np.concatenate([part.data for part in parts], axis), tags)


def _cut(words: Elements, kind: str) -> Elements:
    _, data, tags = words.changed(lambda x: x.reshape(len(x), -1))
    return Elements.from_bytes(kind, data, tags)


class _Described(NamedTuple):
    """What a product's instruction descriptor says."""

    result: str
    kinds: tuple[str, str]
    rows: int  # of each block
    width: int
    is_transposed: tuple[bool, bool]
    is_negated: bool
    saturates: bool
    scale_kind: str
    scale_bytes: tuple[int, int]  # the first in each word that are A's, and B's


@lru_cache(maxsize=1 << 10)
def _described(descriptor: int, family: str, is_scaled: bool, blocks: int) -> _Described | None:
    def bits(first: int, count: int = 1) -> int:
        return descriptor >> first & (1 << count) - 1

    if bits(2) or (is_scaled and bits(31)):
        return None
    a_kind, b_kind = (_TYPES[family][bits(first, 2 if family.startswith("mxf4") else 3)] for first in (7, 10))
    return _Described(
        result="f32" if is_scaled else ("f16", "f32", "s32")[bits(4, 2)],
        kinds=(a_kind, b_kind),
        rows=(bits(27, 2) << 7 if is_scaled else bits(24, 5) << 4) // blocks,
        width=bits(17, 6) << 3,
        is_transposed=(bool(bits(15)), bool(bits(16))),
        is_negated=bits(13) != bits(14),
        saturates=bool(bits(3)),
        scale_kind="ue8m0" if bits(23) else "ue4m3",
        scale_bytes=(bits(29, 2), bits(4, 2)),
    )


@dataclass(frozen=True)
class _TensorMemoryProduct:
    """A `tcgen05.mma`.

    Its operands are D, A, B, the instruction descriptor, whether D is added, and the addresses of the scales.
    """

    blocks: int
    family: str
    is_a_shared: bool
    scale_count: int  # along the sum; 0 for a product without scales
    halvings: int  # of D

    @property
    def _is_padded(self) -> bool:
        return self.family.endswith("f8f6f4")

    def _scales(self, call: UnitCall, rank: int, form: _Described, which: int) -> Elements:
        """Of A or of B. Those of 32 rows take a column, and each quarter of the lanes has a copy."""
        count, first = (form.rows, form.width)[which], form.scale_bytes[which]
        tile = _rectangle(call.get(5 + which) & 0xFFFF, LANES, -(-count // LANES))
        words = _read(call, rank, tile, _access(call, Unit.PRODUCTS))
        chosen = words.changed(
            lambda x: x.swapaxes(0, 1).reshape(-1, 4)[:count, first : first + self.scale_count, None]
        )
        return chosen._replace(type=form.scale_kind)

    def _layout(self, call: UnitCall, form: _Described, which: int) -> tuple[int, str, int, bool]:
        """Of A, or of one block's part of B, in shared memory."""
        outer = (form.rows, form.width // self.blocks)[which]
        return call.get(1 + which), form.kinds[which], outer, form.is_transposed[which]

    def _from_shared(self, call: UnitCall, rank: int, form: _Described, which: int) -> Elements:
        _, kind, outer, is_transposed = layout = self._layout(call, form, which)
        access, shared = _access(call, Unit.PRODUCTS, _ASYNC_PROXY), call.storage.shared[rank]
        offsets = _chunks(call, *layout)
        if self._is_padded and kind in _BYTES_BEFORE_PADDING:  # which is not read, and need not be written
            words = offsets[:, None] + np.arange(0, _BYTES_BEFORE_PADDING[kind], 4)
            taints = call.check(shared, words.ravel(), 4, *access).reshape(words.shape).max(1)
        else:
            taints = call.check(shared, offsets, CHUNK, *access)
        chunks = call.peek(shared, offsets, CHUNK, taints)
        return swizzles.operand(kind, *chunks, outer, is_transposed, self._is_padded)

    def _tile_of_a(self, call: UnitCall, form: _Described) -> _TensorMemoryTile:
        if (form.rows, self.blocks) == (64, 2):
            return _TensorMemoryTile(
                (call.get(1) >> 16) + np.arange(64), (call.get(1) & 0xFFFF) + np.arange(ROW_BYTES // 4)
            )
        return _rectangle(call.get(1), form.rows, ROW_BYTES // 4)

    def _a(self, call: UnitCall, rank: int, form: _Described) -> Elements:
        if self.is_a_shared:
            return self._from_shared(call, rank, form, 0)
        kind, words = form.kinds[0], _read(call, rank, self._tile_of_a(call, form), _access(call, Unit.PRODUCTS))
        a = _cut(words, "b8" if self._is_padded else kind)
        return a._replace(type=kind, data=a.data >> 2 & 0xF if self._is_padded and kind == "e2m1" else a.data)

    def _in_general(self, call: UnitCall, form: _Described, adds: bool) -> None:
        result, rows, access = form.result, form.rows, _access(call, Unit.PRODUCTS)
        ranks = [call.rank] if self.blocks == 1 else [call.rank & ~1, call.rank | 1]
        b = _joined([self._from_shared(call, rank, form, 1) for rank in ranks], 0).changed(lambda x: x.swapaxes(0, 1))
        is_folded = (rows, self.blocks) == (64, 2)  # D's second half then lies in the upper lanes
        tile = _rectangle(call.get(0), rows * (1 + is_folded), form.width // (1 + is_folded))
        for rank in ranks:
            a, c = self._a(call, rank, form), products.zeros(result, rows, form.width)
            a = products.negated(a) if form.is_negated else a
            if adds:
                c = _read(call, rank, tile, access).changed(lambda x: x[..., : bits_of(result) // 8])
                c = (c.changed(lambda x: np.concatenate([x[:rows], x[rows:]], 1)) if is_folded else c)._replace(
                    type=result
                )
            if self.halvings:
                factor = Elements.of(result, np.full((1, 1), 2.0**-self.halvings, np.float32))
                c = call.run.follower.compute(call.pc, "mul", (c, factor), np.multiply, result)
            if self.scale_count:
                scales = [self._scales(call, rank, form, which) for which in (0, 1)]
                d = products.multiply_scaled(call, a, b, c, scales, is_fp4=not self._is_padded)
            else:
                d = products.multiply(call, a, b, c, result, form.saturates)
            _write(call, rank, tile, d.changed(lambda x: np.concatenate(np.split(x, 2, 1))) if is_folded else d, access)

    def _placed_in_shared(self, call: UnitCall, form: _Described, which: int) -> plans.Placed:
        layout, shared = self._layout(call, form, which), call.storage.shared[call.rank]
        call.check(shared, _chunks(call, *layout), CHUNK, *_access(call, Unit.PRODUCTS, _ASYNC_PROXY))
        return shared.record.data, plans.in_shared(*layout, bool(which))

    def _by_the_engine(self, call: UnitCall, form: _Described, adds: bool) -> None:
        access, b = _access(call, Unit.PRODUCTS), self._placed_in_shared(call, form, 1)
        if self.is_a_shared:
            a = self._placed_in_shared(call, form, 0)
        else:
            tile = self._tile_of_a(call, form)
            a = _check(call, call.rank, tile, access).record.data, _elements_of(tile, bits_of(form.kinds[0]) // 8)
        tile = _rectangle(call.get(0), form.rows, form.width)
        if adds:
            _check(call, call.rank, tile, access)
        d = _check(call, call.rank, tile, access, is_write=True).record.data, _elements_of(tile, 4)
        plans.multiply(call, form.kinds, a, b, d, adds, form.is_negated)

    def __call__(self, call: UnitCall) -> None:
        if not (form := _described(call.get(3), self.family, self.scale_count > 0, self.blocks)):
            raise call.lacks("sparse products, and fp4 products 96 deep")
        if form.rows not in (64, _LANES) or not 0 < form.width <= 256:
            raise OutOfBounds(f"a tensor core has no product of {form.rows} x {form.width} {call.ending()}")
        is_plain = self.blocks == 1 and not (self.scale_count or self.halvings or call.machine.has_tags)
        multiply = self._by_the_engine if is_plain and plans.serve(form.result, *form.kinds) else self._in_general
        multiply(call, form, bool(call.get(4)) != call.step.values[4].is_negated)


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
    """Runs a `tcgen05.cp`. Its operands are the address and the descriptor."""
    lane = np.arange(_LANES)
    source = {"": lane, "warpx4": lane % 32, "warpx2::02_13": lane % 64, "warpx2::01_23": lane // 64 * 32 + lane % 32}[
        spreading
    ]
    offsets = swizzles.chunks_of(call.get(1), rows, row_bytes).ravel()
    tile = _rectangle(call.get(0) & 0xFFFF, _LANES, row_bytes // 4)
    for rank in [call.rank] if blocks == 1 else [call.rank & ~1, call.rank | 1]:
        chunks = call.read(call.storage.shared[rank], offsets, CHUNK, *_access(call, Unit.PRODUCTS, _ASYNC_PROXY))
        words = Elements("b32", *chunks).changed(lambda x: x.reshape(rows, -1, 4)[source])
        _write(call, rank, tile, words, _access(call, Unit.PRODUCTS))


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
