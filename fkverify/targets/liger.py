"""Liger-Kernel's Triton kernels. Their signatures vary by release, so they are read from the installed one."""

from __future__ import annotations

import functools
import importlib
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fkverify.errors import CannotVerify

os.environ.setdefault("LIGER_FUSED_MOE_AUTOTUNE", "0")  # its search takes minutes for each shape

try:
    importlib.import_module("liger_kernel")
except ModuleNotFoundError as error:
    raise CannotVerify(f"the target liger needs `pip install liger-kernel`: {error}") from None


@functools.cache
def _function(module: str, name: str) -> Any:
    """One of its autograd Functions. Each is imported by itself, since an older release lacks some."""
    try:
        return getattr(importlib.import_module(f"liger_kernel.ops.{module}"), f"Liger{name}Function")
    except ImportError as error:
        raise CannotVerify(f"Liger's {module} cannot be imported: {error}") from None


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


swiglu = _adapt(_function("swiglu", "SiLUMul"))
cross_entropy = _adapt(_function("cross_entropy", "CrossEntropy"), "weight")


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
    return _adapt(_function("fused_linear_cross_entropy", "FusedLinearCrossEntropy"))(
        input, linear_weight, target, **options
    )


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return _adapt(_function("rms_norm", "RMSNorm"))(input, weight, eps)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    return _function("fused_add_rms_norm", "FusedAddRMSNorm").apply(input, residual, weight, eps, 0.0, "llama", False)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _function("rope", "Rope").apply(q, k, cos, sin)


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    return _function("fused_moe", "FusedMoE").apply(x, gate_up_proj, down_proj, top_k_index.int(), top_k_weights)


def __getattr__(name: str) -> Callable[..., Tensor]:
    """`swiglu_cute`, made on first use: it needs CuTe DSL, and a recent release."""
    if name != "swiglu_cute":
        raise AttributeError(name)
    return _adapt(_function("cutedsl.ops.swiglu", "SiLUMulCuteDSL"))
