"""The custom ops of `linear_cross_entropy`, their fakes, and autograd."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host, _product
from fkverify.kernels._host import as_rows
from fkverify.kernels.cross_entropy import _op as plain
from fkverify.kernels.cross_entropy._linear import _launch
from fkverify.kernels.cross_entropy._linear._launch import Kept, LinearLossInputs
from fkverify.kernels.cross_entropy._options import CallOptions

_TENSORS = "Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight"
_Settings = tuple[CallOptions, int | None]  # the loss's options, and `buffer_bytes`
Tensors = tuple[Tensor, Tensor, Tensor | None, Tensor, Tensor | None]


def _inputs(tensors: Tensors, options: _Settings) -> LinearLossInputs:
    x, weight, bias, target, class_weight = tensors
    bias, class_weight = (None if each is None else each.float().contiguous() for each in (bias, class_weight))
    return LinearLossInputs(as_rows(x), weight, target.reshape(-1).long().contiguous(), bias, class_weight, *options)


def _new_results(tensors: Tensors, needs: list[bool], options: _Settings) -> tuple[Tensor, Kept]:
    x, weight, bias, target, class_weight = tensors
    inputs = LinearLossInputs(as_rows(x), weight, target, bias, class_weight, *options)  # only their sizes count
    return plain.new_loss(x, options[0].reduction), _launch.new_kept(inputs, needs)


def forward(tensors: Tensors, needs: list[bool], options: _Settings) -> tuple[Tensor, Kept]:
    """The loss, and what the backward pass needs.

    `needs` says which of the input, the weight and the bias will get a gradient.
    """
    x, weight, _, target, _ = tensors
    plain.check_call("linear_cross_entropy", x, target, weight.shape[0], options[0])
    _product.require_backend("linear_cross_entropy", options[0].backend, x)
    loss, kept = _new_results(tensors, needs, options)
    if target.numel():
        _launch.forward(_inputs(tensors, options), kept, loss)
    else:
        loss.zero_()
    return loss, kept


def _new_gradients(tensors: Tensors, needs: list[bool]) -> list[Tensor]:
    return [_host.new_like(each) for each, needed in zip(tensors, needs, strict=False) if needed and each is not None]


def backward(
    tensors: Tensors, kept: Kept, d_loss: Tensor, needs: list[bool], options: _Settings, may_return_kept: bool
) -> list[Tensor]:
    x, _, bias, target, _ = tensors
    if not target.numel():
        return [gradient.zero_() for gradient in _new_gradients(tensors, needs)]
    gradients = _launch.backward(_inputs(tensors, options), kept, d_loss, needs, may_return_kept)
    if needs[0]:
        gradients[0] = gradients[0].view(x.shape)
    if bias is not None and needs[2]:
        gradients[-1] = gradients[-1].to(bias.dtype)
    return gradients


def _settings(buffer_bytes: int | None, *options: Any) -> _Settings:
    return CallOptions(*options), buffer_bytes


def _flat_forward(*arguments: Any, run: Any = forward) -> list[Tensor]:
    loss, kept = run(arguments[:5], arguments[5], _settings(*arguments[6:]))
    return [loss, *kept]


def _flat_backward(*arguments: Any) -> list[Tensor]:
    """A custom op may not return one of its inputs."""
    kept, d_loss, needs, *options = arguments[5:]
    return backward(arguments[:5], Kept(*kept), d_loss, needs, _settings(*options), may_return_kept=False)  # type: ignore[arg-type]


forward_op = torch.library.custom_op(
    "fkverify::linear_cross_entropy",
    _flat_forward,
    mutates_args=(),
    schema=f"({_TENSORS}, bool[] needs, SymInt? buffer_bytes, {plain.OPTIONS}) -> Tensor[]",
)
backward_op = torch.library.custom_op(
    "fkverify::linear_cross_entropy_backward",
    _flat_backward,
    mutates_args=(),
    schema=(
        f"({_TENSORS}, Tensor[] kept, Tensor d_loss, bool[] needs, SymInt? buffer_bytes, {plain.OPTIONS}) -> Tensor[]"
    ),
)


def _gradients(ctx: Any, d_loss: Tensor | None, is_traced: bool) -> tuple[Tensor | None, ...]:
    needs, saved = list(ctx.needs_input_grad[:3]), ctx.saved_tensors
    if d_loss is None:
        gradients, needs = [], [False] * 3
    elif is_traced:
        gradients = backward_op(*saved[:5], list(saved[5:]), d_loss, needs, ctx.options[1], *ctx.options[0])
    else:
        gradients = backward(saved[:5], Kept(*saved[5:]), d_loss, needs, ctx.options, may_return_kept=True)
    return *_host.spread_out(gradients, needs), *[None] * (len(ctx.needs_input_grad) - 3)


class _EagerLinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        *tensors, ctx.options = inputs
        loss, kept = forward(tuple(tensors), list(ctx.needs_input_grad[:3]), ctx.options)
        ctx.save_for_backward(*tensors, *kept)
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # With create_graph=True, the op's node refuses a second derivative, loudly.
        return _gradients(ctx, d_loss, is_traced=torch.is_grad_enabled())


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:5], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)  # or autograd would make zeros as large as all that is kept
    ctx.options = _settings(*inputs[6:])


with_autograd = _host.applier(_EagerLinearLoss)
forward_op.register_fake(lambda *arguments: _flat_forward(*arguments, run=_new_results))
backward_op.register_fake(lambda *arguments: _new_gradients(arguments[:5], arguments[7]))
forward_op.register_autograd(lambda ctx, upstreams: _gradients(ctx, upstreams[0], True), setup_context=_save)
