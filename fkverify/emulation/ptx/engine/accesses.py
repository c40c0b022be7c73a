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
    fill,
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
    NOBODY,
    SUSPECT_ENTRIES,
    UNITS,
    AccessRecord,
    Conflict,
    Fence,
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
_ASYNC_PROXY, _IN_ORDER, _WRITE = map(int, (Is.ASYNC_PROXY, Is.IN_ORDER, Is.WRITE))
_COPIES, _REPLICATED = int(Unit.COPIES), int(Is.REPLICATED)
_WRITES_BACK, _NON_COHERENT = int(Is.WRITES_BACK), int(Is.NON_COHERENT)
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
    """The record of the present access, which goes before `following`.

    Neighbouring cells mostly have one history, and share it.
    """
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
    """The lanes of an earlier access that the present one races with, or -1 if only a cache is in the way.

    `lanes` are those of the earlier one, or 0 if they are no longer known.
    """
    access = m.access
    both, is_own_warp = record.flags & access.flags, record.warp == w.number
    is_in_block = is_own_warp or record.warp // m.warps_in_block == w.number // m.warps_in_block
    # `volatile` makes neither a warp move in step, nor a load and a store one update.
    are_atomic = both & _STRONG and not (both & _WRITES_BACK or (both & _VOLATILE and is_own_warp))
    if are_atomic and (is_in_block or not (record.flags | access.flags) & _BLOCK_SCOPE):
        return 0
    if record.agent == NOBODY or (both & _IN_ORDER and record.agent == access.agent):
        return 0
    if both & _REPLICATED and is_own_warp and record.pc == access.pc:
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
    if access.flags & _NON_COHERENT and not is_in_block and not record.flags & _SILENT:
        return -1
    if access.flags & _WRITE or not is_generic_write:
        return 0
    is_global = region_at(m.checked_region).is_global != 0
    needs_barrier = m.trusts_no_compiler and is_global and is_in_block and not is_own_warp
    if needs_barrier and not ordering.follows(m, record.agent, record.time, Fence.AUTHORS_BARRIER.value):
        return -1
    if access.flags & _ASYNC_PROXY and (is_global or not m.trusts_no_compiler):
        fence = Fence.GLOBAL_PROXY.value if is_global else Fence.SHARED_PROXY.value
        return 0 if ordering.follows(m, record.agent, record.time, fence) else -1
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
            cause = Hazard.NO_FENCE.value if unordered < 0 else Hazard.READ_AFTER_WRITE.value
            return taint(m, cause, address, offset, lane, record, unordered)
        number = record.next
    number, lanes = cell.writes, 0 if cell.updates else cell.writers
    if number == FORBIDDEN or not (number or cell.updates or region.starts_written):
        return taint(m, Hazard.UNWRITTEN.value, address, offset, lane, m.access, 0)
    while number:
        record = access_at(items, number)
        is_a_writer = lane >= 0 and record.agent == m.access.agent and lanes >> lane & 1
        unordered = _unordered(m, w, record, lanes, lane)
        if not unordered or (is_a_writer and unordered > 0):
            break
        if not record.flags & _SILENT:
            cause = Hazard.NO_FENCE.value if unordered < 0 else Hazard.READ_AFTER_WRITE.value
            return taint(m, cause, address, offset, lane, record, unordered)
        number, lanes = record.next, 0
    return 0


@inlined
def _is_for_any_lane(m: MachineState, w: Warp, region: Region, number: int) -> bool:
    """Whether the present access, if it follows a list of records in one lane, does so in all."""
    head = access_at(pool_at(region.pool).items, number)
    return number == 0 or head.warp != w.number or (head.epoch < w.met_all and head.agent == m.viewer)


