"""`fkverify study`: the measurements behind the figures in the docs. Each module has `study(op, show)`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable

from fkverify import ops, schema
from fkverify.errors import CannotVerify

NAMES = tuple(module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__) if module.name[0] != "_")
Show = Callable[[str], None]


def chosen_ops(op: str | None) -> tuple[str, ...]:
    if op is not None and op not in ops.NAMES:
        raise CannotVerify(schema.unknown("op", op, ops.NAMES))
    return (op,) if op else ops.NAMES


def run(name: str, op: str | None = None, show: Show = print) -> bool:
    """Whether what the study claims holds. `op` narrows those that cover several."""
    if name not in NAMES:
        raise CannotVerify(schema.unknown("study", name, NAMES))
    chosen_ops(op)
    return bool(importlib.import_module(f"{__name__}.{name.replace('-', '_')}").study(op, show))
