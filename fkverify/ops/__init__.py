"""The ops that fkverify ships. Each module declares one as `OP`."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Collection
from typing import TYPE_CHECKING

from fkverify.errors import CannotVerify, unknown
from fkverify.records.files import sources

if TYPE_CHECKING:
    from fkverify.declaring.op import Op

NAMES = tuple(module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_"))
# Our kernels register their custom ops with torch as `fkverify::<op>`, `fkverify::<op>_backward` and so on.
_NAMESPACE = "fkverify"


def load(op: str | Op) -> Op:
    """Finds an op by name, or from `path/file.py:NAME` or `package.module:NAME`."""
    from fkverify.declaring.op import Op

    if isinstance(op, str) and ":" not in op:
        if op not in NAMES:
            raise CannotVerify(unknown("op", op, NAMES))
        return importlib.import_module(f"{__name__}.{op}").OP
    found = sources.load(op) if isinstance(op, str) else op
    if not isinstance(found, Op):
        raise CannotVerify(f"{op} is a {type(found).__name__}, not an fkverify.Op")
    return found


def is_ours(custom_op: str) -> bool:
    """Whether a custom op of torch's, named as in "namespace.name.overload", is one of ours."""
    return custom_op.partition(".")[0] == _NAMESPACE


def behind(custom_ops: Collection[str]) -> list[Op]:
    """The ops whose kernels these custom ops may run."""
    return [load(name) for name in NAMES if any(op.startswith(f"{_NAMESPACE}.{name}") for op in custom_ops)]
