"""RMSNorm in Triton. With h = x + residual and r = 1 / sqrt(mean(h**2) + eps) for each row:

    out      = h * r * weight
    d_h      = r * (g - h * r**2 * mean(g * h)) + d_total,    where g = d_out * weight
    d_weight = the sum over rows of d_out * h * r

All steps are in fp32, and each store rounds once. The backward pass finds r again from the h that it reads, so nothing
else is kept for it.

A program holds whole rows, several if they are narrow, as a tuple of blocks in which each thread has one 16-byte
vector. So a size such as 5120 leaves no thread idle. Rows too wide to be held are shared among programs, and
`row_sums_kernel` goes over them first.

Each program of the backward pass adds up d_weight for its own rows, and `add_parts_kernel` adds the programs' sums. No
step is atomic, so the order is fixed.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class _RowBlock(NamedTuple):
    row: tl.tensor
    column: tl.tensor
    inside: tl.tensor


@triton.jit
def _block(
    down: tl.tensor, across: tl.tensor, rows: tl.tensor, size: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> _RowBlock:
    row = tl.cast(down, tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.cast(across, tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return _RowBlock(row, column, (row < rows) & (column < size))


@triton.jit
def _load(matrix: tl.tensor, row_stride: tl.tensor, block: _RowBlock, AGAIN: tl.constexpr = False) -> tl.tensor:
    """Loads a block in fp32.

    Without a policy of its own, the compiler would merge a second reading with the first, and hold the values.
    """
    at = matrix + block.row * row_stride + block.column
    return tl.load(at, block.inside, other=0.0, eviction_policy="evict_first" if AGAIN else "").to(tl.float32)


@triton.jit
def _weighted(values: tl.tensor, weight: tl.tensor, block: _RowBlock, AGAIN: tl.constexpr = False) -> tl.tensor:
    return values if weight is None else values * _load(weight, 0, block, AGAIN)


@triton.jit
def inverse_rms(squares: tl.tensor, size: tl.tensor, eps: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """The approximate instructions are good to 7 u together, which only an fp32 result would show."""
    count, eps = tl.cast(size, tl.float32), tl.cast(eps, tl.float32)
    return tl.div_rn(1.0, tl.sqrt_rn(tl.div_rn(squares, count) + eps)) if FINE else tl.rsqrt(squares / count + eps)


@triton.jit
def add_pairs(a: tl.tensor, b: tl.tensor, other_a: tl.tensor, other_b: tl.tensor) -> tl.tuple:
    return a + other_a, b + other_b


@triton.jit(do_not_specialize=["rows"])
def row_sums_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    sums: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    d_out_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    COLUMNS: tl.constexpr,
) -> None:
    """Sums each row. `sums` is [rows, 2]: that of h**2 and, with a `d_out`, that of g * h."""
    squares, products = tl.zeros((1, COLUMNS), tl.float32), tl.zeros((1, COLUMNS), tl.float32)
    for across in range(tl.cdiv(size, COLUMNS)):
        block = _block(tl.program_id(0), across, rows, size, 1, COLUMNS)
        h = _load(x, x_stride, block)
        if residual is not None:
            h += _load(residual, residual_stride, block)
        squares = tl.fma(h, h, squares)
        if d_out is not None:
            products = tl.fma(_weighted(_load(d_out, d_out_stride, block), weight, block), h, products)
    sums += 2 * tl.program_id(0).to(tl.int64)
    tl.store(sums, tl.sum(squares))
    tl.store(sums + 1, tl.sum(products))


@triton.jit(do_not_specialize=["rows"])
def forward_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    x_stride: tl.tensor,
    residual_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The weight is loaded after the sum, so that it takes no registers for long, or else EARLY."""
    first = 0 if sums is None else tl.program_id(1).to(tl.int64) * BLOCKS
    held: tl.tuple = ()
    scales: tl.tuple = ()
    squares = tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in tl.static_range(BLOCKS):
        block = _block(tl.program_id(0), first + at, rows, size, ROWS, COLUMNS)
        h = _load(x, x_stride, block)
        if residual is not None:
            h += _load(residual, residual_stride, block)
        held += (h,)
        if EARLY and weight is not None:
            scales += (_load(weight, 0, block),)
        squares = tl.fma(h, h, squares)
    squares = tl.sum(squares, 1, keep_dims=True) if sums is None else tl.load(sums + 2 * block.row)
    r = inverse_rms(squares, size, eps, out.dtype.element_ty == tl.float32)
    for at in tl.static_range(BLOCKS):
        block = _block(tl.program_id(0), first + at, rows, size, ROWS, COLUMNS)
        result = held[at] * r * scales[at] if len(scales) else _weighted(held[at] * r, weight, block)
        tl.store(out + block.row * size + block.column, result, block.inside)
        if residual is not None:
            tl.store(total + block.row * size + block.column, held[at], block.inside)


