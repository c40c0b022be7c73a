"""Into expert order, and back.

A pair is one token with one of its experts, numbered token * top_k + k. Between the products, the pairs are the rows
of matrices that are sorted by expert. A tile is some of one expert's rows, and a band is up to BAND of its tiles.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._blocks import GROUP, from_register_order

BAND = tl.constexpr(16)  # tiles of rows that take their turns on a weight tile while it is in the L2 cache
FIELDS = tl.constexpr(4)  # of a tile: its expert, and its band's first tile, first row and number of rows
_EXPERTS_AT_ONCE = 256  # one step of `tiles_kernel` then serves every model that we know of
_COMBINED_COLUMNS = 1024  # of one program: two 16-byte loads for each of its 128 threads


class Routing(NamedTuple):
    order: Tensor  # the pair in each sorted row
    ends: Tensor  # 0, and then the row after each expert's last
    top_k: int

    @property
    def rows_per_expert(self) -> float:
        """An expert's rows on average, if as many experts as can be are used."""
        return len(self.order) / min(len(self.ends) - 1, len(self.order))


class Groups(NamedTuple):
    """How a product's rows are dealt out to tiles of one height."""

    order: Tensor | None
    top_k: int
    tiles: Tensor | None  # a record that starts with the number of tiles that are needed, and then each one's FIELDS
    most_tiles: int  # the host does not know the routing, and so launches enough programs for any


class Place(NamedTuple):
    """One program's part of a grouped product."""

    expert: tl.tensor
    first_row: tl.tensor
    rows: tl.tensor  # from `first_row` to the band's end, which may be more than a tile has
    first_column: tl.tensor


