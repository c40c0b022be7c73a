"""What becomes of a grouped product's fp32 sums. With s = sigmoid(gate), and w a pair's routing weight:

    activation = gate * s * up
    d_gate     = w * d_activation * up * s * (1 + gate * (1 - s))
    d_up       = w * d_activation * gate * s
    d_w        = the sum over a row of d_activation * activation

where d_activation = d_out @ down_proj leaves w out. So d_w needs no expert's output to be kept, and no division by w.

Gate and up are kept for the backward pass in fp32. Rounded, they would be the largest error of every gradient. What
is rounded is only what a tensor core must read: the activation, w times it, d_gate and d_up.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._blocks import GROUP, column_pieces, in_register_order
from fkverify.kernels._gating import activate, differentiate

# The fp32 results are too large for the L2 cache, and would push out the operands that other tiles are about to read.
_STREAMED = tl.constexpr(".cs")


class Window(NamedTuple):
    """Where a program's sums lie in the product."""

    rows: tl.tensor  # int64, of the sorted matrix; those that do not exist repeat the last
    exists: tl.tensor
    pairs: tl.tensor  # of each row
    first_column: tl.tensor
    columns: tl.tensor  # of the whole product


@triton.jit
def _piece_of(window: Window, pieces: tl.tuple, piece: tl.constexpr) -> tl.tuple:
    """The columns of one of `column_pieces`, and which of its elements are in the product."""
    WIDTH: tl.constexpr = pieces[0].shape[1]
    columns = window.first_column + piece * WIDTH + tl.arange(0, WIDTH)[None, :]
    return columns, window.exists[:, None] & (columns < window.columns)


@triton.jit
def store_activations(sums: tl.tuple, window: Window, tensors: tl.tuple, PIECE: tl.constexpr) -> None:
    """`projections`, if given, gets each row's gate and then its up."""
    activations, projections = tensors
    gates, ups = column_pieces(sums[0], PIECE), column_pieces(sums[1], PIECE)
    row_starts = window.rows[:, None] * window.columns
    for piece in tl.static_range(len(gates)):
        columns, inside = _piece_of(window, gates, piece)
        gate, up = gates[piece], ups[piece]
        if projections is not None:
            tl.store(projections + 2 * row_starts + columns, gate, inside, cache_modifier=_STREAMED)
            tl.store(projections + 2 * row_starts + window.columns + columns, up, inside, cache_modifier=_STREAMED)
        tl.store(activations + row_starts + columns, activate(gate, up), inside)


@triton.jit
def store_rows(sums: tl.tuple, window: Window, tensors: tl.tuple, PIECE: tl.constexpr) -> None:
    (out,) = tensors
    pieces = column_pieces(sums[0], max(PIECE, 32))  # a narrower piece of a 16-bit row is a poor store
    for piece in tl.static_range(len(pieces)):
        columns, inside = _piece_of(window, pieces, piece)
        tl.store(out + window.rows[:, None] * window.columns + columns, pieces[piece], inside)


@triton.jit
def store_by_pair(sums: tl.tuple, window: Window, tensors: tl.tuple, PIECE: tl.constexpr) -> None:
    """Stores the rows for `_routing.combine`: in the tokens' order, and each in whole GROUPs `in_register_order`."""
    (out,) = tensors
    pieces, width = column_pieces(sums[0], PIECE), tl.cdiv(window.columns, GROUP) * GROUP
    widened = Window(window.rows, window.exists, window.pairs, window.first_column, width)
    for piece in tl.static_range(len(pieces)):
        columns, inside = _piece_of(widened, pieces, piece)
        addresses = out + window.pairs[:, None] * width + columns
        tl.store(addresses, in_register_order(pieces[piece]), inside, cache_modifier=_STREAMED)


@triton.jit
def store_gradients(sums: tl.tuple, window: Window, tensors: tl.tuple, PIECE: tl.constexpr) -> None:
    """The sums are d_activation. `d_weight_parts` is [pairs, tiles across], and gets this tile's part of d_w."""
    projections, weights, d_projections, weighted_activations, d_weight_parts = tensors
    pieces = column_pieces(sums[0], PIECE)
    weight = tl.load(weights + window.pairs)[:, None]
    row_starts = window.rows[:, None] * window.columns
    d_weight = tl.zeros(window.rows.shape, tl.float32)
    for piece in tl.static_range(len(pieces)):
        columns, inside = _piece_of(window, pieces, piece)
        gate_at = 2 * row_starts + columns
        up_at = gate_at + window.columns
        gate, up = tl.load(projections + gate_at, inside, other=0.0), tl.load(projections + up_at, inside, other=0.0)
        activation, d_gate, d_up = differentiate(gate, up, pieces[piece] * weight)
        d_weight += tl.sum(tl.where(inside, pieces[piece] * activation, 0.0), 1)
        tl.store(d_projections + gate_at, d_gate, inside)
        tl.store(d_projections + up_at, d_up, inside)
        tl.store(weighted_activations + row_starts + columns, activation * weight, inside)
    COLUMNS: tl.constexpr = sums[0].shape[1]
    part_at = window.pairs * tl.cdiv(window.columns, COLUMNS) + window.first_column // COLUMNS
    tl.store(d_weight_parts + part_at, d_weight, window.exists)
