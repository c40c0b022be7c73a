"""Rotary position embedding in Triton. A head is two halves, x1 and x2, and so are the tables of cos and sin:

    out1 = x1 * cos1 - x2 * sin1        d_x1 = d_out1 * cos1 + d_out2 * sin2
    out2 = x2 * cos2 + x1 * sin2        d_x2 = d_out2 * cos2 - d_out1 * sin1

The product of two 16-bit numbers is exact in fp32. So each result is rounded once to fp32 and once by its store,
however much its two terms cancel. With an fp32 factor, what one product loses is added back (Kahan), which is good to
1.5 ULP.

A head may first be normalised, as `norm._triton` does it. It then reaches the rotation in fp32, and the backward pass
hands the norm its upstream gradient in fp32.

A tile has consecutive heads of consecutive tokens, which is how attention's projections lie in memory. So it also has
few tokens, whose tables stay in the L1 cache.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._math import in_vectors, negated
from fkverify.kernels.norm._triton import add_pairs, inverse_rms


class Tiles(NamedTuple):
    """A program's part of q or of k."""

    heads: int
    columns: int  # of each half
    aligned: bool  # whether a half is a multiple of 8, where Triton would notice only multiples of 16
    is_huge: bool  # whether the heads are too many to be divided in 32 bits


class _HeadPlace(NamedTuple):
    """Where each element of a tile's first half is."""

    batch: tl.tensor
    token: tl.tensor
    head: tl.tensor
    column: tl.tensor
    half: tl.tensor
    inside: tl.tensor


@triton.jit
def _tiles(sizes: tl.tuple, heads: tl.tensor, TILES: tl.constexpr) -> tl.tensor:
    return tl.cdiv(sizes[0].to(tl.int64) * sizes[1] * heads, TILES.heads)


