"""Compares a run with the one before a change, and keeps account of what could not be compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.records.contracts import Contract
from fkverify.records.results import DIGEST_RANGE, Check, Finding, Row, Swept
from fkverify.records.runs import Run
from fkverify.reporting import loosening

# A figure has grown if it is past (1 + margin) times the baseline's and has also risen by this:
_NOISE = {"budget_used": 0.05, "rms": 0.01, "bias": 0.02, "max_ulp": 0.05, "times": 0.1}
_WORDS = {
    "budget_used": "the worst error, as a share of its limit,",
    "times": "the error, as a multiple of PyTorch's,",
    "rms": "the RMS error",
    "bias": "the bias",
    "max_ulp": "max ULP",
}
# Cases that crashed before and run now bring their own waived elements. One in a hundred hides no kernel's fault.
_WAIVED_BY_MORE_CASES = 0.01

Subject = tuple[str, str, str, str]  # op, target, dtype and device


def subject(item: Check | Row | Finding) -> Subject:
    return item.op, item.target, item.dtype, item.device


def cases_of(run: Run) -> dict[Subject, set[tuple[str, int, int]]]:
    """The profile, seed and digest of each subject, however its shards were cut."""
    shards = defaultdict(set)
    for check in run.checks:
        shards[subject(check), check.profile, check.seed, check.shards].add((check.shard, check.digest))
    cases = defaultdict(set)
    for (key, profile, seed, count), digests in shards.items():
        if (present := len({shard for shard, _ in digests})) < count:
            raise CannotVerify(f"the run is incomplete: it has {present} of the {count} shards of {' '.join(key)}")
        cases[key].add((profile, seed, sum(digest for _, digest in digests) % DIGEST_RANGE))
    return dict(cases)


def about(item: Row | Swept, kind: str, message: str) -> Finding:
    """A finding of the gate's own about a row or a sweep."""
    op, output = (item.op, item.output) if isinstance(item, Row) else (item.name, "")
    return Finding(kind, op, output, None, message, target=item.target, dtype=item.dtype, device=item.device)


def _devices(run: Run) -> set[str]:
    return {row.device for row in run.rows} | {sweep.device for sweep in run.sweeps}


def _unnamed_options(run: Run, key: Subject) -> set[str]:
    """The options that a target does not name: its cases differ by those."""
    return {gap.what for gap in run.not_covered if (gap.op, gap.target) == key[:2] and gap.what.startswith("option ")}


def _contracts(run: Run) -> dict[Subject, list[Contract]]:
    contracts = defaultdict(list)
    for check in run.checks:
        contracts[subject(check)].append(check.promised())
    return dict(contracts)


def _maker_of_other_cases(run: Run, baseline: Run) -> str:
    for package in ("fkverify", "hypothesis"):
        if (theirs := baseline.environment.get(package)) != (ours := run.environment.get(package)):
            return f"{package} {theirs} made them, and this run has {ours}"
    return "the op or the target's signature has changed"


def _why_cases_differ(run: Run, baseline: Run) -> dict[Subject, str | None]:
    """Why the two runs have other cases, or None if they have the same, for each subject that both checked.

    A difference that no change of signature or contract explains is an error.
    """
    if _devices(run) and _devices(baseline) - _devices(run):
        theirs, ours = (", ".join(sorted(_devices(each))) for each in (baseline, run))
        raise CannotVerify(f"the baseline is from another kind of device: {theirs}, and this run is from {ours}")
    now, reasons = cases_of(run), dict[Subject, str | None]()
    promised, promised_before = _contracts(run), _contracts(baseline)
    for key, before in cases_of(baseline).items():
        if key not in now:
            continue
        if now[key] == before:
            reasons[key] = None
        elif changed := _unnamed_options(run, key) ^ _unnamed_options(baseline, key):
            reasons[key] = f"the target gained or lost {', '.join(sorted(changed))}, so it has other cases"
        elif set(promised[key]) != set(promised_before[key]):
            reasons[key] = "its contract changed, so it has other cases"
        else:
            theirs, ours = (
                ", ".join(f"{profile} with seed {seed}" for profile, seed, _ in sorted(cases))
                for cases in (before, now[key])
            )
            why = f"{theirs}, not {ours}" if theirs != ours else _maker_of_other_cases(run, baseline)
            raise CannotVerify(f"the baseline has other cases for {' '.join(key)} ({why}); make a new baseline")
    return reasons


