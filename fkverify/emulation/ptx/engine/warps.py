"""Runs one warp until it must wait.

Each lane has its own place in the program. Those at the lowest run together, so lanes that a branch has parted come
together again. Nothing rests on that: lanes are ordered only where they `meet`.
"""

from __future__ import annotations

from fkverify.emulation.ptx.engine import accesses, barriers, matrices, memory, ordering
from fkverify.emulation.ptx.engine.pointers import (
    address_of,
    block_at,
    call_handler,
    cluster_at,
    compiled,
    count_of,
    i32,
    inlined,
    lanes_equal,
    lanes_not_zero,
    lowest,
    step_at,
    tags_of,
    u32,
    warp_at,
    word_of,
)
from fkverify.emulation.ptx.engine.state import (
    ALL_LANES,
    BARRIERS,
    LANES,
    UNITS,
    WORD,
    Do,
    Hazard,
    Is,
    MachineState,
    StepRecord,
    Stop,
    Warp,
)

_PCS, _END = Warp.pcs.offset, 1 << 31
_TURNS = 1 << 16  # of loops, after which a warp lets the others run
_RETRIED = Stop.UNMAPPED.value  # from this event on, the step has not run
_GATHERS, _ANYWHERE = int(Is.WHOLE_WARP), int(Is.ANYWHERE)
_COMPUTE, _BRANCH, _MEET = int(Do.COMPUTE), int(Do.BRANCH), int(Do.MEET)


@inlined
def _put(w: Warp, mask: int, pc: int) -> None:
    pcs = u32(address_of(w) + _PCS)
    for lane in range(LANES):
        pcs[lane] = pc if mask >> lane & 1 else pcs[lane]


@inlined
def _first_place(w: Warp, mask: int) -> int:
    pcs, first = u32(address_of(w) + _PCS), _END
    for lane in range(LANES):
        first = min(first, pcs[lane] if mask >> lane & 1 else _END)
    return first


@inlined
def _members(m: MachineState, w: Warp, lane: int) -> int:
    """The lanes that one is to meet at its step. Unless they are all, a `MEET` has them in its word."""
    step = step_at(m.steps, w.pcs[lane])
    return w.living & (ALL_LANES if step.flags & _GATHERS else u32(word_of(w, step, 0))[lane] | 1 << lane)


