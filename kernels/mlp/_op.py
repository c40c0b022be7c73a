"""The gated MLP's custom ops, their fakes, and autograd."""

import math
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host, _product
from fkverify.kernels._host import as_rows, shaped
from fkverify.kernels.mlp import _launch


def _new_projections(x: Tensor, w_gate: Tensor, trains: bool) -> Tensor:
    return _launch.new_projections(x, math.prod(x.shape[:-1]) if trains else 0, w_gate.shape[0])


def forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, trains: bool, backend: str
) -> tuple[Tensor, Tensor]:
    """The result, and the gate and up projections, which have no rows unless it `trains`."""
    _host.require_gpu("gated_mlp", x)
    _product.require_backend("gated_mlp", backend, x)
    projections = _new_projections(x, w_gate, trains)
    if not (x.numel() and w_gate.numel()):
        return x.new_zeros(x.shape), projections.zero_()
    out = _launch.forward(as_rows(x), w_gate, w_up, w_down, projections if trains else None, backend)
    return shaped(out, x.shape), projections


def _new_gradients(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *rest: Any) -> list[Tensor]:
    needs_x, needs_gate, needs_up, needs_down = rest[-2]
    shapes = x.shape, (needs_gate + needs_up, *w_gate.shape), w_down.shape
    needs = needs_x, needs_gate or needs_up, needs_down
    return [x.new_empty(shape) for shape, needed in zip(shapes, needs, strict=True) if needed]


def backward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    projections: Tensor,
    d_out: Tensor,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    if not (x.numel() and w_gate.numel()):
        return [gradient.zero_() for gradient in _new_gradients(x, w_gate, w_up, w_down, needs, backend)]
    if _host.graph_is_kept():  # another backward pass may need them
        projections = projections.clone()
    tensors = as_rows(x), w_gate, w_up, w_down, projections.contiguous(), as_rows(d_out)
    gradients = _launch.backward(*tensors, needs, backend)
    return [gradients[0].view(x.shape), *gradients[1:]] if needs[0] and x.dim() != 2 else gradients


def _new_results(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, trains: bool, backend: str
) -> tuple[Tensor, Tensor]:
    return _host.new_like(x), _new_projections(x, w_gate, trains)


forward_op = _host.define_op("gated_mlp", forward, _new_results)
backward_op = _host.define_op("gated_mlp_backward", backward, _new_gradients)
_last_derivative = _host.without_derivative("gated_mlp", backward_op)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.backend = inputs[-1]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)  # or autograd would make a tensor of zeros as large as the projections


def _gradients(ctx: Any, d_out: Tensor | None, backward: Any) -> list[Tensor | None]:
    if d_out is None:
        return [None] * 5
    needs_x, needs_gate, needs_up, _ = needs = list(ctx.needs_input_grad[:4])
    differentiate = _last_derivative if torch.is_grad_enabled() else backward
    gradients = list(differentiate(*ctx.saved_tensors, d_out, needs, ctx.backend))
    if needs_gate or needs_up:  # the results of an op may not be views of one tensor
        gradients[needs_x : needs_x + 1] = gradients[needs_x].unbind()
    return [*_host.spread_out(gradients, needs), None]


class _EagerMLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, backend: str) -> Tensor:
        out, projections = forward(x, w_gate, w_up, w_down, True, backend)
        ctx.backend = backend
        ctx.save_for_backward(x, w_gate, w_up, w_down, projections)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return tuple(_gradients(ctx, d_out, backward))


with_autograd = _host.applier(_EagerMLP)
torch.library.register_autograd(
    forward_op,
    lambda ctx, d_out, _: (*_gradients(ctx, d_out, backward_op), None),
    setup_context=_save,
    lib=_host.LIBRARY,
)
