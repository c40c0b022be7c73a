"""What was measured, found and left out. These records are also the layout of a run file."""

from __future__ import annotations

import hashlib
import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.records import architectures, histogram
from fkverify.records.budgets import Limit
from fkverify.records.cases import Case
from fkverify.records.contracts import PROMISING, Contract
from fkverify.records.lines import Line

FORMAT = 1
EMULATED = "emulated"
NO_KERNEL = "GPU kernels"  # what is not covered of a target that launched none
NO_LOGIC = "the logic"  # and of one that no case could be run for with its roundings off
LARGE_EXAMPLE = "all cases at the example's own size"
KINDS = (
    *("budget", "rms", "bias", "nonfinite", "shape", "dtype", "layout", "input-modified", "unwritten"),
    *("out-of-bounds", "nondeterministic", "crash", "fp64", "tf32", "sweep", "test", "choice", "interleaved"),
    *("logic", "stream", "race", "deadlock", "false-hint", "overflow", "alias", "parameter", "narrowed", "stale"),
    *("second-backward", "batch"),
    *("growth", "coverage", "loosened"),  # the gate's, against a baseline
)
# A pass must rest on most of what it ran, and must be able to tell a tenth too much from the right answer.
MOST_WAIVED, GROSS_ERROR = 0.5, 0.1
DIGEST_RANGE = 2**48  # a check's digest is the sum of its cases', so that shards add up
SUM_UNIT = 2.0**-24  # sums are whole multiples of this, so that shards add up to the same bits in any order


def emulated_label(arch: str) -> str:
    """The `device` of rows that were emulated for an architecture. Plain "emulated" is the default one's."""
    return EMULATED if arch == architectures.DEFAULT else f"{EMULATED} {arch}"


def emulated_arch(device: str) -> str | None:
    """The architecture that a row's `device` names, or None for a real GPU."""
    kind, _, arch = device.partition(" ")
    return (arch or architectures.DEFAULT) if kind == EMULATED else None


def _worse(relative: Relative) -> tuple[float, float]:
    return relative.times, relative.error


def _short_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


@dataclass
class Worst:
    """The element that used most of its budget."""

    index: list[int]
    got: float
    exact: float
    ulp: float
    case: Case | None = None


@dataclass(frozen=True)
class Worth:
    """What a pass is worth: which perturbed copies of the exact result the budget would have let through."""

    caught: float  # the smallest uniform relative error that fails; 0 for integers, if an error of 1 does
    lowest_constant: float  # a result that is one number from here...
    highest_constant: float  # ...to here passes. Usually this is the lower of the two, and none does.

    def merged(self, other: Worth | None) -> Worth:
        other = other or self
        return Worth(
            caught=min(self.caught, other.caught),
            lowest_constant=max(self.lowest_constant, other.lowest_constant),
            highest_constant=min(self.highest_constant, other.highest_constant),
        )


@dataclass(frozen=True)
class Relative:
    """Relative RMS errors on one ordinary case. The yardstick is the reference with each of its steps rounded."""

    error: float
    yardstick: float

    @property
    def times(self) -> float:
        if self.yardstick:
            return self.error / self.yardstick
        return math.inf if self.error else 1.0


