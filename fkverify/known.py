"""A known-findings file: what a team has accepted for now, so that the gate can start on old code."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path

from fkverify import budgets, schema
from fkverify.runs import KINDS, Finding

FORMAT = 1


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
                raise ValueError(schema.unknown("kind", kind, KINDS))

    def covers(self, finding: Finding) -> bool:
        key = {name: getattr(finding, name) for name in ("kind", "op", "target", "output", "dtype")}
        needs_match = self.needs is None or {each.lower() for each in self.needs} == {
            each.lower() for each in finding.needs
        }
        return needs_match and budgets.selects(self.selectors, {**key, "gpu": finding.device})

    def __str__(self) -> str:
        return ", ".join(f"{name} {' or '.join(wanted)}" for name, wanted in self.selectors.items())


@dataclass
class _File:
    known: list[Known] = field(default_factory=list)
    format: int = FORMAT


def load(path: Path) -> list[Known]:
    data = schema.read_toml(path)
    budgets.require_known_format(data, path, FORMAT)
    return schema.decode(_File, data, str(path)).known
