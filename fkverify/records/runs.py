"""A run as its caller gets it: to assert on, save, load and merge."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fkverify.errors import CannotVerify
from fkverify.records import text
from fkverify.records.files import codec, disk
from fkverify.records.results import FORMAT, Results, Row

_UNEXAMINED = "_unexamined"
T = TypeVar("T")


@dataclass
class Run(Results):
    """What a check measured, found and left out. It is true only if it is verified, and prints as a report.

    Attributes:
        findings: What is wrong, each with its smallest case.
        warnings: Breaches of what the contract leaves unsaid.
        rows: The errors of each output in each dtype.
        not_covered: What did not run, and why.
    """

    if not TYPE_CHECKING:  # a type checker would take this to mean that every attribute exists

        def __getattribute__(self, name: str) -> Any:
            if not name.startswith("_"):
                vars(self).pop(_UNEXAMINED, None)
            return object.__getattribute__(self, name)

    def __bool__(self) -> bool:
        """Whether it is verified, so that `assert fkverify.check(...)` means what it says."""
        return self.ok

    def __str__(self) -> str:
        return text.summary(self)

    def assert_ok(self) -> None:
        """Raises AssertionError on a finding, and if the run verified nothing."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError("\n\n".join([text.verdict(self), *text.findings(self.findings)]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes it as a JSON run file."""
        disk.write_json(Path(path), self)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> Run:
        """Reads a run file of this release or an earlier one."""
        data = disk.read_json(Path(path))
        if not isinstance(data, dict) or not {"format", "rows", "findings"} <= data.keys():
            disk.require_known_format(data, Path(path), FORMAT)
            raise CannotVerify(f"{path} is not a run file: it needs the keys format, rows and findings")
        disk.require_known_format(data, Path(path), FORMAT)
        return codec.decode(Run, data, str(path))


def watch(run: Run) -> None:
    """Starts to notice whether anybody looks at the run."""
    vars(run)[_UNEXAMINED] = True


def was_examined(run: Run) -> bool:
    """Whether any public attribute or method was used since `watch`."""
    return _UNEXAMINED not in vars(run)


def _distinct(items: Iterable[T], key: Callable[[T], Hashable]) -> list[T]:
    """The first with each key."""
    first: dict[Hashable, T] = {}
    for item in items:
        first.setdefault(key(item), item)
    return list(first.values())


def merge(runs: Iterable[Run]) -> Run:
    """Joins shards, workers or GPUs. The order of the parts does not show in the rows."""
    whole, rows = Run(), dict[tuple[str, ...], Row]()
    for run in runs:
        whole.complete &= run.complete
        for name, value in run.environment.items():
            known = whole.environment.get(name)
            if known in (None, value):
                whole.environment[name] = value
            elif value is not None:
                whole.environment[name] = ", ".join(sorted({*str(known).split(", "), *str(value).split(", ")}))
        whole.checks += run.checks
        whole.sweeps += run.sweeps
        whole.audits += run.audits
        whole.findings += run.findings
        whole.warnings += run.warnings
        whole.not_covered += run.not_covered
        for row in run.rows:
            rows[row.key] = rows[row.key].merged(row) if row.key in rows else row
    whole.rows = [rows[key] for key in sorted(rows)]
    whole.sweeps, whole.audits = _distinct(whole.sweeps, repr), _distinct(whole.audits, repr)
    whole.findings = _distinct(whole.findings, lambda finding: finding.id)
    whole.warnings = _distinct(whole.warnings, lambda warning: (warning.op, warning.target, warning.message))
    whole.not_covered = _distinct(whole.not_covered, lambda gap: gap.key)
    return whole