@triton.jit(do_not_specialize=["rows"])
def backward_kernel(
    h_rows: tl.tensor,
    weight: tl.tensor,
    d_out: tl.tensor,
    d_total: tl.tensor,
    sums: tl.tensor,
    d_h: tl.tensor,
    parts: tl.tensor,
    h_stride: tl.tensor,
    d_out_stride: tl.tensor,
    d_total_stride: tl.tensor,
    rows: tl.tensor,
    size: tl.tensor,
    eps: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCKS: tl.constexpr,
    STAGES: tl.constexpr,
    TWICE: tl.constexpr,
) -> None:
    """RMSNorm's backward pass.

    `parts` has a row of d_weight for each program. It and `d_h` are None if they are not wanted.

    Rows that would not fit in the registers beside d_weight are read TWICE, the second time from the cache.
    """
    first = 0 if sums is None else tl.program_id(1).to(tl.int64) * BLOCKS
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    d_weights: tl.tuple = ()
    scales: tl.tuple = ()
    for at in tl.static_range(BLOCKS):
        d_weights += (zeros,)
        scales += (_weighted(zeros + 1.0, weight, _block(0, first + at, ROWS, size, ROWS, COLUMNS)),)

    for down in tl.range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0), num_stages=STAGES):
        held: tl.tuple = ()
        squares, products = zeros, zeros
        for at in tl.static_range(BLOCKS):
            block = _block(down, first + at, rows, size, ROWS, COLUMNS)
            h, upstream = _load(h_rows, h_stride, block), _load(d_out, d_out_stride, block)
            g = _weighted(upstream, weight, block) if TWICE else upstream * scales[at]
            held += ((h, upstream, g),)
            squares, products = tl.fma(h, h, squares), tl.fma(g, h, products)
        if sums is None:
            row_squares, row_products = tl.reduce((squares, products), 1, add_pairs, keep_dims=True)
        else:
            row_squares, row_products = tl.load(sums + 2 * block.row), tl.load(sums + 2 * block.row + 1)
        r = inverse_rms(row_squares, size, eps, h_rows.dtype.element_ty == tl.float32)
        r = tl.where(block.row < rows, r, 0.0)  # with no eps, that of an absent row is infinite
        against = row_products * r * tl.div_rn(-1.0, tl.cast(size, tl.float32))

        updated: tl.tuple = ()
        for at in tl.static_range(BLOCKS):
            block = _block(down, first + at, rows, size, ROWS, COLUMNS)
            h, upstream, g = held[at]
            if TWICE:
                h, upstream = _load(h_rows, h_stride, block, True), _load(d_out, d_out_stride, block, True)
                g = _weighted(upstream, weight, block, True)
            if d_h is not None:
                gradient = tl.fma(h * r, against, g) * r
                if d_total is not None:
                    gradient += _load(d_total, d_total_stride, block)
                tl.store(d_h + block.row * size + block.column, gradient, block.inside)
            updated += (tl.fma(upstream, h * r, d_weights[at]),)
        d_weights = updated

    if parts is not None:
        for at in tl.static_range(BLOCKS):
            part = _block(tl.program_id(0), first + at, tl.num_programs(0), size, 1, COLUMNS)
            tl.store(parts + part.row * size + part.column, tl.sum(d_weights[at], 0, keep_dims=True), part.inside)


@triton.jit(do_not_specialize=["count"])
def add_parts_kernel(
    parts: tl.tensor, out: tl.tensor, count: tl.tensor, size: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for down in range(tl.cdiv(count, ROWS)):
        total += _load(parts, size, _block(down, tl.program_id(0), count, size, ROWS, COLUMNS))
    column = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    tl.store(out + column, tl.sum(total, 0), column < size)