@dataclass
class Row:
    """The errors of one output over all cases of one dtype."""

    op: str
    target: str
    output: str
    dtype: str
    device: str
    budget: Limit
    output_dtype: str
    cases: int = 0
    elements: int = 0
    over_budget: int = 0
    waived: int = 0  # elements on which the budget sets no bound
    max_ulp: float = 0.0
    budget_used: float = 0.0
    worst: Worst | None = None
    histogram: dict[str, int] = field(default_factory=dict)
    max_ulp_by_input: dict[str, float] = field(default_factory=dict)
    sampled: int = 0  # elements of the sample cases, over which the next two are summed
    error_sum: int = 0
    square_sum: int = 0
    # These follow from the fields above, and are stored for other programs.
    p999_ulp: float = 0.0
    rms: float | None = None
    bias: float | None = None
    # A run file may lack these.
    loose: int = 0  # elements whose bound is finite, but larger than 1 and than every result of their case
    worth: Worth | None = None
    relative: Relative | None = None  # of the sample case that is worst beside its yardstick

    def __post_init__(self) -> None:
        for key in [*self.histogram, *self.max_ulp_by_input]:
            if not key.removeprefix("-").isdecimal() or len(key) > 4:
                raise ValueError(f"{key!r} is not the number of a bin")
        if not (self.max_ulp >= 0 and self.budget_used >= 0 and 0 <= self.square_sum < 2**400 > abs(self.error_sum)):
            raise ValueError("max_ulp, budget_used and square_sum must be 0 or more")
        self.p999_ulp = min(histogram.percentile(self.histogram, 0.999), self.max_ulp)
        if self.sampled > 0:
            self.rms = math.sqrt(self.square_sum * SUM_UNIT / self.sampled)
            self.bias = self.error_sum * SUM_UNIT / self.sampled

    @property
    def key(self) -> tuple[str, ...]:
        return self.op, self.target, self.output, self.dtype, self.device

    @property
    def id(self) -> str:
        return _short_hash(self.key)

    @property
    def checked(self) -> int:
        """The elements that could have failed."""
        return self.elements - self.waived - self.loose

    @property
    def waived_share(self) -> float:
        return 1 - self.checked / self.elements if self.elements else 0.0

    def why_it_proves_little(self) -> str | None:
        """Why a pass of this row proves little, with what to change. None if it proves enough."""
        sharper = "try fewer or milder `values` and smaller `sizes`, or a tighter budget"
        if self.waived_share > MOST_WAIVED:
            return (
                f"the budget sets no useful bound on {self.waived_share:.0%} of its elements, where the reference is "
                f"NaN, overflows or loses all its digits; keep the inputs in the op's domain, {sharper}"
            )
        if self.worth is None or not self.elements:
            return None
        low, high = self.worth.lowest_constant, self.worth.highest_constant
        if low <= 0 <= high or (low <= high and self.checked > 1):
            constant = "zeros" if low <= 0 <= high else f"the constant {(low + high) / 2:.3g}"
            return (
                f"{constant} would pass; give it inputs on which it varies, or a tighter budget, "
                "and ask for no gradient that is always 0"
            )
        if self.worth.caught > GROSS_ERROR:
            return f"an error of {GROSS_ERROR:.0%} in every element would pass; {sharper}"
        return None

    def _rank(self) -> tuple[float, int]:
        return self.budget_used, self.worst.case.digest() if self.worst and self.worst.case else -int(not self.worst)

    def merged(self, other: Row) -> Row:
        sums = ("cases", "elements", "over_budget", "waived", "loose", "sampled", "error_sum", "square_sum")
        mine, theirs = self.max_ulp_by_input, other.max_ulp_by_input
        counts = Counter(self.histogram) + Counter(other.histogram)
        return replace(
            max(self, other, key=Row._rank),
            max_ulp=max(self.max_ulp, other.max_ulp),
            worth=self.worth.merged(other.worth) if self.worth else other.worth,
            relative=max(filter(None, (self.relative, other.relative)), key=_worse, default=None),
            histogram={key: counts[key] for key in sorted(counts, key=int)},
            max_ulp_by_input={
                key: max(mine.get(key, 0.0), theirs.get(key, 0.0)) for key in sorted(mine | theirs, key=int)
            },
            **{name: getattr(self, name) + getattr(other, name) for name in sums},
        )


@dataclass
class Finding:
    """One fault of a target, with the case that shows it."""

    kind: str
    op: str
    output: str
    case: Case | None
    message: str
    target: str = ""
    dtype: str = ""
    device: str = ""
    notes: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)  # what is left of the case after shrinking, sizes apart
    id: str = ""
    lines: list[Line] = field(default_factory=list)  # of an emulated accuracy finding: the costliest, first
    also: list[str] = field(default_factory=list)  # further outputs that have the same fault
    also_in: list[str] = field(default_factory=list)  # further dtypes
    also_on: list[str] = field(default_factory=list)  # further devices

    def __post_init__(self) -> None:
        detail = self.case.digest() if self.case else self.message
        self.id = _short_hash(self.kind, self.op, self.target, self.output, self.dtype, self.device, detail)

    def row_keys(self) -> list[tuple[str, ...]]:
        """The keys of the rows that it speaks for."""
        places = [self.output, *self.also], [self.dtype, *self.also_in], [self.device, *self.also_on]
        return list(itertools.product([self.op], [self.target], *places))


@dataclass(frozen=True)
class Gap:
    """Something that was not checked. A `blocking` one was meant to be, so the run cannot pass."""

    op: str
    target: str
    what: str
    reason: str
    dtype: str = ""
    device: str = ""
    blocking: bool = False

    @property
    def key(self) -> Gap:
        """Gaps that differ only in their reason are one."""
        return replace(self, reason="")


@dataclass(frozen=True)
class Comparison:
    """What `compare` was given. A source is empty if the thing cannot be imported."""

    id: str  # of the example's structure. Its cases have it too.
    reference: str
    inputs: str  # a file, or the source of a function
    sizes: dict[str, list[int]]
    saved: str  # the arguments that were given in Python, encoded; empty if they are too large
    inference: bool = False  # whether it was compared under `no_grad`


@dataclass(frozen=True)
class Check:
    """What was asked for: enough to replay it, and to tell whether two runs had the same cases."""

    op: str
    target: str
    dtype: str
    device: str
    op_source: str
    target_source: str
    budget: str
    profile: str
    seed: int
    shard: int = 0
    shards: int = 1
    cases: int = 0
    digest: int = 0
    refused: int = 0  # of the cases, those that the target declined
    contract: dict[str, Any] | None = None  # the fields of a `Contract`, unless it promises everything
    comparison: Comparison | None = None  # in place of `op_source`, for a run of `compare`

    def promised(self) -> Contract:
        try:
            return PROMISING if self.contract is None else Contract(**self.contract)
        except TypeError as error:
            raise CannotVerify(f"the run's contract is damaged: {error}") from None


