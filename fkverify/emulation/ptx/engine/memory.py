"""Loads, stores, atomic operations and `cp.async`, for a warp.

A step's first two words are the halves of its address. `count` elements of `size` bytes follow it.
"""

from __future__ import annotations

from fkverify.emulation.ptx.engine import accesses, ordering
from fkverify.emulation.ptx.engine.pointers import (
    address_of,
    block_at,
    call_handler,
    cluster_at,
    compiled,
    i64,
    inlined,
    lanes_not_zero,
    lowest,
    pool_at,
    region_at,
    tags_of,
    u8,
    u16,
    u32,
    word_of,
)
from fkverify.emulation.ptx.engine.state import (
    ALL_LANES,
    LANES,
    MOST_GROUPS,
    RANK_BITS,
    ROOM,
    UNITS,
    WINDOW_BITS,
    WORD,
    Is,
    MachineState,
    StateSpace,
    StepRecord,
    Stop,
    Unit,
    Warp,
)

_GLOBAL, _CLUSTER, _LOCAL, _CONSTANT, _SHARED, _GENERIC = map(int, StateSpace)
_STRONG, _RELEASE, _BLOCK_SCOPE, _WRITE = map(int, (Is.STRONG, Is.RELEASE, Is.BLOCK_SCOPE, Is.WRITE))
_IN_BLOCK, _IN_WINDOW = (1 << RANK_BITS) - 1, (1 << WINDOW_BITS) - 1


@compiled
def _find(m: MachineState, w: Warp, space: int, address: int, lane: int, size: int) -> tuple[int, int]:
    """The region that an address is in, or 0, and its offset there."""
    if space == _GENERIC and 0 < address >> WINDOW_BITS <= _CONSTANT:
        space, address = address >> WINDOW_BITS, address & _IN_WINDOW
    if space == _SHARED:
        return address_of(block_at(w.block).shared), address & _IN_BLOCK
    if space == _CLUSTER:
        rank = (address & ALL_LANES) >> RANK_BITS
        block = block_at(cluster_at(w.cluster).blocks, min(rank, m.blocks_in_cluster - 1))
        return address_of(block.shared), address & _IN_BLOCK if rank < m.blocks_in_cluster else address
    if space == _LOCAL:
        is_inside = 0 <= address <= m.frame_size - size
        return address_of(
            cluster_at(w.cluster).local
        ), w.local_start + lane * m.frame_size + address if is_inside else -1
    if space == _CONSTANT:
        return address_of(m.constants), address
    if not 0 <= address - region_at(m.last_tensor).start < region_at(m.last_tensor).size:
        for number in range(m.tensor_count):
            if 0 <= address - region_at(i64(m.tensors)[number]).start < region_at(i64(m.tensors)[number]).size:
                m.last_tensor = i64(m.tensors)[number]
                break
        else:
            return 0, address
    return m.last_tensor, address - region_at(m.last_tensor).start


@compiled
def tainted(m: MachineState, tags: int, mask: int, rows: int) -> int:
    """The event, if a value that must be right is tainted. `m.size` then has its origin."""
    for row in range(rows):
        if lanes_not_zero(tags + WORD * row) & mask:
            m.size = accesses.first_taint(tags, mask, rows)
            return Stop.TAINTED.value
    return 0


@compiled
def is_full(m: MachineState, w: Warp) -> bool:
    shared = pool_at(address_of(cluster_at(w.cluster).pool))
    return bool(
        min(m.nodes.capacity - m.nodes.count, m.pool.capacity - m.pool.count, shared.capacity - shared.count) < ROOM
    )


@compiled
def _may_be_absent(m: MachineState, w: Warp, region: int) -> bool:
    """Whether it is the shared memory of another block of the cluster, which is gone or may be yet to start."""
    own = block_at(w.block)
    for rank in range(m.blocks_in_cluster):
        block = block_at(cluster_at(w.cluster).blocks, rank)
        if address_of(block.shared) == region and rank != own.rank and block.shared.cells:
            return not (block.living and own.has_met_cluster)
    return False


