"""Puts into words what the engine has found."""

from __future__ import annotations

from collections import defaultdict

from fkverify.emulation.core.sites import described
from fkverify.emulation.ptx.engine.state import BARRIERS, LANES, AccessRecord, Conflict, Do, Hazard, Is, Stop, Warp
from fkverify.emulation.ptx.launch_run import LaunchRun
from fkverify.errors import Deadlock, EmulationUnsupported, KernelFault, OutOfBounds, Race, UnwrittenRead

_FAR = 1 << 40  # an address that is further from every tensor was not made from one
_MOST_SHOWN = 6  # places at which threads wait
# By the start of an asynchronous instruction's name: what it is, and what shows that it is done.
_ASYNCHRONOUS = {
    "cp.async.bulk": ("bulk copy", "`cp.async.bulk.wait_group`"),
    "cp.reduce.async.bulk": ("bulk reduction", "`cp.async.bulk.wait_group`"),
    "cp.async": ("`cp.async`", "`cp.async.wait_group` and then a barrier"),
    "st.async": ("`st.async`", "a wait on its mbarrier"),
    "wgmma": ("`wgmma`", "`wgmma.wait_group`"),
    "tcgen05.ld": ("`tcgen05.ld`", "`tcgen05.wait::ld` and then a barrier"),
    "tcgen05.st": ("`tcgen05.st`", "`tcgen05.wait::st` and then a barrier"),
    "tcgen05": ("tensor core's operation", "`tcgen05.commit` and a wait on its mbarrier"),
}


def _asynchronous(run: LaunchRun, pc: int) -> tuple[str, str] | None:
    opcode = run.program.steps[pc].written.opcode
    return next((words for start, words in _ASYNCHRONOUS.items() if opcode.startswith(start)), None)


def _line(run: LaunchRun, pc: int) -> str:
    return described(run.program.steps[pc].written.lines())


def ending(run: LaunchRun, pc: int) -> str:
    """The kernel and the line, with which every fault's message ends."""
    return f"(kernel {run.name}, {_line(run, pc)})"


def _verb(run: LaunchRun, access: AccessRecord) -> str:
    if words := _asynchronous(run, access.pc):
        return f"{'write' if access.flags & Is.WRITE else 'read'} by the {words[0]}"
    is_atomic = run.program.steps[access.pc].do == Do.ATOMIC
    return "atomic update" if is_atomic else "store" if access.flags & Is.WRITE else "load"


def _who(run: LaunchRun, access: AccessRecord, lane: int) -> str:
    block, warp = divmod(access.warp, run.geometry.warps)
    return f"{f'thread {LANES * warp + lane}' if lane >= 0 else f'warp {warp}'} of block {run.block_index(block)}"


def _missing_fence(run: LaunchRun, origin: Conflict) -> str:
    if run.program.habits.authors_barriers is None:
        space = "global" if run.memory_at(origin.region).record.is_global else "shared"
        return f"no `fence.proxy.async` that covers {space} memory lies between them"
    if origin.access.flags & Is.ASYNC_PROXY:
        return "TMA needs a `fence.proxy.async` after the store, as inline assembly, and then a `tl.debug_barrier`"
    return "only a barrier that the compiler added for its own ends orders them, and no `tl.debug_barrier`"


def _missing_wait(run: LaunchRun, first: AccessRecord, wait: str) -> str:
    """`wait` is what usually shows that such an operation is done."""
    opcode = run.program.steps[first.pc].written.opcode
    if "mbarrier" in opcode:
        wait = "a wait on its mbarrier"
    elif "bulk" in opcode and first.flags & Is.WRITE:
        wait += " without `.read`"
    last = next((pc for (warp, name), pc in run.last_waits.items() if warp == first.warp and name in wait), None)
    too_weak = "" if last is None else f" (that warp's last one, at {_line(run, last)}, is not enough)"
    return f"nothing shows that the first is done, as {wait} would{too_weak}"


def _missing(run: LaunchRun, origin: Conflict) -> str:
    first, second = origin.other, origin.access
    if origin.cause == Hazard.NO_FENCE and second.flags & Is.NON_COHERENT:
        return "`__ldg`, or a `const __restrict__` pointer, may read a stale copy of what the same launch writes"
    if first.flags & second.flags & Is.WRITES_BACK:
        return "each follows a load of the old value, and a load and a store are no atomic update, so one may be lost"
    if origin.cause == Hazard.NO_FENCE:
        return _missing_fence(run, origin)
    if words := _asynchronous(run, first.pc):
        return _missing_wait(run, first, words[1])
    if first.warp == second.warp:
        return "the lanes of a warp need not move in step, and no barrier or `__syncwarp` lies between them"
    if first.warp // run.geometry.warps == second.warp // run.geometry.warps:
        return "no barrier orders them"
    return "nothing orders the two blocks, as the first's `__threadfence` and then its flag would"


def race(run: LaunchRun, origin: Conflict, consequence: str = "") -> Race:
    first, second = origin.other, origin.access
    if origin.cause == Hazard.REGISTER:
        what = f"it uses a register that the `wgmma` at {_line(run, first.pc)} may still be writing"
        return Race(f"{what}, since no `wgmma.wait_group` covers that {ending(run, second.pc)}")
    lanes = origin.other_lanes
    other_lane = (
        (lanes & -lanes).bit_length() - 1 if 0 < lanes < (1 << LANES) - 1 and not _asynchronous(run, first.pc) else -1
    )
    return Race(
        f"at {run.memory_at(origin.region).describe(origin.offset)}: "
        f"the {_verb(run, first)} at {_line(run, first.pc)} in {_who(run, first, other_lane)}, and "
        f"the {_verb(run, second)} at {_line(run, second.pc)} in {_who(run, second, origin.lane)}; "
        f"{_missing(run, origin)}{consequence}{''.join(f'; {hint}' for hint in run.hints)} {ending(run, second.pc)}"
    )