@compiled
def _gathered(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    """The lanes at a collective step, or at one like it, that have all their members there."""
    rest, complete = w.gathering, 0
    while rest:
        other = step_at(m.steps, w.pcs[lowest(rest)])
        if address_of(other) == address_of(step) or (other.do == step.do and other.flags & step.flags & _ANYWHERE):
            mask |= rest & -rest
        rest &= rest - 1
    rest = mask
    while rest:
        if not _members(m, w, lowest(rest)) & ~mask:
            complete |= rest & -rest
        rest &= rest - 1
    return complete


@compiled
def _meet(m: MachineState, w: Warp, step: StepRecord, mask: int) -> None:
    """Lanes that name different members meet apart."""
    if mask == w.living and (step.flags & _GATHERS or lanes_equal(word_of(w, step, 0), ALL_LANES) & mask == mask):
        ordering.meet(w, mask)
        return
    while mask:
        members = _members(m, w, lowest(mask)) & mask
        ordering.meet(w, members)
        mask &= ~members


@compiled
def _shuffle(m: MachineState, w: Warp, step: StepRecord, mask: int) -> None:
    """Runs a `shfl`.

    Its words are the result, the value and the lane to take it from. From an absent lane it is undefined.
    """
    sources, buffer, absent = u32(word_of(w, step, 2)), u32(m.scratch + 16), 0
    for lane in range(LANES):
        absent |= (~mask >> (sources[lane] & 31) & 1) << lane
    origin = 0
    if absent & mask and m.is_checked:
        accesses.begin(m, w, UNITS * w.number, 0)
        lane = lowest(absent & mask)
        origin = accesses.taint(m, Hazard.ABSENT_LANE.value, 0, sources[lane], lane, m.access, 0)
    for row in range(1 + 4 * m.has_tags):
        goal = u32(tags_of(w, step, 0) + WORD * (row - 1) if row else word_of(w, step, 0))
        values = u32(tags_of(w, step, 1) + WORD * (row - 1) if row else word_of(w, step, 1))
        for lane in range(LANES):
            buffer[lane] = values[sources[lane] & 31]
        for lane in range(LANES):
            value = (origin if row else 0) if absent >> lane & 1 else buffer[lane]
            goal[lane] = value if mask >> lane & 1 else goal[lane]


@compiled
def _exit(m: MachineState, w: Warp, mask: int) -> None:
    w.living &= ~mask
    w.gathering = 0  # those who waited for these lanes need not
    if not w.living:
        block = block_at(w.block)
        block.living -= 1
        cluster_at(w.cluster).living -= 1
        m.changes += 1
        for number in range(BARRIERS):
            barriers.open_if_full(m, block, number)


@compiled
def _require_owned(m: MachineState, w: Warp, step: StepRecord) -> int:
    """Finds a use of a register that a `wgmma` may still be writing.

    `owners` has two numbers for each word: the last group that was given it, and the step that gave it.
    """
    owners = i32(w.owners)
    for at in range(step.count):
        word = i32(step.words)[at] // WORD
        if owners[2 * word] > w.groups_done:
            accesses.begin(m, w, UNITS * w.number, 0)
            accesses.note(m, m.fault, Hazard.REGISTER.value, 0, 0, 0, m.access, 0)
            m.fault.other.pc = owners[2 * word + 1]
            return Stop.RACE.value
    return 0


@compiled
def _pass_owner(w: Warp, step: StepRecord) -> None:
    """A compiler's copy of a register is that register, once ptxas is done. Its words are the goal and the source."""
    owners, goal, source = i32(w.owners), i32(step.words)[0] // WORD, i32(step.words)[1] // WORD
    owners[2 * goal], owners[2 * goal + 1] = owners[2 * source], owners[2 * source + 1]


@compiled
def _is_last_of_group(m: MachineState, w: Warp) -> bool:
    """Blocks a warp until the four of its group are at this step. The last one does it for all."""
    first = w.index & ~3
    w.group_step = m.pc + 1
    for index in range(first, first + 4):
        if index >= m.warps_in_block or warp_at(block_at(w.block).warps, index).group_step != w.group_step:
            w.blocked = w.living
            return False
    for index in range(first, first + 4):
        other = warp_at(block_at(w.block).warps, index)
        other.group_step = other.blocked = 0
    return True


@compiled
def _perform(m: MachineState, w: Warp, step: StepRecord, mask: int) -> int:
    """Any step but arithmetic and a branch. Gives an event, or 0."""
    do = step.do
    if do == Do.LOAD.value:
        return memory.load(m, w, step, mask)
    if do == Do.STORE.value:
        return memory.store(m, w, step, mask)
    if do == Do.ATOMIC.value:
        return memory.atomic(m, w, step, mask)
    if do == Do.COPY.value:
        return memory.copy(m, w, step, mask)
    if do == Do.REQUIRE_OWNED.value:
        return _require_owned(m, w, step)
    if memory.is_full(m, w):
        return Stop.FULL.value
    if do == Do.MEET.value:
        _meet(m, w, step, mask)
    elif do == Do.SHUFFLE.value:
        _shuffle(m, w, step, mask)
    elif do == Do.BARRIER.value:
        barriers.arrive(m, w, step, mask)
    elif do == Do.FENCE.value:
        barriers.fence(m, w, step, mask)
    elif do == Do.EXIT.value:
        _exit(m, w, mask)
    elif do == Do.COMMIT_COPIES.value:
        memory.commit_copies(m, w, mask)
    elif do == Do.WAIT_FOR_COPIES.value:
        memory.wait_for_copies(m, w, mask, step.number)
    elif do == Do.PASS_OWNER.value:
        _pass_owner(w, step)
    elif do == Do.REARRANGE.value:
        matrices.rearrange(m, w, step)
    elif do == Do.MMA.value and not m.has_tags:
        matrices.multiply(m, w, step)
    elif not step.flags & Is.WARP_GROUP.value or _is_last_of_group(m, w):
        return Stop.UNIT.value
    return 0


@inlined
def _is_spinning(m: MachineState, w: Warp) -> bool:
    """Whether a loop's turn has polled the same addresses as the last, and nothing has changed."""
    w.turns += 1
    if not w.polled:
        return bool(w.turns % _TURNS == 0)
    is_idle = w.polled == w.last_polled and m.changes == w.last_changes
    w.last_polled, w.last_changes, w.polled = w.polled, m.changes, 0
    m.spins += is_idle
    return bool(is_idle or w.turns % _TURNS == 0)


@compiled
def _run_together(m: MachineState, w: Warp, pc: int, active: int, horizon: int) -> tuple[int, int]:
    """Runs lanes that are at one place, until they part, wait, or reach the `horizon` where others are."""
    registers, tags, steps, machine = w.registers, w.tags, m.steps, address_of(m)
    executed = counted = event = 0
    while pc < horizon:
        step = step_at(steps, pc)
        mask, m.pc, executed, counted = active, pc, executed + 1, counted + step.weight
        if step.guard >= 0:
            mask &= lanes_not_zero(registers + step.guard) ^ step.negation
            if m.is_tainting and memory.tainted(m, tags + 4 * step.guard, active, 1):
                event, m.address = Stop.TAINTED.value, -2
                break
            if not mask:
                pc += 1
                continue
        step.has_run = 1
        if step.do == _COMPUTE:
            call_handler(step.handler, registers, step.words, mask, machine, tags)
            pc += 1
            continue
        if step.do == _BRANCH:
            if step.number <= pc and _is_spinning(m, w):
                w.resting |= mask
            elif mask == active:
                pc = step.number
                continue
            _put(w, mask, step.number)
            pc, active = pc + 1, active & ~mask
            break
        m.mask = mask
        if (step.flags & _GATHERS and mask != w.living) or (step.do == _MEET and mask != w.living):
            _put(w, mask, pc)
            m.mask = _gathered(m, w, step, mask)
            w.gathering = (w.gathering | mask) & ~m.mask
            event = _perform(m, w, step, m.mask) if m.mask else 0
            if event < _RETRIED:
                for lane in range(LANES):
                    w.pcs[lane] += m.mask >> lane & 1
            pc, active = pc + 1, active & ~mask
            break
        if step.do == _MEET:
            _put(w, mask, pc)
        event = _perform(m, w, step, mask)
        if event >= _RETRIED:
            break
        pc += 1
        if event or active & (w.blocked | ~w.living):
            break
    _put(w, active, pc)
    m.executed += executed
    return event, counted


@compiled
def run(m: MachineState, w: Warp) -> int:
    """Gives an event, or 0 when no lane is ready."""
    m.warp, event = address_of(w), 0
    while not event:
        ready = w.living & ~(w.gathering | w.blocked | w.resting)
        if not ready:
            break
        pc = _first_place(w, ready)
        active = lanes_equal(address_of(w) + _PCS, pc) & ready
        event, counted = _run_together(m, w, pc, active, _first_place(w, ready & ~active))
        m.thread_instructions += counted * count_of(active)
    return event
