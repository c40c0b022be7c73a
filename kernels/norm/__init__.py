"""RMSNorm, with an optional residual."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.norm import _op

__all__ = ["RMSNorm", "rms_norm"]

_NAME = "rms_norm"
_DEFAULT_EPS = torch.finfo(torch.float32).eps  # torch's too, which computes 16-bit inputs in fp32
_WIDEST = 1 << 27  # a grid's second dimension holds this many columns' blocks


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: None = None,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`F.rms_norm`, computed in fp32 and rounded once. The result is contiguous, and has the dtype of `input`.

    With a `residual` of the same shape and dtype it normalises `input + residual`, and returns the result and that sum.
    `weight` may have another float dtype than `input`. Its gradient is summed in fp32, in a fixed order.
    """
    _host.require_tensor(_NAME, "input", input)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, (tuple, list)) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"{_NAME}: input of shape {list(input.shape)} does not end in normalized_shape {list(shape)}")
    tensors, size = [input], math.prod(input.shape[-len(shape) :])
    if size > _WIDEST:
        raise ValueError(f"{_NAME}: normalized_shape may have at most 2**27 elements, not {size}")
    if weight is not None:
        _require_fitting("weight", weight, shape, input, _host.FLOATS)
        tensors.append(weight)
    if residual is not None:
        _require_fitting("residual", residual, input.shape, input, (input.dtype,))
        tensors.append(residual)
    if eps is not None:
        _host.require_number(_NAME, "eps", eps)

    run: Any = _host.entry(tensors, traced=_op.forward_op, with_autograd=_op.with_autograd, plain=_op.forward)
    results = run(input, residual, weight, size, _DEFAULT_EPS if eps is None else eps * 1.0)
    return results[0] if residual is None else (results[0], results[1])


def _require_fitting(name: str, tensor: Tensor, shape: Any, input: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _host.require_tensor(_NAME, name, tensor, dtypes)
    _host.require_same_device(_NAME, name, tensor, "input", input)
    if tensor.shape != shape:
        raise ValueError(f"{_NAME}: {name} must have shape {list(shape)}, not {list(tensor.shape)}")


class RMSNorm(torch.nn.RMSNorm):
    """`nn.RMSNorm` on our kernel. Called with a `residual`, it returns the result and the sum."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, residual=residual)
