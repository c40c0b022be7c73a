"""SwiGLU in Triton.

With x = gate * a, s = sigmoid(x) and c = a * down_multiplier:

    out    = gate * up    * c * s
    d_up   = gate * d_out * c * s
    d_gate = up   * d_out * c * s * (1 + x * (1 - s))

Any factor can be far outside fp32's range while the product is inside: sigmoid(-120) * 1e30 is an ordinary number.
So each is split into a mantissa and a power of four, the mantissas are multiplied, and the power is applied last.
Nothing underflows or overflows on the way, and the store rounds once. A power of four is the square of one `exp2`,
which leaves the integer units free: with powers of two, they are slower than an H200's memory.

Errors, in u = 2**-24: the exponential 2.8, `1 + e` and its reciprocal 2.5, each product 1.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fkverify.kernels import _host
from fkverify.kernels._math import (
    LOG2E_HIGH,
    SPLIT_BIAS,
    TO_INTEGER,
    exp_over_power,
    join_exponent,
    negated,
    reciprocal,
    split_exponent,
)
from fkverify.kernels.swiglu._matrix import Geometry, Launch, Multipliers

# sigmoid(-2000) = 2**-2885 turns any product of four finite fp32 factors into zero.
SATURATED = tl.constexpr(2000.0)
# A sigmoid's mantissa goes down to 4**-16 before its exponent leaves 0. From 2**-25 on, 1 + e is 1.
KEPT_POWERS = tl.constexpr(16)

_WARPS = 4
_TILE_BYTES = 2048  # of each tensor: one 16-byte access a thread
_NARROW_TILE = 64  # columns, for rows that would leave half of a tile empty: still a whole cache line


@triton.jit
def sigmoid_parts(x: tl.tensor) -> tl.tuple:
    """(m, the bits of k + TO_INTEGER, slope) with sigmoid(x) = m / 4**k and silu'(x) = sigmoid(x) * slope."""
    x = tl.clamp(x, -SATURATED, SATURATED, propagate_nan=tl.PropagateNan.ALL)
    size = tl.abs(x)
    n = TO_INTEGER - tl.fma(size, LOG2E_HIGH, TO_INTEGER)
    shifted_k = tl.maximum(tl.fma(x, -0.5 * LOG2E_HIGH, TO_INTEGER - KEPT_POWERS), TO_INTEGER)
    # exp(-|x|) * 4**k. Where k is not 0, or this flushes, it no longer shows beside 1.
    e = exp_over_power(negated(size), n) * tl.exp2(tl.fma(shifted_k - TO_INTEGER, 2.0, n))
    r = reciprocal(1.0 + e)
    negative = x < 0
    # The slope's root is at x = -1.278. There 1 + x is exact, so only the error of e meets the cancellation.
    slope = tl.where(negative, ((1.0 + x) + e) * r, tl.fma(x * e, r, 1.0))
    return tl.where(negative, e * r, r), shifted_k.to(tl.int32, bitcast=True), slope


class _TileElements(NamedTuple):
    row: tl.tensor
    column: tl.tensor
    mask: tl.tensor


@triton.jit
def _pointers(matrix: tl.tuple, tile: _TileElements) -> tl.tensor:
    start, row_stride, column_stride = matrix  # no named tuple: Triton 3.6 drops the names of one that it appends
    return start + tile.row * row_stride + tile.column * column_stride


@triton.jit
def _forward_tile(matrices: tl.tuple, scalars: Multipliers, tile: _TileElements) -> None:
    gates, ups, outs = matrices
    gate, up = tl.load(_pointers(gates, tile), tile.mask), tl.load(_pointers(ups, tile), tile.mask)
    s, s_exponent, _ = sigmoid_parts(gate.to(tl.float32) * scalars.gate_multiplier)
    gate, gate_exponent = split_exponent(gate)
    up, up_exponent = split_exponent(up)
    exponent = s_exponent + gate_exponent + up_exponent
    out = join_exponent((gate * up) * (s * scalars.mantissa), exponent, scalars.exponent)
    tl.store(_pointers(outs, tile), out, tile.mask)


@triton.jit
def _backward_tile(matrices: tl.tuple, scalars: Multipliers, tile: _TileElements) -> None:
    gates, ups, d_outs, d_gates, d_ups = matrices
    gate, up = tl.load(_pointers(gates, tile), tile.mask), tl.load(_pointers(ups, tile), tile.mask)
    d_out = tl.load(_pointers(d_outs, tile), tile.mask)
    s, s_exponent, slope = sigmoid_parts(gate.to(tl.float32) * scalars.gate_multiplier)
    gate, gate_exponent = split_exponent(gate)
    up, up_exponent = split_exponent(up)
    d_out, d_out_exponent = split_exponent(d_out)
    shared, exponent = d_out * (s * scalars.mantissa), d_out_exponent + s_exponent
    d_gate = join_exponent(up * slope * shared, up_exponent + exponent, scalars.exponent)
    d_up = join_exponent(gate * shared, gate_exponent + exponent, scalars.exponent)
    tl.store(_pointers(d_gates, tile), d_gate, tile.mask)
    tl.store(_pointers(d_ups, tile), d_up, tile.mask)


@triton.jit(do_not_specialize=["exponent"])
def _swiglu(
    tensors: tl.tuple,
    strides: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    gate_multiplier: tl.tensor,
    mantissa: tl.tensor,
    exponent: tl.tensor,
    PASS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    """Either pass of SwiGLU on one tile. `strides` has each tensor's row stride and column stride in turn."""
    matrices: tl.tuple = ()
    for at in tl.static_range(len(tensors)):
        matrices += ((tensors[at], strides[2 * at], strides[2 * at + 1]),)
    # torch.compile may type a float argument as fp64, which would widen all that it touches.
    gate_multiplier, mantissa = tl.cast(gate_multiplier, tl.float32), tl.cast(mantissa, tl.float32)
    scalars = Multipliers(gate_multiplier, mantissa, exponent - 2 * SPLIT_BIAS)  # each result has two split factors
    tile_row = 0
    if rows != 1:  # known when compiling, so contiguous tensors pay for no row's offset
        tile_row = tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)
    first_column = tl.program_id(0).to(tl.int64) * TILE_COLUMNS
    row = tl.cast(tile_row, tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = first_column + tl.arange(0, TILE_COLUMNS)[None, :]
    if first_column + TILE_COLUMNS <= columns:  # with no column mask, an odd size keeps its wide accesses
        PASS(matrices, scalars, _TileElements(row, column, row < rows))
    else:
        PASS(matrices, scalars, _TileElements(row, column, (row < rows) & (column < columns)))


def plan(like: torch.Tensor, inputs: int, geometry: Geometry, scalars: Multipliers) -> Launch:
    """The forward pass for 2 inputs, the backward for 3."""
    rows, columns, strides = geometry
    size = _TILE_BYTES // like.element_size()
    tile_columns = size if rows == 1 or columns > size // 2 else _NARROW_TILE
    tile_rows, work = size // tile_columns, _forward_tile if inputs == 2 else _backward_tile

    grid, fixed = (
        geometry.grid(tile_rows, tile_columns),
        (strides, rows, columns, *scalars, work, tile_rows, tile_columns),
    )
    return _host.prepare(_swiglu, grid, like, lambda tensors: (tuple(tensors), *fixed), num_warps=_WARPS)