@compiled
def _locate(m: MachineState, w: Warp, step: StepRecord, at: int, space: int, offset: int, mask: int, size: int) -> int:
    """Fills `m.regions` and `m.offsets` from the address in the step's words `at` and `at + 1`, or gives an event.

    `m.region` is then the one region of all lanes, or 0.
    """
    if is_full(m, w):
        return Stop.FULL.value
    if m.is_tainting and (tainted(m, tags_of(w, step, at), mask, 4) or tainted(m, tags_of(w, step, at + 1), mask, 4)):
        m.address = -1
        return Stop.TAINTED.value
    low, high, offsets, regions = (
        u32(word_of(w, step, at)),
        u32(word_of(w, step, at + 1)),
        i64(m.offsets),
        i64(m.regions),
    )
    is_write, first = m.access.flags & _WRITE != 0, lowest(mask)
    first_address = low[first] + (high[first] << 32) + offset
    address, start = _find(m, w, space, first_address, first, size)
    if m.blocks_in_cluster > 1 and _may_be_absent(m, w, address):
        return Stop.BLOCK_ABSENT.value
    if address and address != address_of(cluster_at(w.cluster).local):  # most often, all are in that region
        least = most = every = start
        for lane in range(LANES):
            place = low[lane] + (high[lane] << 32) + (offset - first_address + start) if mask >> lane & 1 else start
            offsets[lane], regions[lane] = place, address
            least, most, every = min(least, place), max(most, place), every | place
        if least >= 0 and most <= region_at(address).size - size and not (every | region_at(address).start) & size - 1:
            return accesses.prepare(m, address, size, is_write)
    while mask:
        lane = lowest(mask)
        m.address = low[lane] + (high[lane] << 32) + offset
        m.region, offsets[lane] = _find(m, w, space, m.address, lane, size)
        regions[lane], m.size, mask = m.region, size, mask & mask - 1
        if not m.region:
            return Stop.UNMAPPED.value
        if not 0 <= offsets[lane] <= region_at(m.region).size - size:
            m.address = offsets[lane]
            return Stop.STRAY.value
        if (region_at(m.region).start + offsets[lane]) & size - 1:
            m.address = offsets[lane]
            return Stop.MISALIGNED.value
        event = accesses.prepare(m, m.region, size, is_write)
        if event:
            return event
    m.region = 0
    return 0


@compiled
def check_places(m: MachineState, w: Warp, count: int, size: int) -> int:
    """For a unit's access, which is to `m.region`."""
    region, m.size = region_at(m.region), size
    for place in range(count):
        m.address = i64(m.offsets)[place]
        if not 0 <= m.address <= region.size - size:
            return Stop.STRAY.value
        if (region.start + m.address) & size - 1:
            return Stop.MISALIGNED.value
    if is_full(m, w):
        return Stop.FULL.value
    return accesses.prepare(m, m.region, size, m.access.flags & _WRITE != 0) or accesses.check(
        m, w, m.region, 0, count, 0, size
    )


@inlined
def _place(m: MachineState, lane: int) -> int:
    return region_at(i64(m.regions)[lane]).data + i64(m.offsets)[lane]


@inlined
def _tags_place(m: MachineState, lane: int) -> int:
    """The address of a lane's tags, or 0 where the region has none."""
    region = region_at(i64(m.regions)[lane])
    return region.tags and region.tags + 4 * i64(m.offsets)[lane]


@inlined
def _get(place: int, size: int) -> int:
    return u32(place)[0] if size == 4 else u16(place)[0] if size == 2 else u8(place)[0]


@compiled
def _gather(m: MachineState, w: Warp, step: StepRecord, first: int, mask: int) -> None:
    """Reads each lane's bytes into the step's words from `first` on."""
    size, offsets = step.size, i64(m.offsets)
    for element in range(step.count):
        word = u32(word_of(w, step, first + element))
        if mask == ALL_LANES and m.region and size == 4:
            data = region_at(m.region).data + 4 * element
            for lane in range(LANES):
                word[lane] = u32(data + offsets[lane])[0]
            continue
        rest = mask
        while rest:
            word[lowest(rest)] = _get(_place(m, lowest(rest)) + size * element, size)
            rest &= rest - 1
    while m.has_tags and mask:
        lane = lowest(mask)
        source, origin, mask = _tags_place(m, lane), u32(m.marks)[lane] * m.is_tainting, mask & mask - 1
        for element in range(step.count):
            tags = u32(tags_of(w, step, first + element))
            for byte in range(4):
                tag = u32(source)[size * element + byte] if source and byte < size else 0
                tags[LANES * byte + lane] = origin if origin and byte < size else tag


