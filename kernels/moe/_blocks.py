"""Blocks of a matrix, as the grouped products load them and take them apart."""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._math import in_vectors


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
def halves(block: tl.tensor) -> tl.tuple:
    """The left and the right half. Both stay in the registers that held them."""
    return block.reshape(block.shape[0], 2, block.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def column_pieces(block: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """`block` from left to right, in pieces of WIDTH columns: what follows a product needs registers of its own."""
    pieces: tl.tuple = (block,)
    for _ in tl.static_range(3):  # a block has at most 256 columns, and a piece at least 32
        if pieces[0].shape[1] > WIDTH:
            narrower = pieces[:0]
            for piece in tl.static_range(len(pieces)):
                narrower += halves(pieces[piece])
            pieces = narrower
    return pieces