def tainted(run: LaunchRun, number: int, use: str) -> KernelFault:
    """The fault of an undefined value that has been used. `use` is what the value has reached, at the present step."""
    origin, pc = run.workspace.origins[number], run.machine.pc
    reaches = f"reaches {use} at {_line(run, pc)}"
    if origin.cause == Hazard.ABSENT_LANE:
        what = f"a shuffle in {_who(run, origin.access, origin.lane)} reads lane {origin.offset}, which takes no part"
        return UnwrittenRead(f"{what}, and that undefined value {reaches} {ending(run, origin.access.pc)}")
    if origin.cause == Hazard.UNWRITTEN:
        place = run.memory_at(origin.region).describe(origin.offset)
        what = f"{_who(run, origin.access, origin.lane)} reads {place}, before anything is known to have written it"
        return UnwrittenRead(f"{what}, and that value {reaches} {ending(run, origin.access.pc)}")
    return race(run, origin, f", and what was read {reaches}")


def stray(run: LaunchRun, event: int, address: int, region: int) -> OutOfBounds:
    """The fault of a stray or misaligned access. `address` is an offset in the region, if there is one."""
    m = run.machine
    verb = "store" if m.access.flags & Is.WRITE else "load"
    if region:
        place = run.memory_at(region).describe(address)
    elif (near := run.reachable.nearest(address)) and abs(address - near.record.start) < _FAR:
        place = near.describe(address - near.record.start)
    else:
        place = f"address {address % 2**64:#x}, which belongs to no tensor"
    what = f"misaligned {verb} of {m.size} bytes" if event == Stop.MISALIGNED else verb
    return OutOfBounds(f"{what} at {place} {ending(run, m.pc)}")


def of_event(run: LaunchRun, event: int) -> KernelFault:
    m = run.machine
    if event == Stop.RACE:
        return race(run, m.fault)
    if event == Stop.TAINTED:
        uses = {-1: "an address", -2: "a branch"}
        return tainted(run, m.size, uses.get(m.address) or run.memory_at(m.region).describe(m.address))
    if event == Stop.BLOCK_ABSENT:
        what = f"this {_verb(run, m.access)} is to the shared memory of a block that"
        if run.block_of(Warp.from_address(m.warp)).has_met_cluster:
            return Race(f"{what} may have ended, since no barrier of the cluster keeps it {ending(run, m.pc)}")
        return Race(f"{what} may not have started, since no barrier of the cluster comes first {ending(run, m.pc)}")
    if event == Stop.DEPENDENT:
        tensor = run.memory_at(m.region).describe(0).partition(" of ")[2]
        what = "writes" if run.memory_at(m.region).record.earlier_use == Is.WRITE else "reads"
        return Race(
            f"in {tensor}: the launch before, of {run.earlier_name}, {what} it and may still be running, and no "
            f"`griddepcontrol.wait` comes before this {_verb(run, m.access)} {ending(run, m.pc)}"
        )
    return stray(run, event, m.address, 0 if event == Stop.UNMAPPED else m.region)


def _waiting_place(run: LaunchRun, warp: Warp, lane: int) -> tuple[int, str]:
    pc = warp.pcs[lane]
    step = run.program.steps[pc]
    if warp.gathering >> lane & 1:
        return pc, "wait for the other lanes of their warp"
    if not warp.blocked >> lane & 1:
        return pc, "spin"
    if step.do == Do.UNIT and (warp.number, pc) in run.awaited and warp.number in run.blocked:
        return pc, f"wait for {run.awaited[warp.number, pc]()}"
    if warp.group_step:
        return pc - 1, "wait for the other warps of their group"
    barriers = run.block_of(warp).barriers
    number = next(number for number in range(BARRIERS) if barriers[number].waiting >> warp.index & 1)
    count = barriers[number].expected or LANES * run.block_of(warp).living
    return pc - 1, f"wait at barrier {number}, which {barriers[number].arrived} of {count} threads have reached"


def deadlock(run: LaunchRun) -> KernelFault | EmulationUnsupported:
    storage = next(each for each in run.residents if each.record.living)
    threads: dict[tuple[int, str], int] = defaultdict(int)
    for warp in storage.warps:
        for lane in range(LANES):
            if warp.living >> lane & 1:
                threads[_waiting_place(run, warp, lane)] += 1
    opcodes = [run.program.steps[pc].written.opcode for pc, what in threads if "other lanes" in what]
    if any(opcodes.count(each) > 1 and each.startswith(("shfl", "vote", "match", "redux")) for each in opcodes):
        return EmulationUnsupported(
            f"emulation lacks lanes that meet in two copies of `{opcodes[0]}` {ending(run, next(iter(threads))[0])}"
        )
    places = [f"{count} threads {what}, at {_line(run, pc)}" for (pc, what), count in threads.items()]
    block = run.block_index(storage.blocks[0].number)
    crowded = "; the GPU has no room to start another block" * (
        run.machine.next_cluster < run.machine.cluster_count and run.machine.is_polling
    )
    return Deadlock(
        f"in block {block}, {'; '.join(places[:_MOST_SHOWN])}{crowded} {ending(run, next(iter(threads))[0])}"
    )
