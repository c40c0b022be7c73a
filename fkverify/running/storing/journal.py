"""What a check tells its supervisor, and what it is told of the workers that died before it.

A check is deterministic. So a new worker starts it from the top, recalls each outcome that is in the journal without
running its case, and goes on from where the last one died. Outside a supervised worker the journal keeps nothing.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from fkverify.records.runs import Run

Key = Hashable
T = TypeVar("T")


@dataclass(frozen=True)
class Death:
    """The journal's entry for a case in which the worker died."""

    message: str
    variety: str  # deaths of one variety are one finding: "exit", "hang", "signal 11"


class Journal:
    """The journal of a process with no supervisor, which keeps nothing."""

    def recall(self, key: Key) -> Any:
        """What was noted, a `Death`, or None."""

    def note(self, key: Key, value: object, start_afresh: bool = False) -> None:
        """Records a value. `start_afresh` says that this process is of no more use, and should be replaced."""

    @contextlib.contextmanager
    def calling_target(self, key: Key) -> Iterator[None]:
        """Charges a death or a hang within this block to the case `key`."""
        yield

    def keep(self, run: Run) -> None:
        """Saves what has been found so far."""

    def once(self, key: Key, compute: Callable[[], T]) -> T:
        """Computes a value once for all workers. It is for what is random or slow."""
        if (value := self.recall(key)) is None:
            self.note(key, value := compute())
        return value


_current = Journal()


def current() -> Journal:
    return _current


def install(journal: Journal) -> None:
    """Makes `journal` the current one, for the rest of this process."""
    global _current
    _current = journal
