"""Runs a function in a fork, so that whatever it leaves in the target's caches, or takes in memory, goes with it."""

from __future__ import annotations

import contextlib
import gc
import multiprocessing
import os
import resource
import signal
import time
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

from fkverify.errors import one_line

Returned = TypeVar("Returned")
_MOST_BYTES = 2 << 30  # beyond what the process had
_CPU_SECONDS = 60  # which leaves time to compile a few kernels
_PATIENCE = 600  # seconds by the clock; a fork can inherit a lock that another thread held
_POLL = 0.05  # seconds, in which a process fills about 100 MiB


class ForkFailed(Exception):
    """The function did not return. The message says why."""


def _resident_bytes(process: int) -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * resource.getpagesize()


def start(serve: Callable[[Connection], None]) -> tuple[int, Connection]:
    """Runs `serve` in a fork, which leaves without the parent's cleaning up. Gives its id, and a pipe to it."""
    ours, theirs = multiprocessing.Pipe()
    with theirs, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            process = os.fork()  # not `multiprocessing`'s, which a daemon may not use
        except OSError as error:
            ours.close()
            raise ForkFailed(f"no process could be started: {error}") from None
        if not process:
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                serve(theirs)
            finally:
                os._exit(0)
    return process, ours


def end(process: int) -> None:
    os.kill(process, signal.SIGKILL)
    os.waitpid(process, 0)


def _serve(function: Callable[[], object], pipe: Connection) -> None:
    """Sends the function's result. It prints nothing."""
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    gc.freeze()  # or the collector would copy every page of the parent's objects
    try:
        pipe.send((function(), None))
    except Exception as error:
        pipe.send((None, f"it raised {one_line(error)}"))


def _answer(process: int, pipe: Connection) -> tuple[object, str | None]:
    most, deadline = _resident_bytes(os.getpid()) + _MOST_BYTES, time.monotonic() + _PATIENCE
    while not pipe.poll(_POLL):
        if _resident_bytes(process) > most:
            return None, f"it takes over {_MOST_BYTES >> 30} GiB of memory"
        if time.monotonic() > deadline:
            return None, "it hangs"
    with contextlib.suppress(EOFError):
        return pipe.recv()
    return None, f"it crashes, or takes over {_CPU_SECONDS} seconds"


def in_a_fork(function: Callable[[], Returned]) -> Returned:
    """What the function returns, which must be picklable. It may not touch a GPU."""
    process, pipe = start(partial(_serve, function))
    with pipe:
        try:
            returned, failure = _answer(process, pipe)
        finally:
            end(process)
    if failure:
        raise ForkFailed(failure)
    return returned  # type: ignore[return-value]
