"""The dense gated MLP of Llama and Qwen, with SwiGLU fused into its products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._modules import is_plain_linear
from fkverify.kernels.mlp import _op

__all__ = ["fusable_weights", "gated_mlp"]

_NAME = "gated_mlp"
_FEW_ROWS = 128  # as in decoding, where cuBLAS splits the sum among the multiprocessors


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, backend: str = "auto") -> Tensor:
    """`(silu(x @ w_gate.T) * (x @ w_up.T)) @ w_down.T` for `x[..., H]`, two weights [I, H], and `w_down` [H, I].

    The activations are computed from the fp32 sums, and rounded once. For the backward pass only the gate and up
    projections are kept, in the dtype of `x`. Under autocast all four tensors are cast, as by `F.linear`.
    """
    _host.require_backend(_NAME, backend)
    named = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    for name, tensor in named.items():
        _host.require_tensor(_NAME, name, tensor)
        _host.require_same_device(_NAME, name, tensor, "x", x)
    x, w_gate, w_up, w_down = tensors = _host.autocast(x, w_gate, w_up, w_down)
    if not x.dtype == w_gate.dtype == w_up.dtype == w_down.dtype:
        dtypes = ", ".join(f"{name} {tensor.dtype}" for name, tensor in named.items())
        raise TypeError(f"{_NAME}: all four tensors must have one dtype, not {dtypes}")
    inner = w_gate.shape[:1]
    if not (x.dim() and w_gate.shape == w_up.shape == inner + x.shape[-1:] and w_down.shape == x.shape[-1:] + inner):
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named.items())
        raise ValueError(f"{_NAME}: the shapes must be x [..., H], w_gate and w_up [I, H], w_down [H, I], not {shapes}")
    if x.numel() >= x.shape[-1] << 31 > 0:
        raise ValueError(f"{_NAME}: x must have fewer than 2**31 rows, and has shape {list(x.shape)}")
    trains = _host.needs_gradient(*tensors)
    if _host.is_traced(*tensors):
        return _op.forward_op(_host.as_rows(x), w_gate, w_up, w_down, trains, backend)[0].view(x.shape)
    return _op.with_autograd(*tensors, backend) if trains else _op.forward(x, w_gate, w_up, w_down, trains, backend)[0]


def fusable_weights(mlp: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
    """The weights of a module's `gate_proj`, `up_proj` and `down_proj`, if `gated_mlp` can stand in for calling them.

    It cannot if one has a bias, a hook or an adapter. In fp32 it would save no rounding, and for a few rows
    with no gradient it would only take longer.
    """
    gate, up, down = mlp.gate_proj, mlp.up_proj, mlp.down_proj
    if not all(is_plain_linear(each) and each.bias is None for each in (gate, up, down)):
        return None
    weights = gate.weight, up.weight, down.weight
    is_dense = weights[2].shape == weights[0].shape[::-1]
    is_worth_it = x.numel() > _FEW_ROWS * x.shape[-1] or _host.needs_gradient(x, *weights)
    return weights if is_dense and is_worth_it and _host.product_dtype(x) in (torch.bfloat16, torch.float16) else None
