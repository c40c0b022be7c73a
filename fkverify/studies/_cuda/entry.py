"""What the study knows of one kernel."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fkverify.records import architectures
from fkverify.studies._outside.entry import OutsideKernel


@dataclass(frozen=True)
class SourceEdit:
    """A bug that is made by changing `old` to `new` in a file of the study's folder."""

    what: str
    file: str
    old: str
    new: str
    occurrence: int | None = None  # from 0; by default every one
    is_a_race: bool = False
    may_hang: bool = False  # it is then never run on a GPU
    blames: tuple[str, ...] = ()  # in a pipeline: the finding must name a statement that has one of these in it

    def applied(self, source: str) -> str:
        parts = source.split(self.old)
        if self.occurrence is None:
            return self.new.join(parts)
        before, after = parts[: self.occurrence + 1], parts[self.occurrence + 1 :]
        return self.old.join(before) + self.new + self.old.join(after) if after else source


def without(what: str, file: str, statement: str, occurrence: int | None = None, may_hang: bool = False) -> SourceEdit:
    """A race that is made by leaving out a barrier, a fence or a wait."""
    return SourceEdit(what, file, statement, "" if statement.endswith(";") else "pass", occurrence, True, may_hang)


@dataclass(frozen=True, kw_only=True)
class CudaKernel(OutsideKernel):
    """A kernel in CUDA C++ or CuTe DSL, for the study.

    Its `source` is "module:attribute" or "path/file.py:attribute".
    """

    language: str
    arch: str = architectures.DEFAULT
    adapt: Callable[[Any], Callable[..., Any]] = lambda found: found  # makes a function like the reference
    bugs: tuple[SourceEdit, ...] = ()
    is_deterministic: bool = True  # and computed by kernels alone, so that its bits can be held to a GPU's

    def runs_on(self, capability: tuple[int, int]) -> bool:
        return capability == architectures.load(self.arch).capability
