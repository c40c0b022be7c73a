"""The search for offsets that wrap in 32 bits: of a few blocks of a vast launch, one strays far from its tensor."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from fkverify.emulation.core.wraps import Wrap, WrapSearch
from fkverify.emulation.ptx import workspace
from fkverify.emulation.ptx.execution import execute
from fkverify.emulation.ptx.launch_run import LaunchJob
from fkverify.errors import EmulationUnsupported, KernelFault, OutOfBounds

_MOST_STEPS = 1 << 24  # of a block
# Of a block: under a second. After one that does not end so soon, as in a persistent GEMM, each gets a quarter as many.
_MOST_UNIT_CALLS = 1 << 13
_MARK = 0x05  # as a float's highest byte, a tiny number that no kernel computes from zeros
_FAR = 1 << 30  # bytes. A signed offset that wraps is 2**31 elements before its tensor; a missing mask is near it


def search(job: LaunchJob, mode: WrapSearch, reads_its_grid: bool) -> None:
    """The line is that of the access. An unsigned offset wraps to a place inside the tensor, and is not found."""
    m, most = workspace.of_this_process().machine, _MOST_UNIT_CALLS
    grid: Any = job.geometry.clusters
    sample, ended, tensors = mode.sample(grid), 0, job.reachable.tensors
    # The engine keeps no addresses, so a mark in each tensor's last byte shows a store there.
    marks = {each.name: (each, _MARK + at) for at, each in enumerate(tensors[:64]) if each.tensor.is_floating_point()}
    for tensor, mark in marks.values():
        tensor.data[-1] = mark
    for number in sample:
        try:
            execute(replace(job, clusters=np.array([number]), most_steps=_MOST_STEPS, most_unit_calls=most))
            ended += 1
        except OutOfBounds:
            starts = [tensor.record.start for tensor in job.reachable.tensors]
            if not m.region and not any(-_FAR < m.address - start < _FAR for start in starts):
                mode.wraps.append(Wrap(job.name, job.program.steps[m.pc].written.lines(), 0))
        except EmulationUnsupported:
            most //= 4
        except KernelFault:
            continue
    stored = {name: each.data[-1] != mark for name, (each, mark) in marks.items() if each.record.is_writable}
    mode.note_ends(
        job.name, grid, stored, ended == len(sample) > 0 and len(marks) == len(tensors) and not reads_its_grid
    )
    mode.written |= {each.record.start for each in tensors if each.record.is_writable}
