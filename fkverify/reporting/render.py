"""Runs as Markdown or as one HTML page, and the gate's comment."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import jinja2

from fkverify.errors import CannotVerify
from fkverify.records import dtypes, lines, runs, text
from fkverify.records.budgets import MEASURED
from fkverify.records.files import disk
from fkverify.records.results import Finding, Row, emulated_arch
from fkverify.records.runs import Run
from fkverify.reporting import charts, listings
from fkverify.reporting.gate import Decision

_COMMENT_CHARACTERS = 50_000  # GitHub refuses a comment of more than 65536
_DTYPE_ORDER = {name: place for place, name in enumerate(dtypes.FLOATS)}


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def code(value: object) -> str:
    """A Markdown code span. It is the one place where no markup, link or @mention takes effect."""
    content = text.printable(str(value))
    return (
        f"{_ticks(content, 1)}{f' {content} ' if '`' in content else content}{_ticks(content, 1)}"
        if content.strip()
        else ""
    )


def cell(value: object) -> str:
    return code(value).replace("|", "\\|")


def fenced(content: str) -> str:
    return f"{_ticks(content, 3)}text\n{content}\n{_ticks(content, 3)}"


def headline(row: Row) -> tuple[str, str]:
    """The one figure for a row's cell, and a smaller one. Without a yardstick, it is the 99.9th percentile in ULPs."""
    error, times = text.beside_pytorch(row)
    return (times, error) if row.relative else (f"{text.ulps(row.p999_ulp)} ULP", "")


def limit(row: Row) -> str:
    budget = row.budget
    if budget.arithmetic == MEASURED:
        return f"{text.times(budget.rms)} PyTorch's error"
    return f"{text.number(budget.max_ulp)} ULP + {text.number(budget.cond)} u of the {budget.arithmetic} scale"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=lambda name: ".html" in (name or ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(code=code, cell=cell, fenced=fenced, number=text.number, ulps=text.ulps)
    environment.filters.update(device=text.device, share=lines.percent)
    environment.tests.update(emulated=emulated_arch)
    environment.globals.update(text=text, charts=charts, MEASURED=MEASURED, headline=headline, limit=limit)
    return environment


def _identity(item: Row | Finding) -> tuple[object, ...]:
    """Of several files with one row, the merged row has the case of the one that used most of the budget."""
    return (*item.key, item.budget_used) if isinstance(item, Row) else (item.id,)


class Report:
    """What the templates show of some run files."""

    def __init__(self, files: Sequence[tuple[str, Run]]) -> None:
        self.files, self.run = files, runs.merge(run for _, run in files)
        self.rows = sorted(self.run.rows, key=self._order)
        self.columns = sorted(
            {(row.device, row.dtype) for row in self.rows}, key=lambda c: (c[0], _DTYPE_ORDER.get(c[1], 3), c[1])
        )
        self.devices = {device: sum(each == device for each, _ in self.columns) for device, _ in self.columns}
        by_key = {row.key: row for row in self.rows}
        subjects = dict.fromkeys((row.op, row.output, row.target) for row in self.rows)
        self.matrix = {
            (op, output, target): [by_key.get((op, target, output, dtype, device)) for device, dtype in self.columns]
            for op, output, target in sorted(subjects, key=lambda line: (line[0], line[1].startswith("d_"), *line[1:]))
        }
        self.budgets = {(check.op, check.target): check.budget for check in self.run.checks}
        self._homes = {_identity(row): path for path, run in reversed(files) for row in run.rows}
        self._homes |= {_identity(finding): path for path, run in reversed(files) for finding in run.findings}

    @staticmethod
    def _order(row: Row) -> tuple[object, ...]:
        return row.op, row.output.startswith("d_"), row.output, _DTYPE_ORDER.get(row.dtype, 3), row.device, row.target

    def replay(self, item: Row | Finding) -> str:
        """The command, with the file that holds this very case."""
        path = self._homes.get(_identity(item))
        return "" if path is None else text.replay_command(path, item.id)

    def findings(self) -> list[tuple[str, list[listings.Listing]]]:
        """Each one's text, and its source."""
        return [
            (
                text.findings(group)[0]
                + (f"\n      replay: {text.printable(self.replay(group[0]))}" if group[0].case else ""),
                listings.of(group[0].lines),
            )
            for group in text.grouped(self.run.findings)
        ]


def write(paths: Sequence[Path], output: Path) -> Run:
    kind = {".html": "html", ".htm": "html", ".md": "md"}.get(output.suffix.lower())
    if kind is None:
        raise CannotVerify(f"the report's name must end in .html or .md, and {output} does not")
    report = Report([(str(path), Run.load(path)) for path in paths])
    disk.write_text(output, _templates().get_template(f"report.{kind}.jinja").render(report=report, run=report.run))
    return report.run


def comment(decision: Decision, path: str | None) -> str:
    """Markdown for a pull request or a job summary. `path` is the run file, if there is only one."""
    blocks, shown, room = text.findings(decision.failures, path), [], _COMMENT_CHARACTERS
    while blocks and (room := room - len(blocks[0][:4000])) > _COMMENT_CHARACTERS / 2:
        shown.append(blocks.pop(0)[:4000])
    template = _templates().get_template("comment.md.jinja")
    parts = {"decision": decision, "run": decision.run, "shown": shown, "left_out": len(blocks)}
    whole = template.render(**parts, details=True)
    return whole if len(whole) <= _COMMENT_CHARACTERS else template.render(**parts, details=False)
