"""mbarriers, with their phases and transaction counts. The manual's section 9.7.13.15."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.assembling import Assembler
from fkverify.emulation.ptx.engine.state import Request, StateSpace, Unit
from fkverify.emulation.ptx.lowering import memory
from fkverify.emulation.ptx.opcodes import Opcode
from fkverify.emulation.ptx.steps import Answer, InstructionSource, RegisterValue
from fkverify.emulation.ptx.units.calls import UnitCall
from fkverify.errors import Deadlock, OutOfBounds, Race

_PHASE_BITS = 32  # of the state that an arrival gives. The pending count is above them
Arrival = tuple[int, int]  # a node, and the warp that released it or -1


@dataclass(eq=False)
class Mbarrier:
    expected: int
    pending: int
    made: Arrival
    made_at: InstructionSource
    phase: int = 0
    bytes_due: int = 0
    arrivals: list[Arrival] = field(default_factory=list)  # of the present phase
    ended: list[tuple[int, list[Arrival]]] = field(default_factory=list)  # the last phases' nodes and arrivals
    node: int = 0  # after all arrivals so far
    seen: dict[int, int] = field(default_factory=dict)  # by warp: how many phases it has seen end
    waiting: list[int] = field(default_factory=list)  # warps
    last_expectation: tuple[int, InstructionSource] | None = None  # the warp and the line of an `expect_tx`

    def count(self, call: UnitCall, arrivals: int, bytes_due: int, node: int, maker: int = -1) -> None:
        if node:
            self.arrivals.append((node, maker))
            self.node = call.join(self.node, node)
        self.pending, self.bytes_due = self.pending - arrivals, self.bytes_due + bytes_due
        call.machine.changes += 1
        if bytes_due > 0:
            self.last_expectation = call.warp.number, call.step.written
        elif bytes_due and self.bytes_due < 0 and (last := self.last_expectation) and last[0] == call.warp.number:
            call.run.hints[f"the `expect_tx` at {last[1]} may count too few bytes for the copies after it"] = None
        if self.pending < 0:
            what = f"more threads arrive than the {self.expected} that the mbarrier of {self.made_at} expects"
            raise Deadlock(f"{what}, so its phase cannot end as it should {call.ending()}")
        if not (self.pending or self.bytes_due):
            self.ended = [*self.ended[-2:], (self.node, self.arrivals)]
            self.phase, self.pending, self.arrivals = self.phase + 1, self.expected, []
            call.run.wake(self.waiting)
            self.waiting = []

    def observe(self, call: UnitCall) -> None:
        """A wait has passed. If nothing tells the warp that the phase before the last has ended, then on a GPU it could
        have passed as soon as the one before that did, which has the same parity."""
        number, ended = call.warp.number, self.ended
        if (
            self.phase > 1
            and self.seen[number] < self.phase - 1
            and not all(call.follows(*each) for each in ended[-2][1])
        ):
            call.run.hints[f"the wait at {call.step.written} may pass two phases early"] = None
            ended = ended[:-2]
        else:
            self.seen[number] = self.phase
        call.acquire(ended[-1][0] if ended else 0)

    def is_known_to_have_ended(self, call: UnitCall) -> bool:
        """Whether the warp would come after the last phase even if it did not wait."""
        return self.seen[call.warp.number] == self.phase or all(call.follows(*each) for each in self.ended[-1][1])

    def awaited(self) -> str:
        lacking = [f"{self.pending} of its {self.expected} arrivals"] * (self.pending > 0)
        lacking += [f"{self.bytes_due} bytes"] * (self.bytes_due > 0)
        excess = f", and has had {-self.bytes_due} bytes more than it expects" * (self.bytes_due < 0)
        what = " and ".join(lacking) or "no arrival"
        phase = f"phase {self.phase} (parity {self.phase % 2})"
        return f"{phase} of the mbarrier of {self.made_at}, which lacks {what}{excess}"


class _Mbarriers(dict[tuple[int, int], Mbarrier]):
    """A cluster's mbarriers, by rank and offset."""


def at(call: UnitCall, rank: int, offset: int) -> Mbarrier:
    if (barrier := call.state(_Mbarriers).get((rank, offset))) is None:
        place = call.storage.shared[rank].describe(offset)
        raise Race(f"at {place}: it is used as an mbarrier before any `mbarrier.init` of it {call.ending()}")
    if call.warp.number not in barrier.seen:
        if call.machine.is_checked and not call.follows(*barrier.made):
            place = call.storage.shared[rank].describe(offset)
            raise Race(f"at {place}: nothing orders the `init` at {barrier.made_at} before this use {call.ending()}")
        barrier.seen[call.warp.number] = 0
    return barrier


def address(out: Assembler, place: str, space: StateSpace = StateSpace.CLUSTER) -> RegisterValue:
    return out.generic_address(place, StateSpace.CLUSTER if space == StateSpace.SHARED else space)


def _options(op: Opcode) -> tuple[StateSpace, bool]:
    """An instruction's space, and whether it orders other accesses."""
    op.has(*memory.SCOPES)
    return memory.space_of(op), op.which(*memory.ORDERS) != "relaxed"


def _initialise(call: UnitCall) -> None:
    made = call.release(), call.warp.number
    for place, count in call.by_value(0, 1):
        rank, offset = call.shared(place, is_cluster_wide=False)
        if offset % 8 or not 0 < count < 1 << 20 or offset + 8 > len(call.storage.shared[rank].data):
            where = call.storage.shared[rank].describe(offset)
            raise OutOfBounds(f"there can be no mbarrier for {count} threads at {where} {call.ending()}")
        call.state(_Mbarriers)[rank, offset] = Mbarrier(count, count, made, call.step.written)


