"""Turns the outcomes of `accuracy` tests into a run."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from fkverify.errors import CannotVerify
from fkverify.records import budgets, runs, text
from fkverify.records.files import codec
from fkverify.records.results import Finding, Gap
from fkverify.records.runs import Run
from fkverify.reporting import shortfalls
from fkverify.reporting.known import Known, covering

_LONGEST_MESSAGE = 2000  # characters; a failed comparison of tensors can print pages


def _message_of(report: pytest.TestReport | pytest.CollectReport) -> str:
    if isinstance(report.longrepr, tuple):  # a skip
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr)[:_LONGEST_MESSAGE]


def failure(report: pytest.TestReport) -> Run:
    """The test's own failure, as a finding whose target is the test."""
    finding = Finding(kind="test", op="", output="", case=None, message=_message_of(report), target=report.nodeid)
    return Run(findings=[finding])


def uncollected(report: pytest.CollectReport) -> Run:
    """A file of tests that could not be imported."""
    last_line = _message_of(report).strip().rpartition("\n")[2]
    gap = Gap(op="", target=report.nodeid, what="its tests", reason=last_line, blocking=True)
    return Run(complete=False, not_covered=[gap])


def take_known(run: Run, known: Sequence[Known]) -> list[Run]:
    """Takes the known findings out of a run, so that its test goes on past `assert_ok`. They stay in the run file."""
    accepted = [finding for finding in run.findings if covering(known, finding)]
    if not accepted:
        return []
    if reason := shortfalls.why_too_few(run):
        run.add_gap(Gap(op=accepted[0].op, target=accepted[0].target, what="most cases", reason=reason, blocking=True))
    run.findings = [finding for finding in run.findings if finding not in accepted]
    return [Run(findings=accepted)]


def about_unexamined(made: Sequence[Run]) -> str:
    """The complaint about failing runs that nothing looked at, which is empty if there are none."""
    failing = [run for run in made if not runs.was_examined(run) and not run.ok]
    lines = [line for run in failing for line in (text.verdict(run), *text.findings(run.findings))]
    return "\n\n".join(["a run did not pass, and nothing looked at it: call its assert_ok()", *lines]) if lines else ""


def _why_it_failed(report: pytest.TestReport, made: Sequence[Run], error: BaseException | None) -> list[Run]:
    """What the runs themselves do not tell, or no longer tell once they are merged with others."""
    failing = [run for run in made if not run.ok]
    parts = []
    for run in failing:
        if not run.findings and run.complete and not any(gap.blocking for gap in run.not_covered):
            what, reason = f"the run of {report.nodeid}", str(run.why_unverified())
            gap = Gap(op="", target=report.nodeid, what=what, reason=reason, blocking=True)
            parts.append(Run(not_covered=[gap]))
    if not failing or not isinstance(error, AssertionError | CannotVerify | pytest.fail.Exception):
        parts.append(failure(report))
    return parts


def of_report(
    report: pytest.TestReport,
    made: list[Run],
    *,
    error: BaseException | None = None,
    accepted: Sequence[Run] = (),
    known: Sequence[Known] = (),
) -> list[Any]:
    """The runs that a test made. If it failed for a reason of its own, or was skipped, that is recorded too.

    A report whose failure is `known` becomes an expected failure.
    """
    unexamined = [run for run in made if not runs.was_examined(run)]
    parts = [*made, *accepted]
    if report.failed:
        parts += _why_it_failed(report, made, error)
        if all(run.ok for run in made) and (entry := covering(known, failure(report).findings[0])):
            report.outcome, report.wasxfail = "skipped", entry.reason
    elif report.skipped:
        reason = getattr(report, "wasxfail", None) or _message_of(report)
        function = report.nodeid.partition("[")[0]  # one gap for all of its parameters
        parts.append(Run(not_covered=[Gap(op="", target=function, what="some tests", reason=f"skipped: {reason}")]))
    encoded = [codec.encode(run) for run in parts]
    for run in unexamined:  # our own look does not count
        runs.watch(run)
    return encoded


def of_session(received: dict[str, list[str]], unreported: list[Run], stopped: bool) -> Run:
    """Tests are taken in the order of their names, so that xdist's order does not show."""
    parts = [codec.decode(Run, json.loads(run), test) for test in sorted(received) for run in received[test]]
    return runs.merge([*parts, *unreported, Run(complete=not stopped)])


def unused_limits(run: Run, folder: Path) -> Iterator[str]:
    """A line for each limit that selected nothing. That is no error, since another run may share the file."""
    keys: dict[str, list[dict[str, str]]] = defaultdict(list)  # by budget: what its selectors could have selected
    for name, op, target in {(check.budget, check.op, check.target) for check in run.checks}:
        keys[name] += [
            budgets.key_of(row.op, row.target, row.output, row.dtype, row.output_dtype, row.device)
            for row in run.rows
            if (row.op, row.target) == (op, target)
        ]
    for name in sorted(keys):
        if name.lower() in budgets.BUILT_IN:
            continue
        try:
            entries = budgets.load(folder / name).entries
        except CannotVerify:  # it was a test's temporary file
            continue
        for number, entry in enumerate(entries, 1):
            if not any(budgets.selects(entry.selectors, key) for key in keys[name]):
                yield text.printable(f"unused  {name}: limit {number} selects nothing that was measured")


def _verdict(run: Run, known: Sequence[Known]) -> str:
    if not run.findings or not all(covering(known, finding) for finding in run.findings):
        return text.verdict(run)
    if reason := run.why_unverified():
        return text.printable(f"NOT VERIFIED: {reason}")
    return f"ACCEPTED: {text.count(len(text.grouped(run.findings)), 'known finding')}, and no other"


def closing_text(run: Run, path: str | None, known: Sequence[Known] = ()) -> str:
    sections = [text.rows(run.rows) if run.rows else "", text.sweeps(run.sweeps) if run.sweeps else ""]
    sections += text.gaps(run.not_covered)
    sections += [
        text.printable(f"stale  {entry.origin} ({entry}) matches no finding")
        for entry in known
        if not any(map(entry.covers, run.findings))
    ]
    sections.append(_verdict(run, known))
    if path and any(finding.case for finding in run.findings):
        sections.append(text.printable(f"replay: {text.replay_command(path)}"))
    return "\n".join(filter(None, sections))
