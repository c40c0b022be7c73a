"""Runs GPU code in a fork with limits, and sorts it by how it ended. A fork has torch imported already."""

from __future__ import annotations

import collections
import gc
import importlib
import multiprocessing
import os
import pkgutil
import re
import resource
import signal
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum
from multiprocessing.connection import Connection
from pathlib import Path

from fkverify.checking.programs.report import FaultKind, ProgramReport
from fkverify.emulation import emulate
from fkverify.emulation.arithmetic import compiled

_OUT_OF_MEMORY = re.compile(r"MemoryError|can't allocate memory|bad_alloc")


class Ending(Enum):
    PASSED = "ran to their end"
    NO_KERNEL = "ran to their end, and launched no Triton kernel"
    SKIPPED = "skipped themselves"
    FAULT = "have a fault in a kernel"
    REFUSED = "have a launch that the GPU refuses"
    OTHER_TRITON = "do not compile with this Triton"
    FAILED = "failed otherwise"
    TOO_LARGE = "need more time or memory than the study gives"
    LACKING = "need what emulation lacks"


@dataclass(frozen=True)
class CappedResult:
    ending: Ending
    reason: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Limits:
    cpu_seconds: int
    more_bytes: int  # than the process has already


def of_faults(report: ProgramReport) -> CappedResult | None:
    """What stopped the emulator, which comes before whatever the program made of it."""
    for fault in sorted(report.faults.values(), key=lambda fault: fault.kind is FaultKind.UNSUPPORTED):
        ending = Ending.LACKING if fault.kind is FaultKind.UNSUPPORTED else Ending.FAULT
        return CappedResult(ending, f"{fault.kind.label}: {fault.message}")
    return None


def warm_up() -> None:
    """Loads here what each fork would load for itself."""
    with emulate():
        for module in pkgutil.iter_modules(compiled.__path__):
            importlib.import_module(f"{compiled.__name__}.{module.name}")
    gc.collect()


def _run_alone(work: Callable[[], CappedResult], limits: Limits, results: Connection) -> None:
    gc.freeze()  # a collection would copy every page that it visits
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    data_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_CPU, (limits.cpu_seconds,) * 2)
    resource.setrlimit(resource.RLIMIT_DATA, (data_bytes + limits.more_bytes,) * 2)
    result = work()
    ending = Ending.TOO_LARGE if _OUT_OF_MEMORY.search(result.reason) else result.ending
    results.send(replace(result, ending=ending, seconds=time.process_time()))


def run(work: Callable[[], CappedResult], limits: Limits) -> CappedResult:
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    process = fork.Process(target=_run_alone, args=(work, limits, sender))
    process.start()
    sender.close()
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGKILL:
            return CappedResult(Ending.TOO_LARGE, f"stopped at {limits.cpu_seconds} s", limits.cpu_seconds)
        return CappedResult(Ending.FAILED, f"its process ended with {process.exitcode}")
    finally:
        process.kill()
        process.join()


def tally(results: Iterable[CappedResult], show: Callable[[str], None]) -> collections.Counter[Ending]:
    counts = collections.Counter(result.ending for result in results)
    for ending in filter(counts.get, Ending):
        show(f"{counts[ending]:>5} {ending.value}")
    return counts
