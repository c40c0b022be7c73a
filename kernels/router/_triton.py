"""The router's logits in Triton: a GEMV for a few tokens, and the twin of the tensor-core kernel in `_cute`."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fkverify.kernels import _host
from fkverify.kernels._math import in_vectors
from fkverify.kernels.router._dispatch import K_TILE, Tiling
from fkverify.kernels.router._split import SECOND_SCALE, THIRD_SCALE, row_of

_UNSPECIALISED = ["token_stride", "step", "expert_stride", "weight_step", "tokens", "experts", "size"]


@triton.jit
def _load_rows(
    matrix: tl.tuple, first: tl.tensor, k: tl.tensor, COUNT: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tuple:
    """In fp32. Rows past the last repeat it."""
    start, stride, step, rows, size = matrix
    loaded: tl.tuple = ()
    for row in tl.static_range(COUNT):
        at = start + tl.minimum(first + row, rows - 1) * in_vectors(stride, ALIGNED)
        stored = tl.load(at + (k if ALIGNED else k.to(tl.int64) * step), k < in_vectors(size, ALIGNED), other=0.0)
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
        totals += (tl.zeros((BLOCK // 8,), tl.float32),)
    if EARLY:
        gdc_wait()
    for first in range(0, size, LOADS * BLOCK):
        ws: tl.tuple = ()
        xs: tl.tuple = ()
        for load in tl.static_range(LOADS):
            k = first + load * BLOCK + tl.arange(0, BLOCK)
            ws += (_load_rows((weight, expert_stride, weight_step, experts, size), first_expert, k, EXPERTS, ALIGNED),)
            xs += (_load_rows((hidden, token_stride, step, tokens, size), first_token, k, TOKENS, ALIGNED),)
        added: tl.tuple = ()
        for at in tl.static_range(TOKENS * EXPERTS):
            chain = xs[0][at // EXPERTS] * ws[0][at % EXPERTS]
            for load in tl.static_range(1, LOADS):
                chain = tl.fma(xs[load][at // EXPERTS], ws[load][at % EXPERTS], chain)
            added += (totals[at] + tl.sum(chain.reshape(BLOCK // 8, 8), 1),)
        totals = added
    if EARLY:
        gdc_launch_dependents()
    sums = tl.sum(_side_by_side(totals, 0, TOKENS * EXPERTS).reshape(BLOCK // 8, TOKENS * EXPERTS), 0)
    logit = tl.arange(0, TOKENS * EXPERTS)
    token, expert = first_token + logit // EXPERTS, first_expert + logit % EXPERTS
    tl.store(logits + token * experts + expert, sums, (token < tokens) & (expert < experts))


# By the most tokens: a program's tokens and experts, BLOCK, LOADS and warps. Measured on an H100 at 128 x 6144.
_GEMV_TILES = {1: (1, 1, 2048, 3, 8), 4: (2, 1, 1024, 6, 4), 8: (4, 2, 2048, 3, 8), 16: (8, 2, 2048, 3, 8)}


def gemv(hidden: Tensor, weight: Tensor, logits: Tensor) -> None:
    tokens, (experts, size) = hidden.shape[0], weight.shape
    aligned, architecture = _host.is_aligned(hidden, weight), _host.architecture(hidden)
    tile = next(tile for most, tile in _GEMV_TILES.items() if tokens <= most) if aligned else (4, 1, 1024, 1, 8)
    rows, columns, block, loads, warps = tile
    if aligned and size % block == 0 and size <= 8192:  # a model's width: no loop and no masks
        size, loads = tl.constexpr(size), size // block
    early = architecture.startswith("sm_") and int(architecture[3:]) >= 90
    # Left to itself, ptxas saves registers by making some loads wait for others.
    options = {"launch_pdl": True, "maxnreg": 200} if early else {}
    tensors = hidden, *hidden.stride(), weight, *weight.stride(), logits
    arguments = *tensors, tokens, experts, size, rows, columns, block, loads, aligned, early
    grid = _host.ceil_div(experts, columns), _host.ceil_div(tokens, rows)
    _host.launch(gemv_kernel, grid, hidden, arguments, num_warps=warps, num_stages=1, **options)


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
    second, third = total, total
    for first in range(start, tl.minimum(start + part_size, size), BLOCK):
        k = first + tl.arange(0, BLOCK)
        x_at = hidden + token * in_vectors(token_stride, ALIGNED) + (k if ALIGNED else k.to(tl.int64) * step)[None, :]
        stored = tl.load(x_at, (token < tokens) & (k[None, :] < size), other=0.0)
        w_at, inside = split + k[:, None], (expert < experts) & (k[:, None] < size)
        w0 = tl.load(w_at + row_of(expert, 0, TERMS) * size, inside, other=0.0)
        w1 = tl.load(w_at + row_of(expert, 1, TERMS) * size, inside, other=0.0)
        x = stored.to(tl.bfloat16)
        total = tl.fma(tl.dot(x, w0), 1.0, total)  # Triton would fold a plain sum back into the accumulator
        second = tl.dot(x, w1, second)
        if TERMS == 3:
            third = tl.dot(x, tl.load(w_at + row_of(expert, 2, TERMS) * size, inside, other=0.0), third)
        if stored.dtype == tl.float16:  # its 11 bits are two bf16 terms too
            x_rest = stored.to(tl.float32) - x.to(tl.float32)
            second = tl.dot((x_rest * SECOND_SCALE).to(tl.bfloat16), w0, second)
            third = tl.dot((x_rest * THIRD_SCALE).to(tl.bfloat16), w1, third)
    # Beside an infinity the later terms hold 0 * inf.
    rest = tl.where(tl.abs(total) < float("inf"), tl.fma(third, 1 / THIRD_SCALE, second), 0.0)
    at = sums + (tl.program_id(1) * tokens.to(tl.int64) + token) * experts + expert
    tl.store(at, tl.fma(rest, 1 / SECOND_SCALE, total), (token < tokens) & (expert < experts))


def gemm(hidden: Tensor, split: Tensor, sums: Tensor, terms: int, tiling: Tiling) -> None:
    (parts, tokens, experts), size = sums.shape, hidden.shape[1]
    grid = _host.ceil_div(tokens, tiling.tokens) * _host.ceil_div(experts, tiling.experts), parts
    sizes = tokens, experts, size, _host.ceil_div(size, parts * K_TILE) * K_TILE
    shape = terms, tiling.tokens, tiling.experts, K_TILE, _host.is_aligned(hidden)
    arguments = hidden, *hidden.stride(), split, sums, *sizes, *shape
    stages = 4 if _host.architecture(hidden) in ("sm_80", "sm_90") else 2  # as shared memory allows
    _host.launch(gemm_kernel, grid, hidden, arguments, num_warps=tiling.tokens // 16, num_stages=stages)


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
    """In a fixed order, unlike atomics."""
    arguments = sums, logits, logits.numel(), len(sums), max(8, len(sums)), 512
    _host.launch(add_parts_kernel, (_host.ceil_div(logits.numel(), 512),), sums, arguments)
