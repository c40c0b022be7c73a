"""The check of races: each access is held against the earlier ones in its `ShadowCell`.

Two writes that nothing orders are a fault at once. A read is one only if its value matters, so it is tainted. A read
that a later write races with has already happened: it becomes a suspect, and is tainted when the launch runs again.
"""

from __future__ import annotations

from typing import Any

from fkverify.emulation.ptx.engine import ordering
from fkverify.emulation.ptx.engine.pointers import (
    access_at,
    cell_at,
    compiled,
    i64,
    inlined,
    lowest,
    origin_at,
    pool_at,
    region_at,
    u32,
)
from fkverify.emulation.ptx.engine.state import (
    ALL_LANES,
    EARLIER_LAUNCH,
    FORBIDDEN,
    LANES,
    MOST_ORIGINS,
    SUSPECT_ENTRIES,
    UNITS,
    AccessRecord,
    Conflict,
    Hazard,
    Is,
    MachineState,
    Region,
    Stop,
    Unit,
    Warp,
)

# Numba folds plain integers best.
_STRONG, _VOLATILE, _BLOCK_SCOPE, _SILENT = map(int, (Is.STRONG, Is.VOLATILE, Is.BLOCK_SCOPE, Is.SILENT))
_ASYNC_PROXY, _IN_ORDER, _WRITE, _COPIES = map(int, (Is.ASYNC_PROXY, Is.IN_ORDER, Is.WRITE, Unit.COPIES))
_NO_LIST = -2


@inlined
def begin(m: MachineState, w: Warp, agent: int, flags: int) -> None:
    """Describes the access of the warp's present step."""
    access = m.access
    access.agent, access.warp, access.pc, access.flags = agent, w.number, m.pc, flags
    access.time, access.epoch = m.nodes.count, w.epoch
    m.known, m.viewer, m.made = w.known, UNITS * w.number, 0


@inlined
def _copy(goal: AccessRecord, source: AccessRecord) -> None:
    goal.agent, goal.warp, goal.pc, goal.flags = source.agent, source.warp, source.pc, source.flags
    goal.time, goal.epoch = source.time, source.epoch


@inlined
def _record(m: MachineState, region: Region, following: int, flags: int) -> int:
    """Of the present access, before `following`. Neighbouring cells mostly have one history, and share it."""
    if not (m.made and m.made_next == following and m.made_pool == region.pool and m.made_flags == flags):
        pool = pool_at(region.pool)
        record = access_at(pool.items, pool.count)
        _copy(record, m.access)
        record.next, record.flags = following, m.access.flags | flags
        m.made, m.made_next, m.made_pool, m.made_flags = pool.count, following, region.pool, flags
        pool.count += 1
    return m.made


@inlined
def _is_own(m: MachineState, record: AccessRecord) -> bool:
    """Whether the present access may join that record: nothing has been released or met between them."""
    return record.agent == m.access.agent and record.epoch == m.access.epoch and record.flags == m.access.flags


@compiled
def _unordered(m: MachineState, w: Warp, record: AccessRecord, lanes: int, lane: int) -> int:
    """The lanes of an earlier access that the present one races with, or -1 if only a proxy fence is missing.

    `lanes` are those of the earlier one, or 0 if they are no longer known.
    """
    access = m.access
    both, is_own_warp = record.flags & access.flags, record.warp == w.number
    if both & _STRONG and not (both & _VOLATILE and is_own_warp):  # `volatile` does not make a warp move in step
        is_in_block = record.warp // m.warps_in_block == w.number // m.warps_in_block
        if is_in_block or not (record.flags | access.flags) & _BLOCK_SCOPE:
            return 0
    if both & _IN_ORDER and record.agent == access.agent:
        return 0
    if record.agent == UNITS * w.number:
        unordered = ordering.lanes_not_met(w, lane, lanes, record.epoch) if lane >= 0 else 0
        if unordered:
            return unordered
    elif not ordering.follows(m, record.agent, record.time, 0):
        return lanes or ALL_LANES
    elif record.agent == UNITS * w.number + _COPIES and lane >= 0 and w.copies_shared < record.time <= w.copies_waited:
        return lanes & ~(1 << lane)  # a wait shows a thread only its own copies
    is_generic_write = record.flags & _WRITE and record.agent >= 0 and record.agent % UNITS == 0
    if is_generic_write and access.flags & (_ASYNC_PROXY | _WRITE) == _ASYNC_PROXY:
        return 0 if ordering.follows(m, record.agent, record.time, 1) else -1
    return 0


