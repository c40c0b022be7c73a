"""Chooses tiles for RoPE's kernels and launches them. `heads_at` is the dimension of q's and k's heads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.norm._launch import plan_adding_parts
from fkverify.kernels.rope import _triton

WIDEST_TILE = 512  # columns of each half. A head that is normalised must fit in one.
_HUGE = 1 << 31  # heads
_WARPS = 4
_TILE_BYTES = 2048  # of each half of the heads: one 16-byte access a thread
_RESIDENT = 4  # programs of the backward pass that a multiprocessor has registers for

_Shapes = tuple[torch.Size, ...]  # of q, k and the tables
_Strides = tuple[tuple[int, ...], ...]  # of a kernel's tensors


def _tiling(like: Tensor, shapes: _Shapes, strides: _Strides, heads_at: int) -> tuple[tuple[int, int], Any, Any]:
    """The tiles down the heads and across one, the kernels' arguments from `strides` to `half`, and their `Tiles`."""
    q_shape, k_shape, table_shape = shapes
    tokens_at = 3 - heads_at
    batch, tokens, half = q_shape[0], q_shape[tokens_at], q_shape[3] // 2
    heads = q_shape[heads_at], k_shape[heads_at]
    shared = len(table_shape) == 2 or table_shape[0] == 1  # by the whole batch
    flat: list[int] = []
    for each in strides:
        is_table = len(each) < 4
        flat += (0 if shared else each[0], each[-2], 0) if is_table else (each[0], each[tokens_at], each[heads_at])

    columns = min(WIDEST_TILE, max(8, _host.next_power_of_2(half)))
    rows = _TILE_BYTES // like.element_size() // columns
    tiles = _triton.Tiles(rows, columns, aligned=half % 8 == 0, is_huge=batch * tokens * max(heads) >= _HUGE)
    grid = sum(_host.ceil_div(batch * tokens * each, rows) for each in heads), _host.ceil_div(half, columns)
    return grid, (tuple(flat), batch, tokens, *heads, half), _host.constant(tiles)


def _plan(
    like: Tensor, shapes: _Shapes, strides: _Strides, heads_at: int, eps: float, backward: bool
) -> Callable[..., None]:
    grid, sizes, tiles = _tiling(like, shapes, strides, heads_at)
    complete = _host.followed_by(*sizes, eps, tiles, backward)
    return _host.prepare(_triton.rope_kernel, grid, like, complete, num_warps=_WARPS)


def _plan_backward(
    like: Tensor, shapes: _Shapes, strides: _Strides, heads_at: int, eps: float
) -> tuple[int, Callable[..., None], Callable[..., None]]:
    """The programs, their launch, and the one that adds their parts of the weights' gradients."""
    grid, sizes, tiles = _tiling(like, shapes, strides, heads_at)
    programs, complete = min(grid[0], _RESIDENT * _host.multiprocessors(like)), _host.followed_by(*sizes, eps, tiles)
    differentiate = _host.prepare(_triton.normed_backward_kernel, (programs,), like, complete, num_warps=_WARPS)
    return programs, differentiate, plan_adding_parts(like, programs, 2 * shapes[0][3])


def _with_contiguous_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def new_results(q: Tensor, k: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """New outputs, laid out as the inputs are: attention usually gets views of [batch, tokens, heads, size]."""
    return torch.empty_like(_with_contiguous_rows(q)), torch.empty_like(_with_contiguous_rows(k))


def _layout(tensors: tuple[Tensor, ...]) -> tuple[_Shapes, _Strides]:
    return (tensors[0].shape, tensors[1].shape, tensors[2].shape), tuple(map(Tensor.stride, tensors))


def rotate(
    inputs: tuple[Tensor, ...], weights: tuple[Tensor | None, ...], heads_at: int, eps: float, backward: bool
) -> tuple[Tensor, Tensor]:
    """`inputs` are q, k, cos and sin. `weights` are the two norms', contiguous, or both None."""
    q, k, cos, sin = map(_with_contiguous_rows, inputs)
    results = new_results(q, k)
    if q.numel() or k.numel():
        tensors = q, k, cos, sin, *results
        _host.planned(_plan, q, *_layout(tensors), heads_at, eps, backward)(*tensors, *weights)
    return results


def differentiate(
    inputs: tuple[Tensor, ...], weights: tuple[Tensor, ...], heads_at: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q and k, and those of the two weights, stacked. `inputs` ends with the two upstreams."""
    q, k, *_ = inputs = tuple(map(_with_contiguous_rows, inputs))
    gradients, d_weights = new_results(q, k), weights[0].new_empty((2, q.shape[3]))
    if not (q.numel() or k.numel()):
        return *gradients, d_weights.zero_()
    tensors = *inputs, *gradients
    programs, launch, add_parts = _host.planned(_plan_backward, q, *_layout(tensors), heads_at, eps)
    parts = q.new_empty((programs, 2 * q.shape[3]), dtype=torch.float32)
    launch(*tensors, *weights, parts)
    add_parts(parts, d_weights)
    return *gradients, d_weights
