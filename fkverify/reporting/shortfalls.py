"""How many of the planned cases were really measured. Accepting a crash does not measure the cases that crashed."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

from fkverify.records.runs import Run
from fkverify.reporting.baseline import Subject, subject

# A crash in one feature, such as empty or strided tensors, leaves most cases. With under a quarter left, it is the
# ordinary call that fails, and whole ranges of sizes and values go unseen.
_LEAST_SHARE = 0.25
# Findings that leave a case, or one output of it, without a measurement.
_UNMEASURED = ("crash", "out-of-bounds", "shape", "dtype", "unwritten")
# After one of these on a comparison's example, a case in which that output is over its budget again makes no row.
_OF_ANOTHER_FUNCTION = ("logic", "choice")


@dataclass(frozen=True)
class Shortfall:
    """A check that measured fewer cases than it planned. A `blocking` one keeps the run from passing."""

    subject: Subject
    output: str  # empty for all of them
    measured: int
    planned: int
    blocking: bool

    def __str__(self) -> str:
        return f"{' '.join(filter(None, [*self.subject, self.output]))}: {self.measured} of {self.planned} cases"


def of(run: Run) -> list[Shortfall]:
    planned, measured = Counter[Subject](), defaultdict[Subject, dict[str, int]](dict)
    for check in run.checks:
        planned[subject(check)] += check.cases
    for row in run.rows:
        measured[subject(row)][row.output] = row.cases
    measured_targets = {(row.op, row.target, row.device) for row in run.rows}
    refused = {(gap.op, gap.target, gap.dtype) for gap in run.not_covered if gap.what == f"dtype {gap.dtype}"}

    shortfalls = []
    for key, cases in planned.items():
        op, target, dtype, device = key
        kinds = {found.kind for found in run.findings if any((*row[:2], *row[3:]) == key for row in found.row_keys())}
        most = max(measured[key].values(), default=0)
        if most < _LEAST_SHARE * cases:
            # A kernel need not take every dtype, as long as it takes one.
            excused = (op, target, dtype) in refused and (op, target, device) in measured_targets
            excused |= not kinds.isdisjoint(_OF_ANOTHER_FUNCTION) and kinds.isdisjoint(_UNMEASURED)
            shortfalls.append(Shortfall(key, output="", measured=most, planned=cases, blocking=not excused))
            continue
        unmeasured = (row for finding in run.findings if finding.kind in _UNMEASURED for row in finding.row_keys())
        outputs = {output for op, target, output, *where in unmeasured if (op, target, *where) == key}
        for output in sorted(outputs):
            if (ran := measured[key].get(output, 0)) < cases:
                shortfalls.append(Shortfall(key, output=output, measured=ran, planned=cases, blocking=False))
    return shortfalls


def why_too_few(run: Run) -> str | None:
    for shortfall in of(run):
        if shortfall.blocking:
            return (
                f"too little was measured of {shortfall}; "
                "mend what stops the others, or check only the dtypes and sizes that the kernel takes"
            )
    return None
