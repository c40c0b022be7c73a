"""Runs one launch: drives the engine, and does what it cannot.

A launch first runs with the cheapest checks that could show it to be right. It starts again, from the same bytes, when
that is not enough: with taints, or with the reads of one more tensor recorded.
"""

from __future__ import annotations

import numpy as np

from fkverify import work
from fkverify.emulation.ptx import events, workspace
from fkverify.emulation.ptx.engine.state import Request, Stop
from fkverify.emulation.ptx.followers import TaintFollower
from fkverify.emulation.ptx.launch_run import LaunchJob, LaunchRun
from fkverify.emulation.ptx.units.calls import UnitCall
from fkverify.errors import EmulationUnsupported, KernelFault


def _to_the_end(run: LaunchRun) -> None:
    request, steps, m = run.request, run.program.steps, run.machine
    unit_calls, executed = 0, m.executed
    while (event := request(Request.ADVANCE, 0, 0)) != Stop.FINISHED:
        if event == Stop.UNIT:
            if (unit_calls := unit_calls + 1) > run.job.most_unit_calls:
                raise EmulationUnsupported(f"{run.name} was stopped after {run.job.most_unit_calls:,} calls of units")
            step = steps[m.pc]
            step.unit(UnitCall(run, step))  # type: ignore[misc]
        elif event == Stop.CLUSTER_ENDED:
            UnitCall.cluster_ended(run, run.residents[m.current])
        else:
            events.handle(run, event)
    work.spend((m.executed - executed) * work.WARP_INSTRUCTION + unit_calls * work.UNIT_CALL)
    for tensor in run.reachable.tensors:
        if tensor.record.is_writable and tensor.tags is not None:
            run.follower.keep(tensor, tensor.tags)
    run.follower.end()


def execute(job: LaunchJob) -> LaunchRun:
    """Gives the run that ended, or raises its fault."""
    space, follower = workspace.of_this_process(), job.follower
    m = space.machine
    with space.lock, np.errstate(all="ignore"):
        space.begin_launch()
        while True:
            run, suspects = LaunchRun(job, follower), m.suspect_count
            fault: Exception | None = None
            try:
                _to_the_end(run)
            except events.Restart as restart:
                fault = restart
            except KernelFault as error:  # it may be the effect of a race, and the next run will tell
                fault = error
            finally:
                run.close()
            lacked_taints = m.needs_taints and (not m.is_tainting or m.suspect_count > suspects)
            if not (lacked_taints or isinstance(fault, events.Restart)):
                if fault:
                    raise fault
                return run
            job.reachable.restore()
            follower = TaintFollower() if m.needs_taints else follower
