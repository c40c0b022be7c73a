"""Compiles the Triton kernels of a check on several cores, before its cases ask for them one by one.

With a cold cache that is most of a `quick` check's time on a GPU. The kernels are found by calling the target on CPU
tensors with its launches held back, so this is for our own targets alone: another's may keep state between calls.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import triton

from fkverify.auditing import variants
from fkverify.cases import Case
from fkverify.hooks.launches import Specialised
from fkverify.op import Op
from fkverify.targets import Target

_MOST_THREADS = 8  # a quarter of a compilation holds the GIL


def threads() -> int:
    """xdist fills the cores by itself."""
    return 1 if "PYTEST_XDIST_WORKER" in os.environ else min(_MOST_THREADS, len(os.sched_getaffinity(0)))


def distinct_kernels(op: Op, target: Target, cases: Iterable[Case], gpu: object) -> list[Specialised]:
    kernels: dict[object, Specialised] = {}
    for case in cases:
        with contextlib.suppress(Exception):  # the check itself will report it
            kernels |= {(each.key(), repr(each.hints)): each for each in variants.launched(op, target, case, gpu)}
    return list(kernels.values())


def for_this_gpu(op: Op, target: Target, cases: Iterable[Case]) -> None:
    gpu = triton.runtime.driver.active.get_current_target()
    if target.ours and target.source not in op.cute and gpu.backend == "cuda" and threads() > 1:
        kernels, pool = distinct_kernels(op, target, cases, gpu), ThreadPoolExecutor(threads())
        try:
            for job in [pool.submit(each.prepare_launch) for each in kernels]:
                job.exception()  # waits; an error comes again when the case runs
        finally:
            pool.shutdown(cancel_futures=True)
