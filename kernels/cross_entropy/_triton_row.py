"""How a Triton program reads one row of logits and writes its gradient. The arithmetic is in `_formulas`."""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels import _math
from fkverify.kernels.cross_entropy import _formulas as formulas
from fkverify.kernels.cross_entropy._formulas import Cap, Record, RowFactors, Scan, ScanTile, Smoothing, Upstreams


class RowTiling(NamedTuple):
    """What is compiled in. A tile of a row has loads * threads * vector elements."""

    loads: int  # of each thread
    threads: int
    vector: int  # elements in 16 bytes, which is one load
    smooth: bool


class StridedRow(NamedTuple):
    """A row of logits, or of their gradient."""

    matrix: tl.tensor
    offset: tl.tensor  # of the row's first element
    step: tl.tensor  # from one class to the next
    classes: tl.tensor


class LossOptions(NamedTuple):
    """The loss's options in a kernel.

    Each kernel makes its own, as in Triton 3.6 a function cannot return None within a tuple.
    """

    weights: tl.tensor  # of the classes, or None
    cap: Cap | None
    smoothing: Smoothing


class Body(NamedTuple):
    """The whole 16-byte vectors of a row. Before them lies its head, and after them its tail: the edges."""

    offset: tl.tensor
    head: tl.tensor  # its first column
    length: tl.tensor


