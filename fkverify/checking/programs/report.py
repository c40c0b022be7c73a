"""What a program did in emulation, and what that is worth."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum

from fkverify.records.text import printable


class FaultKind(Enum):
    STRAY = "stray access"
    UNINITIALISED = "uninitialised read"
    ASSERTION = "device assertion"
    UNSUPPORTED = "not emulated"


@dataclass
class ProgramFault:
    """All that went wrong in one way at one line. The message and the test are those of the first time."""

    kind: FaultKind
    message: str
    test: str | None = None  # under pytest
    times: int = 1


@dataclass
class KernelUse:
    name: str
    source: str  # file:line
    launches: int = 0
    configurations: str = ""  # of an autotuned kernel: how many ran, and the last
    account: str = ""
    is_watched: bool = True  # for uninitialised reads


@dataclass
class ProgramReport:
    arch: str
    kernels: dict[tuple[str, str], KernelUse] = field(default_factory=dict)
    faults: dict[tuple[FaultKind, str], ProgramFault] = field(default_factory=dict)
    benchmarks_skipped: int = 0
    failure: str | None = None  # how the program itself ended, if not well
    error: BaseException | None = None  # what it raised
    inconclusive: bool = False  # that failure says nothing of its kernels: bad usage, or a missing module

    @property
    def exit_code(self) -> int:
        kinds = {fault.kind for fault in self.faults.values()}
        if kinds - {FaultKind.UNSUPPORTED}:
            return 1
        if kinds or self.inconclusive:  # the program's own failure may only follow from what is missing
            return 2
        return 1 if self.failure else 0 if self.kernels else 2

    def _lines(self) -> Iterator[str]:
        launches = sum(kernel.launches for kernel in self.kernels.values())
        yield f"emulated {self.arch}: {_count(len(self.kernels), 'kernel')}, {_count(launches, 'launch', 'launches')}"
        width = max((len(kernel.name) for kernel in self.kernels.values()), default=0)
        for kernel in self.kernels.values():
            yield f"{kernel.launches:>7}  {kernel.name:<{width}}  {kernel.source}"
            for line in (*kernel.configurations.splitlines(), *kernel.account.splitlines()):
                yield f"{'':9}{line}"
        if unwatched := [kernel.name for kernel in self.kernels.values() if not kernel.is_watched]:
            yield f"NOTE  not watched for uninitialised reads: {', '.join(unwatched)}"
        if self.benchmarks_skipped:
            yield f"NOTE  {_count(self.benchmarks_skipped, 'benchmark')} not run: emulation's times say nothing"
        for fault in self.faults.values():
            yield f"{'SKIP' if fault.kind is FaultKind.UNSUPPORTED else 'FAIL'}  {fault.kind.value}: {fault.message}"
            if fault.times > 1 or fault.test:
                yield f"      {_count(fault.times, 'time')}" + (f", first in {fault.test}" if fault.test else "")
        if any(fault.kind is FaultKind.UNINITIALISED for fault in self.faults.values()):
            yield "NOTE  if a kernel discards such values, as by tl.where, name it in --may-read-unwritten"
        if self.failure:
            yield f"{'FAIL' if self.exit_code == 1 else 'NOTE'}  the program {self.failure}"
        elif not self.kernels and not self.faults:
            yield "NOTE  no Triton kernel ran in this process; the processes that it starts are not emulated"
        yield self._verdict()

    def _verdict(self) -> str:
        if self.exit_code == 0:
            return "No fault found."
        if self.exit_code == 2:
            return "Could not verify."
        found = sum(fault.kind is not FaultKind.UNSUPPORTED for fault in self.faults.values())
        return f"{_count(found, 'fault')} found." if found else "The program failed."

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))


def _count(number: int, one: str, many: str | None = None) -> str:
    return f"{number} {one if number == 1 else many or one + 's'}"
