"""The router's logits in Triton: a GEMV for a few tokens, and the twin of the tensor-core kernel in `_cute`."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fkverify.kernels import _host
from fkverify.kernels._math import in_vectors
from fkverify.kernels.router._dispatch import K_TILE, MOST_PARTS, RouterTiling
from fkverify.kernels.router._split import SECOND_SCALE, THIRD_SCALE, row_of

# Triton would compile again for each of these that is 1, or a multiple of 16. ALIGNED says all that matters.
_UNSPECIALISED = ["token_stride", "step", "expert_stride", "weight_step", "tokens", "experts", "size"]
_NEIGHBOURS = tl.constexpr(8)  # elements of a block that one thread holds, and so can add with no exchange
_LONGEST_UNROLLED = 8192  # hidden size whose loads all fit in a program's registers
_GEMV_REGISTERS = 200  # left to itself, ptxas saves registers by making some loads wait for others
_ADDED_AT_ONCE = 512  # logits of one program of `add_parts_kernel`: 16 bytes for each of its 128 threads


class _StridedMatrix(NamedTuple):
    start: tl.tensor
    row_stride: tl.tensor
    step: tl.tensor  # from one column to the next
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def _load_rows(
    matrix: _StridedMatrix, first_row: tl.tensor, k: tl.tensor, COUNT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """Loads rows in fp32. Rows past the last repeat it."""
    loaded: tl.tuple = ()
    for row in tl.static_range(COUNT):
        row_start = matrix.start + tl.minimum(first_row + row, matrix.rows - 1) * in_vectors(matrix.row_stride, ALIGNED)
        pointers = row_start + (k if ALIGNED else k.to(tl.int64) * matrix.step)
        stored = tl.load(pointers, k < in_vectors(matrix.columns, ALIGNED), other=0.0)
        loaded += (stored.to(tl.float32),)
    return loaded


@triton.jit
def _side_by_side(tensors: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, STEP: tl.constexpr = 1) -> tl.tensor:
    """Joins them in their order, so that one reduction with one barrier serves all."""
    if COUNT == 1:
        joined = tensors[FIRST]
    else:
        even = _side_by_side(tensors, FIRST, COUNT // 2, 2 * STEP)
        joined = tl.join(even, _side_by_side(tensors, FIRST + STEP, COUNT // 2, 2 * STEP))
    return joined


@triton.jit(do_not_specialize=_UNSPECIALISED)
def gemv_kernel(
    hidden: tl.tensor,
    token_stride: tl.tensor,
    step: tl.tensor,
    weight: tl.tensor,
    expert_stride: tl.tensor,
    weight_step: tl.tensor,
    logits: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    size: tl.tensor,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    LOADS: tl.constexpr,
    ALIGNED: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """Short chains of fused multiply-adds, and a tree over them. The kernel's time is the latency of its loads, so
    LOADS blocks of each row are asked for at once.

    With EARLY its launch overlaps the end of the kernel before (programmatic dependent launch), which saves 0.5 us.
    """
    first_token, first_expert = tl.program_id(1).to(tl.int64) * TOKENS, tl.program_id(0).to(tl.int64) * EXPERTS
    # One tensor for each row and logit: tensors of one shape share a layout, so no value has to change threads.
    totals: tl.tuple = ()
    for _ in tl.static_range(TOKENS * EXPERTS):
        totals += (tl.zeros((BLOCK // _NEIGHBOURS,), tl.float32),)
    if EARLY:
        gdc_wait()
    for first in range(0, size, LOADS * BLOCK):
        weight_blocks: tl.tuple = ()  # by load, and then by expert
        token_blocks: tl.tuple = ()  # by load, and then by token
        for load in tl.static_range(LOADS):
            k = first + load * BLOCK + tl.arange(0, BLOCK)
            weight_blocks += (
                _load_rows(
                    _StridedMatrix(weight, expert_stride, weight_step, experts, size), first_expert, k, EXPERTS, ALIGNED
                ),
            )
            token_blocks += (
                _load_rows(_StridedMatrix(hidden, token_stride, step, tokens, size), first_token, k, TOKENS, ALIGNED),
            )
        added: tl.tuple = ()
        for at in tl.static_range(TOKENS * EXPERTS):  # the logit of token at // EXPERTS and expert at % EXPERTS
            chain = token_blocks[0][at // EXPERTS] * weight_blocks[0][at % EXPERTS]
            for load in tl.static_range(1, LOADS):
                chain = tl.fma(token_blocks[load][at // EXPERTS], weight_blocks[load][at % EXPERTS], chain)
            added += (totals[at] + tl.sum(chain.reshape(BLOCK // _NEIGHBOURS, _NEIGHBOURS), 1),)
        totals = added
    if EARLY:
        gdc_launch_dependents()
    sums = tl.sum(_side_by_side(totals, 0, TOKENS * EXPERTS).reshape(BLOCK // _NEIGHBOURS, TOKENS * EXPERTS), 0)
    logit = tl.arange(0, TOKENS * EXPERTS)
    token, expert = first_token + logit // EXPERTS, first_expert + logit % EXPERTS
    tl.store(logits + token * experts + expert, sums, (token < tokens) & (expert < experts))


class _GemvTile(NamedTuple):
    tokens: int
    experts: int
    block: int
    loads: int
    warps: int


# By the most tokens. Measured on an H100 at 128 x 6144.
_GEMV_TILES = {
    1: _GemvTile(tokens=1, experts=1, block=2048, loads=3, warps=8),
    4: _GemvTile(tokens=2, experts=1, block=1024, loads=6, warps=4),
    8: _GemvTile(tokens=4, experts=2, block=2048, loads=3, warps=8),
    16: _GemvTile(tokens=8, experts=2, block=2048, loads=3, warps=8),
}
_UNALIGNED_GEMV_TILE = _GemvTile(tokens=4, experts=1, block=1024, loads=1, warps=8)


def gemv(hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    tokens, (experts, size) = hidden.shape[0], weight.shape
    aligned, architecture = _host.is_aligned(hidden, weight), _host.architecture(hidden)
    tile = next(tile for most, tile in _GEMV_TILES.items() if tokens <= most) if aligned else _UNALIGNED_GEMV_TILE
    loads = tile.loads
    if aligned and size % tile.block == 0 and size <= _LONGEST_UNROLLED:  # a model's width: no loop and no masks
        size, loads = tl.constexpr(size), size // tile.block
    early = architecture.startswith("sm_") and int(architecture[3:]) >= 90
    options = {"launch_pdl": True, "maxnreg": _GEMV_REGISTERS} if early else {}
    tensors = hidden, *hidden.stride(), weight, *weight.stride(), logits
    arguments = *tensors, tokens, experts, size, tile.tokens, tile.experts, tile.block, loads, aligned, early
    grid = _host.ceil_div(experts, tile.experts), _host.ceil_div(tokens, tile.tokens)
    _host.launch(gemv_kernel, grid, hidden, arguments, num_warps=tile.warps, num_stages=1, **options)


@triton.jit(do_not_specialize=_UNSPECIALISED)
def gemm_kernel(
    hidden: tl.tensor,
    token_stride: tl.tensor,
    step: tl.tensor,
    split: tl.tensor,
    sums: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    size: tl.tensor,
    part_size: tl.tensor,
    TERMS: tl.constexpr,
    TOKENS: tl.constexpr,
    EXPERTS: tl.constexpr,
    BLOCK: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Every product is exact, but a tensor core truncates its sum. So the first term's sum leaves it after each
    block, for a rounded one. The truncation of the others is 2**8 times smaller, and they stay."""
    across = tl.cdiv(experts, EXPERTS)
    token = (tl.program_id(0) // across).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[:, None]
    expert = (tl.program_id(0) % across).to(tl.int64) * EXPERTS + tl.arange(0, EXPERTS)[None, :]
    start, size = tl.program_id(1) * part_size, in_vectors(size, ALIGNED)
    total = tl.zeros((TOKENS, EXPERTS), tl.float32)
    second, third = total, total  # the sums of the later terms, each still times its scale
    for first in range(start, tl.minimum(start + part_size, size), BLOCK):
        k = first + tl.arange(0, BLOCK)
        x_pointers = (
            hidden + token * in_vectors(token_stride, ALIGNED) + (k if ALIGNED else k.to(tl.int64) * step)[None, :]
        )
        stored = tl.load(x_pointers, (token < tokens) & (k[None, :] < size), other=0.0)
        split_columns, inside = split + k[:, None], (expert < experts) & (k[:, None] < size)
        first_term = tl.load(split_columns + row_of(expert, 0, TERMS) * size, inside, other=0.0)
        second_term = tl.load(split_columns + row_of(expert, 1, TERMS) * size, inside, other=0.0)
        x = stored.to(tl.bfloat16)
        total = tl.fma(tl.dot(x, first_term), 1.0, total)  # Triton would fold a plain sum back into the accumulator
        second = tl.dot(x, second_term, second)
        if TERMS == 3:
            third = tl.dot(x, tl.load(split_columns + row_of(expert, 2, TERMS) * size, inside, other=0.0), third)
        if stored.dtype == tl.float16:  # its 11 bits are two bf16 terms too
            x_rest = stored.to(tl.float32) - x.to(tl.float32)
            second = tl.dot((x_rest * SECOND_SCALE).to(tl.bfloat16), first_term, second)
            third = tl.dot((x_rest * THIRD_SCALE).to(tl.bfloat16), second_term, third)
    # Beside an infinity the later terms hold 0 * inf.
    rest = tl.where(tl.abs(total) < float("inf"), tl.fma(third, 1 / THIRD_SCALE, second), 0.0)
    at = sums + (tl.program_id(1) * tokens.to(tl.int64) + token) * experts + expert
    tl.store(at, tl.fma(rest, 1 / SECOND_SCALE, total), (token < tokens) & (expert < experts))


def gemm(hidden: Tensor, split: Tensor, sums: Tensor, terms: int, tiling: RouterTiling) -> None:
    (parts, tokens, experts), size = sums.shape, hidden.shape[1]
    grid = _host.ceil_div(tokens, tiling.tokens) * _host.ceil_div(experts, tiling.experts), parts
    sizes = tokens, experts, size, _host.ceil_div(size, parts * K_TILE) * K_TILE
    shape = terms, tiling.tokens, tiling.experts, K_TILE, _host.is_aligned(hidden)
    arguments = hidden, *hidden.stride(), split, sums, *sizes, *shape
    stages = 4 if _host.architecture(hidden) in ("sm_80", "sm_90") else 2  # as shared memory allows
    warps = tiling.tokens // 16  # a warp's instruction takes 16 rows
    _host.launch(gemm_kernel, grid, hidden, arguments, num_warps=warps, num_stages=stages)


@triton.jit(do_not_specialize=["parts"])
def add_parts_kernel(
    sums: tl.tensor, logits: tl.tensor, count: tl.tensor, parts: tl.tensor, MOST: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(sums + at, at < count)
    for part in tl.static_range(1, MOST):
        total += tl.load(sums + part * tl.cast(count, tl.int64) + at, (at < count) & (part < parts), other=0.0)
    tl.store(logits + at, total, at < count)


def add_parts(sums: Tensor, logits: Tensor) -> None:
    """Adds the partial sums in a fixed order, unlike atomics."""
    arguments = sums, logits, logits.numel(), len(sums), max(MOST_PARTS, len(sums)), _ADDED_AT_ONCE
    _host.launch(add_parts_kernel, (_host.ceil_div(logits.numel(), _ADDED_AT_ONCE),), sums, arguments)
