"""What one line of source costs a result."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Line:
    file: str
    line: int
    text: str  # the source at that line
    output: str
    error: float  # the relative RMS error that its roundings add to the output
    share: float  # of the output's whole error
    operation: str = ""
    kind: str = ""  # of loss
