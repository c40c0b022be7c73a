"""How wrong is a GPU kernel, and is that within its budget?

Names are imported on first use: the pytest plugin loads this package in every run, and must not load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

_HOMES = {
    "CannotVerify": "errors",
    "Op": "op",
    "Run": "runs",
    "Unsupported": "errors",
    "assert_no_fp64": "auditing",
    "assert_ulp": "metrics",
    "audit": "auditing",
    "capture": "captures",
    "check": "verify",
    "emulate": "emulation",
    "replay": "verify",
    "sweep": "sweeps",
    "ulp_error": "metrics",
}
__all__ = [
    "CannotVerify",
    "Op",
    "Run",
    "Unsupported",
    "assert_no_fp64",
    "assert_ulp",
    "audit",
    "capture",
    "check",
    "emulate",
    "replay",
    "sweep",
    "ulp_error",
]

if TYPE_CHECKING:
    from fkverify.auditing import assert_no_fp64, audit
    from fkverify.captures import capture
    from fkverify.emulation import emulate
    from fkverify.errors import CannotVerify, Unsupported
    from fkverify.metrics import assert_ulp, ulp_error
    from fkverify.op import Op
    from fkverify.runs import Run
    from fkverify.sweeps import sweep
    from fkverify.verify import check, replay


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'fkverify' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fkverify.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
