"""Decides whether a change may merge, from its runs and, if there is one, the baseline's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fkverify.errors import CannotVerify
from fkverify.records import runs, text
from fkverify.records.results import Finding
from fkverify.records.runs import Run
from fkverify.reporting import known as known_findings
from fkverify.reporting import shortfalls
from fkverify.reporting.baseline import Changes, about, cases_of, compare, loosened_contracts
from fkverify.reporting.known import Known
from fkverify.reporting.shortfalls import Shortfall

# The same kernel on the same cases gives the same figures, so a margin is only for harmless changes, such as another
# order of summation.
DEFAULT_MARGIN = 0.25
_OVER_BUDGET = ("budget", "rms", "bias")


@dataclass
class Decision:
    """The gate's answer: what fails, what is known and accepted, and what changed since the baseline."""

    run: Run
    failures: list[Finding] = field(default_factory=list)
    accepted: list[tuple[Finding, Known]] = field(default_factory=list)
    stale: list[Known] = field(default_factory=list)
    changes: Changes | None = None  # None without a baseline
    shortfalls: list[Shortfall] = field(default_factory=list)

    @property
    def compared(self) -> bool:
        """Whether anything was compared with a baseline."""
        return self.changes is not None and bool(self.changes.rows or self.changes.sweeps or self.changes.audits)

    @property
    def exit_code(self) -> int:
        return int(bool(self.failures))


def load(paths: Sequence[Path]) -> Run:
    """Merges run files, each of which must be whole."""
    parts = [Run.load(path) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if not part.complete:
            causes = "".join(f"; {gap.target}: {gap.reason}" for gap in part.not_covered[-1:] if gap.blocking)
            raise CannotVerify(f"{path} is incomplete: its run did not start, or was interrupted{causes}")
    run = runs.merge(parts)
    if not run.findings:
        cases_of(run)
        if reason := run.why_unverified():
            raise CannotVerify(f"{', '.join(map(str, paths))}: {reason}")
    return run


def _exceeded(run: Run) -> Iterator[Finding]:
    """A finding for each row that is over its budget and has none."""
    explained = {key for finding in run.findings for key in finding.row_keys()}
    for row in run.rows:
        if (row.budget_used > 1 or row.over_budget) and row.key not in explained:
            yield about(row, "budget", f"the worst error is {text.percent(row.budget_used)} of its limit")


def _compare(run: Run, baseline: Run, margin: float) -> Changes:
    """The changes. A baseline that is of no use is an obstacle, so that it cannot hide the run's own findings."""
    loosened = loosened_contracts(run, baseline)
    try:
        changes = compare(run, baseline, margin)
    except CannotVerify as error:
        return Changes(margin, findings=loosened, not_compared=[str(error)], obstacles=[str(error)])
    changes.findings[:0] = loosened
    changes.obstacles = [f"cannot compare {line}; make a new baseline" for line in changes.obstacles]
    return changes


def _without_repeats(failures: list[Finding]) -> list[Finding]:
    """The failures, less the growth of a row whose error is already over its budget."""
    over = {key for finding in failures if finding.kind in _OVER_BUDGET for key in finding.row_keys()}
    return [finding for finding in failures if finding.kind != "growth" or not over.issuperset(finding.row_keys())]


def decide(
    run: Run,
    baseline: Run | None = None,
    known: Sequence[Known] = (),
    margin: float = DEFAULT_MARGIN,
    built_in_ops: Sequence[str] = (),
) -> Decision:
    """The decision on a run. Raises `CannotVerify` if nothing fails, and yet the run cannot pass."""
    if not 0 <= margin < float("inf"):
        raise CannotVerify(f"the margin must be a finite number, 0 or more, not {margin}")
    known_findings.require_selectors_known(known, [run] if baseline is None else [run, baseline], built_in_ops)
    decision, found = Decision(run, shortfalls=shortfalls.of(run)), [*run.findings, *_exceeded(run)]
    obstacles: list[str] = []
    if baseline is not None:
        decision.changes = changes = _compare(run, baseline, margin)
        found, obstacles = [*found, *changes.findings], changes.obstacles
    for finding in found:
        if entry := known_findings.covering(known, finding):
            decision.accepted.append((finding, entry))
        else:
            decision.failures.append(finding)
    decision.failures = _without_repeats(decision.failures)
    decision.stale = [entry for entry in known if not any(map(entry.covers, found))]
    if not decision.failures:  # accepting a finding does not make up for what was not checked
        cases_of(run)
        if reason := run.why_unverified() or next(iter(obstacles), None) or shortfalls.why_too_few(run):
            raise CannotVerify(reason)
    return decision
