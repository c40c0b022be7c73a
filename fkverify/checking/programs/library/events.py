"""What the processes that run a library's tests log, beside launches and faults."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from fkverify.checking.programs.report import KernelId
from fkverify.records.lines import Line
from fkverify.records.runs import Run


class KernelResult(NamedTuple):
    """A tensor that a kernel writes."""

    kernel: KernelId
    parameter: str


class RunStatus(Enum):
    """How a test's ordinary run ended."""

    PASSED = auto()
    FAILED = auto()
    FAULTED = auto()  # it failed after a fault, or something that emulation lacks, had been logged
    SKIPPED = auto()  # by itself
    CRASHED = auto()  # it ended its process
    UNUSABLE = auto()  # it or its file needs a module that is missing, or what emulation or torch's CPU ops lack


@dataclass(frozen=True)
class Ran:
    test: str
    status: RunStatus
    message: str = ""
    kernels: tuple[KernelId, ...] = ()
    features: frozenset[Hashable] = frozenset()  # the kernels' variants, and the lines of them that ran
    lines: frozenset[tuple[str, int]] = frozenset()
    results: frozenset[KernelResult] = frozenset()


@dataclass(frozen=True)
class OutOfTurn:
    """A test that is run before its turn."""

    test: str
    reports: list[Any] | None = None  # pytest's, serialised; None while it runs


class WhyLeft(Enum):
    """Why work was left undone."""

    NOTHING_NEW = "the tests like them reached no new kernel, variant or line"
    TOO_LARGE = "they need more time or memory than one test gets"
    NO_TIME = "the time was up"


@dataclass(frozen=True)
class Left:
    test: str
    reason: WhyLeft
    was_stopped: bool = False  # or else it was not started


class Sharpness(Enum):
    AGREES = "agree"
    DISAGREES = "disagree"
    NOT_FOLLOWED = "could not be followed or judged"
    WITH_ITSELF = "compare a kernel with itself"


@dataclass(frozen=True, kw_only=True)
class Sharpened:
    """One comparison that a test made, judged with the roundings off."""

    test: str
    where: str  # its line, and those that called it in the same file
    kernels: tuple[KernelId, ...]  # that the compared values come from, in the order of their last launches
    result: Sharpness
    message: str = ""
    elements: int = 0
    distance: float = 0.0  # also of one that could not be judged, if it is past the limit
    limit: float = 0.0
    held: bool = True  # by the test's own tolerance, with a GPU's roundings
    passes_zeros: bool = False  # the test's own tolerance
    results: frozenset[KernelResult] = frozenset()  # through which the values come from the kernels
    # Of one that agrees and did not hold: whether the other side's rounding errors are of the size of the kernels'.
    is_reference_as_coarse: bool = False


@dataclass(frozen=True)
class Located:
    """The lines behind a comparison that disagrees."""

    test: str
    where: str
    lines: list[Line]


@dataclass(frozen=True, kw_only=True)
class Paired:
    """A call that a test made of a paired function, given to `compare`."""

    name: str
    call: Hashable  # equal for calls that are alike
    is_named: bool  # in pyproject.toml; or else it overrides an aten op
    run: Run | None = None  # None while it is under way, and if it could not be verified
    problem: str = ""
    kernels: tuple[KernelId, ...] = ()


def function_of(test: str) -> str:
    """A test's name without its parameters."""
    return test.partition("[")[0]
