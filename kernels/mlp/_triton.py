"""The epilogues of the gated MLP's two products that end in SwiGLU.

`projections` is [rows, 2 * inner]: each row's gate, and then its up projection. Both epilogues use plain loads and
stores. The copy engine would wait for each piece in turn, and the tensor cores stand idle meanwhile.
"""

import triton
import triton.language as tl

from fkverify.kernels._blocks import column_pieces, halves, in_warp_order, rows_in_warp_order
from fkverify.kernels._gating import activate, differentiate
from fkverify.kernels._math import in_vectors, prefetch
from fkverify.kernels._product import Corner

# Whose loads are under way: as many as there are registers for, beside the sums. On an H200, pieces of whole cache
# lines make the backward product 4 to 6% faster than twice as many of half the width.
_PIECES_AHEAD = tl.constexpr(1)
_LINE = tl.constexpr(64)  # 16-bit elements of a cache line


@triton.jit
def _piece(corner: Corner, at: tl.constexpr, BLOCKING: tl.constexpr) -> tl.tuple:
    """A piece's offsets in the activations, in the gate and in the up projection, and which of them exist."""
    PIECE: tl.constexpr = BLOCKING.piece
    inner, row = in_vectors(corner.columns, True), corner.row + rows_in_warp_order(BLOCKING.rows)[:, None]
    start, column = row.to(tl.int64) * inner, corner.column + at * PIECE + tl.arange(0, PIECE)[None, :]
    return start + column, 2 * start + column, 2 * start + inner + column, (row < corner.rows) & (column < inner)


@triton.jit
def store_activations(
    sums: tl.tensor, corner: Corner, outs: tl.tuple, extras: tl.tuple, BLOCKING: tl.constexpr
) -> None:
    """The sums are the gate and up projections, side by side. They are stored too if there is a place for them."""
    projections, activations, up_comes_first = extras
    left, right = halves(in_warp_order(sums))
    lefts, rights = column_pieces(left, BLOCKING.piece), column_pieces(right, BLOCKING.piece)
    for at in tl.static_range(len(lefts)):
        activation_at, gate_at, up_at, inside = _piece(corner, at, BLOCKING)
        gate, up = tl.where(up_comes_first, rights[at], lefts[at]), tl.where(up_comes_first, lefts[at], rights[at])
        if projections is not None:
            tl.store(projections + gate_at, gate, inside)
            tl.store(projections + up_at, up, inside)
        tl.store(activations + activation_at, activate(gate, up), inside)


@triton.jit
def prefetch_projections(corner: Corner, extras: tl.tuple, BLOCKING: tl.constexpr) -> None:
    """Asks for what `store_gradients` will read. All programs finish a tile at once, and would queue for memory."""
    ROWS: tl.constexpr = BLOCKING.rows
    LINES: tl.constexpr = BLOCKING.columns // _LINE  # of each projection in a row
    line = tl.arange(0, ROWS * 2 * LINES)
    row = tl.minimum(corner.row + line // (2 * LINES), corner.rows - 1).to(tl.int64)
    column = tl.minimum(corner.column + line % LINES * _LINE, corner.columns - 1)
    prefetch(extras[0] + (2 * row + line // LINES % 2) * corner.columns + column)


@triton.jit
def store_gradients(sums: tl.tensor, corner: Corner, outs: tl.tuple, extras: tl.tuple, BLOCKING: tl.constexpr) -> None:
    """The sums are the activations' gradient. The gate and up projections give way to their own."""
    projections, activations = extras
    pieces = column_pieces(in_warp_order(sums), BLOCKING.piece)
    loaded: tl.tuple = ()
    for at in tl.static_range(-_PIECES_AHEAD, len(pieces)):
        if at + _PIECES_AHEAD < len(pieces):
            ahead = _piece(corner, at + _PIECES_AHEAD, BLOCKING)
            loaded += ((tl.load(projections + ahead[1], ahead[3]), tl.load(projections + ahead[2], ahead[3])),)
        if at >= 0:
            activation_at, gate_at, up_at, inside = _piece(corner, at, BLOCKING)
            gate, up = loaded[at]
            activation, d_gate, d_up = differentiate(gate.to(tl.float32), up.to(tl.float32), pieces[at])
            tl.store(projections + gate_at, d_gate, inside)
            tl.store(projections + up_at, d_up, inside)
            if activations is not None:
                tl.store(activations + activation_at, activation, inside)
