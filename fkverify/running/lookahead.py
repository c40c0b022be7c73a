"""Does jobs in forks before they are needed. A job that no fork has done is left to whoever needs it."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from multiprocessing import connection
from multiprocessing.connection import Connection
from typing import Generic, TypeVar

from fkverify.running import forking
from fkverify.running.storing import journal

Job = TypeVar("Job")
Done = TypeVar("Done")
_PATIENCE = 60  # seconds; the job may hang, or its fork may have inherited a lock that another thread held
_TO_CLEAN_UP = 2  # seconds, in which an interrupted fork gives back the locks of its builds


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


def _end_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _serve(do: Callable[[Job], Done | None], pipe: Connection, parent: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, _interrupt)
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    journal.install(journal.Journal())
    gc.freeze()  # or the collector would copy every page of the parent's objects
    while True:
        job, done = pipe.recv(), None
        with contextlib.suppress(Exception):  # the parent meets it again, where it knows what to make of it
            done = do(job)
        sys.stdout.flush()
        pipe.send(done)


class Lookahead(Generic[Job, Done]):
    """Up to `count` forks, each made when there is first a job for it. Jobs and their results must be picklable."""

    def __init__(self, do: Callable[[Job], Done | None], count: int) -> None:
        self._do, self._unstarted = do, count
        self._waiting: dict[Hashable, Job] = {}
        self._running: dict[Connection, Hashable] = {}
        self._done: dict[Hashable, Done | None] = {}
        self._processes: dict[Connection, int] = {}

    def close(self) -> None:
        for process in self._processes.values():
            os.kill(process, signal.SIGTERM)
        deadline = time.monotonic() + _TO_CLEAN_UP
        for pipe in list(self._processes):
            pipe.poll(max(0.0, deadline - time.monotonic()))  # its end closes as it leaves
            self._end(pipe)
        self._unstarted = 0

    @property
    def has_forks(self) -> bool:
        return bool(self._unstarted or self._processes)

    def _end(self, pipe: Connection) -> None:
        forking.end(self._processes.pop(pipe))
        self._running.pop(pipe, None)
        pipe.close()

    def _idle(self) -> Connection | None:
        """A fork with no job."""
        if pipe := next((pipe for pipe in self._processes if pipe not in self._running), None):
            return pipe
        if not self._unstarted:
            return None
        self._unstarted, parent = self._unstarted - 1, os.getpid()
        sys.stdout.flush()
        with contextlib.suppress(forking.ForkFailed):
            process, pipe = forking.start(lambda theirs: _serve(self._do, theirs, parent))
            self._processes[pipe] = process
        return pipe

    def _collect(self, seconds: float) -> None:
        """Takes in what is done, after waiting so long for the first, and hands out further jobs."""
        for pipe in connection.wait(list(self._running), seconds) if self._running else ():
            assert isinstance(pipe, Connection)
            try:
                self._done[self._running.pop(pipe)] = pipe.recv()
            except (EOFError, OSError):  # the job has killed it
                self._end(pipe)
        while self._waiting and (idle := self._idle()):
            self._running[idle] = key = next(iter(self._waiting))
            with contextlib.suppress(OSError):  # its death shows when it is read
                idle.send(self._waiting.pop(key))

    def expect(self, jobs: Mapping[Hashable, Job]) -> None:
        """Adds jobs, in the order in which they will be needed."""
        begun = {*self._done, *self._running.values()}
        self._waiting |= {key: job for key, job in jobs.items() if key not in begun}
        self._collect(0)

    def take(self, key: Hashable) -> Done | None:
        """A job's result, for which it waits if a fork has begun it."""
        self._collect(0)
        self._waiting.pop(key, None)
        deadline = time.monotonic() + _PATIENCE
        while key in self._running.values() and (left := deadline - time.monotonic()) > 0:
            self._collect(left)
        return self._done.pop(key, None)
