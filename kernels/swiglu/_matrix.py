"""Reads tensors of one shape as matrices, so that a kernel needs two strides for each."""

from __future__ import annotations

from collections.abc import Sequence

import torch

Geometry = tuple[int, int, list[int]]  # rows, columns, and each tensor's row and column stride in turn
Scalars = tuple[float, float, int]  # the gate's multiplier, and the mantissa and exponent of both together


def as_matrices(tensors: Sequence[torch.Tensor]) -> Geometry | None:
    """Merges the neighbouring dimensions that all the tensors allow. None if more than two remain."""
    if all(map(torch.Tensor.is_contiguous, tensors)):
        return 1, tensors[0].numel(), [0, 1] * len(tensors)
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in zip(tensors[0].shape, zip(*(t.stride() for t in tensors), strict=True), strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == tuple(size * step for step in steps):
            size *= merged.pop()[0]
        merged.append((size, steps))
    if len(merged) > 2:
        return None
    (rows, row_steps), (columns, column_steps) = [(1, (0,) * len(tensors)), *merged][-2:]
    return rows, columns, [step for pair in zip(row_steps, column_steps, strict=True) for step in pair]
