"""What happens before what.

Each release is a `Node` of a graph, and an acquire makes it a parent. A warp `known`s one node, and so all that
node's ancestors. An access comes before it if one of them is a later node of the access's own agent. So a barrier
costs a node for each warp, and the graph is searched only where two agents have touched the same bytes.

The lanes of one warp are one agent. Their order among themselves is kept in epochs.
"""

from __future__ import annotations

from typing import Any

from fkverify.emulation.ptx.engine.pointers import compiled, i64, inlined, lowest, node_at, u32
from fkverify.emulation.ptx.engine.state import CACHE_ENTRIES, LANES, NOBODY, UNITS, MachineState, Warp


@compiled
def new_node(m: MachineState, agent: int, left: int, right: int) -> int:
    number = m.nodes.count
    node = node_at(m.nodes.items, number)
    node.agent, node.left, node.right = agent, left, right
    node.fences = node.visit = node.visit_fenced = 0
    m.nodes.count += 1
    return number


@compiled
def join(m: MachineState, left: int, right: int) -> int:
    if left == 0 or left == right:
        return right
    return left if right == 0 else new_node(m, NOBODY, left, right)


@compiled
def release(m: MachineState, w: Warp, mask: int, also: int) -> int:
    """A node after all that the warp has done or knows, and after `also`."""
    w.epoch += 1
    while mask:
        w.released_at[lowest(mask)] = w.epoch
        mask &= mask - 1
    return new_node(m, UNITS * w.number, w.known, also)


@compiled
def acquire(m: MachineState, w: Warp, mask: int, node: int) -> None:
    """The lanes are also taken to follow what their own warp's other lanes have released."""
    if node and node != w.acquired:
        w.known, w.acquired = join(m, w.known, node), node
    while node and mask:
        row = LANES * lowest(mask)
        for other in range(LANES):
            w.met[row + other] = max(w.met[row + other], w.released_at[other])
        mask &= mask - 1


@compiled
def meet(w: Warp, mask: int) -> None:
    """Orders what these lanes have done before what they do next."""
    w.epoch += 1
    w.copies_shared = w.copies_waited
    if mask == w.living:
        w.met_all = w.epoch
        return
    first, rest = LANES * lowest(mask), mask
    while rest:  # the first lane learns what each knows
        lane = lowest(rest)
        for other in range(LANES):
            w.met[first + other] = max(w.met[first + other], w.met[LANES * lane + other])
        w.met[first + lane] = w.epoch
        rest &= rest - 1
    while mask:
        for other in range(LANES):
            w.met[LANES * lowest(mask) + other] = w.met[first + other]
        mask &= mask - 1


@compiled
def lanes_not_met(w: Warp, lane: int, others: int, epoch: int) -> int:
    """The lanes among `others` whose accesses in that epoch may not have happened for `lane`."""
    others &= ~(1 << lane)
    rest = others if epoch >= w.met_all else 0
    unordered = 0
    while rest:
        if w.met[LANES * lane + lowest(rest)] <= epoch:
            unordered |= rest & -rest
        rest &= rest - 1
    return unordered


@inlined
def _entry(m: MachineState, agent: int, fence: int) -> Any:
    """An entry of the cache of what each viewer is known to follow: its key, and the agent's latest node."""
    key = (m.viewer << 34) + (agent << 2) + fence
    return i64(m.cache + 16 * ((key * -0x61C8_8646_80B5_83EB >> 40) & CACHE_ENTRIES - 1)), key


@inlined
def _remember(m: MachineState, agent: int, fence: int, node: int) -> None:
    entry, key = _entry(m, agent, fence)
    if entry[0] != key or entry[1] < node:
        entry[0], entry[1] = key, node


@compiled
def _search(m: MachineState, agent: int, time: int, fence: int) -> bool:
    """Goes back from `m.known`. A node that is older than the access cannot lead to one that is newer."""
    m.visit += 1
    stack, height = u32(m.stack), 1
    stack[0] = 2 * m.known
    while height:
        height -= 1
        number, is_fenced = stack[height] >> 1, stack[height] & 1
        if number < time:
            continue
        node = node_at(m.nodes.items, number)
        is_fenced |= node.fences >> fence & 1
        if node.visit_fenced == m.visit or (node.visit == m.visit and not is_fenced):
            continue
        node.visit = m.visit
        if is_fenced:
            node.visit_fenced = m.visit
        if node.agent != NOBODY:
            _remember(m, node.agent, is_fenced * fence, number)
            if node.agent == agent and is_fenced * fence == fence:
                return True
        stack[height], stack[height + 1] = 2 * node.left + is_fenced, 2 * node.right + is_fenced
        height += 2
    return False


@inlined
def follows(m: MachineState, agent: int, time: int, fence: int) -> bool:
    """Whether the present access comes after what `agent` did at `time`, by way of that `Fence`."""
    entry, key = _entry(m, agent, fence)
    return bool((entry[0] == key and entry[1] >= time) or _search(m, agent, time, fence))
