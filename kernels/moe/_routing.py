"""Into expert order, and back. A pair is one token with one of its experts, numbered token * top_k + k."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host

BAND = tl.constexpr(16)  # tiles of rows that take their turns on a weight tile while it is in the L2 cache
FIELDS = tl.constexpr(4)  # of a tile: its expert, and its band's first tile, first row and number of rows


class Routing(NamedTuple):
    order: Tensor  # the pairs, sorted by expert
    tiles: Tensor  # [as many as there can be, FIELDS]; those that are not needed have no rows
    top_k: int


@triton.jit(do_not_specialize=["pairs", "experts"], debug=True)
def sort_kernel(
    index: tl.tensor, order: tl.tensor, counts: tl.tensor, pairs: tl.tensor, experts: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """A stable counting sort. Each expert's program reads all the indices, and so needs no atomics and no other."""
    expert = tl.program_id(0)
    earlier, wild = tl.zeros((BLOCK,), tl.int32), tl.zeros((BLOCK,), tl.int1)
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        chosen = tl.load(index + pair, pair < pairs, other=experts - 1)
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
        wild |= (chosen < 0) | (chosen >= experts)
    tl.device_assert(~wild, "moe: an index in top_k_index is out of range")
    start, count = tl.sum(earlier), 0
    for first in range(0, pairs, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = (tl.load(index + pair, pair < pairs, other=-1) == expert).to(tl.int32)
        tl.store(order + start + count + tl.cumsum(mine, 0) - 1, pair, mine != 0)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["experts", "rows"])
def tiles_kernel(counts: tl.tensor, tiles: tl.tensor, experts: tl.tensor, rows: tl.tensor, BLOCK: tl.constexpr) -> None:
    """One program a tile, so that the products' many programs each find theirs with one load."""
    tile, expert, first_tile, first_row, tiles_before = tl.program_id(0), 0, 0, 0, 0
    for first in range(0, experts, BLOCK):
        exists = first + tl.arange(0, BLOCK) < experts
        count = tl.load(counts + first + tl.arange(0, BLOCK), exists, other=0)
        needed = tl.cdiv(count, rows)
        past = exists & (tiles_before + tl.cumsum(needed, 0) <= tile)
        expert += tl.sum(past.to(tl.int32))
        first_tile += tl.sum(tl.where(past, needed, 0))
        first_row += tl.sum(tl.where(past, count, 0))
        tiles_before += tl.sum(needed)
    skipped = (tile - first_tile) // BAND * BAND
    left = tl.load(counts + expert, expert < experts, other=0) - skipped * rows
    record = expert, first_tile + skipped, first_row + skipped * rows, tl.minimum(left, BAND * rows)
    for field in tl.static_range(FIELDS):
        tl.store(tiles + tile.to(tl.int64) * FIELDS + field, record[field])


def sort(index: Tensor, experts: int, rows: int) -> Routing:
    """`rows` is the height of a tile."""
    pairs = index.numel()
    count = min(pairs, (pairs + min(experts, pairs) * (rows - 1)) // rows)
    order, counts, tiles = (
        index.new_empty(size, dtype=torch.int32) for size in (pairs, experts, (count, FIELDS.value))
    )
    block = 512 if pairs <= 1024 else 4096
    arguments = index.contiguous(), order, counts, pairs, experts, block
    _host.launch(sort_kernel, (experts,), index, arguments, num_warps=8, sanitize_overflow=False)
    _host.launch(tiles_kernel, (count,), index, (counts, tiles, experts, rows, 256), num_warps=1)
    return Routing(order, tiles, index.shape[-1])


@triton.jit(do_not_specialize=["token_stride", "step", "top_k"], do_not_specialize_on_alignment=["weights"])
def combine_kernel(
    outputs: tl.tensor,
    weights: tl.tensor,
    token_stride: tl.tensor,
    step: tl.tensor,
    out: tl.tensor,
    top_k: tl.tensor,
    size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(size, BLOCK)
    token, column = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in range(top_k):
        weight = tl.load(weights + token * token_stride + k * step.to(tl.int64)).to(tl.float32)
        total = tl.fma(tl.load(outputs + (token * top_k + k) * size + column, column < size), weight, total)
    tl.store(out + token * size + column, total, column < size)


def combine(outputs: Tensor, weights: Tensor, out: Tensor) -> None:
    (tokens, top_k), size, block = weights.shape, outputs.shape[1], 1024
    arguments = outputs, weights, *weights.stride(), out, top_k, size, block
    _host.launch(combine_kernel, (tokens * _host.ceil_div(size, block),), out, arguments)
