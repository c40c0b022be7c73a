"""Tile sizes, so that no call has to search for them."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fkverify.kernels import _host


class Tile(NamedTuple):
    """One program's part of a product, and how its kernel is compiled."""

    rows: int
    columns: int  # of each weight
    depth: int  # of one step of the sum
    warps: int
    stages: int  # steps whose loads are under way at once
    piece: int = 256  # the most columns that the epilogue finishes at a time
    tma: bool = False  # whether Hopper's copy engine moves what need not be gathered
    persistent: bool = False  # a program takes tile after tile, and loads for the next while it stores the last
    aligned: bool = True  # whether every row is whole 16-byte vectors


class ForwardPlan(NamedTuple):
    """The forward pass. Both tiles have the same number of rows."""

    gate_up: Tile
    down: Tile


class BackwardPlan(NamedTuple):
    """The first two tiles have the same number of rows."""

    d_activations: Tile
    d_x: Tile
    d_weights: Tile


_MANY = float("inf")

_HOPPER_GATE_UP = Tile(128, 128, 64, warps=8, stages=4, piece=32, tma=True)
_HOPPER_BY_PAIR = Tile(128, 256, 64, warps=8, stages=4, piece=16, tma=True)

# By the most rows that an expert has on average. Measured on an H100 (docs/performance.md).
_HOPPER = {
    10: ForwardPlan(Tile(16, 32, 256, warps=4, stages=3), Tile(16, 64, 128, warps=4, stages=4)),
    24: ForwardPlan(Tile(32, 64, 128, warps=4, stages=3), Tile(32, 64, 128, warps=4, stages=4)),
    48: ForwardPlan(Tile(64, 64, 128, warps=4, stages=4, tma=True), Tile(64, 128, 128, warps=4, stages=4, tma=True)),
    256: ForwardPlan(_HOPPER_GATE_UP, _HOPPER_BY_PAIR),
    _MANY: ForwardPlan(_HOPPER_GATE_UP, _HOPPER_BY_PAIR._replace(persistent=True)),
}
_HOPPER_BACKWARD = BackwardPlan(
    d_activations=Tile(128, 256, 64, warps=8, stages=4, piece=32, tma=True),
    d_x=_HOPPER_BY_PAIR._replace(persistent=True),
    d_weights=Tile(128, 256, 64, warps=8, stages=3, tma=True, persistent=True),
)
# Those would be mostly empty with fewer rows an expert than this, or with a hidden or intermediate size below that.
_FEWEST_HOPPER_ROWS, _NARROWEST_HOPPER_SIZE = 24, 128
_SMALL_BACKWARD = BackwardPlan(
    d_activations=Tile(32, 64, 64, warps=4, stages=4),
    d_x=Tile(32, 64, 64, warps=4, stages=4),
    d_weights=Tile(64, 64, 32, warps=4, stages=2),
)

# These fit in 64 KiB of shared memory, the least of any supported GPU. They are not measured.
_ELSEWHERE = {
    16: ForwardPlan(Tile(16, 64, 64, warps=4, stages=3), Tile(16, 128, 64, warps=4, stages=3)),
    _MANY: ForwardPlan(Tile(128, 64, 32, warps=8, stages=3), Tile(128, 128, 32, warps=8, stages=3)),
}
_ELSEWHERE_BACKWARD = BackwardPlan(
    d_activations=Tile(128, 64, 32, warps=8, stages=3),
    d_x=Tile(128, 128, 32, warps=8, stages=3),
    d_weights=Tile(128, 128, 32, warps=8, stages=3),
)

# fp32 is multiplied with plain fused multiply-adds.
_FP32 = {
    16: ForwardPlan(Tile(16, 32, 32, warps=4, stages=2), Tile(16, 64, 32, warps=4, stages=2)),
    _MANY: ForwardPlan(Tile(64, 32, 16, warps=4, stages=2), Tile(64, 64, 16, warps=4, stages=2)),
}
_FP32_BACKWARD = BackwardPlan(
    d_activations=Tile(32, 32, 16, warps=4, stages=2),
    d_x=Tile(32, 64, 16, warps=4, stages=2),
    d_weights=Tile(64, 64, 16, warps=4, stages=2),
)

# For tensors that must be read an element at a time. With more rows an expert than one tile has, it would read the
# weights again and again, and an aligned copy of them costs less.
_UNALIGNED = Tile(32, 32, 32, warps=4, stages=1, aligned=False)
MOST_UNALIGNED_ROWS = _UNALIGNED.rows


def plan(like: Tensor, rows_per_expert: float, aligned: bool = True) -> ForwardPlan:
    if not aligned:
        return ForwardPlan(gate_up=_UNALIGNED, down=_UNALIGNED)
    table = _FP32 if like.element_size() == 4 else _HOPPER if _host.architecture(like) == "sm_90" else _ELSEWHERE
    return next(tiles for most_rows, tiles in table.items() if rows_per_expert <= most_rows)


def backward_plan(like: Tensor, rows_per_expert: float, hidden: int, inner: int) -> BackwardPlan:
    if like.element_size() == 4:
        return _FP32_BACKWARD
    if rows_per_expert < _FEWEST_HOPPER_ROWS or min(hidden, inner) < _NARROWEST_HOPPER_SIZE:
        return _SMALL_BACKWARD
    return _HOPPER_BACKWARD if _host.architecture(like) == "sm_90" else _ELSEWHERE_BACKWARD
