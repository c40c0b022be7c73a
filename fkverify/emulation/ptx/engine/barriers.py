"""A block's sixteen barriers, and fences."""

from __future__ import annotations

from fkverify.emulation.ptx.engine import ordering
from fkverify.emulation.ptx.engine.pointers import (
    address_of,
    barrier_at,
    block_at,
    compiled,
    count_of,
    fill,
    lanes_not_zero,
    lowest,
    node_at,
    u32,
    warp_at,
    word_of,
)
from fkverify.emulation.ptx.engine.state import BARRIERS, LANES, BlockRecord, Fence, Is, MachineState, StepRecord, Warp

_FIRST_BARRIER = BlockRecord.barriers.offset


@compiled
def open_if_full(m: MachineState, block: BlockRecord, number: int) -> None:
    """One that waits for the whole block does not wait for warps that have ended."""
    barrier = barrier_at(address_of(block) + _FIRST_BARRIER, number)
    is_for_all = barrier.expected == 0 or barrier.expected == LANES * m.warps_in_block
    if not barrier.arrived or barrier.arrived < (LANES * block.living if is_for_all else barrier.expected):
        return
    while barrier.waiting:
        w = warp_at(block.warps, lowest(barrier.waiting))
        barrier.waiting &= barrier.waiting - 1
        w.known, w.fenced, w.blocked = barrier.node, barrier.fenced, 0
        w.fenced_in_block = barrier.node
        fill(w.result_word, LANES, barrier.trues)
    barrier.arrived = barrier.node = barrier.fenced = barrier.trues = 0


@compiled
def arrive(m: MachineState, w: Warp, step: StepRecord, mask: int) -> None:
    """Has a warp arrive at a barrier.

    Its words are the barrier, the count of threads or 0, a predicate, and where the tally of that goes.

    The tally has the count of true predicates, and from bit 16 the count of all.
    """
    block, lane = block_at(w.block), lowest(mask)
    number = u32(word_of(w, step, 0))[lane] % BARRIERS
    barrier = barrier_at(w.block + _FIRST_BARRIER, number)
    ordering.meet(w, mask)
    barrier.node = ordering.release(m, w, 0, barrier.node)
    node_at(m.nodes.items, barrier.node).fences = (step.flags & Is.AUTHORS.value != 0) << Fence.AUTHORS_BARRIER.value
    barrier.fenced = ordering.join(m, barrier.fenced, w.fenced)  # what one warp has fenced, another may publish
    barrier.arrived, barrier.expected = barrier.arrived + LANES, u32(word_of(w, step, 1))[lane]
    barrier.trues += count_of(lanes_not_zero(word_of(w, step, 2)) & mask) + (count_of(mask) << 16)
    if step.flags & Is.WAITS.value:
        barrier.waiting |= 1 << w.index
        w.blocked, w.result_word = mask, word_of(w, step, 3)
    open_if_full(m, block, number)


@compiled
def fence(m: MachineState, w: Warp, step: StepRecord, mask: int) -> None:
    node = ordering.release(m, w, mask, 0)
    if step.flags & Is.ASYNC_PROXY.value:
        node_at(m.nodes.items, node).fences = step.number
        w.known = node
        return
    w.fenced_in_block = node
    if not step.flags & Is.BLOCK_SCOPE.value:
        w.fenced = node
