"""RoPE's custom op and autograd. The backward pass is the same kernel, with the rotation transposed."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.rope import _launch


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_at: int, backward: bool) -> tuple[Tensor, Tensor]:
    _host.require_gpu("rope", q)
    return _launch.rotate((q, k, cos, sin), (None, None), heads_at, 0.0, backward)


rotate_op = _host.define_op("rope", rotate, _launch.new_results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any = None) -> None:
    _, _, cos, sin, ctx.heads_at, ctx.is_backward = inputs
    ctx.save_for_backward(cos, sin)


def _differentiate(ctx: Any, d_q: Tensor, d_k: Tensor, rotate: Any = rotate_op) -> tuple[Tensor | None, ...]:
    return *rotate(d_q, d_k, *ctx.saved_tensors, ctx.heads_at, not ctx.is_backward), None, None, None, None


class _EagerRope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        _save(ctx, inputs)
        return rotate(*inputs)

    @staticmethod
    def backward(ctx: Any, d_q: Tensor, d_k: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return _differentiate(ctx, d_q, d_k, rotate_op if torch.is_grad_enabled() else rotate)


with_autograd = _host.applier(_EagerRope)
torch.library.register_autograd(rotate_op, _differentiate, setup_context=_save, lib=_host.LIBRARY)