def loosened_contracts(run: Run, baseline: Run) -> list[Finding]:
    """A finding for each target whose contract asks less than it did, whatever its dtypes and devices."""
    now, found = _contracts(run), dict[tuple[str, str, str], None]()
    for key, before in _contracts(baseline).items():
        op, target, _, _ = key
        for old in before:
            messages = [loosening.of_contract(old, new) for new in now.get(key, ())]
            if messages and all(messages):  # of several checks of one subject, any may keep the promise
                found[op, target, messages[0]] = None
    return [Finding("loosened", op, "", None, message, target=target) for op, target, message in found]


def _comparable_figures(before: Row, now: Row) -> list[str]:
    """The figures that mean the same in both rows.

    A tighter budget changes the shares, and another arithmetic also the unit of RMS error and what is waived.
    """
    if now.budget.arithmetic != before.budget.arithmetic:
        return []
    same_bound = (now.budget.max_ulp, now.budget.cond) == (before.budget.max_ulp, before.budget.cond)
    sampled = [name for name in ("rms", "bias") if None not in (getattr(before, name), getattr(now, name))]
    relative = ["times"] if before.relative and now.relative else []
    return [*relative, "budget_used" if same_bound else "max_ulp", *sampled]


def _figure(item: Row | Swept, name: str) -> float:
    return getattr(item.relative if name == "times" and isinstance(item, Row) else item, name)