@compiled
def note(
    m: MachineState,
    origin: Conflict,
    cause: int,
    region: int,
    offset: int,
    lane: int,
    other: AccessRecord,
    other_lanes: int,
) -> None:
    origin.cause, origin.region, origin.offset, origin.lane, origin.other_lanes = (
        cause,
        region,
        offset,
        lane,
        other_lanes,
    )
    _copy(origin.access, m.access)
    _copy(origin.other, other)


@compiled
def taint(
    m: MachineState, cause: int, region: int, offset: int, lane: int, other: AccessRecord, other_lanes: int
) -> int:
    """The tag for what comes of two instructions in that way. It stands for the first time that they met."""
    m.needs_taints = 1
    for number in range(m.origin_count - 1, 0, -1):
        origin = origin_at(m.origins, number)
        if origin.access.pc == m.access.pc and origin.other.pc == other.pc and origin.cause == cause:
            return number
    if m.origin_count < MOST_ORIGINS:
        note(m, origin_at(m.origins, m.origin_count), cause, region, offset, lane, other, other_lanes)
        m.origin_count += 1
    return m.origin_count - 1


@inlined
def _suspect(m: MachineState, region: Region, cell: int, reader: AccessRecord) -> Any:
    """The entry of a read in the table of suspects: its key, and then its lanes and its taint."""
    key = (
        ((region.start + (cell << region.shift)) * 0x1_0000_01B3 + reader.agent) * 0x9E37_79B9_7F4A_7C1 + reader.epoch
    ) | 1 << 62
    slot = (key * -0x61C8_8646_80B5_83EB >> 32) & SUSPECT_ENTRIES - 1
    while i64(m.suspects)[2 * slot] not in (0, key):
        slot = slot + 1 & SUSPECT_ENTRIES - 1
    return i64(m.suspects + 16 * slot), key


@compiled
def _check_read(m: MachineState, w: Warp, address: int, at: int, lane: int) -> int:
    """The taint of a read from one cell. Of writes that all have the same bits, it need follow only one."""
    region = region_at(address)
    cell, items, offset = cell_at(region.cells, at), pool_at(region.pool).items, at << region.shift
    number = cell.updates
    while number and (m.access.flags & (_STRONG | _VOLATILE | _BLOCK_SCOPE) != _STRONG or number == cell.updates):
        record = access_at(items, number)
        unordered = _unordered(m, w, record, cell.writers if number == cell.updates else 0, lane)
        if unordered:
            cause = Hazard.NO_PROXY_FENCE.value if unordered < 0 else Hazard.READ_AFTER_WRITE.value
            return taint(m, cause, address, offset, lane, record, unordered)
        number = record.next
    number, lanes = cell.writes, 0 if cell.updates else cell.writers
    if number == FORBIDDEN or not (number or cell.updates or region.is_global):
        return taint(m, Hazard.UNWRITTEN.value, address, offset, lane, m.access, 0)
    while number:
        record = access_at(items, number)
        is_a_writer = lane >= 0 and record.agent == m.access.agent and lanes >> lane & 1
        unordered = _unordered(m, w, record, lanes, lane)
        if not unordered or (is_a_writer and unordered > 0):
            break
        if not record.flags & _SILENT:
            cause = Hazard.NO_PROXY_FENCE.value if unordered < 0 else Hazard.READ_AFTER_WRITE.value
            return taint(m, cause, address, offset, lane, record, unordered)
        number, lanes = record.next, 0
    return 0