@triton.jit
def _body_of(row: StridedRow, VECTOR: tl.constexpr) -> Body:
    """The aligned part of a row, in a form from which the compiler can see that.

    Without this, an odd vocabulary such as 50257 would be read one element at a time.
    """
    # A step of 1 is known when compiling.
    offset = tl.where(row.step == 1, tl.cdiv(row.offset, VECTOR) * VECTOR, row.offset)
    head = (offset - row.offset).to(tl.int32)
    return Body(offset=offset, head=head, length=tl.maximum(row.classes - head, 0) // VECTOR * VECTOR)


@triton.jit
def _edge_columns(index: tl.tensor, body: Body) -> tl.tensor:
    """The head's columns and then the tail's. Those past the row's end are for the caller to mask."""
    return tl.where(index < body.head, index, index + body.length)


@triton.jit
def _share(options: LossOptions, column: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """A class's share of the smoothing: k, in `_formulas`."""
    share = options.smoothing.per_class
    if options.weights is not None:
        share *= tl.load(options.weights + column, inside, other=0.0)
    return share


@triton.jit
def _read(
    pointers: tl.tensor,
    first_columns: tl.tensor,
    inside: tl.tensor,
    target: tl.tensor,
    base: tl.tensor,
    options: LossOptions,
    SMOOTH: tl.constexpr,
) -> ScanTile:
    """Reads a tile. `pointers` has a vector for each thread, and `first_columns` the column at which each starts."""
    in_vector = tl.arange(0, pointers.shape[1])[None, :]
    # The padding is set after the cap, which would make -inf finite.
    z = formulas.capped(tl.load(pointers, inside, other=0.0), options.cap)[0] - tl.where(inside, base, float("inf"))
    is_target = in_vector == target - first_columns
    share = _share(options, first_columns + in_vector, inside) if SMOOTH else 0.0
    return ScanTile(z=z, inside=inside, is_target=is_target, share=share)


@triton.jit
def scan(
    row: StridedRow,
    target: tl.tensor,
    target_z: tl.tensor,
    options: LossOptions,
    part: tl.tensor,
    parts: tl.tensor,
    TILING: tl.constexpr,
) -> Scan:
    """The scan of the tiles that fall to one of `parts` programs in turn, and of the edges too if `part` is 0."""
    FINE: tl.constexpr = row.matrix.dtype.element_ty == tl.float32
    LOADS: tl.constexpr = TILING.loads
    SIZE: tl.constexpr = LOADS * TILING.threads * TILING.vector
    body = _body_of(row, TILING.vector)
    base, top, n, others, mass, spread = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    thread, again = tl.arange(0, TILING.threads)[:, None], True
    while again:  # twice only if the row needs a base
        lanes = formulas.empty_lanes(TILING.threads)
        for tile_start in range(part * SIZE, body.length, parts * SIZE):
            tiles: tl.tuple = ()
            for load in tl.static_range(LOADS):
                index = tile_start + (load * TILING.threads + thread) * TILING.vector
                start = row.matrix + body.offset
                pointers = start + (index.to(tl.int64) + tl.arange(0, TILING.vector)[None, :]) * row.step
                tiles += (
                    _read(pointers, body.head + index, index < body.length, target, base, options, TILING.smooth),
                )
            named = [ScanTile(*tile) for tile in tiles]  # Triton 3.6 drops the names of a tuple that it appends
            lanes = formulas.absorb(lanes, named, TILING.smooth, FINE)
        if (part == 0) & (body.length < row.classes):
            column = _edge_columns(thread, body)
            edge_pointers = row.matrix + row.offset + column.to(tl.int64) * row.step
            edges = _read(edge_pointers, column, column < row.classes, target, base, options, TILING.smooth)
            lanes = formulas.absorb(lanes, (edges,), TILING.smooth, FINE)
        top, n, others, mass, spread = formulas.merge_lanes(lanes, target_z - base, TILING.smooth)
        again = (base == 0) & (tl.abs(top) > formulas.LARGEST_WITHOUT_BASE)
        base = tl.where(again, top, base)
    return Scan(base=base, top=top, n=n, others=others, mass=mass, spread=spread)


@triton.jit
def _gradient(
    stored: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    counted: tl.tensor,
    factors: RowFactors,
    options: LossOptions,
    SMOOTH: tl.constexpr,
) -> tl.tensor:
    gradient = tl.zeros(stored.shape, tl.float32)
    if counted:
        FINE: tl.constexpr = stored.dtype == tl.float32 or (SMOOTH and options.weights is not None)
        share = _share(options, column, inside) if SMOOTH else None
        gradient = formulas.rival_gradient(stored, share, factors, options.cap, options.smoothing, FINE)
    return gradient


@triton.jit
def write_gradient(
    row: StridedRow,
    out: StridedRow,
    counted: tl.tensor,
    factors: RowFactors,
    options: LossOptions,
    tile: tl.tensor,
    IN_PHASE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """Writes one tile of a row's gradient, and the edges with tile 0, as if no column were the target.

    IN_PHASE says that the body of `out` starts at the same column as that of `row`.
    """
    SIZE: tl.constexpr = TILING.loads * TILING.threads * TILING.vector
    body = _body_of(row, TILING.vector)
    out_offset = _body_of(out, TILING.vector).offset if IN_PHASE else out.offset + body.head.to(tl.int64) * out.step
    index = tile * SIZE + tl.arange(0, SIZE)
    # Neither the logits nor the gradient is needed again soon, so they should not push other rows out of the cache.
    source = row.matrix + body.offset + index.to(tl.int64) * row.step
    stored = tl.load(source, index < body.length, eviction_policy="evict_first")
    gradient = _gradient(stored, body.head + index, index < body.length, counted, factors, options, TILING.smooth)
    sink = out.matrix + out_offset + index.to(tl.int64) * out.step
    tl.store(sink, gradient, index < body.length, eviction_policy="evict_first")
    if (tile == 0) & (body.length < row.classes):
        column = _edge_columns(tl.arange(0, TILING.threads), body)
        edges = tl.load(row.matrix + row.offset + column.to(tl.int64) * row.step, column < row.classes)
        edge_gradient = _gradient(edges, column, column < row.classes, counted, factors, options, TILING.smooth)
        tl.store(out.matrix + out.offset + column.to(tl.int64) * out.step, edge_gradient, column < row.classes)


@triton.jit
def tile_of(column: tl.tensor, row: StridedRow, TILING: tl.constexpr) -> tl.tensor:
    """The tile with which `write_gradient` writes a column."""
    SIZE: tl.constexpr = TILING.loads * TILING.threads * TILING.vector
    body = _body_of(row, TILING.vector)
    return tl.where((column >= body.head) & (column < body.head + body.length), (column - body.head) // SIZE, 0)


@triton.jit
def correct_target(
    out: StridedRow,
    target: tl.tensor,
    logit: tl.tensor,
    record: Record,
    upstreams: Upstreams,
    options: LossOptions,
    SMOOTH: tl.constexpr,
) -> None:
    """Writes the target's gradient once a row, so that the loop over its columns need not look for the target."""
    share = _share(options, target, target >= 0) if SMOOTH else None
    gradient = formulas.target_gradient(logit, share, record, upstreams, options.cap, options.smoothing)
    tl.debug_barrier()  # the tile's own store must land first
    tl.store(out.matrix + out.offset + target.to(tl.int64) * out.step, gradient)


@triton.jit
def prefetch(start: tl.tensor, classes: tl.tensor, part: tl.tensor, parts: tl.tensor, TILING: tl.constexpr) -> None:
    """Asks for a part's share of a contiguous row, one cache line a thread, and does not wait."""
    LINE: tl.constexpr = 8 * TILING.vector  # elements in 128 bytes
    for first in range(part * TILING.threads * LINE, classes, parts * TILING.threads * LINE):
        _math.prefetch(start + tl.minimum(first + tl.arange(0, TILING.threads) * LINE, classes - 1))
