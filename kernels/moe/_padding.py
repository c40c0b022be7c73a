"""Aligned copies of tensors whose rows are not whole 16-byte vectors. They grow by zeros, which change no sum."""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels import _host

_VECTOR = 8  # elements, as `_host.is_aligned` asks of every dtype


def size(count: int) -> int:
    return _host.round_up(count, _VECTOR)


def _grown(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    if tensor.shape == shape and _host.is_aligned(tensor):
        return tensor
    copy = tensor.new_empty(shape)
    _corner(copy, tensor.shape).copy_(tensor)
    copy[..., tensor.shape[-2] :, :].zero_()
    copy[..., tensor.shape[-1] :].zero_()
    return copy


def _corner(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    return tensor[..., : shape[-2], : shape[-1]]


def rows(matrix: Tensor) -> Tensor:
    return _grown(matrix, (len(matrix), size(matrix.shape[1])))


def weight(matrices: Tensor) -> Tensor:
    *others, height, width = matrices.shape
    return _grown(matrices, (*others, size(height), size(width)))


def gate_up_proj(both: Tensor) -> Tensor:
    """The gate's rows and the up projection's each grow."""
    halves = both.unflatten(1, (2, -1))
    return both if halves.shape[2] % _VECTOR == 0 and _host.is_aligned(both) else weight(halves).flatten(1, 2)


def undone(padded: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Contiguous, with the last two sizes of `shape`."""
    return (
        padded
        if padded.shape[-2:] == shape[-2:]
        else _corner(padded, shape).clone(memory_format=torch.contiguous_format)
    )
