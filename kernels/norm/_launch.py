"""Chooses blocks for RMSNorm's kernels and launches them. No tensor is empty here, and all have one shape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.norm import _triton

_WIDEST_HELD = 16384  # elements of a row that one program takes alone
_WIDE_SHARE = 4096  # columns of a wider row for each program
_READ_TWICE = 8192  # elements of a row past which the backward pass reads it twice
_PARTS_BLOCK = (256, 16)  # rows and columns of `add_parts_kernel`: narrow, so that there are programs for every SM
_VECTOR = 8  # elements of a block for each thread
# These were measured on an H200.
_MOST_BLOCKS, _FEWEST_WARPS = 5, 4  # of a program
_NARROW_BLOCK = 2048  # elements
_NARROW_FORWARD, _NARROW_BACKWARD = 256, 2048  # elements of a row
_WIDEST_EARLY = 1024  # elements of a row that is so short that waiting for the weight shows
_STAGES = 3  # rows whose loads are under way at once in the backward pass
_PREFETCH_BYTES = 192 << 10  # of a multiprocessor's shared memory, on Hopper


def _blocks(size: int, narrow: int) -> tuple[tuple[int, int, int], int]:
    """A kernel's ROWS, COLUMNS and BLOCKS, and its warps. Rows of up to `narrow` elements are one block."""
    size = size if size <= _WIDEST_HELD else _WIDE_SHARE
    if size <= narrow:
        columns = _host.next_power_of_2(max(_VECTOR, size))
        return (_NARROW_BLOCK // columns, columns, 1), _FEWEST_WARPS
    columns = _host.next_power_of_2(_host.ceil_div(size, _MOST_BLOCKS))
    warps = max(_FEWEST_WARPS, columns // (32 * _VECTOR))
    return (warps * 32 * _VECTOR // columns, columns, _host.ceil_div(size, columns)), warps


def _as_rows(tensor: Tensor | None, size: int) -> tuple[Tensor | None, int]:
    """The tensor, or a copy if its rows are not contiguous and evenly spaced; and how far they are apart."""
    if tensor is None or tensor.is_contiguous():
        return tensor, size
    matrix = tensor.reshape(-1, size)
    return (matrix, matrix.stride(0)) if matrix.stride(1) == 1 else (matrix.contiguous(), size)


def _row_sums(tensors: tuple[Any, ...], strides: tuple[int, ...], rows: int, size: int) -> Tensor:
    sums = tensors[0].new_empty((rows, 2), dtype=torch.float32)
    arguments = *tensors, sums, *strides, rows, size, _WIDE_SHARE
    _host.launch(_triton.row_sums_kernel, (rows,), sums, arguments, num_warps=8)
    return sums


def _plan_forward(like: Tensor, strides: tuple[int, ...], rows: int, size: int, eps: float) -> Callable[..., None]:
    (height, width, count), warps = _blocks(size, _NARROW_FORWARD)
    grid = _host.ceil_div(rows, height), _host.ceil_div(size, width * count)
    complete = _host.followed_by(
        *strides, rows, size, eps, height, width, count, _NARROW_FORWARD < size <= _WIDEST_EARLY
    )
    return _host.prepare(_triton.forward_kernel, grid, like, complete, num_warps=warps)


def forward(
    x: Any, residual: Tensor | None, weight: Tensor | None, size: int, eps: float, out: Tensor, total: Tensor | None
) -> None:
    (x, x_stride), (residual, residual_stride), rows = _as_rows(x, size), _as_rows(residual, size), x.numel() // size
    strides, sums = (x_stride, residual_stride), None
    if size > _WIDEST_HELD:
        sums = _row_sums((x, residual, None, None), (*strides, size), rows, size)
    _host.planned(_plan_forward, x, strides, rows, size, eps)(x, residual, weight, sums, out, total)


def _plan_backward(
    like: Tensor, strides: tuple[int, ...], rows: int, size: int, eps: float
) -> tuple[int, Callable[..., None], Callable[..., None]]:
    """The programs that go down the rows, their launch, and the one that adds their parts of d_weight."""
    (height, width, count), warps = _blocks(size, _NARROW_BACKWARD)
    twice, stages, is_hopper = _READ_TWICE < size <= _WIDEST_HELD, 1, _host.architecture(like) == "sm_90"
    if twice and is_hopper and warps == 16:  # nothing is prefetched, so more warps must wait for memory at once
        width, count, warps = 2 * width, _host.ceil_div(count, 2), 2 * warps
    # As many programs as a multiprocessor has registers for: a thread needs about 128 for two vectors, and 256 for
    # five.
    resident = max(1, (16 if count == 1 else 8) // warps)
    across = _host.ceil_div(size, width * count)
    programs = min(_host.ceil_div(rows, height), _host.ceil_div(resident * _host.multiprocessors(like), across))
    if is_hopper and not twice:
        stage_bytes = resident * 3 * height * width * count * like.element_size()  # of h, d_out and d_total
        stages = min(_STAGES, 1 + _PREFETCH_BYTES // stage_bytes)
    complete = _host.followed_by(*strides, rows, size, eps, height, width, count, stages, twice)
    differentiate = _host.prepare(_triton.backward_kernel, (programs, across), like, complete, num_warps=warps)
    return programs, differentiate, plan_adding_parts(like, programs, size)


def plan_adding_parts(like: Tensor, programs: int, size: int) -> Callable[..., None]:
    grid, complete = (_host.ceil_div(size, _PARTS_BLOCK[1]),), _host.followed_by(programs, size, *_PARTS_BLOCK)
    return _host.prepare(_triton.add_parts_kernel, grid, like, complete, num_warps=8)


def backward(
    h: Any,
    weight: Tensor | None,
    d_out: Tensor,
    d_total: Tensor | None,
    size: int,
    eps: float,
    d_h: Tensor | None,
    d_weight: Tensor | None,
) -> None:
    (h, h_stride), (upstream, d_out_stride), rows = _as_rows(h, size), _as_rows(d_out, size), h.numel() // size
    (d_total, d_total_stride), sums = _as_rows(d_total, size), None
    if size > _WIDEST_HELD:
        sums = _row_sums((h, None, weight, upstream), (h_stride, size, d_out_stride), rows, size)
    strides = h_stride, d_out_stride, d_total_stride
    programs, differentiate, add_parts = _host.planned(_plan_backward, h, strides, rows, size, eps)
    parts = None if d_weight is None else h.new_empty(programs * size, dtype=torch.float32)
    differentiate(h, weight, upstream, d_total, sums, d_h, parts)
    if d_weight is not None:
        add_parts(parts, d_weight)
