"""Liger-Kernel's Triton kernels. Their signatures vary by release, so they are read from the installed one."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fkverify.errors import CannotVerify

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # its search takes minutes for each shape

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


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """As its MLP does it."""
    return swiglu(F.linear(x, w_gate), F.linear(x, w_up))


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    try:
        from liger_kernel.ops.fused_moe import LigerFusedMoEFunction
    except ImportError as error:
        raise CannotVerify(f"this release of Liger has no fused MoE: {error}") from None
    return LigerFusedMoEFunction.apply(x, gate_up_proj, down_proj, top_k_index.int(), top_k_weights)


def __getattr__(name: str) -> Callable[..., Tensor]:
    """`swiglu_cute`, made on first use: it needs CuTe DSL, and a recent release."""
    if name != "swiglu_cute":
        raise AttributeError(name)
    try:
        from liger_kernel.ops.cutedsl.ops.swiglu import LigerSiLUMulCuteDSLFunction
    except ImportError as error:
        raise CannotVerify(f"Liger's CuTe DSL kernel cannot be imported: {error}") from None
    return _adapt(LigerSiLUMulCuteDSLFunction)
