"""The copy engine: bulk copies, TMA, their reductions, and `st.async`. The manual's sections 9.7.9.25 to 9.7.9.28.

A copy is made when it is issued. Its bytes are its agent's until a wait shows that it is done.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, to_tf32
from fkverify.emulation.ir import ptx
from fkverify.emulation.ptx import table, tensor_maps
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import Is, StateSpace, Unit
from fkverify.emulation.ptx.lowering import memory
from fkverify.emulation.ptx.opcodes import Opcode, bits_of
from fkverify.emulation.ptx.regions import Bytes
from fkverify.emulation.ptx.steps import RegisterValue
from fkverify.emulation.ptx.tensor_maps import TensorMap
from fkverify.emulation.ptx.units import mbarriers
from fkverify.emulation.ptx.units.calls import UnitCall, each_lane, lanes_of
from fkverify.emulation.ptx.units.swizzles import CHUNK, swizzled
from fkverify.errors import OutOfBounds

_TO_MBARRIER = "mbarrier::complete_tx::bytes"
_NAN = 0x7FF7  # TMA fills every 16 bits of a float with this
_REDUCTIONS: dict[str, tuple[Callable[..., Array], str]] = {
    "add": (np.add, "add"),
    "min": (np.fmin, "fmin"),
    "max": (np.fmax, "fmax"),
    **{name: (getattr(np, f"bitwise_{name}"), "") for name in ("and", "or", "xor")},
    "inc": (lambda old, b: np.where(old >= b, 0, old + 1), ""),
    "dec": (lambda old, b: np.where((old == 0) | (old > b), b, old - 1), ""),
}


class _Payload(NamedTuple):
    data: Array  # rows of bytes
    tags: Array | None


@dataclass
class _BulkGroups:
    """A warp's bulk groups."""

    committed: dict[int, list[tuple[int, int]]] = field(
        default_factory=dict
    )  # by lane: the ends of reads and of writes
    count: int = 0


def _grouped(call: UnitCall, unit: Unit, flags: int = 0) -> tuple[int, int, int]:
    """An access that the next bulk group will cover, as `UnitCall.check` takes it."""
    return call.agent(unit), Is.ASYNC_PROXY | flags, call.state(_BulkGroups, call.index).count


def _deposit(
    call: UnitCall, goal: Bytes, offsets: Array, payload: _Payload, reduction: str, kind: str, access: tuple[Any, ...]
) -> None:
    data, tags = payload
    if reduction:
        access = access[0], access[1] | Is.STRONG, *access[2:]
        call.run.workspace.marks[: len(offsets)] = 0
        call.check(goal, offsets[:1], data.shape[1], access[0], access[1] | Is.WRITE, *access[2:])  # so it has cells
        old = call.peek(goal, offsets, data.shape[1], np.zeros(len(offsets), np.uint32))
        function, formula = _REDUCTIONS[reduction]
        terms = [Elements.from_bytes(kind, *each) for each in (old, payload)]
        result = call.run.follower.compute(call.pc, formula or "add", terms, function, kind)
        _, data, tags = result.changed(lambda x: x.reshape(len(offsets), -1))
    call.write(goal, offsets, data, tags, *access)


def _deliver(
    call: UnitCall, goal: int, offsets: Callable[[int], Array], payload: _Payload, size: int, barrier: int, ranks: int,
    agent: int, pairs: bool = False, reduction: str = "", kind: str = "",
) -> None:  # fmt: skip
    """Writes a copy's bytes to shared memory.

    They go to the same offset in each block of the mask `ranks`, or else in the goal's own.
    """
    (own, start), (signalled, barrier_offset) = call.shared(goal), call.shared(barrier)
    for rank in lanes_of(ranks or 1 << own):
        call.shared(rank << 24)
        flags = Is.ASYNC_PROXY * ("bulk" in call.step.written.opcode)
        _deposit(call, call.storage.shared[rank], offsets(start), payload, reduction, kind, (agent, flags))
        told = rank & ~1 | signalled & 1 if pairs else rank if ranks else signalled
        mbarriers.at(call, told, barrier_offset).count(call, 0, -size, call.done(agent))


