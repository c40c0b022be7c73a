"""A weight's gradient: for each expert, the sum over its pairs of one outer product.

One factor is a sorted row (d_gate and d_up, or the weighted activation), and the other is the pair's token (x, or
d_out), gathered as it is loaded. One program makes the whole sum of its tile, so there are no atomics and the order is
fixed. An expert with no pairs gets zeros.

A tile's rows lie along the hidden size, and its columns are those of the sorted factor.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._blocks import Matrix, add_product, load_rows
from fkverify.kernels._math import in_vectors
from fkverify.kernels.moe._routing import BAND
from fkverify.kernels.moe._tiles import Tile

_ROOM = 64  # rows: the greatest depth of a tile that uses TMA
# A persistent program takes up to this many tiles, as long as that leaves each multiprocessor this many programs.
_MOST_TILES, _FEWEST_PROGRAMS = 4, 8


def new_sorted(like: Tensor, rows: int, columns: int) -> Tensor:
    """An empty matrix that can be the sorted factor: it has the room before it that `_windows` needs."""
    return like.new_empty((_ROOM + rows, columns))[_ROOM:]


def _windows(by_row: Tensor, tile: Tile) -> TensorDescriptor:
    """TMA fills with zeros only past a tensor's edge, and an expert's rows end in the middle of one. So `by_row` is
    described as overlapping windows of `tile.depth` rows, of which window n ends just before row n. A block that starts
    `count` rows before a window's end has those rows, and then zeros."""
    (rows, columns), depth = by_row.shape, tile.depth
    with_room = by_row.as_strided((depth + rows, columns), (columns, 1), by_row.storage_offset() - depth * columns)
    return TensorDescriptor(with_room, [rows + 1, depth, columns], [columns, columns, 1], [1, depth, tile.columns])


@triton.jit
def _tokens_of(tokens: tl.tensor, rows: tl.tensor, end: tl.tensor) -> tl.tensor:
    return rows if tokens is None else tl.load(tokens + rows, rows < end, other=0)


@triton.jit
def _locate(tile: tl.tensor, down: tl.tensor, across: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """A tile's place. Tiles go down a band and then across it, so that neighbours find each other's loads in L2."""
    band_start, in_band = tile // across // BAND * BAND, tile % (BAND * across)
    height = tl.minimum(down - band_start, BAND)
    return (band_start + in_band % height) * TILE.rows, in_band // height * TILE.columns


@triton.jit(do_not_specialize=["token_stride", "pairs", "hidden", "columns", "programs"])
def weight_gradient_kernel(
    by_token: tl.tensor,
    token_stride: tl.tensor,
    by_row: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    pairs: tl.tensor,
    hidden: tl.tensor,
    columns: tl.tensor,
    programs: tl.tensor,
    TILE: tl.constexpr,
    HIDDEN_FIRST: tl.constexpr,
) -> None:
    """Each expert's weight gradient.

    Each expert has `programs`, which take its tiles in turn. With no `ends` there is one expert, and row n is token n.
    With TMA, `by_row` is its `_windows`, and `out` a descriptor too.
    """
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    hidden, columns = in_vectors(hidden, True), in_vectors(columns, True)
    down, across = tl.cdiv(hidden, ROWS), tl.cdiv(columns, COLUMNS)
    expert, first_tile = tl.program_id(0) // programs, tl.program_id(0) % programs
    if ends is None:
        start, end = 0, pairs
    else:
        start, end = tl.load(ends + expert), tl.load(ends + expert + 1)

    token = _tokens_of(tokens, start + tl.arange(0, TILE.depth), end)
    # All of these tiles have sums of one length, without which Triton would not flatten the loops.
    for tile in tl.range(first_tile, down * across, programs, flatten=TILE.persistent):
        first_hidden, first_column = _locate(tile, down, across, TILE)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for first_row in range(start, end, TILE.depth):
            rows = first_row + tl.arange(0, TILE.depth)
            # A step ahead. Triton would give half of its stages to a load on which another load's address depends.
            next_row = tl.where(first_row + TILE.depth < end, first_row + TILE.depth, start)
            next_token = _tokens_of(tokens, next_row + tl.arange(0, TILE.depth), end)
            gathered = load_rows(Matrix(by_token, token_stride, 1, hidden), token, rows < end, first_hidden, ROWS, True)
            if TILE.tma:
                count = tl.minimum(end - first_row, TILE.depth)
                block = by_row.load([first_row + count, TILE.depth - count, first_column]).reshape(TILE.depth, COLUMNS)
            else:
                block = load_rows(Matrix(by_row, columns, 1, columns), rows, rows < end, first_column, COLUMNS, True)
            total = add_product(total, gathered.T, block)
            token = next_token

        if TILE.tma and HIDDEN_FIRST:
            out.store([expert, first_hidden, first_column], total.to(out.dtype).reshape(1, ROWS, COLUMNS))
        elif TILE.tma:
            out.store([expert, first_column, first_hidden], total.to(out.dtype).T.reshape(1, COLUMNS, ROWS))
        else:
            along_hidden = first_hidden.to(tl.int64) + tl.arange(0, ROWS)[:, None]
            column = first_column.to(tl.int64) + tl.arange(0, COLUMNS)[None, :]
            at = along_hidden * columns + column if HIDDEN_FIRST else column * hidden + along_hidden
            inside = (along_hidden < hidden) & (column < columns)
            tl.store(out + expert.to(tl.int64) * hidden * columns + at, total, inside)


def launch(
    by_token: Tensor, by_row: Tensor, tokens: Tensor | None, ends: Tensor | None, tile: Tile, *, hidden_first: bool
) -> Tensor:
    """[experts, hidden, columns of `by_row`], or without `hidden_first` each expert's transpose."""
    hidden, (pairs, columns) = by_token.shape[1], by_row.shape
    experts = 1 if ends is None else ends.shape[0] - 1
    out = by_token.new_empty((experts, hidden, columns) if hidden_first else (experts, columns, hidden))
    block = [1, tile.rows, tile.columns] if hidden_first else [1, tile.columns, tile.rows]
    source, sink = (_windows(by_row, tile), TensorDescriptor.from_tensor(out, block)) if tile.tma else (by_row, out)

    tiles = _host.ceil_div(hidden, tile.rows) * _host.ceil_div(columns, tile.columns)
    affordable = experts * tiles // (_FEWEST_PROGRAMS * _host.multiprocessors(out))
    programs = _host.ceil_div(tiles, max(1, min(_MOST_TILES, affordable))) if tile.persistent else tiles
    tensors = by_token, by_token.stride(0), source, tokens, ends, sink
    arguments = *tensors, pairs, hidden, columns, programs, _host.constant(tile), hidden_first
    grid = (experts * programs,)
    _host.launch(weight_gradient_kernel, grid, out, arguments, num_warps=tile.warps, num_stages=tile.stages)
    return out