@table.lowers("mbarrier.init")
def _init(out: Assembler, op: Opcode, place: str, count: str) -> None:
    out.unit(_initialise, address(out, place, memory.space_of(op)), out.value(count))


@table.lowers("mbarrier.inval")
def _invalidate(out: Assembler, op: Opcode, place: str) -> None:
    memory.space_of(op)


def _arrive(is_cluster_wide: bool, releases: bool, drops: bool, call: UnitCall) -> None:
    """Runs an `mbarrier.arrive`.

    Its operands are the state that it gives, the address, and each lane's arrivals and bytes.
    """
    node = call.release() if releases else call.warp.fenced_in_block
    for (place, arrivals, bytes_due), mask in call.by_value(1, 2, 3).items():
        rank, offset = call.shared(place, is_cluster_wide)
        barrier, lanes = at(call, rank, offset), mask.bit_count()
        if call.step.results:
            call.put(0, barrier.pending << _PHASE_BITS | barrier.phase, mask)
        barrier.expected -= drops * arrivals * lanes
        signed = bytes_due - (bytes_due >> 31 << 32)
        barrier.count(call, arrivals * lanes, signed * lanes, node if arrivals else 0, call.warp.number)


@table.lowers("mbarrier.arrive", "mbarrier.arrive_drop")
def _arrival(out: Assembler, op: Opcode, state: str, place: str, count: str = "1") -> None:
    (space, releases), expects = _options(op), op.has("expect_tx")
    op.has("noComplete")
    arrive = partial(_arrive, space != StateSpace.SHARED, releases, op.name.endswith("drop"))
    counts = map(out.value, ("1", count) if expects else (count, "0"))
    out.unit(arrive, out.value(state, "b64"), address(out, place, space), *counts, results=state != "_")


@table.lowers("mbarrier.expect_tx", "mbarrier.complete_tx")
def _transaction(out: Assembler, op: Opcode, place: str, count: str) -> None:
    space, _ = _options(op)
    out.compute("mul.lo.s32", due := out.temporary(), count, 1 if "expect" in op.name else -1)
    out.unit(
        partial(_arrive, space != StateSpace.SHARED, False, False),
        out.value(0),
        address(out, place, space),
        out.value(0),
        due,
    )


@table.lowers("mbarrier.pending_count")
def _pending_count(out: Assembler, op: Opcode, result: str, state: str) -> None:
    out.compute("mov.b64", RegisterValue((*out.temporary().pieces, *out.value(result).pieces)), state)


class _PeekCounts(Counter[tuple[int, int]]):
    """How often each warp has had an answer from each wait that is not tried again at once."""


def _comes_too_early(call: UnitCall) -> bool:
    """Whether to take a wait for one that is tried before its phase has ended, as any may be on a GPU.

    A peek does so every other time, in neighbouring warps by turns, so that what follows either answer is checked.
    """
    if call.step.answer is Answer.RETRIED or not call.machine.is_checked:
        return False
    return call.step.answer is Answer.DROPPED or (call.state(_PeekCounts)[call.index, call.pc] + call.index) % 2 == 0


def _wait(call: UnitCall) -> None:
    """Runs a `try_wait` or a `test_wait`.

    Unless it is to come too early, it blocks, and times out only when nothing else can run. So polling costs no time.
    """
    is_early, is_answered = _comes_too_early(call), False
    for (place, parity), mask in call.by_value(1, 2).items():
        barrier = at(call, *call.shared(place, is_cluster_wide=False))
        has_ended = (barrier.phase ^ parity) & 1
        if is_early and not (has_ended and barrier.is_known_to_have_ended(call)):
            has_ended = False
            if call.step.answer is Answer.DROPPED:
                call.run.hints[f"the result of the wait at {call.step.written} is dropped, and it may fail"] = None
        elif has_ended:
            barrier.observe(call)
        elif not call.run.times_out:
            barrier.waiting.append(call.warp.number)
            call.block(mask, barrier.awaited)
            continue
        else:
            call.warp.polled = place | 1
        call.put(0, has_ended, mask)
        is_answered = True
    if call.step.answer is Answer.USED:
        call.state(_PeekCounts)[call.index, call.pc] += is_answered


@table.lowers("mbarrier.try_wait", "mbarrier.test_wait")
def _waiting(out: Assembler, op: Opcode, result: str, place: str, phase: str, *time_limit: str) -> None:
    op.has("parity")
    out.unit(_wait, out.value(result), address(out, place, _options(op)[0]), out.value(phase), results=1)


def _arrive_after_copies(is_counted: bool, call: UnitCall) -> None:
    """The ISA promises only the copies. CUTLASS also publishes plain stores so, where it pads a tile with zeros."""
    node = call.run.request(Request.NODE, call.agent(Unit.COPIES), call.release())
    for (place,), mask in call.by_value(0).items():
        barrier = at(call, *call.shared(place, is_cluster_wide=False))
        barrier.count(call, mask.bit_count() * is_counted, 0, node)


@table.lowers("cp.async.mbarrier.arrive")
def _arrival_after_copies(out: Assembler, op: Opcode, place: str) -> None:
    out.unit(partial(_arrive_after_copies, op.has("noinc")), address(out, place, memory.space_of(op)))
