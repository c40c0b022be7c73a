"""Each of our backends as a target of its own."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host, norm
from fkverify.kernels.cross_entropy import cross_entropy, cross_entropy_and_grad, linear_cross_entropy
from fkverify.kernels.mlp import gated_mlp
from fkverify.kernels.router import router_logits
from fkverify.kernels.swiglu import swiglu

swiglu_triton = functools.partial(swiglu, backend="triton")
swiglu_cute = functools.partial(swiglu, backend="cute")
cross_entropy_triton = functools.partial(cross_entropy, backend="triton")
cross_entropy_cute = functools.partial(cross_entropy, backend="cute")
linear_cross_entropy_triton = functools.partial(linear_cross_entropy, backend="triton")
gated_mlp_triton = functools.partial(gated_mlp, backend="triton")
gated_mlp_cute = functools.partial(gated_mlp, backend="cute")
router_triton = functools.partial(router_logits, terms=3, backend="triton")
router_triton_2 = functools.partial(router_logits, terms=2, backend="triton")
router_cute = functools.partial(router_logits, terms=3, backend="cute")
router_cute_2 = functools.partial(router_logits, terms=2, backend="cute")


def linear_cross_entropy_cute(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    lse_square_scale: float = 0.0,
) -> Tensor:
    """It lacks the options with which the logits are left to Triton."""
    options: dict[str, Any] = {"ignore_index": ignore_index, "reduction": reduction, "backend": "cute"}
    return linear_cross_entropy(
        input, linear_weight, target, weight=weight, lse_square_scale=lse_square_scale, **options
    )


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return norm.rms_norm(input, weight.shape, weight, eps)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    return norm.rms_norm(input, weight.shape, weight, eps, residual=residual)


class _Fused(torch.autograd.Function):
    """The fused kernel takes the upstream gradient as an input, so the backward pass runs it again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, options: dict[str, Any]) -> Tensor:
        ctx.save_for_backward(logits, target, weight)
        ctx.options = options
        return cross_entropy_and_grad(logits, target, weight, **options)[0]

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        logits, *others = ctx.saved_tensors
        inplace = not (logits.is_contiguous() or _host.overlaps_itself(logits))
        if inplace:  # on a copy with the same strides, which is the only way to a strided gradient
            logits = torch.empty_strided(logits.shape, logits.stride(), dtype=logits.dtype, device=logits.device).copy_(
                logits
            )
        gradient = cross_entropy_and_grad(logits, *others, **ctx.options, grad_output=d_loss, inplace=inplace)[1]
        return gradient, None, None, None


def cross_entropy_fused(logits: Tensor, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    return _Fused.apply(logits, target, weight, {"backend": "triton", **options})


cross_entropy_fused.__signature__ = inspect.signature(cross_entropy)  # type: ignore[attr-defined]
cross_entropy_fused_cute = functools.partial(cross_entropy_fused, backend="cute")
