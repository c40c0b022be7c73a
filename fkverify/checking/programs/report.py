"""What a program did in emulation, and what that is worth."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

from fkverify.records.text import count, printable


class KernelId(NamedTuple):
    name: str
    source: str  # file:line


class FaultKind(Enum):
    """The kinds of fault, each with its name in the closing list and the kind of its finding in a run file."""

    STRAY = "stray access", "out-of-bounds"
    UNINITIALISED = "uninitialised read", "unwritten"
    RACE = "race", "race"
    DEADLOCK = "deadlock", "deadlock"
    ASSERTION = "device assertion", "crash"
    CONFIGURATIONS = "configurations disagree", "logic"
    UNSUPPORTED = "not emulated", ""

    def __init__(self, label: str, finding: str) -> None:
        self.label, self.finding = label, finding


@dataclass
class ProgramFault:
    """All that went wrong in one way at one line. The message and the test are those of the first time."""

    kind: FaultKind
    message: str
    where: str  # faults of one kind that share this are one
    kernel: KernelId | None = None
    test: str | None = None  # under pytest
    times: int = 1


@dataclass
class KernelUse:
    """What is known of a kernel. As an event it holds only what is new."""

    kernel: KernelId
    launches: int = 0
    configurations: str = ""  # of an autotuned kernel: which ran
    untried: int | None = None  # configurations that were left out, as every launch was too large to try them
    account: str = ""
    unchecked_threads: str = ""  # why it could not be checked for races

    def add(self, news: KernelUse) -> None:
        self.launches += news.launches
        self.account = self.account or news.account
        self.unchecked_threads = self.unchecked_threads or news.unchecked_threads
        if news.configurations and self.untried != 0:
            self.configurations, self.untried = news.configurations, news.untried


class BenchmarkSkipped:
    """An event."""


@dataclass(frozen=True)
class ExtensionBuilt:
    """An event: a `setup.py` has built it for emulation."""

    name: str


@dataclass
class ProgramReport:
    arch: str
    may_read_unwritten: tuple[str, ...] = ()
    kernels: dict[KernelId, KernelUse] = field(default_factory=dict)
    faults: dict[tuple[FaultKind, str], ProgramFault] = field(default_factory=dict)
    benchmarks_skipped: int = 0
    built: list[str] = field(default_factory=list)
    failure: str | None = None  # how the program itself ended, if not well
    error: BaseException | None = None  # what it raised
    inconclusive: bool = False  # that failure says nothing of its kernels: bad usage, or a missing module

    def add(self, event: object) -> None:
        """Events of other kinds are passed over."""
        if isinstance(event, KernelUse):
            self.kernels.setdefault(event.kernel, KernelUse(event.kernel)).add(event)
        elif isinstance(event, ProgramFault):
            self.faults.setdefault((event.kind, event.where), replace(event, times=0)).times += 1
        elif isinstance(event, BenchmarkSkipped):
            self.benchmarks_skipped += 1
        elif isinstance(event, ExtensionBuilt) and event.name not in self.built:
            self.built.append(event.name)

    @property
    def exit_code(self) -> int:
        kinds = {fault.kind for fault in self.faults.values()}
        if kinds - {FaultKind.UNSUPPORTED}:
            return 1
        if kinds or self.inconclusive:  # the program's own failure may only follow from what is missing
            return 2
        if self.failure:
            return 1
        return 0 if self.kernels or self.built else 2

    def notes(self) -> Iterator[str]:
        if unwatched := [kernel.name for kernel in self.kernels if kernel.name in self.may_read_unwritten]:
            yield f"NOTE  not watched for uninitialised reads: {', '.join(unwatched)}"
        for kernel, use in self.kernels.items():
            if use.unchecked_threads:
                yield f"NOTE  {kernel.name} was not checked for races: {use.unchecked_threads}"
        if self.built:
            yield f"NOTE  built {count(len(self.built), 'extension')} for emulation: {', '.join(self.built)}"
        if self.benchmarks_skipped:
            yield f"NOTE  {count(self.benchmarks_skipped, 'benchmark')} not run: emulation's times say nothing"
        if any(fault.kind is FaultKind.UNINITIALISED for fault in self.faults.values()):
            yield "NOTE  if a kernel discards uninitialised values, as by tl.where, name it in --may-read-unwritten"
        if any(fault.kind is FaultKind.CONFIGURATIONS for fault in self.faults.values()):
            yield "NOTE  if a result is meant to depend on the configuration, run each with --configuration N"

    def _lines(self) -> Iterator[str]:
        launches = sum(use.launches for use in self.kernels.values())
        yield f"emulated {self.arch}: {count(len(self.kernels), 'kernel')}, {launches} launch{'es' * (launches != 1)}"
        width = max((len(kernel.name) for kernel in self.kernels), default=0)
        for kernel, use in self.kernels.items():
            yield f"{use.launches:>7}  {kernel.name:<{width}}  {kernel.source}"
            for line in (*use.configurations.splitlines(), *use.account.splitlines()):
                yield f"{'':9}{line}"
        for fault in self.faults.values():
            yield f"{'SKIP' if fault.kind is FaultKind.UNSUPPORTED else 'FAIL'}  {fault.kind.label}: {fault.message}"
            if fault.times > 1 or fault.test:
                yield f"      {count(fault.times, 'time')}" + (f", first in {fault.test}" if fault.test else "")
        yield from self.notes()
        if self.failure:
            yield f"{'FAIL' if self.exit_code == 1 else 'NOTE'}  the program {self.failure}"
        elif not self.kernels and not self.faults:
            yield "NOTE  no kernel ran"
        yield self._verdict()

    def _verdict(self) -> str:
        if self.exit_code == 0:
            return "No fault found."
        if self.exit_code == 2:
            return "Could not verify."
        found = sum(fault.kind is not FaultKind.UNSUPPORTED for fault in self.faults.values())
        return f"{count(found, 'fault')} found." if found else "The program failed."

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))
