"""How many of a folder's GPU programs run unmodified in emulation, and what stops the others."""

from __future__ import annotations

import collections
import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from fkverify import programs
from fkverify.emulation import emulate
from fkverify.errors import CannotVerify
from fkverify.programs.outcome import Kind, Outcome

_CPU_SECONDS = 60  # for each program
_MEMORY = 12 << 30  # bytes that it may allocate
_CLAIM = 0.95  # of those that are left when the programs that fail on a GPU too are set aside
_FINISHED, _FAULT, _OWN_ERROR, _TOO_LARGE, _LACKING = (
    "ran to their end",
    "have a fault in a kernel",
    "fail by themselves, or on this Triton",
    "need too much time or memory",
    "need what emulation lacks",
)


def _classify(outcome: Outcome) -> tuple[str, str]:
    faults = sorted(outcome.faults.values(), key=lambda fault: fault.kind is Kind.UNSUPPORTED)
    if faults:
        first = faults[0]
        return _LACKING if first.kind is Kind.UNSUPPORTED else _FAULT, f"{first.kind.value}: {first.message}"
    if outcome.failure:
        return _TOO_LARGE if "allocate" in outcome.failure else _OWN_ERROR, outcome.failure
    return _FINISHED, "" if outcome.kernels else "it launched no kernel"


def _run_alone(path: Path, results: Connection) -> None:
    silence = os.open(os.devnull, os.O_WRONLY)
    for stream in (1, 2):
        os.dup2(silence, stream)
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY))
    results.send((*_classify(programs.run(str(path))), time.process_time()))


def run_in_a_fork(path: Path) -> tuple[str, str, float]:
    """Its class, the reason, and the seconds that it took. A fork has torch imported already."""
    fork = multiprocessing.get_context("fork")
    receiver, sender = fork.Pipe(duplex=False)
    process = fork.Process(target=_run_alone, args=(path, sender))
    process.start()
    process.join()
    if receiver.poll():
        return receiver.recv()
    if process.exitcode == -signal.SIGKILL:
        return _TOO_LARGE, f"killed, at {_CPU_SECONDS} s or for its memory", _CPU_SECONDS
    return _LACKING, f"its process ended with {process.exitcode}", 0


def study(folder: str | None, show: Callable[[str], None]) -> bool:
    paths = sorted(Path(folder).glob("*.py")) if folder else []
    if not paths:
        raise CannotVerify(f"this study needs a folder of Python programs, and {folder or 'none was named'} has none")
    with emulate():  # its probe of itself is then inherited
        pass
    counts = collections.Counter[str]()
    for path in paths:
        verdict, reason, seconds = run_in_a_fork(path)
        counts[verdict] += 1
        show(f"{path.name:<44} {seconds:5.1f} s  {reason or 'ran to its end'}")
    for verdict, count in counts.most_common():
        show(f"{count:>4} {verdict}")
    served, runnable = counts[_FINISHED] + counts[_FAULT], len(paths) - counts[_OWN_ERROR]
    show(f"{served} of the {runnable} that do not fail by themselves ran to their end or to a fault")
    return runnable > 0 and served >= _CLAIM * runnable