@compiled
def _reads(m: MachineState, w: Warp, address: int, first: int, count: int, mask: int, size: int) -> None:
    """Neighbouring cells mostly have one history, so what was decided for the last one is kept."""
    region, offsets, marks = region_at(address), i64(m.offsets), u32(m.marks)
    cells, shift, has_suspects = region.cells, region.shift, m.suspect_count * m.is_tainting
    followed, is_for_any_lane = 0 if region.starts_written else _NO_LIST, True  # a list of writes
    before = after = _NO_LIST  # a list of reads, and what it has become
    for place in range(first, count):
        if mask and not mask >> place & 1:
            continue
        lane, bit, origin = place if mask else -1, 1 << place if mask else 1, 0
        for at in range(offsets[place] >> shift, (offsets[place] + size - 1 >> shift) + 1):
            cell = cell_at(cells, at)
            if cell.writes != followed or cell.updates or not (is_for_any_lane or cell.writers == bit):
                found = _check_read(m, w, address, at, lane)
                if found:
                    origin = found
                elif not cell.updates:
                    followed, is_for_any_lane = cell.writes, mask == 0 or _is_for_any_lane(m, w, region, cell.writes)
            if has_suspects:
                entry, _ = _suspect(m, region, at, m.access)
                origin = entry[1] >> LANES if entry[1] & bit else origin
            if cell.reads != after and cell.reads != before:
                is_own = cell.reads and _is_own(m, access_at(pool_at(region.pool).items, cell.reads))
                before, after = cell.reads, cell.reads if is_own else _record(m, region, cell.reads, 0)
            cell.readers = cell.readers | bit if cell.reads == after else bit
            cell.reads = after
        marks[place] = origin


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
def _suspect_reads(m: MachineState, w: Warp, address: int, at: int, lane: int) -> None:
    region = region_at(address)
    cell = cell_at(region.cells, at)
    number, lanes = cell.reads, cell.readers
    while number:
        record = access_at(pool_at(region.pool).items, number)
        unordered = _unordered(m, w, record, lanes, lane)
        if unordered:
            origin = taint(m, Hazard.WRITE_AFTER_READ.value, address, at << region.shift, lane, record, unordered)
            entry, key = _suspect(m, region, at, record)
            m.suspect_count += entry[0] == 0
            m.suspected += 1
            entry[0], entry[1] = key, (entry[1] | unordered) & ALL_LANES | origin << LANES
        number, lanes = record.next, 0


@compiled
def _write(m: MachineState, w: Warp, address: int, at: int, lane: int, changes: bool) -> int:
    region = region_at(address)
    cell, items, bit = cell_at(region.cells, at), pool_at(region.pool).items, 1 << max(lane, 0)
    if cell.writes == FORBIDDEN:
        m.region, m.address = address, at << region.shift
        return Stop.STRAY.value
    is_strong = m.access.flags & _STRONG
    if not (changes or is_strong) and (cell.writes or region.starts_written) and not cell.updates:
        head = access_at(items, cell.writes)
        if not (
            cell.writes and head.agent == m.access.agent and head.epoch == m.access.epoch and head.agent % UNITS == 0
        ):
            cell.writes, cell.writers = _record(m, region, cell.writes, _SILENT), 0
        cell.writers |= bit
        return 0
    if cell.updates and _races_with_writes(m, w, address, at, lane, cell.updates, cell.writers):
        return Stop.RACE.value
    if _races_with_writes(m, w, address, at, lane, cell.writes, 0 if cell.updates else cell.writers):
        return Stop.RACE.value
    if changes:
        _suspect_reads(m, w, address, at, lane)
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
def _writes(m: MachineState, w: Warp, address: int, first: int, count: int, mask: int, size: int) -> int:
    """A plain write to a cell with the same history as the last one needs no check of its own."""
    region, offsets, marks = region_at(address), i64(m.offsets), u32(m.marks)
    cells, shift = region.cells, region.shift
    writes, reads, made, for_any_writer, for_any_reader = _NO_LIST, _NO_LIST, 0, False, False
    for place in range(first, count):
        if mask and not mask >> place & 1:
            continue
        lane, bit, changes = place if mask else -1, 1 << place if mask else 1, marks[place] != 0
        for at in range(offsets[place] >> shift, (offsets[place] + size - 1 >> shift) + 1):
            cell = cell_at(cells, at)
            is_alike = changes and cell.writes == writes and cell.reads == reads and not cell.updates
            if is_alike and (for_any_writer or cell.writers == bit) and (for_any_reader or cell.readers == bit):
                cell.writes, cell.writers, cell.reads = made, bit, 0
                continue
            old_writes, old_reads, suspected = cell.writes, cell.reads, m.suspected
            event = _write(m, w, address, at, lane, changes)
            if event:
                return event
            if changes and not cell.updates and m.suspected == suspected:
                writes, reads, made = old_writes, old_reads, cell.writes
                for_any_writer = mask == 0 or _is_for_any_lane(m, w, region, writes)
                for_any_reader = mask == 0 or _is_for_any_lane(m, w, region, reads)
    return 0


@compiled
def check(m: MachineState, w: Warp, address: int, first: int, count: int, mask: int, size: int) -> int:
    """Checks and records an access to a region, at the places `first` to `count` of `m.offsets`. Gives a stop, or 0.

    With a `mask` they are a warp's lanes. For a write, `m.marks` says whether each changes its bytes. For a read, it
    is given each one's taint.
    """
    m.checked_region = address
    if not region_at(address).cells:
        fill(m.marks + 4 * first, (count - first) * m.is_tainting, 0)
    elif m.access.flags & _WRITE:
        event = _writes(m, w, address, first, count, mask, size)
        return event or (Stop.SUSPECTS.value if m.suspect_count > m.most_suspects else 0)
    else:
        _reads(m, w, address, first, count, mask, size)
    return 0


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
    """The first taint among some lanes of a word's first rows of tags."""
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
    if cell.writes or cell.updates or region.starts_written:
        return 0
    return taint(m, Hazard.UNWRITTEN.value, address, offset, lane, m.access, 0)
