"""Starts clusters of blocks, and gives their warps their turns."""

from __future__ import annotations

import ctypes

from fkverify.emulation.ptx.engine import warps
from fkverify.emulation.ptx.engine.pointers import (
    address_of,
    block_at,
    cell_at,
    cluster_at,
    compiled,
    fill,
    i32,
    i64,
    warp_at,
)
from fkverify.emulation.ptx.engine.state import (
    ALL_LANES,
    BARRIERS,
    FORBIDDEN,
    LANES,
    WORD,
    Barrier,
    BlockRecord,
    Cluster,
    MachineState,
    Region,
    Stop,
    Warp,
)

_FIRST_BARRIER, _BARRIER_SIZE = BlockRecord.barriers.offset, ctypes.sizeof(Barrier)
_RUNNING_STATE, _GROUPS = Warp.living.offset, Warp.groups.offset
_STEPS_BETWEEN_PAUSES = 1 << 24


@compiled
def _forget(m: MachineState, region: Region) -> None:
    """Leaves it unwritten."""
    for at in range(region.size + (1 << region.shift) - 1 >> region.shift if region.cells else 0):
        cell = cell_at(region.cells, at)
        cell.writes = FORBIDDEN if cell.writes == FORBIDDEN else 0
        cell.reads = cell.updates = cell.released = cell.released_in_block = 0
    fill(region.tags, region.size * m.has_tags, 0)


@compiled
def _start_warp(m: MachineState, w: Warp, number: int) -> None:
    """`m.scratch` has its block's indices, and its cluster's."""
    fill(address_of(w) + _RUNNING_STATE, (_GROUPS - _RUNNING_STATE) // 4, 0)
    w.number, w.living = number, ALL_LANES >> max(0, LANES * (w.index + 1) - m.threads)
    for at in range(6):
        word = i32(m.index_words)[at]
        if word >= 0:
            fill(w.registers + word, LANES, i64(m.scratch)[at])
    # A register that is read before it is written has a NaN of any format.
    fill(w.registers + WORD * m.kept_words, LANES * m.variable_words, ALL_LANES)
    fill(w.tags + 4 * WORD * m.kept_words, 4 * LANES * m.variable_words * m.has_tags, 0)
    fill(w.owners, 2 * (m.kept_words + m.variable_words) if w.owners else 0, 0)


@compiled
def start(m: MachineState, cluster: Cluster) -> None:
    """Puts the launch's next cluster into that storage."""
    serial = i64(m.order)[m.next_cluster] if m.order else m.next_cluster
    m.next_cluster += 1
    cluster.serial, cluster.living = serial, m.blocks_in_cluster * m.warps_in_block
    cluster.turn, cluster.steps, cluster.pool.count = 0, 0, 1
    _forget(m, cluster.local)
    x, y, z = serial % m.clusters[0], serial // m.clusters[0] % m.clusters[1], serial // (m.clusters[0] * m.clusters[1])
    width, height, depth = m.cluster_shape[0], m.cluster_shape[1], m.cluster_shape[2]
    indices = i64(m.scratch)
    for rank in range(m.blocks_in_cluster):
        block = block_at(cluster.blocks, rank)
        block.living, block.number = m.warps_in_block, serial * m.blocks_in_cluster + rank
        block.has_met_cluster = 0
        fill(address_of(block) + _FIRST_BARRIER, BARRIERS * _BARRIER_SIZE // 4, 0)
        _forget(m, block.shared)
        indices[0], indices[1] = x * width + rank % width, y * height + rank // width % height
        indices[2], indices[3], indices[4], indices[5] = z * depth + rank // (width * height), x, y, z
        for index in range(m.warps_in_block):
            _start_warp(m, warp_at(block.warps, index), block.number * m.warps_in_block + index)


@compiled
def _run(m: MachineState, cluster: Cluster) -> int:
    """Runs a cluster until there is an event, or it has ended, or a round of its warps has only waited or spun."""
    count = m.blocks_in_cluster * m.warps_in_block
    idle, changes, spins = 0, m.changes, m.spins
    while cluster.living and idle < count:
        w = warp_at(cluster.warps, count - 1 - cluster.turn if m.is_reversed else cluster.turn)
        executed = m.executed
        event = warps.run(m, w) if w.living & ~w.blocked else 0
        cluster.steps += m.executed - executed
        if event:
            return event
        w.resting, cluster.turn = 0, (cluster.turn + 1) % count
        idle = idle + 1 if m.executed == executed else 0
        if m.executed > m.pause_at:
            m.pause_at = m.executed + _STEPS_BETWEEN_PAUSES
            return Stop.PAUSED.value
        if cluster.turn == 0:
            if m.spins > spins and m.changes == changes:
                break
            changes, spins = m.changes, m.spins
    return 0


@compiled
def advance(m: MachineState) -> int:
    """Runs the resident clusters until there is an event. One that ends gives its storage to the next."""
    stalled = 0
    while stalled < m.resident_count:
        cluster, changes = cluster_at(i64(m.residents)[m.current]), m.changes
        if not cluster.living and m.next_cluster < m.cluster_count:
            start(m, cluster)
        was_living = cluster.living
        event = _run(m, cluster)
        if event:
            return event
        if was_living and not cluster.living and m.tells_of_ends:
            return Stop.CLUSTER_ENDED.value
        stalled = stalled + 1 if m.changes == changes else 0
        if cluster.living or m.next_cluster == m.cluster_count:
            m.current = (m.current + 1) % m.resident_count
    for number in range(m.resident_count):
        if cluster_at(i64(m.residents)[number]).living:
            return Stop.STALLED.value
    return Stop.FINISHED.value
