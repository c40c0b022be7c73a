"""Marks the steps whose meaning shows only beside others: accesses to one address, and waits with their loops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fkverify.emulation.ptx.engine.state import Do, Is
from fkverify.emulation.ptx.steps import Answer, MachineStep

_REACH = 256  # steps
_RETRIED_OR_MONOTONIC = {"cas", "max", "min"}
_WAITS = "mbarrier.try_wait", "mbarrier.test_wait"


def _reads_before(steps: Sequence[MachineStep], pc: int) -> Iterator[tuple[MachineStep, bool]]:
    """The steps that read a step's address shortly before it, and whether each is in a loop that has ended by then."""
    step, open_loops = steps[pc], set[object]()
    for at in reversed(range(max(0, pc - _REACH), pc)):
        if (earlier := steps[at]).goal and earlier.goal.pc <= at:
            open_loops.add(earlier.goal)
        is_a_read = earlier.do in (Do.LOAD, Do.ATOMIC)
        if is_a_read and (earlier.words[:2], earlier.number) == (step.words[:2], step.number):
            yield earlier, bool(open_loops)
        open_loops.difference_update(earlier.labels)


def _is_retried(steps: Sequence[MachineStep], pc: int) -> bool:
    """Whether a wait that fails leads back to itself through nothing but arithmetic."""
    result, at = steps[pc].values[0].pieces, pc + 1
    for _ in range(_REACH):
        if at in (pc, len(steps)) or (step := steps[at]).do not in (Do.COMPUTE, Do.BRANCH):
            break
        if step.goal and step.guard and step.guard.pieces != result:
            break
        at = step.goal.pc if step.goal and (not step.guard or step.guard.is_negated) else at + 1
    return at == pc


def _mark_waits(steps: Sequence[MachineStep]) -> None:
    waits = {pc for pc, step in enumerate(steps) if step.do == Do.UNIT and step.written.opcode.startswith(_WAITS)}
    if not waits:
        return
    named = {register for pc, step in enumerate(steps) if pc not in waits for register, _ in step.words}
    named.update(step.guard.pieces[0] for step in steps if step.guard)
    for pc in waits:
        is_read = steps[pc].values[0].pieces[0] in named
        steps[pc].answer = Answer.RETRIED if _is_retried(steps, pc) else Answer.USED if is_read else Answer.DROPPED


def mark(steps: Sequence[MachineStep]) -> None:
    """Flags the steps that are part of such an idiom. Their labels must have their places."""
    _mark_waits(steps)
    for pc, step in enumerate(steps):
        if step.do not in (Do.STORE, Do.ATOMIC) or not step.flags & Is.STRONG:
            continue
        words = set(step.written.opcode.split("."))
        if words & _RETRIED_OR_MONOTONIC:  # a stale value costs only another turn, or a needless update
            for read, _ in _reads_before(steps, pc):
                read.flags |= Is.STRONG.value
        elif step.do == Do.STORE or ("exch" in words and step.flags & Is.UNOBSERVED):
            latest, is_polled = next(_reads_before(steps, pc), (None, True))
            if latest and latest.do == Do.LOAD and not is_polled:
                step.flags |= Is.WRITES_BACK.value
