"""Keeps the import paths of release 0.1.0 working. An old path gives the very module that the new one does."""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.machinery
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

# By old path: the new one, and then any names that went to another module.
_TABLE: dict[str, tuple[str, dict[str, str]]] = {
    "arena": ("running.arena", {}),
    "auditing.assembly": ("ir.assembly", {}),
    "auditing.capture": ("auditing.observe", {}),
    "auditing.dataflow": ("ir.dataflow", {}),
    "auditing.offsets": ("ir.offsets", {}),
    "auditing.variants": ("running.dry_run", {}),
    "budgets": ("records.budgets", {"files.disk": "require_known_format"}),
    "captures": ("generating.captures", {}),
    "cases": ("records.cases", {}),
    "context": ("storing.context", {}),
    "derived": ("declaring.derived", {"declaring.op": "from_reference", "declaring.derived.definition": "Range"}),
    "derived.bounds": ("numerics.bounds", {}),
    "devices": ("running.devices", {}),
    "dry_run": ("running.dry_run", {}),
    "dtypes": ("records.dtypes", {}),
    "emulation.functions": ("emulation.functions", {"emulation._released": "divide exp fast_divide libdevice"}),
    "emulation.inline_asm": ("emulation._released", {}),
    "emulation.ttir": ("emulation.passes", {"ir.ttir": "Block Module Operation Region Type entry walk"}),
    "environment": ("storing.environment", {}),
    "execution": ("running.execution", {"generating.tensors": "materialise"}),
    "fallbacks": ("running.fallbacks", {}),
    "gate": ("reporting.gate", {}),
    "generate": ("generating.space", {}),
    "histogram": ("records.histogram", {}),
    "hooks.sources": ("hooks.rewriting", {}),
    "judge": ("checking.judge", {"numerics.samples": "SMALLEST_SAMPLE", "checking.accuracy": "error_problems"}),
    "known": ("reporting.known", {}),
    "measure": ("numerics.tally", {}),
    "metrics": ("numerics.metrics", {}),
    "op": (
        "declaring.op",
        {"declaring.cases": "Axis Draft", "declaring.choice": "Choice", "declaring.meaning": "Call"},
    ),
    "precompile": ("running.precompile", {}),
    "profiles": ("records.profiles", {}),
    "pytest_results": ("plugin.results", {}),
    "pytest_workers": ("plugin.workers", {}),
    "recording": ("storing.recording", {}),
    "refusals": ("running.refusals", {}),
    "regimes": ("declaring.regimes", {"records.dtypes": "torch_dtype"}),
    "reporting": ("reporting", {"reporting.render": "Report cell code comment fenced write"}),
    "runs": (
        "records.runs",
        {"records.results": "Audited Check EMULATED FORMAT Finding Gap KINDS Lossy Row SUM_UNIT Swept Worst"},
    ),
    "schema": (
        "files.codec",
        {
            "errors": "unknown",
            "files.disk": "MOST_JSON_BYTES MOST_NESTING MOST_TOML_BYTES read_json read_toml require_writable "
            "write_bytes write_json write_text",
        },
    ),
    "search": ("checking.search", {"checking.findings": "finding", "checking.trials": "DeviceLost"}),
    "shrink": ("generating.shrink", {}),
    "sources": ("files.sources", {}),
    "targets.reach": ("running.reach", {}),
    "text": ("records.text", {}),
    "verify": ("checking.verify", {}),
}
MODULES = {f"fkverify.{old}": f"fkverify.{new}" for old, (new, _) in _TABLE.items() if old != new}


def names_that_left(old_path: str) -> Callable[[str], Any]:
    """A module's `__getattr__`. A module that kept its path sets this itself."""
    homes = _TABLE[old_path.removeprefix("fkverify.")][1]

    def find(name: str) -> Any:
        for home, names in homes.items():
            if name in names.split():
                return getattr(importlib.import_module(f"fkverify.{home}"), name)
        raise AttributeError(f"module {old_path!r} has no attribute {name!r}")

    return find


class _OldPaths(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        return importlib.machinery.ModuleSpec(name, self) if name in MODULES else None

    def exec_module(self, placeholder: ModuleType) -> None:
        """Python gives the importer whatever stands in `sys.modules` after this."""
        old_path = placeholder.__name__
        sys.modules[old_path] = module = importlib.import_module(MODULES[old_path])
        vars(module).setdefault("__getattr__", names_that_left(old_path))


def install() -> None:
    sys.meta_path.insert(0, _OldPaths())