@triton.jit
def _divided(index: tl.tensor, count: tl.tensor, HUGE: tl.constexpr) -> tl.tuple:
    """The quotient and the remainder, in int64. Dividing in 64 bits would make RoPE 4% slower on an H200."""
    KIND: tl.constexpr = tl.uint64 if HUGE else tl.uint32
    return (index.to(KIND) // count.to(KIND)).to(tl.int64), (index.to(KIND) % count.to(KIND)).to(tl.int64)


@triton.jit
def _place(tile: tl.tensor, sizes: tl.tuple, heads: tl.tensor, TILES: tl.constexpr) -> _HeadPlace:
    batches, tokens, half = sizes[0], sizes[1], in_vectors(sizes[2], TILES.aligned)
    index = tile.to(tl.int64) * TILES.heads + tl.arange(0, TILES.heads)[:, None]
    position, head = _divided(index, heads, TILES.is_huge)
    batch, token = _divided(position, tokens, TILES.is_huge)
    column = tl.program_id(1).to(tl.int64) * TILES.columns + tl.arange(0, TILES.columns)[None, :]
    return _HeadPlace(batch, token, head, column, half, (batch < batches) & (column < half))


@triton.jit
def _first_half(tensor: tl.tuple, place: _HeadPlace) -> tl.tensor:
    """A `tensor` is its start, and its strides along the batch, the tokens and the heads."""
    return tensor[0] + place.batch * tensor[1] + place.token * tensor[2] + place.head * tensor[3] + place.column


@triton.jit
def _load(tensor: tl.tuple, place: _HeadPlace, ONCE: tl.constexpr = False) -> tl.tuple:
    """What is read only ONCE leaves the L2 cache first. On an H200 that helps the norm's backward pass alone, by 7%."""
    POLICY: tl.constexpr = "evict_first" if ONCE else ""
    first = _first_half(tensor, place)
    x1 = tl.load(first, place.inside, other=0.0, eviction_policy=POLICY)
    x2 = tl.load(first + place.half, place.inside, other=0.0, eviction_policy=POLICY)
    return x1.to(tl.float32), x2.to(tl.float32)


@triton.jit
def _store(tensor: tl.tuple, place: _HeadPlace, halves: tl.tuple) -> None:
    tl.store(_first_half(tensor, place), halves[0], place.inside)
    tl.store(_first_half(tensor, place) + place.half, halves[1], place.inside)


@triton.jit
def _two_products(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, KAHAN: tl.constexpr) -> tl.tensor:
    """a * b + c * d."""
    second = c * d
    result = tl.fma(a, b, second)
    if KAHAN:
        result += tl.where(tl.abs(second) < float("inf"), tl.fma(c, d, negated(second)), 0.0)
    return result


@triton.jit
def _rotated(x: tl.tuple, tables: tl.tuple, place: _HeadPlace, BACKWARD: tl.constexpr, KAHAN: tl.constexpr) -> tl.tuple:
    cos, sin = _load(tables[0], place), _load(tables[1], place)
    if BACKWARD:
        from_second, from_first = sin[1], negated(sin[0])
    else:
        from_second, from_first = negated(sin[0]), sin[1]
    return _two_products(x[0], cos[0], x[1], from_second, KAHAN), _two_products(x[1], cos[1], x[0], from_first, KAHAN)


@triton.jit
def _rotate(
    x: tl.tuple,
    out: tl.tuple,
    weight: tl.tensor,
    tables: tl.tuple,
    place: _HeadPlace,
    eps: tl.tensor,
    BACKWARD: tl.constexpr,
) -> None:
    halves = _load(x, place)
    BITS: tl.constexpr = x[0].dtype.element_ty.primitive_bitwidth
    if weight is not None:
        squares = tl.sum(tl.fma(halves[0], halves[0], halves[1] * halves[1]), 1, keep_dims=True)
        r, scales = inverse_rms(squares, 2 * place.half, eps, BITS == 32), _load((weight, 0, 0, 0), place)
        halves = halves[0] * r * scales[0], halves[1] * r * scales[1]
    KAHAN: tl.constexpr = weight is None and BITS + tables[0][0].dtype.element_ty.primitive_bitwidth > 32
    _store(out, place, _rotated(halves, tables, place, BACKWARD, KAHAN))


@triton.jit
def _strided(tensors: tl.tuple, strides: tl.tuple) -> tl.tuple:
    each: tl.tuple = ()
    for at in tl.static_range(len(tensors)):
        each += ((tensors[at], strides[3 * at], strides[3 * at + 1], strides[3 * at + 2]),)
    return each


_COUNTS = ["batches", "tokens", "q_heads", "k_heads"]


@triton.jit(do_not_specialize=_COUNTS)
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    strides: tl.tuple,
    batches: tl.tensor,
    tokens: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    half: tl.tensor,
    eps: tl.tensor,
    TILES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Rotates q and k, after normalising them if there are weights. `strides` has three for each other tensor."""
    tensors, sizes, tile = _strided((q, k, cos, sin, q_out, k_out), strides), (batches, tokens, half), tl.program_id(0)
    q_tiles = _tiles(sizes, q_heads, TILES)
    if tile < q_tiles:
        _rotate(tensors[0], tensors[4], q_weight, tensors[2:4], _place(tile, sizes, q_heads, TILES), eps, BACKWARD)
    else:
        place = _place(tile - q_tiles, sizes, k_heads, TILES)
        _rotate(tensors[1], tensors[5], k_weight, tensors[2:4], place, eps, BACKWARD)


@triton.jit
def _differentiate(
    tensors: tl.tuple,
    weight: tl.tensor,
    tables: tl.tuple,
    part: tl.tensor,
    first_tile: tl.tensor,
    sizes: tl.tuple,
    heads: tl.tensor,
    eps: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """This program's tiles of q or of k, and their `part` of the weight's gradient."""
    x, d_out, d_x = tensors
    half, column = in_vectors(sizes[2], TILES.aligned), tl.arange(0, TILES.columns)[None, :]
    scales = _load((weight, 0, 0, 0), _HeadPlace(0, 0, 0, column, half, column < half))
    HEADS: tl.constexpr = TILES.heads
    COLUMNS: tl.constexpr = TILES.columns
    first_sums, second_sums = tl.zeros((HEADS, COLUMNS), tl.float32), tl.zeros((HEADS, COLUMNS), tl.float32)
    for tile in range(first_tile.to(tl.int64), _tiles(sizes, heads, TILES), tl.num_programs(0)):
        place = _place(tile, sizes, heads, TILES)
        h1, h2 = _load(x, place, True)
        upstream = _rotated(_load(d_out, place, True), tables, place, True, False)
        g1, g2 = upstream[0] * scales[0], upstream[1] * scales[1]
        terms = tl.fma(h1, h1, h2 * h2), tl.fma(g1, h1, g2 * h2)
        squares, products = tl.reduce(terms, 1, add_pairs, keep_dims=True)
        r = inverse_rms(squares, 2 * half, eps, x[0].dtype.element_ty == tl.float32)
        r = tl.where(place.batch < sizes[0], r, 0.0)  # with no eps, that of an absent head is infinite
        against, n1, n2 = products * r * tl.div_rn(-0.5, tl.cast(half, tl.float32)), h1 * r, h2 * r
        _store(d_x, place, (tl.fma(n1, against, g1) * r, tl.fma(n2, against, g2) * r))
        first_sums, second_sums = tl.fma(upstream[0], n1, first_sums), tl.fma(upstream[1], n2, second_sums)
    tl.store(part + column, tl.sum(first_sums, 0, keep_dims=True), column < half)
    tl.store(part + half + column, tl.sum(second_sums, 0, keep_dims=True), column < half)


@triton.jit(do_not_specialize=_COUNTS)
def normed_backward_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    d_q_out: tl.tensor,
    d_k_out: tl.tensor,
    d_q: tl.tensor,
    d_k: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    parts: tl.tensor,
    strides: tl.tuple,
    batches: tl.tensor,
    tokens: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    half: tl.tensor,
    eps: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """`parts` has a row for each program: its sums for the gradient of q's weight, and then of k's."""
    tensors, sizes = _strided((q, k, cos, sin, d_q_out, d_k_out, d_q, d_k), strides), (batches, tokens, half)
    program, tables = tl.program_id(0), tensors[2:4]
    part = parts + program.to(tl.int64) * 4 * half
    _differentiate((tensors[0], tensors[4], tensors[6]), q_weight, tables, part, program, sizes, q_heads, eps, TILES)
    last_first = tl.num_programs(0) - 1 - program  # so that the odd tiles of q and of k go to different programs
    of_k, part = (tensors[1], tensors[5], tensors[7]), part + 2 * tl.cast(half, tl.int64)
    _differentiate(of_k, k_weight, tables, part, last_first, sizes, k_heads, eps, TILES)
