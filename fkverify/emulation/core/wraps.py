"""The search for offsets that wrap in 32 bits: a launch at a vast size, of which only a few programs run."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from fkverify.emulation.core import chosen_blocks
from fkverify.emulation.core.mode import Mode
from fkverify.emulation.core.sites import SourceLine

_MOST_PERSISTENT = 1056  # blocks: eight for each of an H100's multiprocessors


@dataclass(frozen=True)
class Wrap:
    """A 32-bit integer that overflowed, and then went into the address of a load or a store."""

    kernel: str
    lines: tuple[SourceLine, ...]  # of the operation that overflowed, the innermost call first
    value: int  # what it would have been in 64 bits


class TensorEnd(NamedTuple):
    """Whether a launch's sample reached the last element of a tensor. None if the sample need not have."""

    kernel: str
    name: str
    is_reached: bool | None


class WrapSearch(Mode):
    """The mode in which a machine runs the `sample` of each launch, and adds what it finds to `wraps`.

    Most of the memory is never written, so results mean nothing. A program that fails in any other way is dropped.
    """

    def __init__(self) -> None:
        self.wraps: list[Wrap] = []
        self.ends: list[TensorEnd] = []
        self.written: set[int] = set()  # the addresses of the storages that the launches so far have stored to
        self.runs_programs = True  # or else the launches are only looked at

    def sample(self, grid: tuple[int, int, int]) -> list[int]:
        """The numbers of the programs to run."""
        return chosen_blocks.of(grid) if self.runs_programs else []

    def note_ends(self, kernel: str, grid: tuple[int, int, int], reached: dict[str, bool], is_regular: bool) -> None:
        """A grid's last block has its tensors' ends, unless blocks loop over tiles or take their places from memory.

        One `is_regular` if it reads neither its grid's size nor a tensor of integers, and its sample ran to its end.
        """
        is_telling = is_regular and not len(self.sample(grid)) < math.prod(grid) <= _MOST_PERSISTENT
        self.ends += [TensorEnd(kernel, name, one or (False if is_telling else None)) for name, one in reached.items()]