@triton.jit(do_not_specialize=["pairs", "experts"], debug=True)  # `debug` keeps the assertion
def sort_kernel(
    index: tl.tensor, order: tl.tensor, ends: tl.tensor, pairs: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A stable counting sort. Each expert's program reads all the indices, and so needs no atomics and no other."""
    expert = tl.program_id(0)
    earlier, out_of_range = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int1)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        chosen = tl.load(index + pair, pair < pairs, other=experts - 1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        out_of_range |= (chosen < 0) | (chosen >= experts)
    tl.device_assert(~out_of_range, "moe: an index in top_k_index is out of range")
    end = tl.sum(earlier)
    if expert == 0:
        tl.store(ends, end)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(index + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + end + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        end += tl.sum(mine)
    tl.store(ends + expert + 1, end)


def sort(index: Tensor, experts: int) -> Routing:
    pairs = index.numel()
    order, ends = index.new_empty(pairs, dtype=torch.int32), index.new_empty(experts + 1, dtype=torch.int32)
    block = 512 if pairs <= 1024 else 4096  # a scan costs its whole width, however few pairs there are
    arguments = index.contiguous(), order, ends, pairs, experts, block
    _host.launch(sort_kernel, (experts,), index, arguments, num_warps=8, sanitize_overflow=False)
    return Routing(order=order, ends=ends, top_k=index.shape[-1])


@triton.jit(do_not_specialize=["experts", "height"])
def tiles_kernel(ends: tl.tensor, tiles: tl.tensor, experts: tl.tensor, height: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program a tile, so that the products' many programs each find theirs with one load."""
    tile = tl.program_id(0)
    expert, experts_first_tile, tiles_so_far = 0, 0, 0
    for first in range(0, experts, BLOCK):
        candidate = first + tl.arange(0, BLOCK)
        exists = candidate < experts
        counts = tl.load(ends + candidate + 1, exists, other=0) - tl.load(ends + candidate, exists, other=0)
        needed = tl.cdiv(counts, height)
        ends_earlier = exists & (tiles_so_far + tl.cumsum(needed, 0) <= tile)
        expert += tl.sum(ends_earlier.to(tl.int32))
        experts_first_tile += tl.sum(tl.where(ends_earlier, needed, 0))
        tiles_so_far += tl.sum(needed)
    skipped = (tile - experts_first_tile) // BAND * BAND  # tiles in this expert's earlier bands
    band_row = tl.load(ends + expert) + skipped * height
    rows_left = tl.load(ends + expert + 1, expert < experts, other=0) - band_row
    record = expert, experts_first_tile + skipped, band_row, tl.minimum(rows_left, BAND * height)
    for field in tl.static_range(FIELDS):
        tl.store(tiles + (tile.to(tl.int64) + 1) * FIELDS + field, record[field])
    if tile == 0:
        tl.store(tiles, tiles_so_far)


def group(routing: Routing, height: int) -> Groups:
    pairs, experts = len(routing.order), len(routing.ends) - 1
    most_tiles = min(pairs, (pairs + min(experts, pairs) * (height - 1)) // height)
    tiles = routing.ends.new_empty((1 + most_tiles, FIELDS.value))
    arguments = routing.ends, tiles, experts, height, _EXPERTS_AT_ONCE
    _host.launch(tiles_kernel, (most_tiles,), tiles, arguments, num_warps=1)
    return Groups(order=routing.order, top_k=routing.top_k, tiles=tiles, most_tiles=most_tiles)


@triton.jit
def tiles_needed(tiles: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """How many tiles of rows there are. With no `tiles` there is one expert, and it has all the `rows`."""
    return tl.cdiv(rows, ROWS) if tiles is None else tl.load(tiles)


@triton.jit
def locate(
    job: tl.tensor, tiles: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> Place:
    """Jobs go down a band, and then across it."""
    across = tl.cdiv(columns, COLUMNS)
    tile = (job // across).to(tl.int64)
    if tiles is None:
        expert, band_tile = tl.zeros((), tl.int32), tile // BAND * BAND
        band_row = band_tile * ROWS
        band_rows = tl.minimum(rows - band_row, BAND * ROWS).to(tl.int32)
    else:
        record = tiles + (1 + tile) * FIELDS
        expert, band_tile, band_row, band_rows = [tl.load(record + field) for field in (0, 1, 2, 3)]
    in_band, down = job - (band_tile.to(tl.int64) * across).to(tl.int32), tl.cdiv(band_rows, ROWS)
    skipped, first_column = (in_band % down).to(tl.int64) * ROWS, (in_band // down).to(tl.int64) * COLUMNS
    return Place(expert, band_row + skipped, (band_rows - skipped).to(tl.int32), first_column.to(tl.int32))


@triton.jit(do_not_specialize=["token_stride", "k_stride", "top_k"], do_not_specialize_on_alignment=["weights"])
def combine_kernel(
    by_pair: tl.tensor,
    weights: tl.tensor,
    token_stride: tl.tensor,
    k_stride: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    across, width = tl.cdiv(columns, BLOCK), tl.cdiv(columns, GROUP) * GROUP
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in range(top_k):
        term = tl.load(by_pair + (token * top_k + k) * width + column, column < width)
        if weights is None:
            total += term
        else:
            weight = tl.load(weights + token * token_stride + k * k_stride.to(tl.int64)).to(tl.float32)
            total = tl.fma(term, weight, total)
    tl.store(out + token * out_stride + column, from_register_order(total), column < columns)


def new_by_pair(pairs: int, out: Tensor) -> Tensor:
    return out.new_empty((pairs, _host.round_up(out.shape[1], GROUP.value)), dtype=torch.float32)


def combine(by_pair: Tensor, weights: Tensor | None, out: Tensor) -> None:
    """Adds each token's rows of `by_pair` in the order of k, times their `weights` if there are any."""
    tokens, columns = out.shape
    weight_strides = (0, 0) if weights is None else weights.stride()
    arguments = by_pair, weights, *weight_strides, out, out.stride(0), len(by_pair) // tokens, columns
    grid = (tokens * _host.ceil_div(columns, _COMBINED_COLUMNS),)
    _host.launch(combine_kernel, grid, out, (*arguments, _COMBINED_COLUMNS))
