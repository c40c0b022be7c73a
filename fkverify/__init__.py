"""How wrong is a GPU kernel, and is that within its budget?

Names are imported on first use: the pytest plugin loads this package in every run, and must not load torch.
Under `fkverify run -m pytest` it is imported before pytest, which would warn of that but for: PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

from fkverify._version import __version__ as __version__
from fkverify.hooks import builders as _builders

_builders.take_over()

_HOMES = {
    "CannotVerify": "errors",
    "Contract": "records.contracts",
    "Op": "declaring.op",
    "Run": "records.runs",
    "Unsupported": "errors",
    "assert_no_fp64": "analysis.auditing",
    "assert_ulp": "numerics.metrics",
    "audit": "analysis.auditing",
    "capture": "running.capturing",
    "check": "checking.verify",
    "compare": "checking.verify",
    "emulate": "emulation",
    "explain": "analysis.explaining",
    "replay": "checking.verify",
    "sweep": "analysis.sweeps",
    "ulp_error": "numerics.metrics",
}
__all__ = [
    "CannotVerify",
    "Contract",
    "Op",
    "Run",
    "Unsupported",
    "assert_no_fp64",
    "assert_ulp",
    "audit",
    "capture",
    "check",
    "compare",
    "emulate",
    "explain",
    "replay",
    "sweep",
    "ulp_error",
]

if TYPE_CHECKING:
    from fkverify.analysis.auditing import assert_no_fp64, audit
    from fkverify.analysis.explaining import explain
    from fkverify.analysis.sweeps import sweep
    from fkverify.checking.verify import check, compare, replay
    from fkverify.declaring.op import Op
    from fkverify.emulation import emulate
    from fkverify.errors import CannotVerify, Unsupported
    from fkverify.numerics.metrics import assert_ulp, ulp_error
    from fkverify.records.contracts import Contract
    from fkverify.records.runs import Run
    from fkverify.running.capturing import capture


def __getattr__(name: str) -> Any:
    if name == "errors":
        return importlib.import_module(f"fkverify.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fkverify' has no attribute {name!r}")
    return getattr(importlib.import_module(f"fkverify.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
