"""Reads tensors of one shape as matrices, so that a kernel needs two strides for each."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fkverify.kernels._host import ceil_div

_TALLEST_GRID = 65535  # CUDA's limit on the second dimension


class Geometry(NamedTuple):
    rows: int
    columns: int
    strides: tuple[int, ...]  # each tensor's row stride and column stride in turn

    def grid(self, tile_rows: int, tile_columns: int) -> tuple[int, int, int]:
        """Tiles across, tiles down, and layers of those. With one dimension, every thread would have to divide."""
        down = ceil_div(self.rows, tile_rows)
        layers = ceil_div(down, _TALLEST_GRID)
        return ceil_div(self.columns, tile_columns), ceil_div(down, layers), layers


class Multipliers(NamedTuple):
    """Numbers on the host, and fp32 or int32 values in a kernel."""

    gate_multiplier: Any
    mantissa: Any  # both multipliers' product, which may be outside fp32's range, is mantissa / 4**exponent
    exponent: Any


# Triton compiles an integer 1 into the kernel, which then has no product for it.
NO_MULTIPLIERS = Multipliers(gate_multiplier=1, mantissa=1, exponent=0)
Launch = Callable[..., None]  # takes the inputs and then the outputs


def are_vectors(strides: tuple[int, ...], elements: int) -> bool:
    """Whether all rows are contiguous, and a multiple of `elements` apart."""
    return set(strides[1::2]) == {1} and not any(row_stride % elements for row_stride in strides[::2])


def as_matrices(tensors: Sequence[torch.Tensor]) -> Geometry | None:
    """Merges the neighbouring dimensions that all the tensors allow. None if more than two remain."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return Geometry(1, tensors[0].numel(), (0, 1) * len(tensors))
    merged: list[tuple[int, tuple[int, ...]]] = []  # the size of each dimension, and every tensor's stride along it
    for size, steps in zip(tensors[0].shape, zip(*(t.stride() for t in tensors), strict=True), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(size * step for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    if len(merged) > 2:
        return None
    (rows, row_steps), (columns, column_steps) = [(1, (0,) * len(tensors)), *merged][-2:]
    return Geometry(rows, columns, tuple(step for pair in zip(row_steps, column_steps, strict=True) for step in pair))
