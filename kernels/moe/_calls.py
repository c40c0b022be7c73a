"""The public functions: they check their arguments, and choose between inference and training."""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.moe import _op


def _require_alike(op: str, x: Tensor, **tensors: tuple[Tensor, tuple[torch.dtype, ...] | None]) -> None:
    """Checks the tensors' dtypes and device. Each tensor comes with its dtypes, or None for that of `x`."""
    _host.require_tensor(op, "x", x)
    if x.dim() == 0:
        raise ValueError(f"{op}: x must have shape [..., hidden], and is a scalar")
    for name, (tensor, dtypes) in {"x": (x, None), **tensors}.items():
        _host.require_tensor(op, name, tensor, dtypes or (x.dtype,))
        _host.require_same_device(op, name, tensor, "x", x)


def _require_shape(op: str, name: str, tensor: Tensor, meaning: str, *sizes: int | None) -> None:
    if tensor.dim() != len(sizes) or any(a is not None and a != b for a, b in zip(sizes, tensor.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in sizes)
        raise ValueError(f"{op}: {name} must have shape {meaning}, here [{wanted}], not {list(tensor.shape)}")


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    """`silu(x @ w_gate.T) * (x @ w_up.T)` for `x[..., H]` and weights [I, H], in one kernel and rounded once.

    If a gradient is wanted, both projections are kept for the backward pass, in fp32.
    """
    _require_alike("gate_up", x, w_gate=(w_gate, None), w_up=(w_up, None))
    _require_shape("gate_up", "w_gate", w_gate, "[intermediate, hidden]", None, x.shape[-1])
    _require_shape("gate_up", "w_up", w_up, "[intermediate, hidden]", *w_gate.shape)
    if _host.needs_gradient(x, w_gate, w_up):
        return _op.gate_up_training_op(x, w_gate, w_up)[0]
    return (_op.gate_up_op if _host.needs_op(x, w_gate, w_up) else _op.gate_up)(x, w_gate, w_up)


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The weighted sum of each token's experts, in five launches and with no wait for the GPU.

    `x` is [..., H], `gate_up_proj` [E, 2 * I, H] with the gate's rows first, `down_proj` [E, H, I], and the indices and
    weights [..., K]. The activations are rounded to the dtype of `x` between the two products, and the result once.

    All but the indices can get gradients. For those, the gate and up projections are kept in fp32.

    An index outside the experts is never read. It stops a GPU with a device-side assertion, since an exception would
    need the host to wait.
    """
    _require_alike(
        "moe",
        x,
        gate_up_proj=(gate_up_proj, None),
        down_proj=(down_proj, None),
        top_k_index=(top_k_index, (torch.int64, torch.int32)),
        top_k_weights=(top_k_weights, _host.FLOATS),
    )
    _require_shape("moe", "down_proj", down_proj, "[experts, hidden, intermediate]", None, x.shape[-1], None)
    experts, hidden, inner = down_proj.shape
    _require_shape(
        "moe", "gate_up_proj", gate_up_proj, "[experts, 2 * intermediate, hidden]", experts, 2 * inner, hidden
    )
    _require_shape("moe", "top_k_index", top_k_index, "[tokens, top_k]", *x.shape[:-1], None)
    _require_shape("moe", "top_k_weights", top_k_weights, "[tokens, top_k]", *top_k_index.shape)
    tensors = x, gate_up_proj, down_proj, top_k_index, top_k_weights
    if _host.needs_gradient(*tensors):
        return _op.moe_training_op(*tensors)[0]
    return (_op.moe_op if _host.needs_op(*tensors) else _op.moe)(*tensors)