@compiled
def _scatter(m: MachineState, w: Warp, step: StepRecord, first: int, mask: int) -> int:
    """Writes each lane's bytes from the step's words from `first` on.

    `m.marks` then says which lanes changed their bytes.
    """
    size, marks, words = step.size, u32(m.marks), i64(m.scratch + 16)
    for element in range(step.count):
        words[element] = word_of(w, step, first + element)
    rest = mask
    while rest:
        lane = lowest(rest)
        place, changed, rest = _place(m, lane), 0, rest & rest - 1
        for element in range(step.count):
            value = u32(words[element])[lane]
            if size == 4:
                changed |= u32(place)[element] ^ value
                u32(place)[element] = value
            elif size == 2:
                changed |= u16(place)[element] ^ value & 0xFFFF
                u16(place)[element] = value
            else:
                changed |= u8(place)[element] ^ value & 0xFF
                u8(place)[element] = value
        marks[lane] = changed
        m.changes += changed != 0
    while m.has_tags and mask:
        lane = lowest(mask)
        goal, mask = _tags_place(m, lane), mask & mask - 1
        for element in range(step.count):
            if goal:
                for byte in range(size):
                    u32(goal)[size * element + byte] = u32(tags_of(w, step, first + element))[LANES * byte + lane]
            elif m.is_tainting and tainted(m, tags_of(w, step, first + element), 1 << lane, size):
                m.region, m.address = i64(m.regions)[lane], i64(m.offsets)[lane]
                return Stop.TAINTED.value
    return 0


@inlined
def _check(m: MachineState, w: Warp, mask: int, size: int) -> int:
    if m.region:
        return accesses.check(m, w, m.region, lowest(mask), LANES if mask & mask - 1 else lowest(mask) + 1, mask, size)
    event = 0
    while mask and not event:
        lane, mask = lowest(mask), mask & mask - 1
        event = accesses.check(m, w, i64(m.regions)[lane], lane, lane + 1, 1 << lane, size)
    return event


@inlined
def _poll(m: MachineState, w: Warp, lane: int) -> None:
    w.polled = w.polled * 31 + _place(m, lane) | 1
    m.is_polling |= region_at(i64(m.regions)[lane]).is_global


@inlined
def _released(m: MachineState, w: Warp, step: StepRecord, mask: int) -> tuple[int, int]:
    """The nodes that a strong write publishes: to the whole GPU, and to its own block."""
    if not step.flags & _RELEASE:
        return w.fenced, w.fenced_in_block
    node = ordering.release(m, w, mask, 0)
    return w.fenced if step.flags & _BLOCK_SCOPE else node, node


