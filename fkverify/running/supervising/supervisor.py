"""Runs a command's job in a worker process, and replaces the worker when its target kills it or hangs.

This process imports torch, so that a forked worker need not. It imports none of the user's code and never opens a GPU.
"""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import multiprocessing
import multiprocessing.connection
import signal
import sys
import time
import types
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from unittest import mock

from fkverify.errors import CannotVerify
from fkverify.records.runs import Run
from fkverify.running.storing.journal import Death, Key
from fkverify.running.storing.recording import PathLike, Progress, recorded
from fkverify.running.supervising import worker
from fkverify.running.supervising.worker import Calling, Ended, Job, Noted, Progressed

DEFAULT_TIMEOUT = 300.0  # seconds a case; docs/checking.md has the slowest honest one
# Once a case has hung the run has failed, and shrinking it would wait out the timeout again and again. So later cases
# get ten times the slowest one that ended, and at least the seconds in which a kernel compiles.
_TIMES_THE_SLOWEST, _SHORTEST_RETRY = 10, 20.0
_TIMEOUTS_BETWEEN_CASES = 3  # for imports, references and an audit's compiles, which cost more than a case
_LONGEST_WAIT = 1e6  # seconds; `poll` takes no more than 2**31 ms
_PRELOADED = ("torch", "triton", "hypothesis")  # seconds of imports, which no forked worker then repeats
_GRACE = 5.0  # seconds for a worker that is told to stop to send what it has


def _has_autograd_threads() -> bool:
    """Whether autograd has threads. A first backward pass starts one for each GPU, even for a fake one."""
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # a thread may end meanwhile
            if name.read_bytes().startswith(b"pt_autograd"):
                return True
    return False


def _start_method() -> str:
    """How to start workers: by a fork, unless this process has a GPU or autograd threads, which a fork loses."""
    has_gpu = "torch" in sys.modules and sys.modules["torch"].cuda.is_available()
    return "spawn" if has_gpu or _has_autograd_threads() else "fork"


def _death(exit_code: int) -> Death:
    """Describes a worker's death. multiprocessing gives a signal's number as a negative exit code."""
    if exit_code >= 0:
        return Death(f"it ended its process, with exit code {exit_code}", variety="exit")
    number = -exit_code
    hint = ", as when memory runs out" if number == signal.SIGKILL else ""
    message = f"its process was killed by signal {number} ({signal.strsignal(number)}){hint}"
    return Death(message, variety=f"signal {number}")


@contextlib.contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    previous = signal.getsignal(signal.SIGTERM)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # only the main thread gets signals
            signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield


class _Supervisor:
    """Starts workers, and keeps the journal and the run that they send."""

    def __init__(self, job: Job, run: Run, checkpoint: Callable[[], None], timeout: float, progress: Progress) -> None:
        self._job, self._run, self._checkpoint, self._progress = job, run, checkpoint, progress
        self._timeout, self._slowest = timeout, 0.0
        self._timeout_between_cases = max(_TIMEOUTS_BETWEEN_CASES * timeout, DEFAULT_TIMEOUT)
        self._entries: dict[Key, object] = {}  # the journal, which each new worker is given
        self._context = multiprocessing.get_context(_start_method())
        self._calling: Key | None = None  # the case that the target is in now
        self._since = time.monotonic()  # the last message

    def _take(self, snapshot: Run, final: bool = False) -> None:
        """Adopts a worker's snapshot, unless it holds less than is known, as a new worker's first ones do."""

        def extent(run: Run) -> tuple[int, int]:
            return sum(row.cases for row in run.rows), len(run.findings)

        if final or extent(snapshot) >= extent(self._run):
            for field in dataclasses.fields(Run):
                setattr(self._run, field.name, getattr(snapshot, field.name))
            self._run.complete = False
            self._checkpoint()

    def _receive(self, connection: Connection) -> Ended | None:
        message, now = connection.recv(), time.monotonic()
        match message:
            case Noted(key, value):
                self._entries[key] = value
            case Calling(key):
                if key is None:  # the target has returned
                    self._slowest = max(self._slowest, now - self._since)
                self._calling = key
            case Progressed(what, done, total):
                self._progress(what, done, total)
            case Run():
                self._take(message)
        self._since = now
        return message if isinstance(message, Ended) else None

    def _watch(self, process: BaseProcess, connection: Connection) -> Ended | Death:
        self._calling, self._since = None, time.monotonic()
        while True:
            allowed = self._timeout_between_cases if self._calling is None else self._timeout
            ready = multiprocessing.connection.wait([connection, process.sentinel], allowed)
            if not ready:
                self._timeout = min(self._timeout, max(_SHORTEST_RETRY, _TIMES_THE_SLOWEST * self._slowest))
                message = f"it did not return within {allowed:g} s; if it is only slow, raise --timeout"
                return Death(message, variety="hang")
            if connection in ready:
                with contextlib.suppress(EOFError, OSError):  # a dead worker's pipe is ready too
                    if ended := self._receive(connection):
                        return ended
                    continue
            process.join(_GRACE)
            return _death(process.exitcode or 0)

    def _stop(self, process: BaseProcess, connection: Connection) -> None:
        process.terminate()
        self._progress = lambda what, done, total: None
        with contextlib.suppress(Exception):  # the interrupt may have cut a message in two
            while connection.poll(_GRACE) and not self._receive(connection):
                pass

    def _one_worker(self) -> Ended | Death:
        connection, theirs = self._context.Pipe(duplex=False)
        process = self._context.Process(target=worker.work, args=(self._job, theirs, self._entries))  # type: ignore[attr-defined]
        # A spawned worker must not run the caller's script again. Python warns of any fork beside another thread.
        no_script = mock.patch.dict(sys.modules, {"__main__": types.ModuleType("__main__")})
        hide_script = no_script if self._context.get_start_method() == "spawn" else contextlib.nullcontext()
        with hide_script, warnings.catch_warnings(action="ignore", category=DeprecationWarning), theirs:
            process.start()
        try:
            return self._watch(process, connection)
        except KeyboardInterrupt:
            self._stop(process, connection)
            raise
        finally:
            process.kill()
            process.join()
            connection.close()

    def finish(self) -> None:
        """Starts one worker after another, until one ends with a run or an error."""
        for module in _PRELOADED:
            importlib.import_module(module)
        while True:
            end = self._one_worker()
            if isinstance(end, Death):
                if self._calling is None:
                    raise CannotVerify(f"the target was being loaded or audited, and {end.message}")
                self._entries[self._calling] = end
            elif end.error is not None:
                raise end.error
            elif end.run is not None:
                return self._take(end.run, final=True)


def supervise(job: Job, run: Run, json: PathLike | None, timeout: float, progress: Progress) -> None:
    """Fills `run` with what the job finds, however it ends, and keeps it in the file `json`."""
    with _sigterm_as_interrupt(), recorded(run, json) as checkpoint:
        if not timeout > 0:
            raise CannotVerify(f"--timeout must be a number of seconds above 0, not {timeout}")
        _Supervisor(job, run, checkpoint=checkpoint, timeout=min(timeout, _LONGEST_WAIT), progress=progress).finish()
