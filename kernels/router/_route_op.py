"""`route`'s launches, custom ops, fakes and autograd."""

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.router import _route


def _launch(kernel: Any, logits: Tensor, others: tuple[Any, ...], top_k: int, sigmoid: bool, renormalize: bool) -> None:
    _host.require_gpu("route", logits)
    rows = logits if logits.dim() == 2 else logits.reshape(-1, logits.shape[-1])
    tokens, experts = rows.shape
    if tokens:
        # Up to 256 experts a token takes one warp, whose reductions need no barrier. Widths are powers of 4, so
        # that few are compiled.
        width = max(64, 4 ** (((experts - 1).bit_length() + 1) // 2))
        warps = min(16, max(1, width // 256))
        arguments = rows, *rows.stride(), *others, experts, top_k, sigmoid, renormalize, width
        _host.launch(kernel, (tokens,), logits, arguments, num_warps=warps)


def _new_outputs(logits: Tensor, top_k: int) -> tuple[Tensor, Tensor]:
    shape = (*logits.shape[:-1], top_k)
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int64)


def forward(logits: Tensor, bias: Tensor | None, top_k: int, sigmoid: bool, renormalize: bool) -> tuple[Tensor, Tensor]:
    outputs = _new_outputs(logits, top_k)
    others = None if bias is None else bias.float().contiguous(), *outputs
    _launch(_route.route_kernel, logits, others, top_k, sigmoid, renormalize)
    return outputs


forward_op = torch.library.custom_op("fkverify::route", forward, mutates_args=())


@torch.library.custom_op("fkverify::route_backward", mutates_args=())
def backward_op(logits: Tensor, indices: Tensor, d_weights: Tensor, sigmoid: bool, renormalize: bool) -> Tensor:
    d_logits = logits.new_empty(logits.shape)
    others = indices.contiguous(), d_weights.contiguous(), d_logits
    _launch(_route.route_gradient_kernel, logits, others, indices.shape[-1], sigmoid, renormalize)
    return d_logits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1])
    ctx.options = inputs[3:]


def _differentiate(ctx: Any, d_weights: Tensor, d_indices: Tensor) -> tuple[Tensor | None, ...]:
    return backward_op(*ctx.saved_tensors, d_weights, *ctx.options), None, None, None, None


forward_op.register_fake(lambda logits, bias, top_k, *_: _new_outputs(logits, top_k))
backward_op.register_fake(lambda logits, *_: logits.new_empty(logits.shape))
forward_op.register_autograd(_differentiate, setup_context=_save)
