"""The custom ops of `gate_up` and `moe`, their fakes, and autograd. The ops for inference keep nothing."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host, _padding
from fkverify.kernels._host import as_rows, shaped, spread_out
from fkverify.kernels.moe import _experts, _gate_up, _routing

_MOST_PAIRS = 1 << 30  # they are counted in int32, a block past the last


def _new_projections(x: Tensor, rows: int, inner: int) -> Tensor:
    return x.new_empty((rows, 2 * _padding.size(inner)), dtype=torch.float32)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    _, projections, *_ = output
    ctx.save_for_backward(*inputs, *output[1:])
    ctx.mark_non_differentiable(projections)
    ctx.set_materialize_grads(False)  # or autograd would make a tensor of zeros as large as `projections`


# gate_up


def _new_activations(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], w_gate.shape[0]))


def _activations(x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor | None) -> Tensor:
    _host.require_gpu("gate_up", x)
    if not (x.numel() and w_gate.numel()):
        return _new_activations(x, w_gate, w_up).zero_()
    return shaped(_gate_up.forward(as_rows(x), w_gate, w_up, projections), (*x.shape[:-1], len(w_gate)))


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return _activations(x, w_gate, w_up, None)


gate_up_op = torch.library.custom_op("fkverify::gate_up", gate_up, mutates_args=())
gate_up_op.register_fake(_new_activations)


@torch.library.custom_op("fkverify::gate_up_for_training", mutates_args=())
def gate_up_training_op(x: Tensor, w_gate: Tensor, w_up: Tensor) -> tuple[Tensor, Tensor]:
    projections = _new_projections(x, as_rows(x).shape[0], len(w_gate))
    return _activations(x, w_gate, w_up, projections), projections


@gate_up_training_op.register_fake
def _(x: Tensor, w_gate: Tensor, w_up: Tensor) -> tuple[Tensor, Tensor]:
    return _new_activations(x, w_gate, w_up), _new_projections(x, as_rows(x).shape[0], w_gate.shape[0])


def _new_gate_up_gradients(
    x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor, d_out: Tensor, needs: list[bool]
) -> list[Tensor]:
    shapes = as_rows(x).shape, (2, *w_gate.shape)
    return [x.new_empty(shape) for shape, needed in zip(shapes, needs, strict=True) if needed]


@torch.library.custom_op("fkverify::gate_up_backward", mutates_args=())
def gate_up_backward_op(
    x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor, d_out: Tensor, needs: list[bool]
) -> list[Tensor]:
    if not (x.numel() and w_gate.numel()):
        return [gradient.zero_() for gradient in _new_gate_up_gradients(x, w_gate, w_up, projections, d_out, needs)]
    return _gate_up.backward(as_rows(x), w_gate, w_up, projections, as_rows(d_out), *needs)


def _differentiate_gate_up(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return None, None, None
    saved, (needs_x, needs_gate, needs_up) = ctx.saved_tensors, ctx.needs_input_grad
    needs = [needs_x, needs_gate or needs_up]
    d_x, d_both = spread_out(gate_up_backward_op(*saved, d_out, needs), needs)
    d_gate, d_up = (None, None) if d_both is None else d_both.unbind()
    return None if d_x is None else d_x.view(saved[0].shape), d_gate, d_up


gate_up_backward_op.register_fake(_new_gate_up_gradients)
gate_up_training_op.register_autograd(_differentiate_gate_up, setup_context=_keep)


# moe


def _check_routing(index: Tensor, experts: int) -> None:
    _host.require_gpu("moe", index)
    if index.numel() > _MOST_PAIRS:
        raise ValueError(f"moe: tokens times top_k must be at most 2**30, not {index.numel()}")
    # On the host the check costs no wait, and can name the token. With no experts, no kernel would make it.
    if not (index.is_cuda and experts) and (bad := (index < 0) | (index >= experts)).any():
        where = bad.nonzero()[0].tolist()
        raise IndexError(
            f"moe: top_k_index{where} is {index[tuple(where)]}, which is out of range for {experts} experts"
        )


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _check_routing(top_k_index, len(down_proj))
    if not (top_k_index.numel() and down_proj.numel()):
        return x.new_zeros(x.shape)
    routing = _routing.sort(top_k_index, len(down_proj))
    out = _experts.forward(as_rows(x), gate_up_proj, down_proj, routing, as_rows(top_k_weights), None)
    return shaped(out, x.shape)


moe_op = torch.library.custom_op("fkverify::moe", moe, mutates_args=())
moe_op.register_fake(lambda x, *_: x.new_empty(x.shape))


def _new_moe_results(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    (experts, _, inner), pairs = down_proj.shape, top_k_index.numel()
    order, ends = (x.new_empty(size, dtype=torch.int32) for size in (pairs, experts + 1))
    return x.new_empty(x.shape), _new_projections(x, pairs, inner), order, ends


@torch.library.custom_op("fkverify::moe_for_training", mutates_args=())
def moe_training_op(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the projections, and the routing's `order` and `ends`."""
    (experts, _, inner), pairs = down_proj.shape, top_k_index.numel()
    _check_routing(top_k_index, experts)
    if not (pairs and down_proj.numel()):
        out, projections, order, ends = _new_moe_results(x, gate_up_proj, down_proj, top_k_index, top_k_weights)
        return out.zero_(), projections.zero_(), order.zero_(), ends.zero_()
    routing, projections = _routing.sort(top_k_index, experts), _new_projections(x, pairs, inner)
    out = _experts.forward(as_rows(x), gate_up_proj, down_proj, routing, as_rows(top_k_weights), projections)
    return shaped(out, x.shape), projections, routing.order, routing.ends


def _new_moe_gradients(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_weights: Tensor, *rest: Any
) -> list[Tensor]:
    inputs, needs = (x, gate_up_proj, down_proj, top_k_weights), rest[-1]
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(inputs, needs, strict=True) if needed]


@torch.library.custom_op("fkverify::moe_backward", mutates_args=())
def moe_backward_op(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_weights: Tensor,
    projections: Tensor,
    order: Tensor,
    ends: Tensor,
    d_out: Tensor,
    needs: list[bool],
) -> list[Tensor]:
    if not (order.numel() and down_proj.numel()):
        return [gradient.zero_() for gradient in _new_moe_gradients(x, gate_up_proj, down_proj, top_k_weights, needs)]
    routing, wanted = _routing.Routing(order, ends, top_k=top_k_weights.shape[-1]), _experts.WantedGradients(*needs)
    gradients = _experts.backward(
        as_rows(x), gate_up_proj, down_proj, routing, top_k_weights, projections, as_rows(d_out), wanted
    )
    return [gradients[0].view(x.shape), *gradients[1:]] if wanted.x else gradients


def _differentiate_moe(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 5
    x, gate_up_proj, down_proj, _index, top_k_weights, *kept = ctx.saved_tensors
    needs = [*ctx.needs_input_grad[:3], ctx.needs_input_grad[4]]
    gradients = moe_backward_op(x, gate_up_proj, down_proj, top_k_weights, *kept, d_out, needs)
    d_x, d_gate_up_proj, d_down_proj, d_top_k_weights = spread_out(gradients, needs)
    return d_x, d_gate_up_proj, d_down_proj, None, d_top_k_weights


moe_training_op.register_fake(_new_moe_results)
moe_backward_op.register_fake(_new_moe_gradients)
moe_training_op.register_autograd(_differentiate_moe, setup_context=_keep)
