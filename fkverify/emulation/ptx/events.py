"""What Python does when the engine stops for something other than a unit."""

from __future__ import annotations

from fkverify.emulation.ptx import faults
from fkverify.emulation.ptx.engine.state import SUSPECT_ENTRIES, Stop
from fkverify.emulation.ptx.launch_run import LaunchRun
from fkverify.emulation.ptx.regions import Bytes, TensorBytes
from fkverify.errors import EmulationUnsupported, OutOfBounds

_MOST_IDLE_ROUNDS = 1 << 12  # in which threads poll and nothing changes. A wait with a shorter limit still ends
_MOST_TIMEOUTS = 4  # likewise, of `try_wait`


class Restart(Exception):
    """The launch must run again, with more checks."""


def _first_write(run: LaunchRun, memory: Bytes) -> None:
    if not memory.record.is_global:
        raise OutOfBounds(f"store to constant memory or to a parameter {faults.ending(run, run.machine.pc)}")
    if run.follower.is_checked and isinstance(memory, TensorBytes):
        if memory.cells is None and not memory.is_sparse:
            if memory.record.was_read:  # and those reads were not recorded
                run.program.experience.written.add(memory.key)  # type: ignore[arg-type]
                raise Restart
            run.watch(memory)
        memory.keep_for_a_restart()
    if isinstance(memory, TensorBytes):
        memory.first_store = run.machine.pc
    memory.record.is_writable = True


def _stalled(run: LaunchRun) -> None:
    m = run.machine
    if m.changes != run.changes:
        run.idle_rounds, run.timeouts, run.changes, run.times_out = 0, 0, m.changes, False
    if m.is_polling and m.spins and m.next_cluster < m.cluster_count and len(run.residents) < run.job.most_resident:
        run.admit()
    elif run.times_out:  # those that polled again will block again
        run.times_out = False
    elif run.blocked and run.timeouts <= _MOST_TIMEOUTS:
        run.times_out, run.timeouts = run.timeouts > 0, run.timeouts + 1  # the first time, they only look again
        run.wake()
    elif m.spins and run.idle_rounds < _MOST_IDLE_ROUNDS // len(run.residents):
        run.idle_rounds += 1
    else:
        raise faults.deadlock(run)
    m.spins = 0


def handle(run: LaunchRun, event: int) -> None:
    """Deals with an event that stopped the engine, or raises its fault.

    After any event but a unit's, the engine can go on.
    """
    m = run.machine
    if event == Stop.FIRST_WRITE:
        _first_write(run, run.memory_at(m.region))
    elif event == Stop.FINER:
        (memory := run.memory_at(m.region)).refine(m.size)
        run.program.experience.shifts[memory.key] = memory.record.shift
        if memory.record.was_read:  # those reads were recorded for their neighbours too
            raise Restart
    elif event == Stop.FULL:
        run.workspace.make_room()
        for storage in run.residents:
            storage.pool.make_room()
    elif event == Stop.STALLED:
        _stalled(run)
    elif event == Stop.PAUSED:
        if run.residents[m.current].record.steps > run.job.most_steps:
            raise EmulationUnsupported(
                f"a block has run {run.job.most_steps:,} instructions, and may never end {faults.ending(run, m.pc)}"
            )
    elif event == Stop.SUSPECTS:
        if m.suspect_count > SUSPECT_ENTRIES // 2:
            raise EmulationUnsupported(f"too many reads race with writes to follow them all {faults.ending(run, m.pc)}")
        m.most_suspects = min(16 * m.suspect_count, SUSPECT_ENTRIES // 2)
        raise Restart
    elif event != Stop.UNMAPPED or not run.find_tensor(m.address):
        raise faults.of_event(run, event)
