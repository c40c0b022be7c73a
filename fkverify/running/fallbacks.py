"""Notices the kernels of a target that did not run: behind a fallback, or in other autotune configurations."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fkverify.hooks import activity
from fkverify.records.results import NO_KERNEL, Gap
from fkverify.records.runs import Run
from fkverify.running import reach
from fkverify.running.devices import Device


def _measured(run: Run) -> int:
    return sum(row.elements for row in run.rows) + len(run.sweeps)


@contextlib.contextmanager
def noticed(run: Run, op: str, target: str, function: Callable[..., Any], device: Device) -> Iterator[None]:
    """Plain PyTorch is a fair target. One that has a kernel and never launched it is not verified."""

    def gap(what: str, reason: str, blocking: bool = False) -> None:
        run.add_gap(Gap(op, target, what, reason, device=device.label, blocking=blocking))

    measured = _measured(run)
    with activity.observed() as seen, activity.recompiling_freely():
        yield
    for kernel, ran in seen.configurations.items():
        if not all(ran):
            why = "no case ran with them" if device.emulated else "the autotuner chose others"
            gap(f"autotune configurations of {kernel}", f"{ran.count(False)} of {len(ran)} were not checked: {why}")
    if seen.launches or _measured(run) == measured:
        return
    if device.emulated and (unseen := reach.why_unseen(function)):
        gap(NO_KERNEL, unseen, blocking=True)
    elif reach.is_compiled(function):
        gap(NO_KERNEL, "torch.compile ran no Triton kernel, so these are the errors of PyTorch's own kernels")
    elif device.emulated:
        gap(NO_KERNEL, "it launched no kernel, so these are the errors of PyTorch on the CPU")