@inlined
def _read(m: MachineState, w: Warp, address: int, at: int, lane: int, cleared: int) -> int:
    """Gives the taint. `cleared` is a list of writes that this access is known to follow in every lane."""
    region = region_at(address)
    cell, origin = cell_at(region.cells, at), 0
    if cell.writes != cleared or cell.updates:
        origin = _check_read(m, w, address, at, lane)
    if m.suspect_count and m.is_tainting:
        entry, _ = _suspect(m, region, at, m.access)
        if entry[1] >> max(lane, 0) & 1:
            origin = entry[1] >> LANES
    if not (cell.reads and _is_own(m, access_at(pool_at(region.pool).items, cell.reads))):
        cell.reads, cell.readers = _record(m, region, cell.reads, 0), 0
    cell.readers |= 1 << max(lane, 0)
    return origin


@compiled
def _races_with_writes(m: MachineState, w: Warp, address: int, at: int, lane: int, number: int, lanes: int) -> bool:
    region = region_at(address)
    while number:
        record = access_at(pool_at(region.pool).items, number)
        unordered = _unordered(m, w, record, lanes, lane)
        if unordered:
            note(m, m.fault, Hazard.WRITE_AFTER_WRITE.value, address, at << region.shift, lane, record, unordered)
            return True
        number, lanes = record.next, 0
        if record.flags & m.access.flags & _STRONG and not m.access.flags & _BLOCK_SCOPE:
            break  # the rest are atomic too
    return False


@compiled
def _suspect_reads(m: MachineState, w: Warp, address: int, at: int, lane: int) -> bool:
    """Returns whether the write follows them all, whichever lane it is."""
    region = region_at(address)
    cell = cell_at(region.cells, at)
    number, lanes, is_clear = cell.reads, cell.readers, True
    while number:
        record = access_at(pool_at(region.pool).items, number)
        is_clear &= not (lanes and record.warp == w.number and record.epoch >= w.met_all)
        unordered = _unordered(m, w, record, lanes, lane)
        if unordered:
            origin = taint(m, Hazard.WRITE_AFTER_READ.value, address, at << region.shift, lane, record, unordered)
            entry, key = _suspect(m, region, at, record)
            m.suspect_count += entry[0] == 0
            entry[0], entry[1], is_clear = key, (entry[1] | unordered) & ALL_LANES | origin << LANES, False
        number, lanes = record.next, 0
    return is_clear


@compiled
def _write(m: MachineState, w: Warp, address: int, at: int, lane: int, changes: bool) -> int:
    """`m.scratch` has a list of writes and one of reads that this access is known to follow."""
    region, cleared = region_at(address), i64(m.scratch)
    cell, items, bit = cell_at(region.cells, at), pool_at(region.pool).items, 1 << max(lane, 0)
    if cell.writes == FORBIDDEN:
        m.region, m.address = address, at << region.shift
        return Stop.STRAY.value
    is_strong = m.access.flags & _STRONG
    if not (changes or is_strong) and (cell.writes or region.is_global) and not cell.updates:
        head = access_at(items, cell.writes)
        if not (
            cell.writes and head.agent == m.access.agent and head.epoch == m.access.epoch and head.agent % UNITS == 0
        ):
            cell.writes, cell.writers = _record(m, region, cell.writes, _SILENT), 0
        cell.writers |= bit
        return 0
    if cell.updates and _races_with_writes(m, w, address, at, lane, cell.updates, cell.writers):
        return Stop.RACE.value
    if cell.writes and cell.writes != cleared[0]:
        if _races_with_writes(m, w, address, at, lane, cell.writes, 0 if cell.updates else cell.writers):
            return Stop.RACE.value
        if access_at(items, cell.writes).warp != w.number or access_at(items, cell.writes).epoch < w.met_all:
            cleared[0] = cell.writes
    if changes and cell.reads and cell.reads != cleared[1] and _suspect_reads(m, w, address, at, lane):
        cleared[1] = cell.reads
    if is_strong:
        if not (cell.updates and _is_own(m, access_at(items, cell.updates))):
            cell.updates = _record(m, region, cell.updates, 0)
        cell.writers = bit
    else:
        cell.writes, cell.writers = _record(m, region, 0, 0), bit
        cell.reads = cell.updates = cell.released = cell.released_in_block = 0
    return 0


