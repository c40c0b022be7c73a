"""Notices a target that, in emulation, gave its results without launching a kernel."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from fkverify.devices import Device
from fkverify.emulation import launcher
from fkverify.runs import EMULATED, Gap, Run
from fkverify.targets import reach


def _measured(run: Run) -> int:
    return sum(row.elements for row in run.rows) + len(run.sweeps)


@contextlib.contextmanager
def noticed(run: Run, op: str, target: str, function: Callable[..., Any], device: Device) -> Iterator[None]:
    """Plain PyTorch is a fair target. One that has a Triton kernel and never launched it is not verified."""
    launches, measured = launcher.launches, _measured(run)
    yield
    if device.label == EMULATED and launcher.launches == launches and _measured(run) > measured:
        unseen = reach.why_unseen(function)
        reason = unseen or "it launched no Triton kernel, so these are the errors of PyTorch on the CPU"
        run.add_gap(Gap(op, target, "GPU kernels", reason, device=device.label, blocking=bool(unseen)))
