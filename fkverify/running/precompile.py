"""Compiles the Triton kernels of a check on several cores, before its cases ask for them one by one.

With a cold cache that is most of a `quick` check's time on a GPU. The kernels are found by calling the target on CPU
tensors with its launches held back, so this is for our own targets alone: another's may keep state between calls.
Whatever fails here is compiled again, and reported, when its case runs.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import time
import warnings
from collections.abc import Iterable, Sequence

from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.hooks.compiler import current_target
from fkverify.hooks.launches import Specialised
from fkverify.records.cases import Case
from fkverify.running import cores, dry_run

_PATIENCE = 30  # seconds; a fork can inherit a lock that another thread held


def processes() -> int:
    """How many processes may compile. A daemon may have no children."""
    return 1 if multiprocessing.current_process().daemon else cores.available()


def distinct_kernels(op: Op, target: Target, cases: Iterable[Case], gpu: object) -> list[Specialised]:
    kernels: dict[object, Specialised] = {}
    for case in cases:
        with contextlib.suppress(Exception):
            launched = dry_run.launched(op, target, case, gpu)
            kernels |= {(kernel.key(), repr(kernel.hints)): kernel for kernel in launched}
    return list(kernels.values())


def _prepare(kernels: Sequence[Specialised]) -> None:
    for kernel in kernels:
        with contextlib.suppress(Exception):
            kernel.prepare_launch()


def _help(kernels: Sequence[Specialised]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # on Ctrl-C the parent ends it, with no traceback
    _prepare(kernels)


def fill_cache(kernels: Sequence[Specialised], count: int) -> None:
    """Compiles the kernels in forks.

    Much of a compilation holds the GIL, and a fresh process would spend its time importing torch.
    """
    fork, count = multiprocessing.get_context("fork").Process, min(count, len(kernels))
    helpers = [fork(target=_help, args=(kernels[at::count],), daemon=True) for at in range(1, count)]
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), contextlib.suppress(OSError):
            for helper in helpers:
                helper.start()
        _prepare(kernels[:: count or 1])
        deadline = time.monotonic() + _PATIENCE
        for helper in filter(fork.is_alive, helpers):
            helper.join(max(0, deadline - time.monotonic()))
    finally:
        for helper in filter(fork.is_alive, helpers):
            helper.kill()
            helper.join()


def for_this_gpu(op: Op, target: Target, cases: Iterable[Case]) -> None:
    if target.ours and target.source not in op.catalogue.cute and processes() > 1:
        fill_cache(distinct_kernels(op, target, cases, current_target()), processes())
