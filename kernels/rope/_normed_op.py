"""The custom ops and the autograd of `rms_norm_rope`."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.norm._op import check_eps
from fkverify.kernels.rope import _launch


def forward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, heads_at: int, eps: float
) -> tuple[Tensor, Tensor]:
    _host.require_gpu("rms_norm_rope", q)
    check_eps("rms_norm_rope", eps)
    return _launch.rotate((q, k, cos, sin), (q_weight.contiguous(), k_weight.contiguous()), heads_at, eps, False)


def backward(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    d_q_out: Tensor,
    d_k_out: Tensor,
    heads_at: int,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor]:
    weights = q_weight.contiguous(), k_weight.contiguous()
    return _launch.differentiate((q, k, cos, sin, d_q_out, d_k_out), weights, heads_at, eps)


def _new_gradients(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return *_launch.new_results(q, k), q_weight.new_empty((2, q.shape[3]))


forward_op = _host.define_op("rms_norm_rope", forward, _launch.new_results)
backward_op = _host.define_op("rms_norm_rope_backward", backward, _new_gradients)
_last_derivative = _host.without_derivative("rms_norm_rope", backward_op)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, d_q_out: Tensor, d_k_out: Tensor, backward: Any = backward_op) -> tuple[Any, ...]:
    differentiate = _last_derivative if torch.is_grad_enabled() else backward
    d_q, d_k, d_weights = differentiate(*ctx.saved_tensors, d_q_out, d_k_out, *ctx.options)
    return d_q, d_k, None, None, *d_weights.unbind(), None, None


class _EagerNormedRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs)
        return forward(*inputs)

    @staticmethod
    def backward(ctx: Any, d_q_out: Tensor, d_k_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _differentiate(ctx, d_q_out, d_k_out, backward)


with_autograd = _host.applier(_EagerNormedRope)
torch.library.register_autograd(forward_op, _differentiate, setup_context=_save, lib=_host.LIBRARY)
