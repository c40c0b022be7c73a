"""RMSNorm's custom ops, their fakes, and autograd. `size` is the number of elements that are normalised together."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._host import new_like
from fkverify.kernels.norm import _launch


def check_eps(op: str, eps: float) -> None:
    if not eps >= 0:
        raise ValueError(f"{op}: eps must be 0 or more, not {eps}")
    _host.require_fp32_range(op, "eps", eps)


def _new_results(x: Tensor, residual: Tensor | None, *_: Any) -> list[Tensor]:
    return [new_like(x)] if residual is None else [new_like(x), new_like(x)]


def forward(x: Tensor, residual: Tensor | None, weight: Tensor | None, size: int, eps: float) -> list[Tensor]:
    """The normalised rows and, with a residual, the sum."""
    _host.require_gpu("rms_norm", x)
    check_eps("rms_norm", eps)
    results = _new_results(x, residual)
    if x.numel():
        total = None if residual is None else results[1]
        _launch.forward(x, residual, weight if weight is None else weight.contiguous(), size, eps, results[0], total)
    return results


def _new_gradients(h: Tensor, weight: Tensor | None, needs: list[bool]) -> list[Tensor | None]:
    return [new_like(h) if needs[0] else None, new_like(weight) if weight is not None and needs[1] else None]


def backward(
    h: Tensor, weight: Tensor | None, d_out: Tensor, d_total: Tensor | None, size: int, eps: float, needs: list[bool]
) -> list[Tensor]:
    """The needed gradients among d_h and d_weight."""
    d_h, d_weight = gradients = _new_gradients(h, weight, needs)
    if h.numel():
        _launch.backward(h, weight if weight is None else weight.contiguous(), d_out, d_total, size, eps, d_h, d_weight)
    elif d_weight is not None:
        d_weight.zero_()
    return [gradient for gradient in gradients if gradient is not None]


forward_op = torch.library.custom_op("fkverify::rms_norm", forward, mutates_args=())
backward_op = torch.library.custom_op("fkverify::rms_norm_backward", backward, mutates_args=())


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, residual, weight, *ctx.options = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, upstreams: Any, backward: Any = backward_op) -> tuple[Tensor | None, ...]:
    d_out, d_total = upstreams[0], upstreams[1] if len(upstreams) == 2 else None
    needs_x, needs_residual, needs_weight = ctx.needs_input_grad[:3]
    if d_out is None:  # only the sum was used
        d_h, d_weight = d_total, None
    else:
        needs = [needs_x or needs_residual, needs_weight]
        d_h, d_weight = _host.spread_out(backward(*ctx.saved_tensors, d_out, d_total, *ctx.options, needs), needs)
    return d_h if needs_x else None, d_h if needs_residual else None, d_weight, None, None


class _EagerNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        results = forward(*inputs)
        _save(ctx, inputs, results)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor | None) -> tuple[Tensor | None, ...]:
        # With create_graph=True, the op's node refuses a second derivative, loudly.
        return _differentiate(ctx, upstreams, backward_op if torch.is_grad_enabled() else backward)


with_autograd = _host.applier(_EagerNorm)
forward_op.register_fake(_new_results)
backward_op.register_fake(
    lambda h, weight, *rest: [each for each in _new_gradients(h, weight, rest[-1]) if each is not None]
)
forward_op.register_autograd(_differentiate, setup_context=_save)
