"""What `fkverify run` was asked to do. Every process of the program gets a copy."""

from __future__ import annotations

from dataclasses import dataclass, field

from fkverify.records import architectures
from fkverify.records.project import Project


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    arch: str = architectures.DEFAULT
    configuration: int | None = None  # None: the first gives the results, and the others are tried beside it
    explain: bool = False
    may_read_unwritten: tuple[str, ...] = ()
    profile: str = "quick"  # of the pairs
    started: float = 0.0  # as `time.time()` gives it
    seconds: float | None = None  # that the tests may take in all
    project: Project = field(default_factory=Project)
