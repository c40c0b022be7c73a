"""Marks the accesses whose meaning shows only beside another one to the same address."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fkverify.emulation.ptx.engine.state import Do, Is
from fkverify.emulation.ptx.steps import MachineStep

_REACH = 256  # steps
_RETRIED_OR_MONOTONIC = {"cas", "max", "min"}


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


def mark(steps: Sequence[MachineStep]) -> None:
    """Flags the steps that are part of such an idiom. Their labels must have their places."""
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
