"""Runs as Markdown or as one HTML page, and the gate's comment."""

from __future__ import annotations

import itertools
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
_FINDING_CHARACTERS = 4000  # so that one long finding leaves room for others
_DTYPE_ORDER = {name: place for place, name in enumerate(dtypes.FLOATS)}


def _ticks(content: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", content))])


def code(value: object) -> str:
    """A Markdown code span. It is the one place where no markup, link or @mention takes effect."""
    content = text.printable(str(value))
    if not content.strip():
        return ""
    ticks, padding = _ticks(content, 1), " " if "`" in content else ""
    return f"{ticks}{padding}{content}{padding}{ticks}"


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
    """What finds a row or a finding again among the files that were merged.

    A merged row has the case of the part that used most of the budget, so that figure tells the parts apart.
    """
    return (*item.key, item.budget_used) if isinstance(item, Row) else (item.id,)


def _dtype_place(dtype: str) -> int:
    return _DTYPE_ORDER.get(dtype, len(_DTYPE_ORDER))


def _row_order(row: Row) -> tuple[object, ...]:
    """An op's outputs come before its gradients."""
    return row.op, row.output.startswith("d_"), row.output, _dtype_place(row.dtype), row.device, row.target


def _line_order(line: tuple[str, str, str]) -> tuple[object, ...]:
    op, output, target = line
    return op, output.startswith("d_"), output, target


def _column_order(column: tuple[str, str]) -> tuple[object, ...]:
    device, dtype = column
    return device, _dtype_place(dtype), dtype


class Report:
    """What the templates show of some run files."""

    def __init__(self, files: Sequence[tuple[str, Run]]) -> None:
        self.files, self.run = files, runs.merge(run for _, run in files)
        self.rows = sorted(self.run.rows, key=_row_order)
        self.columns = sorted({(row.device, row.dtype) for row in self.rows}, key=_column_order)
        self.devices = {device: sum(each == device for each, _ in self.columns) for device, _ in self.columns}
        by_key = {row.key: row for row in self.rows}
        subjects = dict.fromkeys((row.op, row.output, row.target) for row in self.rows)
        self.matrix = {
            (op, output, target): [by_key.get((op, target, output, dtype, device)) for device, dtype in self.columns]
            for op, output, target in sorted(subjects, key=_line_order)
        }
        self.budgets = {(check.op, check.target): check.budget for check in self.run.checks}
        self._files = {_identity(row): path for path, run in reversed(files) for row in run.rows}
        self._files |= {_identity(finding): path for path, run in reversed(files) for finding in run.findings}

    def replay(self, item: Row | Finding) -> str:
        """The command that replays a row or a finding, from the file that holds its case."""
        path = self._files.get(_identity(item))
        return "" if path is None else text.replay_command(path, item.id)

    def findings(self) -> list[tuple[str, list[listings.SourceListing]]]:
        """Each finding's text, with the source of the functions at fault."""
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
    blocks = [block[:_FINDING_CHARACTERS] for block in text.findings(decision.failures, path)]
    ends = itertools.accumulate(map(len, blocks))
    shown = [block for block, end in zip(blocks, ends, strict=True) if end < _COMMENT_CHARACTERS / 2]
    template = _templates().get_template("comment.md.jinja")
    parts = {"decision": decision, "run": decision.run, "shown": shown, "left_out": len(blocks) - len(shown)}
    whole = template.render(**parts, details=True)
    return whole if len(whole) <= _COMMENT_CHARACTERS else template.render(**parts, details=False)
