"""The source of a finding's functions, with each line's share beside it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fkverify.records.lines import Line


@dataclass(frozen=True)
class SourceListing:
    """One function's source."""

    file: str
    rows: list[tuple[int, str, Line | None]]  # a line's number, its text, and its cost if it has one


def of(lines: Sequence[Line]) -> list[SourceListing]:
    """A listing for each function that holds one of `lines`, the one with the costliest first."""
    costs = {(line.file, line.line): line for line in lines}

    def listing(first: Line) -> SourceListing:
        numbered = enumerate(first.source, first.source_start)
        return SourceListing(first.file, [(number, text, costs.get((first.file, number))) for number, text in numbered])

    return [listing(line) for line in lines if line.source]
