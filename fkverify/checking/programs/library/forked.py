"""A forked process that serves requests one at a time, and is replaced when it dies or overruns."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import multiprocessing
import os
import resource
import signal
import sys
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

Send = Callable[[Any], None]
_SECONDS_TO_END = 30  # for its last request, which tears down the session's fixtures
_SET_PARENT_DEATH_SIGNAL = 1  # of Linux's `prctl`
_POLL_SECONDS = 0.25


class Overran(Exception):
    """The process was stopped."""


class Died(Exception):
    """The process ended by itself. The message says how."""


class MoreTime(NamedTuple):
    """A message from the process, which adds to its limit of CPU time."""

    seconds: float


def _status(process: int) -> list[str]:
    return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()


def _is_asleep(process: int) -> bool:
    """Whether a process waits for anything but a core."""
    return _status(process)[0] != "R"


def _cpu_seconds(process: int) -> float:
    """A process's CPU time, with that of the children that it has waited for, such as a compiler."""
    return sum(map(int, _status(process)[11:15])) / os.sysconf("SC_CLK_TCK")


def _limit_memory(more_bytes: int) -> None:
    """A tensor of a GPU's size then fails to allocate, and does not bring the machine down."""
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    wanted = used + more_bytes
    resource.setrlimit(resource.RLIMIT_DATA, (wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard))


class Fork:
    """A forked process that serves requests.

    In the process, `serve(request, send)` is called for each request, and with None before it ends.
    """

    def __init__(self, serve: Callable[[Any, Send], None], more_bytes: int) -> None:
        self._serve, self._more_bytes = serve, more_bytes
        self._process: tuple[int, Connection] | None = None

    def _live(self, connection: Connection) -> None:
        os.setpgid(0, 0)  # so that the processes that it starts are stopped with it
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        gc.freeze()  # a collection would copy every page that it visits
        _limit_memory(self._more_bytes)
        with contextlib.suppress(EOFError):
            while (request := connection.recv()) is not None:
                self._serve(request, connection.send)
            self._serve(None, connection.send)

    def _start(self) -> tuple[int, Connection]:
        ours, theirs = multiprocessing.Pipe()
        sys.stdout.flush()
        sys.stderr.flush()
        if process := os.fork():
            theirs.close()
            return process, ours
        try:
            ours.close()
            self._live(theirs)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def ask(self, request: Any) -> None:
        self._process = self._process or self._start()
        with contextlib.suppress(OSError):  # `receive` says how it ended
            self._process[1].send(request)

    def receive(
        self, cpu_seconds: float, seconds_asleep: float, seconds: float, waiting: Callable[[], None] = lambda: None
    ) -> Any:
        """The next message, if it comes within all three limits. Only the last depends on the machine's load.

        `waiting` is called a few times a second.
        """
        assert self._process
        process, connection = self._process
        most_used, deadline = _cpu_seconds(process) + cpu_seconds, time.monotonic() + seconds
        with contextlib.suppress(EOFError, OSError):
            while True:
                if connection.poll(_POLL_SECONDS):
                    if not isinstance(message := connection.recv(), MoreTime):
                        return message
                    most_used += message.seconds
                    continue
                # The pipe does not tell, since its own forks keep that open.
                if os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT) and not connection.poll():
                    break
                waiting()
                seconds_asleep -= _POLL_SECONDS * _is_asleep(process)
                if time.monotonic() > deadline or seconds_asleep < 0 or _cpu_seconds(process) > most_used:
                    self.stop()
                    raise Overran
        code = self.stop()
        raise Died(f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}")

    def stop(self) -> int:
        """Gives the process's exit code, or minus the signal that ended it."""
        if not self._process:
            return 0
        (process, connection), self._process = self._process, None
        for kill in (os.killpg, os.kill):
            with contextlib.suppress(ProcessLookupError):
                kill(process, signal.SIGKILL)
        connection.close()
        return os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])

    def close(self) -> None:
        if self._process:
            self.ask(None)
            with contextlib.suppress(Overran, Died):
                self.receive(_SECONDS_TO_END, _SECONDS_TO_END, math.inf)
            self.stop()
