"""Liger-Kernel's Triton kernels. Their signatures vary by release, so they are read from the installed one."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from fkverify.errors import CannotVerify

try:
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
except ModuleNotFoundError as error:
    raise CannotVerify(f"the target liger needs `pip install liger-kernel`: {error}") from None


def _adapt(function: Any) -> Callable[..., Tensor]:
    """An autograd Function as a plain one, with the same names and keyword options."""
    parameters = list(inspect.signature(function.forward).parameters.values())[1:]
    signature = inspect.Signature([p.replace(default=None) if p.name == "weight" else p for p in parameters])

    def call(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        result = function.apply(*bound.args)
        return result[0] if isinstance(result, tuple) else result

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


swiglu = _adapt(LigerSiLUMulFunction)
cross_entropy = _adapt(LigerCrossEntropyFunction)


def __getattr__(name: str) -> Callable[..., Tensor]:
    """`swiglu_cute`, made on first use: it needs CuTe DSL, and a recent release."""
    if name != "swiglu_cute":
        raise AttributeError(name)
    try:
        from liger_kernel.ops.cutedsl.ops.swiglu import LigerSiLUMulCuteDSLFunction
    except ImportError as error:
        raise CannotVerify(f"Liger's CuTe DSL kernel cannot be imported: {error}") from None
    return _adapt(LigerSiLUMulCuteDSLFunction)
