"""Liger-Kernel's Triton kernels. Their signatures vary by release, so they are read from the installed one."""

from __future__ import annotations

import functools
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
    from liger_kernel.ops.fused_add_rms_norm import LigerFusedAddRMSNormFunction
    from liger_kernel.ops.fused_linear_cross_entropy import LigerFusedLinearCrossEntropyFunction
    from liger_kernel.ops.rms_norm import LigerRMSNormFunction
    from liger_kernel.ops.rope import LigerRopeFunction
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction
except ModuleNotFoundError as error:
    raise CannotVerify(f"the target liger needs `pip install liger-kernel`: {error}") from None


@functools.cache
def _adapt(function: Any, *optional: str) -> Callable[..., Tensor]:
    """An autograd Function as a plain one, with the same names and keyword options."""
    parameters = list(inspect.signature(function.forward).parameters.values())[1:]
    signature = inspect.Signature([p.replace(default=None) if p.name in optional else p for p in parameters])

    def call(*args: Any, **kwargs: Any) -> Tensor:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        result = function.apply(*bound.args)
        return result[0] if isinstance(result, tuple) else result

    call.__signature__ = signature  # type: ignore[attr-defined]
    return call


swiglu = _adapt(LigerSiLUMulFunction)
cross_entropy = _adapt(LigerCrossEntropyFunction, "weight")


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """The projections and SwiGLU, as its MLP does it."""
    return swiglu(F.linear(x, w_gate), F.linear(x, w_up))


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(gate_up(x, w_gate, w_up), w_down)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    options = {"bias": linear_bias, "ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return _adapt(LigerFusedLinearCrossEntropyFunction)(input, linear_weight, target, **options)


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _adapt(LigerRMSNormFunction)(input, weight, eps)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    return LigerFusedAddRMSNormFunction.apply(input, residual, weight, eps, 0.0, "llama", False)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return LigerRopeFunction.apply(q, k, cos, sin)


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