@compiled
def prepare(m: MachineState, address: int, size: int, is_write: bool) -> int:
    """The event that must be handled before the present access may touch a region, if any."""
    region, event = region_at(address), 0
    if (
        region.earlier_use
        and (is_write or region.earlier_use == _WRITE)
        and not ordering.follows(m, EARLIER_LAUNCH, 1, 0)
    ):
        event = Stop.DEPENDENT.value
    elif not is_write:
        region.was_read = 1
    elif not region.is_writable:
        event = Stop.FIRST_WRITE.value
    elif region.cells and size < 1 << region.shift:
        event = Stop.FINER.value
    m.region, m.size = address, size
    return event


@compiled
def check(m: MachineState, w: Warp, first: int, count: int, mask: int, size: int) -> int:
    """Checks and records the places `first` to `count` of `m.regions` and `m.offsets`. Returns an event, or 0.

    With a `mask` they are a warp's lanes. For a write, `m.marks` says whether each changes its bytes. For a read, it
    is given each one's taint.
    """
    regions, offsets, marks, is_write = i64(m.regions), i64(m.offsets), u32(m.marks), m.access.flags & _WRITE
    cleared, last = i64(m.scratch), 0
    for place in range(first, count):
        if mask and not mask >> place & 1:
            continue
        address, lane = regions[place], place if mask else -1
        region, origin = region_at(address), 0
        if address != last:
            cleared[0], cleared[1], last = 0 if region.is_global else _NO_LIST, _NO_LIST, address
        for at in range(
            offsets[place] >> region.shift, (offsets[place] + size - 1 >> region.shift) + 1 if region.cells else 0
        ):
            if is_write:
                event = _write(m, w, address, at, lane, marks[place] != 0)
                if event:
                    return event
                continue
            found, writes = _read(m, w, address, at, lane, cleared[0]), cell_at(region.cells, at).writes
            if found:
                origin = found
            elif writes != cleared[0] and writes and not cell_at(region.cells, at).updates:
                head = access_at(pool_at(region.pool).items, writes)
                if head.warp != w.number or (head.epoch < w.met_all and head.agent == m.viewer) or lane < 0:
                    cleared[0] = writes
        if not is_write:
            marks[place] = origin
    return Stop.SUSPECTS.value if m.suspect_count > m.most_suspects else 0


@compiled
def synchronise(m: MachineState, w: Warp, lane: int, reads: bool, released: int, released_in_block: int) -> None:
    """A strong access to a lane's place takes what was released there. If it writes, it leaves its own nodes.

    One that does both passes on what it found.
    """
    region = region_at(i64(m.regions)[lane])
    if not region.cells:
        return
    cell = cell_at(region.cells, i64(m.offsets)[lane] >> region.shift)
    is_near = not region.is_global or cell.releasing_block == w.number // m.warps_in_block
    found = cell.released_in_block if is_near else cell.released
    if reads and not m.access.flags & Is.UNOBSERVED.value:
        ordering.acquire(m, w, 1 << lane, found)
    if m.access.flags & _WRITE:
        is_same = is_near and cell.released_in_block == cell.released and released == released_in_block
        cell.released = ordering.join(m, cell.released if reads else 0, released)
        cell.released_in_block = (
            cell.released if is_same else ordering.join(m, found if reads else 0, released_in_block)
        )
        cell.releasing_block = w.number // m.warps_in_block


@inlined
def first_taint(tags: int, mask: int, rows: int) -> int:
    """Among some lanes of a word's first rows of tags."""
    for row in range(rows):
        rest = mask
        while rest:
            origin = u32(tags)[LANES * row + lowest(rest)]
            if origin:
                return origin
            rest &= rest - 1
    return 0


@compiled
def unwritten(m: MachineState, lane: int) -> int:
    """The taint of the old value that an atomic operation finds at a lane's place."""
    address, offset = i64(m.regions)[lane], i64(m.offsets)[lane]
    region = region_at(address)
    cell = cell_at(region.cells, offset >> region.shift)
    if cell.writes or cell.updates or region.is_global:
        return 0
    return taint(m, Hazard.UNWRITTEN.value, address, offset, lane, m.access, 0)
