"""Cross-entropy's custom ops, their fakes, and autograd."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.cross_entropy import _backends, _launch
from fkverify.kernels.cross_entropy._options import CallOptions

OPTIONS = (
    "SymInt ignore_index, str reduction, float label_smoothing, float? softcap, float lse_square_scale, "
    'str backend="auto"'
)
_check_values = lru_cache(CallOptions.check_values)


def _problem(logits: Tensor, target: Tensor, weight: Tensor | None, options: CallOptions) -> _launch.LossProblem:
    if target.dim() != 1 or target.dtype != torch.int64 or not target.is_contiguous():
        target = target.reshape(-1).long().contiguous()
    rows = logits if logits.dim() == 2 else logits.reshape(-1, logits.shape[-1])
    return _launch.LossProblem(rows, target, None if weight is None else weight.float().contiguous(), options)


def check_call(op: str, first: Tensor, target: Tensor, classes: int, options: CallOptions) -> None:
    """The checks that `torch.compile` cannot trace. They are for a forward pass: its backward has the same inputs."""
    _host.require_gpu(op, first)
    _check_values(options)
    if not target.is_cuda:  # on the host, the check costs no wait and can name the row
        bad = ((target < 0) | (target >= classes)) & (target != options.ignore_index)
        if bad.any():
            where = bad.nonzero()[0].tolist()
            raise IndexError(
                f"{op}: target{where} is {target[tuple(where)]}, which is out of range for {classes} classes "
                f"and is not ignore_index ({options.ignore_index})"
            )


def _checked_problem(
    logits: Tensor, target: Tensor, weight: Tensor | None, options: CallOptions
) -> _launch.LossProblem:
    check_call("cross_entropy", logits, target, logits.shape[-1], options)
    return _problem(logits, target, weight, options)


def new_loss(logits: Tensor, reduction: str) -> Tensor:
    return logits.new_empty(logits.shape[:-1] if reduction == "none" else (), dtype=torch.float32)


def _new_state(logits: Tensor, target: Tensor) -> Tensor:
    return logits.new_empty(_launch.state_size(target.numel()), dtype=torch.float32)


def _new_gradient(logits: Tensor) -> Tensor:
    return torch.empty_like(logits, memory_format=torch.contiguous_format)


def _as_rows(gradient: Tensor) -> Tensor:
    return gradient if gradient.dim() == 2 else gradient.view(-1, gradient.shape[-1])


def forward(logits: Tensor, target: Tensor, weight: Tensor | None, options: CallOptions) -> tuple[Tensor, Tensor]:
    """The loss, and the few numbers a row that the backward pass needs."""
    loss, state = new_loss(logits, options.reduction), _new_state(logits, target)
    problem = _checked_problem(logits, target, weight, options)
    _backends.choose(problem, "forward").forward(problem, loss, state)
    return loss, state


def backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    state: Tensor,
    d_loss: Tensor,
    options: CallOptions,
    early: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """The logits' gradient.

    `early` is a gradient and the upstream that it was computed for. Rows with another upstream are written again.
    """
    d_logits, written_for = early or (_new_gradient(logits), None)
    problem = _problem(logits, target, weight, options)
    _backends.choose(problem, "backward").backward(problem, state, d_loss, _as_rows(d_logits), written_for)
    return d_logits


def fused(
    logits: Tensor, target: Tensor, weight: Tensor | None, d_loss: Tensor | None, options: CallOptions, inplace: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the gradient and the state."""
    problem = _checked_problem(logits, target, weight, options)
    backend = _backends.choose(problem, "fused")
    if inplace:
        if logits.numel() and (_host.overlaps_itself(logits) or problem.logits.data_ptr() != logits.data_ptr()):
            raise ValueError(
                "cross_entropy: inplace=True needs logits whose rows are evenly spaced and do not overlap, "
                f"not shape {list(logits.shape)} with strides {list(logits.stride())}"
            )
        torch.autograd.graph.increment_version(logits)
    loss, state = new_loss(logits, options.reduction), _new_state(logits, target)
    d_logits = logits if inplace else _new_gradient(logits)
    backend.fused(problem, loss, state, d_loss, _as_rows(d_logits))
    return loss, d_logits, state


class _EagerLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, options: CallOptions, expected: Tensor | None
    ) -> Tensor:
        if expected is None:
            (loss, state), ctx.early = forward(logits, target, weight, options), None
        else:
            loss, d_logits, state = fused(logits, target, weight, expected, options, inplace=False)
            ctx.early = d_logits, expected
        ctx.save_for_backward(logits, target, weight, state)
        ctx.options = options
        return loss

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        early, ctx.early = ctx.early, None  # the caller gets that tensor, so a second pass must make its own
        if torch.is_grad_enabled():  # create_graph=True: the op's node refuses a second derivative, loudly
            return backward_op(*ctx.saved_tensors, d_loss, *ctx.options), None, None, None, None
        logits, target, weight, state = ctx.saved_tensors
        return backward(logits, target, weight, state, d_loss, ctx.options, early), None, None, None, None


with_autograd = _host.applier(_EagerLoss)


def _define(name: str, tensors: str, returns: str, function: Any, mutates: tuple[str, ...] = ()) -> Any:
    """An op that takes the options one by one, for a function that takes them together."""
    count = tensors.count("Tensor")
    return torch.library.custom_op(
        f"fkverify::{name}",
        lambda *args: function(*args[:count], CallOptions(*args[count:])),
        mutates_args=mutates,
        schema=f"({tensors}, {OPTIONS}) -> {returns}",
    )


_INPUTS = "logits, Tensor target, Tensor? weight"
forward_op = _define("cross_entropy", f"Tensor {_INPUTS}", "(Tensor, Tensor)", forward)
backward_op = _define("cross_entropy_backward", f"Tensor {_INPUTS}, Tensor state, Tensor d_loss", "Tensor", backward)
fused_op = _define(
    "cross_entropy_and_grad",
    f"Tensor {_INPUTS}, Tensor? d_loss",
    "(Tensor, Tensor)",
    lambda *args: fused(*args, inplace=False)[:2],  # type: ignore[misc]
)
fused_inplace_op = _define(
    "cross_entropy_and_grad_",
    f"Tensor(a!) {_INPUTS}, Tensor? d_loss",
    "Tensor",
    lambda *args: fused(*args, inplace=True)[0],  # type: ignore[misc]
    mutates=("logits",),
)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, d_loss: Tensor, d_state: Tensor) -> tuple[Tensor | None, ...]:
    return backward_op(*ctx.saved_tensors, d_loss, *ctx.options), *[None] * (2 + len(ctx.options))


def _fake_loss(logits: Tensor, target: Tensor, weight: Tensor | None, d_loss: Tensor | None, *options: Any) -> Tensor:
    return new_loss(logits, CallOptions(*options).reduction)


def _fake_forward(logits: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> tuple[Tensor, Tensor]:
    return _fake_loss(logits, target, weight, None, *options), _new_state(logits, target)


forward_op.register_fake(_fake_forward)
backward_op.register_fake(lambda logits, *_: _new_gradient(logits))
fused_op.register_fake(lambda logits, *rest: (_fake_loss(logits, *rest), _new_gradient(logits)))
fused_inplace_op.register_fake(_fake_loss)
forward_op.register_autograd(_differentiate, setup_context=_save)
