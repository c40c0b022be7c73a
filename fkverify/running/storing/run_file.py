"""The file that `--json` names, from the start of a run to its end.

A run replaces the one before it. Runs that overlap in time share the file: each keeps its part in a hidden folder
beside it, and the file is the merge of all parts. So the one that ends last cannot erase another's failure.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fkverify.errors import CannotVerify
from fkverify.records import runs
from fkverify.records.files import disk
from fkverify.records.runs import Run

_KEYS_OF_A_RUN = {"format", "rows", "findings"}


def _require_replaceable(path: Path) -> None:
    if not path.exists() or path.stat().st_size == 0:  # `mktemp` leaves an empty file
        return
    try:
        content = disk.read_json(path)
    except CannotVerify:
        content = None
    if not (isinstance(content, dict) and content.keys() >= _KEYS_OF_A_RUN):
        raise CannotVerify(f"{path} is not a run file, so it is left as it is: name another file, or delete it")


def _is_held(lock: Path) -> bool:
    """Whether a live process holds the lock. The system lets go of it when the process dies."""
    with lock.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


class RunFile:
    """One run's claim on a run file. From the start, the file holds an incomplete run until the next `write`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()  # a target may change the working directory
        disk.require_writable(self.path)
        self.is_stream = self.path.exists() and not self.path.is_file()  # such as /dev/stdout: written once
        self._lock: IO[str] | None = None  # held for as long as this run lives
        if self.is_stream:
            return
        self.path = self.path.resolve()
        self._parts = self.path.with_name(f".{self.path.name}.parts")
        self._own = self._parts / f"{secrets.token_hex(8)}.json"
        with self._sole_writer():
            _require_replaceable(self.path)
            self._forget_ended_runs()
            self._parts.mkdir(exist_ok=True)
            self._lock = self._own.with_suffix(".lock").open("a")
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.write(Run(complete=False))

    @contextlib.contextmanager
    def _sole_writer(self) -> Iterator[None]:
        """Keeps other writers out. It locks the folder, because each write replaces the file."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            folder = os.open(self.path.parent, os.O_RDONLY)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX)
                yield
            finally:
                os.close(folder)
        except OSError as error:
            raise CannotVerify(f"cannot write {self.path}: {error.strerror}") from None

    def _forget_ended_runs(self) -> None:
        if self._parts.exists() and not any(map(_is_held, self._parts.glob("*.lock"))):
            shutil.rmtree(self._parts)

    def write(self, run: Run) -> None:
        if self.is_stream:
            run.save(self.path)
            return
        with self._sole_writer():
            run.save(self._own)
            others = [Run.load(part) for part in sorted(self._parts.glob("*.json")) if part != self._own]
            (runs.merge([run, *others]) if others else run).save(self.path)

    def close(self) -> None:
        if self._lock is None:
            return
        fcntl.flock(self._lock, fcntl.LOCK_UN)  # closing is not enough: a forked process may have a copy
        self._lock.close()
        self._lock = None
        with contextlib.suppress(CannotVerify), self._sole_writer():  # what is left, the next run clears
            self._forget_ended_runs()
