"""A known-findings file: what a team has accepted for now, so that the gate can start on old code."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path

from fkverify.errors import unknown
from fkverify.records import budgets
from fkverify.records.files import codec, disk, spelling
from fkverify.records.results import KINDS, Finding
from fkverify.records.runs import Run

FORMAT = 1
# The `output` of these names a kernel or an argument, which a run without the finding need not mention.
_NOT_ABOUT_AN_OUTPUT = {"fp64", "tf32", "input-modified"}
_ROW_KEY = ("op", "target", "output", "dtype", "gpu")


@dataclass
class Known:
    """One `[[known]]`. It covers the findings that match all of its selectors."""

    reason: str
    kind: str | list[str]
    op: str | list[str] | None = None
    target: str | list[str] | None = None
    output: str | list[str] | None = None
    dtype: str | list[str] | None = None
    gpu: str | list[str] | None = None
    needs: list[str] | None = None  # the whole of a finding's `needs`, to tell apart findings of one kind

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("reason is empty: say why the finding is accepted")
        named = [each.name for each in fields(self) if each.name not in ("reason", "needs")]
        self.selectors = {
            name: budgets.selector(name, getattr(self, name)) for name in named if getattr(self, name) is not None
        }
        for kind in self.selectors["kind"]:
            if kind not in KINDS:
                raise ValueError(unknown("kind", kind, KINDS))
        self.origin = "a known finding"  # `load` sets these two
        self.other_ops: list[str] = []

    def covers(self, finding: Finding) -> bool:
        """Whether this entry accepts the finding.

        One in several outputs, dtypes or GPUs must be selected in all of them, or a new fault could hide in it.
        """
        keys = (dict(zip(_ROW_KEY, key, strict=True), kind=finding.kind) for key in finding.row_keys())
        needs_match = self.needs is None or {each.lower() for each in self.needs} == {
            each.lower() for each in finding.needs
        }
        return needs_match and all(budgets.selects(self.selectors, key) for key in keys)

    def __str__(self) -> str:
        return ", ".join(f"{name} {' or '.join(wanted)}" for name, wanted in self.selectors.items())


@dataclass
class _KnownFile:
    known: list[Known] = field(default_factory=list)
    format: int = FORMAT
    other_ops: list[str] = field(default_factory=list)  # names that are no misspellings


def load(path: Path) -> list[Known]:
    data = disk.read_toml(path)
    disk.require_known_format(data, path, FORMAT)
    file = codec.decode(_KnownFile, data, str(path))
    for number, entry in enumerate(file.known, 1):
        entry.origin, entry.other_ops = f"{path}: known {number}", file.other_ops
    return file.known


def covering(entries: Sequence[Known], finding: Finding) -> Known | None:
    return next((entry for entry in entries if entry.covers(finding)), None)


def _outputs_by_op(run: Run) -> Iterable[tuple[str, set[str]]]:
    """Each op of a run, with outputs that it is known to have. Those with no row are read off its cases."""
    yield from ((each.op, set()) for each in (*run.checks, *run.audits, *run.not_covered))  # type: ignore[attr-defined]
    yield from ((sweep.name, set()) for sweep in run.sweeps)
    seen = [(row.op, row.output, row.worst.case if row.worst else None) for row in run.rows]
    seen += [(each.op, output, each.case) for each in run.findings if each.case for output in (each.output, *each.also)]
    for op, output, case in seen:
        yield op, {output, *case.upstream, *(f"d_{name}" for name in case.tensors)} if case else {output}


def require_selectors_known(entries: Sequence[Known], runs: Sequence[Run], built_in_ops: Iterable[str]) -> None:
    """Refuses a misspelt selector. An entry for an op that these runs lack is only stale, unless it is a near miss."""
    checked: dict[str, set[str]] = {}
    for run in runs:
        for op, outputs in _outputs_by_op(run):
            if op:
                checked.setdefault(op, set()).update(outputs)
    existing = [*built_in_ops, *spelling.declared_ops, *(finding.op for run in runs for finding in run.findings)]
    for entry in entries:
        selectors = dict(entry.selectors)
        if _NOT_ABOUT_AN_OUTPUT.intersection(selectors["kind"]):
            selectors.pop("output", None)
        spelling.require_known(entry.origin, selectors, checked, [*filter(None, existing), *entry.other_ops])
