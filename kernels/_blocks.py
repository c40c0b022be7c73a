"""Blocks of a matrix, as the products load them and take them apart."""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._math import in_vectors

GROUP = tl.constexpr(16)  # columns that `in_register_order` shuffles among themselves


class Matrix(NamedTuple):
    start: tl.tensor  # the address of its first element
    row_stride: tl.tensor
    column_stride: tl.tensor
    columns: tl.tensor


@triton.jit
def load_rows(
    matrix: Matrix,
    rows: tl.tensor,
    exists: tl.tensor,
    first_column: tl.tensor,
    WIDTH: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """WIDTH columns of any `rows`. Columns past the last are zero, and so are rows for which `exists` is false."""
    columns = first_column + tl.arange(0, WIDTH)[None, :]
    row_starts = matrix.start + rows[:, None].to(tl.int64) * in_vectors(matrix.row_stride, ALIGNED)
    inside = columns < in_vectors(matrix.columns, ALIGNED)
    if exists is not None:
        inside = inside & exists[:, None]
    offsets = columns if ALIGNED else columns.to(tl.int64) * matrix.column_stride
    return tl.load(row_starts + offsets, inside, other=0.0)


@triton.jit
def add_product(sums: tl.tensor, left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if left.dtype == tl.float32:
        # A step has a sum of its own. In one chain the roundings of equal terms, as of repeated tokens, all go one way.
        # Triton would fold a plain addition back into the chain.
        sums = tl.fma(tl.dot(left, right, input_precision="ieee"), 1.0, sums)
    else:
        sums = tl.dot(left, right, sums)
    return sums


@triton.jit
def halves(block: tl.tensor) -> tl.tuple:
    """The left and the right half. Both stay in the registers that held them."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def column_pieces(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`block` from left to right, in pieces of WIDTH columns: what follows a product needs registers of its own."""
    pieces: tl.tuple = (block,)
    for _ in tl.static_range(4):  # a block has at most 256 columns, and a piece at least 16
        if pieces[0].shape[1] > WIDTH:
            narrower = pieces[:0]
            for piece in tl.static_range(len(pieces)):
                narrower += halves(pieces[piece])
            pieces = narrower
    return pieces


# Hopper's tensor cores leave a sum spread over threads in one way, and Triton's stores want it in another. Moving it
# goes through shared memory while the tensor cores stand idle. The two reorderings below make both ways the same, so
# that nothing moves. They only rename registers, and on other hardware they are as right, if of no use.


@triton.jit
def in_warp_order(block: tl.tensor) -> tl.tensor:
    """A warp holds 16 neighbouring rows, and stores 8 of each half of the block. `rows_in_warp_order` names them."""
    ROWS: tl.constexpr = block.shape[0]
    return block.reshape(ROWS // 16, 2, 8, block.shape[1]).permute(1, 0, 2, 3).reshape(block.shape)


@triton.jit
def rows_in_warp_order(ROWS: tl.constexpr) -> tl.tensor:
    half, in_half = tl.arange(0, ROWS) // (ROWS // 2), tl.arange(0, ROWS) % (ROWS // 2)
    return in_half // 8 * 16 + half * 8 + in_half % 8


@triton.jit
def in_register_order(block: tl.tensor) -> tl.tensor:
    """Reorders a block's columns.

    Of a GROUP, thread t holds the columns 2t, 2t + 1, 2t + 8 and 2t + 9. They become neighbours, for one store.
    """
    return block.reshape(block.shape[0], block.shape[1] // GROUP, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(block.shape)


@triton.jit
def from_register_order(row: tl.tensor) -> tl.tensor:
    return row.reshape(row.shape[0] // GROUP, 4, 2, 2).permute(0, 2, 1, 3).reshape(row.shape)
