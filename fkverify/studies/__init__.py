"""`fkverify study`: the measurements behind the figures in the docs.

Each module has `study(show)`, or `study(subject, show)`.
"""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections.abc import Callable

from fkverify import ops
from fkverify.errors import CannotVerify, unknown

NAMES = tuple(
    module.name.replace("_", "-")
    for module in pkgutil.iter_modules(__path__)
    if module.name[0] != "_" and module.name != "benchmarks"  # which are `fkverify bench`
)
NEEDS_MATPLOTLIB = "needs the extra `plots`: pip install matplotlib"
Show = Callable[[str], None]


def chosen_ops(op: str | None) -> tuple[str, ...]:
    if op is not None and op not in ops.NAMES:
        raise CannotVerify(unknown("op", op, ops.NAMES))
    return (op,) if op else ops.NAMES


def run(name: str, subject: str | None = None, show: Show = print) -> bool:
    """Runs a study, and says whether its claim holds. `subject` is an op, for those that cover several, or a path."""
    if name not in NAMES:
        raise CannotVerify(unknown("study", name, NAMES))
    try:
        study = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").study
    except ModuleNotFoundError as error:
        if error.name != "matplotlib":
            raise
        raise CannotVerify(f"the study {name} {NEEDS_MATPLOTLIB}") from None
    if len(inspect.signature(study).parameters) > 1:
        return bool(study(subject, show))
    if subject is not None:
        raise CannotVerify(f"the study {name} takes no further argument, and was given {subject!r}")
    return bool(study(show))
