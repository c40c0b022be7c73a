"""Decides whether a change may merge, from its runs and, if there is one, the baseline's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from fkverify import runs, text
from fkverify.budgets import ARITHMETICS, Limit
from fkverify.errors import CannotVerify
from fkverify.known import Known
from fkverify.runs import Finding, Row, Run

# The same kernel on the same cases gives the same figures, so a margin is only for harmless changes, such as another
# order of summation. A figure has grown if it is past (1 + margin) times the baseline's and has also risen by this:
DEFAULT_MARGIN = 0.25
_NOISE = {"budget_used": 0.05, "rms": 0.01, "bias": 0.02, "max_ulp": 0.05}
_WORDS = {
    "budget_used": "the share of the budget used",
    "rms": "the RMS error",
    "bias": "the bias",
    "max_ulp": "max ULP",
}


@dataclass
class Decision:
    run: Run
    failures: list[Finding] = field(default_factory=list)
    accepted: list[tuple[Finding, Known]] = field(default_factory=list)
    stale: list[Known] = field(default_factory=list)
    compared: bool = False

    @property
    def exit_code(self) -> int:
        return int(bool(self.failures))


def _cases(run: Run) -> dict[tuple[str, ...], set[tuple[str, int, int]]]:
    """The profile, seed and digest of each op, target, dtype and device, however its shards were cut."""
    shards = defaultdict(dict)  # type: ignore[var-annotated]
    for check in run.checks:
        key = check.op, check.target, check.dtype, check.device
        shards[key, check.profile, check.seed, check.shards][check.shard] = check.digest
    cases = defaultdict(set)
    for (key, profile, seed, count), digests in shards.items():
        if len(digests) < count:
            raise CannotVerify(f"the run is incomplete: it has {len(digests)} of the {count} shards of {' '.join(key)}")
        cases[key].add((profile, seed, sum(digests.values()) % 2**48))
    return cases


def load(paths: Sequence[Path]) -> Run:
    """Merges run files, each of which must be whole."""
    parts = [Run.load(path) for path in paths]
    for path, part in zip(paths, parts, strict=True):
        if not part.complete:
            raise CannotVerify(f"{path} is incomplete: its run was interrupted")
    run = runs.merge(parts)
    if not run.findings:
        _cases(run)
        if reason := run.why_unverified():
            raise CannotVerify(f"{', '.join(map(str, paths))}: {reason}")
    return run


def _devices(run: Run) -> set[str]:
    return {row.device for row in run.rows} | {each.device for each in run.sweeps}


def _unasked(run: Run, key: tuple[str, ...]) -> set[str]:
    """The options that a target does not name: its cases differ by those."""
    return {gap.what for gap in run.not_covered if (gap.op, gap.target) == key[:2] and gap.what.startswith("option ")}


def _comparable(run: Run, baseline: Run) -> set[tuple[str, ...]]:
    """The checks that had the same cases in both. A difference that no change of signature explains is an error."""
    if _devices(run) and _devices(baseline) - _devices(run):
        theirs, ours = (", ".join(sorted(_devices(each))) for each in (baseline, run))
        raise CannotVerify(f"the baseline is from another kind of device: {theirs}, and this run is from {ours}")
    now, same = _cases(run), set()
    for key, before in _cases(baseline).items():
        if now.get(key) == before:
            same.add(key)
        elif key in now and _unasked(run, key) == _unasked(baseline, key):
            settings = [
                ", ".join(f"{profile} with seed {seed}" for profile, seed, _ in sorted(each))
                for each in (before, now[key])
            ]
            why = (
                f"{settings[0]}, not {settings[1]}"
                if settings[0] != settings[1]
                else "another fkverify or Hypothesis made them"
            )
            raise CannotVerify(f"the baseline has other cases for {' '.join(key)} ({why}); make a new baseline")
    return same


def _about(row: Row, kind: str, message: str) -> Finding:
    return Finding(kind, row.op, row.output, None, message, row.target, row.dtype, row.device)


def _loosened(before: Limit, now: Limit) -> list[str]:
    def rank(limit: Limit, name: str) -> float:
        return ARITHMETICS.index(limit.arithmetic) if name == "arithmetic" else getattr(limit, name)

    names = (each.name for each in fields(Limit) if rank(now, each.name) > rank(before, each.name))
    return [f"{name} from {getattr(before, name)} to {getattr(now, name)}" for name in names]


def _growth(before: object, now: object, names: Sequence[str], margin: float) -> str:
    grown = []
    for name in names:
        old, new = getattr(before, name), getattr(now, name)
        if old is not None and new is not None and abs(new) > max(abs(old) * (1 + margin), abs(old) + _NOISE[name]):
            grown.append(f"{_WORDS[name]} from {text.number(old)} to {text.number(new)}")
    return f"{'; '.join(grown)}: more than the margin of {margin:.0%}" if grown else ""


def _regressions(run: Run, baseline: Run, margin: float) -> Iterator[Finding]:
    same_cases, rows = _comparable(run, baseline), {row.key: row for row in run.rows}
    for before in baseline.rows:
        now = rows.get(before.key)
        if now is None:
            yield _about(before, "coverage", "the baseline measures this, and this run does not")
        elif loosened := _loosened(before.budget, now.budget):
            yield _about(now, "loosened", f"the budget was loosened: {', '.join(loosened)}")
        elif (now.op, now.target, now.dtype, now.device) in same_cases:
            # A tighter budget changes the shares and the unit of RMS error, but not the errors.
            same_unit = now.budget.arithmetic == before.budget.arithmetic
            same_bound = same_unit and (now.budget.max_ulp, now.budget.cond) == (
                before.budget.max_ulp,
                before.budget.cond,
            )
            names = ["budget_used"] * same_bound + ["rms", "bias"] * same_unit
            if grown := _growth(before, now, names, margin):
                yield _about(now, "growth", grown)

    known_gaps = {(gap.op, gap.target, gap.what, gap.dtype) for gap in baseline.not_covered}
    subjects = {(row.op, row.target) for row in baseline.rows} | {(each.op, each.target) for each in baseline.audits}
    for gap in run.not_covered:
        if (gap.op, gap.target) in subjects and (gap.op, gap.target, gap.what, gap.dtype) not in known_gaps:
            yield Finding(
                "coverage", gap.op, "", None, f"{gap.what} is no longer covered: {gap.reason}", gap.target, gap.dtype
            )
    audited = {(each.op, each.target, each.arch) for each in run.audits}
    for op, target, arch in sorted({(each.op, each.target, each.arch) for each in baseline.audits} - audited):
        yield Finding("coverage", op, "", None, f"the baseline audits this for {arch}, and this run does not", target)
    sweeps = {each.key: each for each in run.sweeps}
    for old in baseline.sweeps:
        new, where = sweeps.get(old.key), (old.target, old.dtype, old.device)
        if new is None or (old.bound and not new.bound):
            yield Finding(
                "coverage",
                old.name,
                "",
                None,
                "the baseline holds this sweep to a bound, and this run does not",
                *where,
            )
        elif old.limit and new.limit and (loosened := _loosened(old.limit, new.limit)):
            yield Finding("loosened", old.name, "", None, f"the budget was loosened: {', '.join(loosened)}", *where)
        elif grown := _growth(old, new, ["max_ulp"], margin):
            yield Finding("growth", old.name, "", None, grown, *where)


def _exceeded(run: Run) -> Iterator[Finding]:
    """A row is judged for itself, whatever the list of findings says."""
    explained = {(each.op, each.target, each.output, each.dtype, each.device) for each in run.findings}
    for row in run.rows:
        if (row.budget_used > 1 or row.over_budget) and row.key not in explained:
            yield _about(row, "budget", f"{text.percent(row.budget_used)} of the budget is used")


def decide(
    run: Run, baseline: Run | None = None, known: Sequence[Known] = (), margin: float = DEFAULT_MARGIN
) -> Decision:
    if not 0 <= margin < float("inf"):
        raise CannotVerify(f"the margin must be a finite number, 0 or more, not {margin}")
    decision, found = Decision(run, compared=baseline is not None), [*run.findings, *_exceeded(run)]
    try:
        found += _regressions(run, baseline, margin) if baseline else ()
    except CannotVerify:
        if run.why_unverified() is None or not found:  # a crash that cut the run short is still a finding
            raise
    for finding in found:
        entry = next((each for each in known if each.covers(finding)), None)
        if entry:
            decision.accepted.append((finding, entry))
        else:
            decision.failures.append(finding)
    decision.stale = [each for each in known if not any(map(each.covers, found))]
    if not decision.failures:  # accepting a finding does not make up for what was not checked
        _cases(run)
        if reason := run.why_unverified():
            raise CannotVerify(reason)
    return decision
