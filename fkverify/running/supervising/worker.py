"""The process in which a command runs its target, and the messages that it sends to its supervisor."""

from __future__ import annotations

import contextlib
import math
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.records.runs import Run
from fkverify.running.storing import context, journal
from fkverify.running.storing.journal import Key

Job = Callable[..., Run]  # it takes `progress=`
_SNAPSHOT_SECONDS = 5  # half the time between the run file's checkpoints, so that each has something new


@dataclass
class Noted:
    """An entry for the journal."""

    key: Key
    value: object


@dataclass
class Calling:
    """Which case a death or a hang from now on belongs to."""

    key: Key | None  # None once the target has returned


@dataclass
class Progressed:
    what: str
    done: int
    total: int


@dataclass
class Ended:
    """A worker's last message. It has a run, or an error, or neither if a new worker should go on."""

    run: Run | None = None
    error: BaseException | None = None


class _SupervisedJournal(journal.Journal):
    def __init__(self, connection: Connection, entries: dict[Key, object]) -> None:
        self._connection, self._entries = connection, entries
        self._findings_sent: list[str] = []
        self._sent_at = -math.inf

    def recall(self, key: Key) -> Any:
        return self._entries.get(key)

    def note(self, key: Key, value: object, start_afresh: bool = False) -> None:
        self._connection.send(Noted(key, value))
        if start_afresh:
            _leave(self._connection, Ended())

    @contextlib.contextmanager
    def calling_target(self, key: Key) -> Iterator[None]:
        self._connection.send(Calling(key))
        try:
            yield
        finally:
            self._connection.send(Calling(None))

    def keep(self, run: Run) -> None:
        findings = [finding.id for finding in run.findings]
        if findings != self._findings_sent or time.monotonic() > self._sent_at + _SNAPSHOT_SECONDS:
            self._connection.send(run)
            self._findings_sent, self._sent_at = findings, time.monotonic()


def _leave(connection: Connection, message: Ended) -> None:
    """Ends this process at once: the target may have left threads running, or a GPU that cannot be shut down."""
    sys.stdout.flush()
    sys.stderr.flush()
    connection.send(message)
    os._exit(0)


def _stop_once(number: int, frame: object) -> None:
    signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def _exit_with_the_supervisor() -> None:
    """Ends this process when the supervisor's ends, so that a target that hangs does not live on."""
    supervisor = multiprocessing.parent_process()
    assert supervisor is not None
    supervisor.join()
    os._exit(1)


def work(job: Job, connection: Connection, entries: dict[Key, object]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the supervisor answers Ctrl-C, with a SIGTERM
    signal.signal(signal.SIGTERM, _stop_once)
    threading.Thread(target=_exit_with_the_supervisor, daemon=True).start()
    import torch

    torch.set_num_threads(1)  # a fork has none of its parent's OpenMP threads, and would wait for them
    journal.install(_SupervisedJournal(connection, entries))
    context.observers[:] = [connection.send]  # a run is published however it ends
    try:
        ended = Ended(run=job(progress=lambda what, done, total: connection.send(Progressed(what, done, total))))
    except KeyboardInterrupt:
        ended = Ended(error=KeyboardInterrupt())
    except CannotVerify as error:
        ended = Ended(error=CannotVerify(str(error)))
    except BaseException as error:  # our own fault must not look like a finding
        traceback.print_exc()
        ended = Ended(error=CannotVerify(f"the run stopped at {type(error).__name__}: {error}"))
    _leave(connection, ended)
