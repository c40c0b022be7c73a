"""What the pytest plugin shares with the checks that a test makes. It imports nothing heavy."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fkverify.records.runs import Run

profile: str | None = None  # for checks that name none
architectures: list[str] = []  # for checks that name neither a device nor an architecture
observers: list[Callable[[Run], None]] = []


def publish(run: Run) -> None:
    for observer in observers:
        observer(run)