@dataclass(frozen=True)
class Lossy:
    """Instructions that give up accuracy, at one line of source."""

    where: str
    kind: str
    instruction: str
    count: int


@dataclass
class Audited:
    """One kernel, compiled for one architecture. Of its variants, each figure is the largest."""

    op: str
    target: str
    kernel: str
    arch: str
    view: str  # "launch": as launched eagerly; "inductor": as torch.compile generates it; "ptx": from CuTe DSL
    variants: int
    f64: int
    registers: int | None
    spill_bytes: int | None
    f64_if_widened: int | None = None  # with its floats typed fp64, where that is more than a conversion of each
    registers_if_widened: int | None = None
    lossy: list[Lossy] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Swept:
    """The true worst case of a function, if `inputs` is 2**32."""

    name: str
    target: str
    dtype: str
    device: str
    inputs: int
    max_ulp: float
    at: list[float]
    got: float
    exact: float
    max_relative: float  # over normal results
    flushed: int  # results of 0 that are more than 1 ULP from it
    bound: str
    budget_used: float | None
    limit: Limit | None = None  # the bound, if it comes from a budget or from --max-ulp

    @property
    def key(self) -> tuple[str, ...]:
        return self.name, self.target, self.dtype, self.device


@dataclass
class Results:
    """The contents of a `Run`, and the verdict that follows from them."""

    format: int = FORMAT
    complete: bool = True
    environment: dict[str, Any] = field(default_factory=dict)
    checks: list[Check] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    not_covered: list[Gap] = field(default_factory=list)
    audits: list[Audited] = field(default_factory=list)
    sweeps: list[Swept] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)  # breaches of what a contract leaves unsaid

    def why_unverified(self) -> str | None:
        """Why this run cannot pass even without a finding."""
        if not self.complete:
            return "the run is incomplete: it was interrupted"
        blocking = [gap for gap in self.not_covered if gap.blocking]
        if blocking:
            return f"{blocking[0].op}: {blocking[0].what} could not be checked: {blocking[0].reason}"
        # A replay makes no check: it runs a few small cases, and claims no more than those.
        asked = {(check.op, check.target, check.dtype, check.device) for check in self.checks}
        for row in self.rows:
            if (row.op, row.target, row.dtype, row.device) in asked and (reason := row.why_it_proves_little()):
                return f"{row.op}: the check of `{row.output}` in {row.dtype} proves little: {reason}"
        if not (any(row.checked for row in self.rows) or self.audits or self.sweeps):
            return "nothing was checked" + "".join(f": {gap.reason}" for gap in self.not_covered[-1:])
        return None

    @property
    def exit_code(self) -> int:
        """0 if it is verified, 1 if it has a finding, and 2 if it could not verify."""
        if self.findings:
            return 1
        return 2 if self.why_unverified() else 0

    @property
    def ok(self) -> bool:
        """Whether it is verified."""
        return self.exit_code == 0

    def cases_by_device(self, only: str | None = None) -> dict[tuple[str, str, str], dict[int, Case]]:
        """The cases of the findings, or else each row's worst: by op, target and device, and then by digest."""
        failed: list[tuple[Finding | Row, Case]] = [(found, found.case) for found in self.findings if found.case]
        worst: list[tuple[Finding | Row, Case]] = [
            (row, row.worst.case) for row in self.rows if row.worst and row.worst.case
        ]
        chosen = (failed or worst) if only is None else [entry for entry in (*failed, *worst) if entry[0].id == only]
        if not chosen:
            raise CannotVerify(f"the run has no case{f' with the id {only!r}' if only else ''} to replay")
        cases: dict[tuple[str, str, str], dict[int, Case]] = {}
        for source, case in chosen:
            cases.setdefault((source.op, source.target, source.device), {}).setdefault(case.digest(), case)
        return cases

    def cases_to_replay(self, only: str | None = None) -> dict[tuple[str, str], dict[int, Case]]:
        """The same, whatever their device."""
        cases: dict[tuple[str, str], dict[int, Case]] = {}
        for (op, target, _), distinct in self.cases_by_device(only).items():
            cases.setdefault((op, target), {}).update(distinct)
        return cases

    def add_row(self, row: Row) -> None:
        for index, known in enumerate(self.rows):
            if known.key == row.key:
                self.rows[index] = known.merged(row)
                return
        self.rows.append(row)

    def add_gap(self, gap: Gap) -> None:
        if all(known.key != gap.key for known in self.not_covered):
            self.not_covered.append(gap)
