"""The search for offsets that wrap in 32 bits: a launch at a vast size, of which only a few programs run."""

from __future__ import annotations

from dataclasses import dataclass

from fkverify.emulation.core import chosen_blocks
from fkverify.emulation.core.mode import Mode
from fkverify.emulation.core.sites import SourceLine


@dataclass(frozen=True)
class Wrap:
    """A 32-bit integer that overflowed, and then went into the address of a load or a store."""

    kernel: str
    lines: tuple[SourceLine, ...]  # of the operation that overflowed, the innermost call first
    value: int  # what it would have been in 64 bits


class WrapSearch(Mode):
    """The mode in which a machine runs the `sample` of each launch, and adds what it finds to `wraps`.

    Most of the memory is never written, so results mean nothing. A program that fails in any other way is dropped.
    """

    def __init__(self) -> None:
        self.wraps: list[Wrap] = []
        self.runs_programs = True  # or else the launches are only looked at

    def sample(self, grid: tuple[int, int, int]) -> list[int]:
        """The numbers of the programs to run."""
        return chosen_blocks.of(grid) if self.runs_programs else []