def _copy(signals: bool, reduction: str, kind: str, call: UnitCall) -> None:
    """Runs a `cp.async.bulk`.

    Its operands are the goal, the source, the size, and then the mbarrier and the mask of blocks.
    """
    (source, start), size, agent = call.find(call.get(1)), call.get(2), call.new_agent()
    if size % CHUNK:
        raise OutOfBounds(f"a bulk copy of {size} bytes, which is not a multiple of {CHUNK} {call.ending()}")
    steps = np.arange(0, size, CHUNK)
    reading = (agent, Is.ASYNC_PROXY) if signals else _grouped(call, Unit.BULK_READS)
    payload = _Payload(*call.read(source, start + steps, CHUNK, *reading))
    if signals:
        _deliver(
            call,
            call.get(0),
            steps.__add__,
            payload,
            size,
            call.get(3),
            call.get(4) & 0xFFFF,
            agent,
            False,
            reduction,
            kind,
        )
    else:
        goal, start = call.find(call.get(0))
        _deposit(call, goal, start + steps, payload, reduction, kind, _grouped(call, Unit.BULK_WRITES))


def _spaces(op: Opcode) -> list[StateSpace]:
    """The goal's, and the source's."""
    op.has(*memory.SPACES, "L2::cache_hint", "bulk_group", "noftz", "tile")
    return [memory.SPACES[word] for word in op.text.split(".") if word in memory.SPACES]


def _anywhere(out: Assembler, place: str, space: StateSpace) -> RegisterValue:
    """A generic address. One of the block's own shared memory is given its rank."""
    address = out.generic_address(place, space)
    if space == StateSpace.SHARED:
        out.compute("bfi.b64", address, "%cluster_ctarank", address, 24, 8)
    return address


def _signalling(out: Assembler, op: Opcode, rest: tuple[str, ...], space: StateSpace) -> list[RegisterValue]:
    """The mbarrier, and the mask of blocks."""
    return [_anywhere(out, rest[0], space), out.value(rest[1] if op.has("multicast::cluster") else 0)]


@table.lowers("cp.async.bulk", "cp.reduce.async.bulk")
def _bulk(out: Assembler, op: Opcode, goal: str, source: str, size: str, *rest: str) -> None:
    (to, origin), signals = _spaces(op), op.has(_TO_MBARRIER)
    values = [_anywhere(out, goal, to), _anywhere(out, source, origin), out.value(size)]
    copy = partial(_copy, signals, op.which(*_REDUCTIONS), "".join(op.types))
    out.unit(partial(each_lane, copy), *values, *(_signalling(out, op, rest, to) if signals else ()))


class _Box(NamedTuple):
    """A box in pieces of `size` bytes, in their order in shared memory."""

    size: int
    offsets: Array  # from the tensor's address
    is_inside: Array
    is_stored: Array  # an H200 stores the whole of the 16 bytes in which a row ends


_decoded = lru_cache(maxsize=1 << 10)(tensor_maps.decode)


def _tensor_map(call: UnitCall, operand: int) -> TensorMap:
    region, offset = call.find(call.get(operand))
    if (offset % 64 and not region.record.is_global) or offset + tensor_maps.SIZE > len(region.data):
        raise OutOfBounds(f"there can be no tensor map at {region.describe(offset)} {call.ending()}")
    described = _decoded(region.data[offset : offset + tensor_maps.SIZE].tobytes())
    if described.is_interleaved or described.swizzle_atomicity > 1:
        raise call.lacks("this layout of a tensor map")
    return described


