"""RoPE's launch, custom op and autograd. The backward pass is the same kernel, with the rotation transposed."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.rope import _triton

_WARPS = 4
_TILE_BYTES = 2048  # of each half of the heads: one 16-byte access a thread
_WIDEST_TILE = 256  # columns


def _plan(
    like: Tensor, shapes: tuple[torch.Size, ...], strides: tuple[tuple[int, ...], ...], heads_at: int, backward: bool
) -> Callable[..., None]:
    """The launch for these tensors.

    `shapes` are those of q, k and the tables, and `strides` those of the kernel's six tensors.
    """
    q_shape, k_shape, table_shape = shapes
    tokens_at = 3 - heads_at
    batch, tokens, half = q_shape[0], q_shape[tokens_at], q_shape[3] // 2
    heads = q_shape[heads_at], k_shape[heads_at]
    shared = len(table_shape) == 2 or table_shape[0] == 1  # by the whole batch
    flat: list[int] = []
    for each in strides:
        is_table = len(each) < 4
        flat += (0 if shared else each[0], each[-2], 0) if is_table else (each[0], each[tokens_at], each[heads_at])

    columns = min(_WIDEST_TILE, max(8, _host.next_power_of_2(half)))
    rows = _TILE_BYTES // like.element_size() // columns
    group = math.gcd(rows, *heads)  # so that no tile has heads to spare
    tiles = _triton.Tiles(tokens=rows // group, heads=group, columns=columns, aligned=half % 8 == 0, backward=backward)
    grid = batch * _host.ceil_div(tokens, tiles.tokens) * (sum(heads) // group), _host.ceil_div(half, columns)
    fixed = tuple(flat), tokens, *heads, half, _host.constant(tiles)
    return _host.prepare(_triton.rope_kernel, grid, like, _host.followed_by(*fixed), num_warps=_WARPS)


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def _new_results(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """New outputs, laid out as the inputs are: attention usually gets views of [batch, tokens, heads, size]."""
    return torch.empty_like(_with_contiguous_rows(q)), torch.empty_like(_with_contiguous_rows(k))


def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_at: int, backward: bool) -> tuple[Tensor, Tensor]:
    _host.require_gpu("rope", q)
    q, k, cos, sin = map(_with_contiguous_rows, (q, k, cos, sin))
    results = _new_results(q, k)
    if q.numel() or k.numel():
        tensors, shapes = (q, k, cos, sin, *results), (q.shape, k.shape, cos.shape)
        _host.planned(_plan, q, shapes, tuple(map(Tensor.stride, tensors)), heads_at, backward)(*tensors)
    return results


rotate_op = torch.library.custom_op("fkverify::rope", rotate, mutates_args=())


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
rotate_op.register_fake(_new_results)
rotate_op.register_autograd(_differentiate, setup_context=_save)
