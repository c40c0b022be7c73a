"""Turns the outcomes of `accuracy` tests into a run."""

from __future__ import annotations

import json
from typing import Any

import pytest

from fkverify import runs, schema, text
from fkverify.runs import Finding, Gap, Run


def _last_words(report: pytest.TestReport) -> str:
    if isinstance(report.longrepr, tuple):  # a skip
        return report.longrepr[2].removeprefix("Skipped: ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr)[:2000]


def failure(report: pytest.TestReport) -> Run:
    return Run(findings=[Finding("test", "", "", None, _last_words(report), target=report.nodeid)])


def of_report(report: pytest.TestReport, made: list[Run]) -> list[Any]:
    """The runs that a test made. If it failed for a reason of its own, or was skipped, that is recorded too."""
    parts = list(made)
    if report.failed and all(run.ok for run in made):
        parts.append(failure(report))
    elif report.skipped:
        reason = getattr(report, "wasxfail", None) or _last_words(report)
        parts.append(Run(not_covered=[Gap("", report.nodeid.partition("[")[0], "some tests", f"skipped: {reason}")]))
    return [schema.encode(run) for run in parts]


def of_session(received: dict[str, list[str]], unreported: list[Run], stopped: bool) -> Run:
    """Tests are taken in the order of their names, so that xdist's order does not show."""
    parts = [schema.decode(Run, json.loads(run), test) for test in sorted(received) for run in received[test]]
    return runs.merge([*parts, *unreported, Run(complete=not stopped)])


def closing_text(run: Run, path: str | None) -> str:
    sections = [text.rows(run.rows) if run.rows else "", text.sweeps(run.sweeps) if run.sweeps else ""]
    sections += [*text.gaps(run.not_covered), text.verdict(run)]
    if path and any(finding.case for finding in run.findings):
        sections.append(text.printable(f"replay: {text.replay_command(path)}"))
    return "\n".join(filter(None, sections))