@lru_cache(maxsize=1 << 10)
def _box(described: TensorMap, corner: tuple[int, ...], rows: tuple[int, ...]) -> _Box:
    """`rows` take the place of the second axis, in a gather or a scatter."""
    bits, length = tensor_maps.element_bits(described.type), described.box[0]
    first, end, row = (count * bits // 8 for count in (corner[0], described.sizes[0], length))
    size = math.gcd(CHUNK, end if first + row > end else 0, 8 if bits == 4 else 4 if bits == 6 else 0)
    offsets = np.arange(first, first + row, size)
    masks = (offsets >= 0) & (offsets < np.array([[end], [end + -end % CHUNK]]))
    for axis, stride in enumerate(described.strides, 1):
        steps = np.arange(0, described.box[axis], described.element_strides[axis])
        along = (np.array(rows) if rows else corner[axis] + steps)[:, None]
        offsets = (along * stride + offsets).ravel()
        masks = ((along >= 0) & (along < described.sizes[axis]) & masks[:, None]).reshape(2, -1)
    return _Box(size, offsets, *masks)


@lru_cache(maxsize=1 << 8)
def _tile(element: str, width: int, swizzle: int, atomicity: int, pieces: int, size: int, start: int) -> Array:
    """Where a box's `pieces`, of `size` bytes each, lie in shared memory."""
    offsets, bits = np.arange(pieces) * size, tensor_maps.element_bits(element)
    row = width * bits // 8
    if "_p" in element:  # 16 elements are padded to 16 bytes
        offsets, row = offsets // (2 * bits) * CHUNK + offsets % (2 * bits), width
    if row < swizzle:
        offsets = offsets // row * swizzle + offsets % row
    return swizzled(start + offsets, swizzle, CHUNK << atomicity)


def _in_shared(call: UnitCall, described: TensorMap, box: _Box, start: int) -> Array:
    if start % 128:
        raise OutOfBounds(f"a tile for TMA at shared address {start}, which is not a multiple of 128 {call.ending()}")
    layout = described.type, described.box[0], described.swizzle, described.swizzle_atomicity
    return _tile(*layout, len(box.offsets), box.size, start)


def _located(call: UnitCall, operand: int, is_by_rows: bool) -> tuple[TensorMap, _Box, Bytes, Array]:
    """With the tensor's region, and the pieces' offsets there."""
    described = _tensor_map(call, operand)
    count = len(call.step.values[operand + 1].pieces)
    corner = tuple((call.get(operand + 1, piece=at) + 2**31) % 2**32 - 2**31 for at in range(count))
    if (
        len(described.sizes) != (2 if is_by_rows else count)
        or corner[0] * tensor_maps.element_bits(described.type) % 128
    ):
        what = f"rank {len(described.sizes)} at {list(corner)}: the ranks must agree, and rows start at 16 bytes"
        raise OutOfBounds(f"TMA cannot place a box of {what} {call.ending()}")
    box = _box(described._replace(address=0), corner, corner[1:] if is_by_rows else ())
    tensor, start = call.find(described.address)
    return described, box, tensor, start + box.offsets


def _load(is_by_rows: bool, pairs: bool, call: UnitCall) -> None:
    """Runs a TMA load. Its operands are the goal, the map, the corner, the mbarrier and the mask of blocks."""
    (described, box, tensor, offsets), agent = _located(call, 1, is_by_rows), call.new_agent()
    data, tags = inside = call.read(tensor, offsets[box.is_inside], box.size, agent, Is.ASYNC_PROXY)
    if len(data) < len(offsets):
        filling = _NAN if described.fills_with_nan else 0
        data = (
            np.full(len(box.offsets) * box.size // 2 + 1, filling, np.uint16)
            .view(np.uint8)[: len(box.offsets) * box.size]
            .reshape(-1, box.size)
        )
        data[box.is_inside] = inside[0]
        if inside[1] is not None:
            tags = np.zeros(data.shape, np.uint32)
            tags[box.is_inside] = inside[1]
    if described.rounds_to_tf32:
        data = to_tf32(data.view(np.float32), "rn").view(np.uint8)
    places = partial(_in_shared, call, described, box)
    _deliver(
        call, call.get(0), places, _Payload(data, tags), data.size, call.get(3), call.get(4) & 0xFFFF, agent, pairs
    )


def _store(is_by_rows: bool, reduction: str, call: UnitCall) -> None:
    """Runs a TMA store or reduction. Its operands are the map, the corner and the source."""
    described, box, tensor, offsets = _located(call, 0, is_by_rows)
    is_stored = box.is_inside | box.is_stored & (offsets < len(tensor.data))  # past its end, an allocation is padded
    places, offsets = _in_shared(call, described, box, call.shared(call.get(2))[1])[is_stored], offsets[is_stored]
    payload = _Payload(*call.read(call.storage.shared[call.rank], places, box.size, *_grouped(call, Unit.BULK_READS)))
    if len(offsets):
        _deposit(call, tensor, offsets, payload, reduction, described.type, _grouped(call, Unit.BULK_WRITES))


@table.lowers("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def _tensor(out: Assembler, op: Opcode, goal: str, source: str, *rest: str) -> None:
    (to, _), is_by_rows = _spaces(op), op.has("tile::gather4", "tile::scatter4")
    op.numbers(r"(\d)d")
    place, corner = ptx.items(goal if to == StateSpace.GLOBAL else source)
    tensor = out.generic_address(f"[{place}]", StateSpace.GENERIC), out.value(corner)
    if to == StateSpace.GLOBAL:
        store = partial(_store, is_by_rows, op.which(*_REDUCTIONS))
        out.unit(partial(each_lane, store), *tensor, _anywhere(out, source, StateSpace.SHARED))
    else:
        op.require(op.has(_TO_MBARRIER))
        pairs = op.numbers(r"cta_group::(\d)") == (2,)
        signalling = _signalling(out, op, rest, StateSpace.CLUSTER if pairs else to)
        out.unit(partial(each_lane, partial(_load, is_by_rows, pairs)), _anywhere(out, goal, to), *tensor, *signalling)


def _commit(call: UnitCall) -> None:
    groups = call.state(_BulkGroups, call.index)
    groups.count += 1
    ends = call.done(call.agent(Unit.BULK_READS)), call.done(call.agent(Unit.BULK_WRITES))
    for lane in lanes_of(call.mask):
        groups.committed.setdefault(lane, []).append(ends)


def _wait(left_pending: int, only_for_reads: bool, call: UnitCall) -> None:
    committed = call.state(_BulkGroups, call.index).committed
    call.run.last_waits[call.warp.number, "cp.async.bulk.wait_group"] = call.pc
    done = [
        each[-1 - left_pending] for lane in lanes_of(call.mask) if len(each := committed.get(lane, [])) > left_pending
    ]
    for node in max(done)[: 1 if only_for_reads else 2] if done else ():
        call.acquire(node)


@table.lowers("cp.async.bulk.commit_group", "cp.async.bulk.wait_group")
def _groups(out: Assembler, op: Opcode, *pending: str) -> None:
    out.unit(partial(_wait, int(pending[0], 0), op.has("read")) if pending else _commit)


def _store_async(reduction: str, kind: str, call: UnitCall) -> None:
    """Runs an `st.async` or a `red.async`. Its operands are the goal, the value and the mbarrier."""
    data, tags = call.words(1)
    for lane in lanes_of(call.mask):
        payload = _Payload(data[0, :, lane].reshape(1, -1), tags if tags is None else tags[0, :, lane].reshape(1, -1))
        goal, barrier, size = call.get(0, lane), call.get(2, lane), payload.data.size
        _deliver(
            call,
            goal,
            lambda start: np.array([start]),
            payload,
            size,
            barrier,
            0,
            call.new_agent(),
            False,
            reduction,
            kind,
        )


@table.lowers("st.async", "red.async")
def _asynchronous_store(out: Assembler, op: Opcode, goal: str, value: str, barrier: str) -> None:
    op.require(op.has(_TO_MBARRIER) and bits_of(op.type) >= 32)
    op.has("weak", "relaxed", "cluster", "v2", "v4")
    space, store = memory.space_of(op), partial(_store_async, op.which(*_REDUCTIONS), op.type)
    out.unit(store, out.generic_address(goal, space), out.value(value, op.type), out.generic_address(barrier, space))


def _clear(call: UnitCall) -> None:
    (region, start), size = call.find(call.get(0)), call.get(1)
    call.write(region, start + np.arange(0, size, 8), np.zeros((size // 8, 8), np.uint8), None, *call.as_a_thread())


@table.lowers("st.bulk")
def _bulk_store(out: Assembler, op: Opcode, goal: str, size: str, value: str) -> None:
    op.has("weak")
    out.unit(partial(each_lane, _clear), _anywhere(out, goal, memory.space_of(op)), out.value(size, "b64"))


_MAP_CHUNKS = np.arange(0, tensor_maps.SIZE, CHUNK)


def _replace(name: str, call: UnitCall) -> None:
    """Runs a `tensormap.replace`. Its operands are the map, the axis and the value."""
    region, start = call.find(call.get(0))
    bits = int.from_bytes(region.data[start : start + tensor_maps.SIZE].tobytes(), "little")
    data = tensor_maps.replaced(bits, name, call.get(2), call.get(1)).to_bytes(tensor_maps.SIZE, "little")
    call.write(region, start + _MAP_CHUNKS, np.frombuffer(data, np.uint8).reshape(-1, CHUNK), None, *call.as_a_thread())


@table.lowers("tensormap.replace")
def _replace_field(out: Assembler, op: Opcode, place: str, *operands: str) -> None:
    op.has("tile", "b1024")
    name = op.which(*tensor_maps.REPLACEABLE)
    op.require(name)
    axis, value = ("0", *operands)[-2:]
    out.unit(
        partial(each_lane, partial(_replace, name)),
        _anywhere(out, place, memory.space_of(op)),
        out.value(axis),
        out.value(value, op.type),
    )


def _publish(call: UnitCall) -> None:
    (goal, to), (source, origin) = call.find(call.get(0)), call.find(call.get(1))
    payload = call.read(source, origin + _MAP_CHUNKS, CHUNK, *call.as_a_thread())
    call.write(goal, to + _MAP_CHUNKS, *payload, *call.as_a_thread())


@table.lowers("tensormap.cp_fenceproxy")
def _copy_map(out: Assembler, op: Opcode, goal: str, source: str, size: str) -> None:
    op.has(*op.text.split("."))
    out.unit(_publish, _anywhere(out, goal, StateSpace.GLOBAL), _anywhere(out, source, StateSpace.SHARED))


def _cancel(to_all: bool, call: UnitCall) -> None:
    """Takes the next cluster that has not started, if there is one. The answer's words are its first block, and 1."""
    m, geometry = call.machine, call.run.geometry
    answer = np.zeros((1, 4), np.uint32)
    if m.next_cluster < m.cluster_count:
        order = call.run.job.clusters
        index = np.unravel_index(m.next_cluster if order is None else order[m.next_cluster], geometry.clusters, "F")
        answer[0], m.next_cluster = (*np.multiply(index, geometry.cluster), 1), m.next_cluster + 1
    ranks = (1 << len(call.storage.shared)) - 1 if to_all else 0
    payload = _Payload(answer.view(np.uint8), None)
    _deliver(call, call.get(0), lambda start: np.array([start]), payload, CHUNK, call.get(1), ranks, call.new_agent())


@table.lowers("clusterlaunchcontrol.try_cancel")
def _try_to_cancel(out: Assembler, op: Opcode, goal: str, barrier: str) -> None:
    op.has("async", _TO_MBARRIER)
    space, cancel = memory.space_of(op), partial(_cancel, op.has("multicast::cluster::all"))
    out.unit(partial(each_lane, cancel), _anywhere(out, goal, space), _anywhere(out, barrier, space))


@table.lowers("clusterlaunchcontrol.query_cancel")
def _query(out: Assembler, op: Opcode, result: str, answer: str) -> None:
    words = [out.temporary() for _ in range(4)]
    out.compute("mov.b128", RegisterValue(tuple(word.pieces[0] for word in words)), answer)
    op.has("get_first_ctaid", "v4")
    if op.has("is_canceled"):
        out.compute("setp.ne.u32", result, words[3], 0)
    elif axis := op.which(*(f"get_first_ctaid::{axis}" for axis in "xyz")):
        out.compute("mov.b32", result, words["xyz".index(axis[-1])])
    else:
        for goal, word in zip(ptx.items(result), words, strict=True):
            out.compute("mov.b32", goal, word)
