"""What one line of source costs a result."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePath

SMALLEST_SHOWN = 0.01  # share of an output's error


@dataclass(frozen=True, kw_only=True)
class Line:
    """A line of source, with its share of one output's error."""

    file: str
    line: int
    text: str  # the source at that line
    output: str
    error: float  # the relative RMS error that its roundings add; infinite if it makes a NaN or an infinity
    share: float  # of the square of the output's whole error
    operation: str = ""  # the costliest on the line, and any that cost about as much
    kind: str = ""  # of loss
    note: str = ""
    callers: list[str] = field(default_factory=list)  # of a helper, as "file:line", from the inside out
    # The function around it, for a report that is made elsewhere. Of several lines in one, only the first has it.
    source: list[str] = field(default_factory=list, repr=False)
    source_start: int = field(default=0, repr=False)

    @property
    def where(self) -> str:
        return short(f"{self.file}:{self.line}") if self.line else self.file

    @property
    def cause(self) -> str:
        """The kind of loss, the operation and the callers, as one line of text."""
        called = f"called from {', '.join(map(short, self.callers))}" if self.callers else ""
        return "; ".join(filter(None, [": ".join(filter(None, [self.kind, self.operation])), self.note, called]))


def short(place: str) -> str:
    """A file's name, with its folder's if it says little alone."""
    path = PurePath(place)
    return str(PurePath(*path.parts[-2:])) if path.name.startswith("_") else path.name


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.005 else "<1%"


def describe(lines: Sequence[Line], most: int = 3) -> list[str]:
    """Two lines of a terminal for each of the costliest. They hold users' text, so pass them through `printable`."""
    shown = [line for at, line in enumerate(lines[:most]) if at == 0 or line.share >= SMALLEST_SHOWN]
    width = max((len(line.where) for line in shown), default=0)
    described: list[str] = []
    for line in shown:
        if (heading := f"{percent(line.share):>4}  {line.where:{width}}  {line.text}".rstrip()) not in described[-2:]:
            described.append(heading)
        described.append(f"{'':4}  {'':{width}}  {line.cause}")
    return described