@dataclass
class Changes:
    """What changed since the baseline, and what could not be compared with it."""

    margin: float
    other_release: str = ""  # the baseline's version of fkverify, if it is not the run's
    findings: list[Finding] = field(default_factory=list)
    rows: int = 0  # how many of each were compared
    sweeps: int = 0
    audits: int = 0
    not_compared: list[str] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)  # those of them that keep the run from passing

    def _leave_out(self, key: Sequence[str], why: str, *, blocking: bool = False) -> None:
        line = f"{' '.join(filter(None, key))}: {why}"
        self.not_compared.append(line)
        if blocking:
            self.obstacles.append(line)

    def _less_is_covered(self, finding: Finding) -> None:
        """Releases differ in what they count as waived or not covered, so across two the kernel is not to blame."""
        if self.other_release:
            why = f"{finding.message}, but fkverify {self.other_release} made the baseline and may not have counted it"
            self._leave_out((finding.op, finding.target, finding.output, finding.dtype), why, blocking=True)
        else:
            self.findings.append(finding)

    def _growth(self, before: Row | Swept, now: Row | Swept, names: Sequence[str]) -> None:
        grown = []
        for name in names:
            old, new = _figure(before, name), _figure(now, name)
            if abs(new) > max(abs(old) * (1 + self.margin), abs(old) + _NOISE[name]):
                shown = text.ulps if name == "max_ulp" else text.number
                grown.append(f"{_WORDS[name]} from {shown(old)} to {shown(new)}")
        if grown:
            self.findings.append(about(now, "growth", f"{'; '.join(grown)}: more than the margin of {self.margin:.0%}"))

    def _row_coverage(self, before: Row, now: Row) -> None:
        if now.cases < before.cases:
            self.findings.append(about(now, "coverage", f"{now.cases} cases ran, and {before.cases} in the baseline"))
        old, new = before.waived_share, now.waived_share
        if new > old + (_WAIVED_BY_MORE_CASES if now.cases > before.cases else 0):
            message = f"the share of waived elements grew from {100 * old:.3g}% to {100 * new:.3g}%"
            self._less_is_covered(about(now, "coverage", message))

    def _row_errors(self, before: Row, now: Row) -> None:
        figures = _comparable_figures(before, now)
        self._growth(before, now, figures)
        self.rows += bool(figures)
        if not figures:
            self._leave_out(now.key, "its errors, because the budget counts another arithmetic")
        elif "budget_used" not in figures:
            self._leave_out(
                now.key, "its worst error as a share of its limit, because the budget changed; max ULP was compared"
            )
        if figures and (before.rms is None) != (now.rms is None):
            self._leave_out(now.key, "RMS error and bias, which only one of the two runs measured")

    def add_rows(self, run: Run, baseline: Run) -> None:
        reasons, rows = _why_cases_differ(run, baseline), {row.key: row for row in run.rows}
        for before in baseline.rows:
            now = rows.pop(before.key, None)
            if now is None:
                self.findings.append(about(before, "coverage", "the baseline measures this, and this run does not"))
                continue
            if loosened := loosening.of_budget(before.budget, now.budget):
                self.findings.append(about(now, "loosened", loosened))
            if why := reasons.get(subject(now), "a run does not say which cases it had"):
                self._leave_out(now.key, why, blocking=True)
            else:
                if not loosened and (weaker := loosening.of_worth(before.worth, now.worth)):
                    self.findings.append(about(now, "loosened", weaker))
                self._row_coverage(before, now)
                self._row_errors(before, now)
        for key in rows:
            self._leave_out(key, "the baseline does not measure it")

    def add_gaps(self, run: Run, baseline: Run) -> None:
        known = {(gap.op, gap.target, gap.what, gap.dtype) for gap in baseline.not_covered}
        subjects = {(row.op, row.target) for row in baseline.rows}
        subjects |= {(audit.op, audit.target) for audit in baseline.audits}
        subjects |= {(sweep.name, sweep.target) for sweep in baseline.sweeps}
        for gap in run.not_covered:
            if (gap.op, gap.target) in subjects and (gap.op, gap.target, gap.what, gap.dtype) not in known:
                message = f"{gap.what} is no longer covered: {gap.reason}"
                self._less_is_covered(
                    Finding("coverage", gap.op, "", None, message, target=gap.target, dtype=gap.dtype)
                )

    def add_audits(self, run: Run, baseline: Run) -> None:
        now, before = ({(audit.op, audit.target, audit.arch) for audit in each.audits} for each in (run, baseline))
        self.audits = len(now & before)
        for op, target, arch in sorted(before - now):
            message = f"the baseline audits this for {arch}, and this run does not"
            self.findings.append(Finding("coverage", op, "", None, message, target=target))
        for key in sorted(now - before):
            self._leave_out(key, "the baseline does not audit it")

    def add_sweeps(self, run: Run, baseline: Run) -> None:
        sweeps = {sweep.key: sweep for sweep in run.sweeps}
        for before in baseline.sweeps:
            now = sweeps.get(before.key)
            if now is None or (before.bound and not now.bound):
                message = "the baseline holds this sweep to a bound, and this run does not"
                self.findings.append(about(before, "coverage", message))
                continue
            if before.limit and now.limit and (loosened := loosening.of_budget(before.limit, now.limit)):
                self.findings.append(about(now, "loosened", loosened))
            if now.inputs < before.inputs:
                message = f"{now.inputs:,} inputs were swept, and {before.inputs:,} in the baseline"
                self.findings.append(about(now, "coverage", message))
            self._growth(before, now, ["max_ulp"])
            self.sweeps += 1
        for key in sorted(sweeps.keys() - {sweep.key for sweep in baseline.sweeps}):
            self._leave_out(key, "the baseline does not sweep it")


def compare(run: Run, baseline: Run, margin: float) -> Changes:
    """The changes from `baseline` to `run`. Raises `CannotVerify` if the baseline is of no use for this run."""
    theirs, ours = (str(each.environment.get("fkverify")) for each in (baseline, run))
    changes = Changes(margin, other_release=theirs if theirs != ours else "")
    changes.add_rows(run, baseline)
    changes.add_gaps(run, baseline)
    changes.add_audits(run, baseline)
    changes.add_sweeps(run, baseline)
    return changes
