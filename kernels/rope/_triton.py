"""Rotary position embedding in Triton. A head is two halves, x1 and x2, and so are the tables of cos and sin:

    out1 = x1 * cos1 - x2 * sin1        d_x1 = d_out1 * cos1 + d_out2 * sin2
    out2 = x2 * cos2 + x1 * sin2        d_x2 = d_out2 * cos2 - d_out1 * sin1

The product of two 16-bit numbers is exact in fp32. So each result is rounded once to fp32 and once by its store,
however much its two terms cancel. With an fp32 factor, what one product loses is added back (Kahan), which is good to
1.5 ULP.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._math import in_vectors, negated


class Tiles(NamedTuple):
    """A program's part of q or of k."""

    tokens: int
    heads: int
    columns: int  # of each half
    aligned: bool  # whether a half is a multiple of 8, where Triton would notice only multiples of 16
    backward: bool


@triton.jit
def _two_products(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """a * b + c * d."""
    second = c * d
    result = tl.fma(a, b, second)
    if not EXACT:
        result += tl.where(tl.abs(second) < float("inf"), tl.fma(c, d, negated(second)), 0.0)
    return result


@triton.jit
def _load_halves(tensor: tl.tensor, strides: tl.tuple, place: tl.tuple, half: tl.tensor, inside: tl.tensor) -> tl.tuple:
    batch, token, head, column = place
    first = tensor + batch * strides[0] + token * strides[1] + head * strides[2] + column
    return tl.load(first, inside).to(tl.float32), tl.load(first + half, inside).to(tl.float32)


@triton.jit
def _rotate(tensors: tl.tuple, strides: tl.tuple, place: tl.tuple, sizes: tl.tuple, BACKWARD: tl.constexpr) -> None:
    x, out, cos, sin = tensors
    batch, token, head, column = place
    tokens, half = sizes
    inside = (token < tokens) & (column < half)
    in_table = batch, token, head * 0, column  # of the tile's shape, so that it is loaded by the threads that use it
    x1, x2 = _load_halves(x, strides[0], place, half, inside)
    cos1, cos2 = _load_halves(cos, strides[2], in_table, half, inside)
    sin1, sin2 = _load_halves(sin, strides[3], in_table, half, inside)
    if BACKWARD:
        from_second, from_first = sin2, negated(sin1)
    else:
        from_second, from_first = negated(sin1), sin2
    EXACT: tl.constexpr = x.dtype.element_ty.primitive_bitwidth + sin.dtype.element_ty.primitive_bitwidth == 32
    first = out + batch * strides[1][0] + token * strides[1][1] + head * strides[1][2] + column
    tl.store(first, _two_products(x1, cos1, x2, from_second, EXACT), inside)
    tl.store(first + half, _two_products(x2, cos2, x1, from_first, EXACT), inside)


@triton.jit(do_not_specialize=["tokens", "q_heads", "k_heads"])
def rope_kernel(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    q_heads: tl.tensor,
    k_heads: tl.tensor,
    half: tl.tensor,
    TILES: tl.constexpr,
) -> None:
    """Rotates q and k.

    `strides` has those along the batch, the tokens and the heads, for each tensor in turn.

    Neighbouring programs take the heads of the same tokens, first those of q, and so share the tables in the cache.
    """
    q_groups, down = tl.cdiv(q_heads, TILES.heads), tl.cdiv(tokens, TILES.tokens)
    groups, half = q_groups + tl.cdiv(k_heads, TILES.heads), in_vectors(half, TILES.aligned)
    group, tile = tl.program_id(0) % groups, tl.program_id(0) // groups
    batch = (tile // down).to(tl.int64)
    token = (tile % down).to(tl.int64) * TILES.tokens + tl.arange(0, TILES.tokens)[:, None, None]
    column = tl.program_id(1).to(tl.int64) * TILES.columns + tl.arange(0, TILES.columns)[None, None, :]
    in_group = tl.arange(0, TILES.heads)[None, :, None].to(tl.int64)
    of_q, of_k, of_cos, of_sin = strides[0:3], strides[3:6], strides[6:9], strides[9:12]
    if group < q_groups:
        in_q, q_strides = (batch, token, group * TILES.heads + in_group, column), (of_q, strides[12:15], of_cos, of_sin)
        _rotate((q, q_out, cos, sin), q_strides, in_q, (tokens, half), TILES.backward)
    else:
        in_k = batch, token, (group - q_groups) * TILES.heads + in_group, column
        k_strides = of_k, strides[15:18], of_cos, of_sin
        _rotate((k, k_out, cos, sin), k_strides, in_k, (tokens, half), TILES.backward)
