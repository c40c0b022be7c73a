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
    """The entry of a case that its worker did not outlive."""

    message: str
    variety: str  # deaths of one variety are one finding: "exit", "hang", "signal 11"


class Journal:
    def recall(self, key: Key) -> Any:
        """What was noted, a `Death`, or None."""

    def note(self, key: Key, value: object, start_afresh: bool = False) -> None:
        """With `start_afresh` this process is of no more use, and a supervised one is replaced."""

    @contextlib.contextmanager
    def calling_target(self, key: Key) -> Iterator[None]:
        """A death or a hang within this block is that case's."""
        yield

    def keep(self, run: Run) -> None:
        """What has been found so far."""

    def once(self, key: Key, compute: Callable[[], T]) -> T:
        """For what is random or slow, and must be the same in every worker."""
        if (value := self.recall(key)) is None:
            self.note(key, value := compute())
        return value


_current = Journal()


def current() -> Journal:
    return _current


def install(journal: Journal) -> None:
    """For the rest of this process."""
    global _current
    _current = journal