@compiled
def load(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    size = step.size * step.count
    accesses.begin(m, w, UNITS * w.number, step.flags)
    event = _locate(m, w, step, 0, step.space, step.number, mask, size)
    if event:
        return event
    rest = mask if step.flags & _STRONG else 0
    while rest:
        accesses.synchronise(m, w, lowest(rest), True, 0, 0)
        _poll(m, w, lowest(rest))
        m.known, rest = w.known, rest & rest - 1
    event = _check(m, w, mask, size)
    _gather(m, w, step, 2, mask)
    return event


@compiled
def _first_at_each_place(m: MachineState, mask: int) -> int:
    """Of lanes that store one word to one place, an H200 keeps the lowest's."""
    offsets, rest = i64(m.offsets), mask
    while rest:
        first, later = lowest(rest), 0
        for lane in range(LANES):
            later |= (lane > first and offsets[lane] == offsets[first]) << lane
        mask, rest = mask & ~later, rest & rest - 1 & ~later
    return mask


@compiled
def store(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    size = step.size * step.count
    accesses.begin(m, w, UNITS * w.number, step.flags | _WRITE)
    event = _locate(m, w, step, 0, step.space, step.number, mask, size)
    if event:
        return event
    if step.flags & Is.REPLICATED.value and step.count == 1:
        mask = _first_at_each_place(m, mask)
    event = _scatter(m, w, step, 2, mask) or _check(m, w, mask, size)
    if event:
        return event
    if step.flags & _STRONG:
        released, released_in_block = _released(m, w, step, mask)
        while mask:
            accesses.synchronise(m, w, lowest(mask), False, released, released_in_block)
            mask &= mask - 1
    return 0


@compiled
def atomic(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    """The address is followed by the handler's own words: the new value, the old one, and the operands."""
    size, marks = step.size * step.count, u32(m.marks)
    accesses.begin(m, w, UNITS * w.number, step.flags | _WRITE)
    event = _locate(m, w, step, 0, step.space, step.number, mask, size)
    if event:
        return event
    released, released_in_block = _released(m, w, step, mask)
    while mask:  # lanes take turns, since they may share an address
        lane, bit, mask = lowest(mask), mask & -mask, mask & mask - 1
        accesses.synchronise(m, w, lane, True, released, released_in_block)
        m.known, marks[lane] = w.known, 0
        if not step.flags & Is.UNOBSERVED.value:
            _poll(m, w, lane)
        if region_at(i64(m.regions)[lane]).cells:
            marks[lane] = accesses.unwritten(m, lane)
        _gather(m, w, step, 2 + step.count, bit)
        call_handler(step.handler, w.registers, step.words + 8, bit, address_of(m), w.tags)
        event = _scatter(m, w, step, 2, bit) or _check(m, w, bit, size)
        if event:
            return event
    return 0


@compiled
def copy(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    """`cp.async`. Its words are the goal, the source, and how many bytes to read; the rest are zeros.

    The bytes land at once. Until the wait they are the unit's, so an access that could tell is a race.
    """
    size, counts, marks = step.size, u32(word_of(w, step, 4)), u32(m.marks)
    agent, sources, reading = (
        UNITS * w.number + Unit.COPIES.value,
        i64(m.scratch + 16),
        lanes_not_zero(word_of(w, step, 4)) & mask,
    )
    accesses.begin(m, w, agent, _WRITE)
    event = _locate(m, w, step, 0, _SHARED, 0, mask, size)  # first, so that an event finds nothing half done
    if event:
        return event
    accesses.begin(m, w, agent, 0)
    rest = reading
    while rest:  # the lanes that read as many bytes as each other
        wanted, alike = min(counts[lowest(rest)], size), 0
        for lane in range(LANES):
            alike |= (min(counts[lane], size) == wanted) << lane
        alike, rest = alike & rest, rest & ~alike
        event = _locate(m, w, step, 2, _GLOBAL, 0, alike, size if wanted == size else 1) or _check(
            m, w, alike, 1 if wanted < size else size
        )
        if event:
            return event
        while alike:
            lane, alike = lowest(alike), alike & alike - 1
            m.region, m.address = i64(m.regions)[lane], i64(m.offsets)[lane] + wanted - 1
            if m.address >= region_at(m.region).size:
                return Stop.STRAY.value
            sources[lane], sources[LANES + lane] = _place(m, lane), _tags_place(m, lane)
            sources[2 * LANES + lane] = marks[lane] * m.is_tainting
    accesses.begin(m, w, agent, _WRITE)
    _locate(m, w, step, 0, _SHARED, 0, mask, size)
    rest = mask
    while rest:
        lane, rest = lowest(rest), rest & rest - 1
        goal, wanted, changed = _place(m, lane), min(counts[lane], size), 0
        for at in range(size // 4 if wanted == size else 0):
            changed |= u32(goal)[at] ^ u32(sources[lane])[at]
            u32(goal)[at] = u32(sources[lane])[at]
        for at in range(size if wanted < size else 0):
            value = u8(sources[lane])[at] if at < wanted else 0
            changed |= u8(goal)[at] ^ value
            u8(goal)[at] = value
        marks[lane] = changed
        for at in range(size * m.has_tags):
            tag = u32(sources[LANES + lane])[at] if at < wanted and sources[LANES + lane] else 0
            u32(_tags_place(m, lane))[at] = sources[2 * LANES + lane] if at < wanted and m.is_tainting else tag
    return _check(m, w, mask, size)


@compiled
def commit_copies(m: MachineState, w: Warp, mask: int) -> None:
    node = ordering.new_node(m, UNITS * w.number + Unit.COPIES.value, 0, 0)
    w.epoch += 1
    while mask:
        lane, mask = lowest(mask), mask & mask - 1
        w.groups[MOST_GROUPS * lane + w.groups_committed[lane] % MOST_GROUPS] = node
        w.groups_committed[lane] += 1


@compiled
def wait_for_copies(m: MachineState, w: Warp, mask: int, left_pending: int) -> None:
    latest = 0
    while mask:
        lane, mask = lowest(mask), mask & mask - 1
        done = w.groups_committed[lane] - min(left_pending, MOST_GROUPS - 1)
        if done > 0:
            latest = max(latest, w.groups[MOST_GROUPS * lane + (done - 1) % MOST_GROUPS])
    if latest > w.copies_waited:
        w.known, w.copies_waited = ordering.join(m, w.known, latest), latest
