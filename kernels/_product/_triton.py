"""The kernels of a dense product.

Persistent programs take its tiles in rounds. A last round that is at most half full, the *tail*, would leave most of
the GPU idle. So a long sum may be *sliced* there: `tail_kernel` gives each program a range of one tile's steps, and
`add_slices_kernel` adds the slices in order.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._blocks import add_product, column_pieces

_BAND_ROWS = tl.constexpr(2048)  # whose tiles cross the product together, and share its operands in the L2 cache
_STEPS_AHEAD = tl.constexpr(16)  # of a tile's end, at which its epilogue may prefetch: about 12 us on Hopper
_MOST_SLICES = tl.constexpr(8)  # of a tile: more would save less than it takes to add them
_SIZES = ["rows", "columns", "depth"]


class Corner(NamedTuple):
    """The first row and column of a tile, in a product of so many."""

    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def corner_of(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Corner:
    """Tiles go down a band, and then across it."""
    BAND: tl.constexpr = _BAND_ROWS // ROWS
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, WIDTH)
    band_start, in_band = tile // (across * BAND) * BAND, tile % (across * BAND)
    height = tl.minimum(down - band_start, BAND)
    return Corner((band_start + in_band % height) * ROWS, in_band // height * WIDTH, rows, columns)


@triton.jit
def _counted(count: tl.tensor, rows: tl.tensor, depth: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    if FORM.counted == "rows":
        rows = tl.maximum(tl.load(count), 1)  # a later product reads one step of these, even of none
    if FORM.counted == "depth":
        depth = tl.maximum(tl.load(count), 1)
    return rows, depth


@triton.jit
def tail_of(tiles: tl.tensor, programs: tl.tensor) -> tl.tuple:
    """The tiles of the tail, which are 0 if the last round is over half full, and the slices of each."""
    rest = tiles % programs
    return tl.where(2 * rest <= programs, rest, 0), tl.minimum(programs // tl.maximum(rest, 1), _MOST_SLICES)


@triton.jit
def _add_step(
    sums: tl.tensor,
    factors: tl.tuple,
    row: tl.tensor,
    column: tl.tensor,
    step: tl.tensor,
    first_steps: tl.tensor,
    DEPTH: tl.constexpr,
    FORM: tl.constexpr,
) -> tl.tensor:
    left, right, k = factors[0], factors[1], step * DEPTH
    if factors[2] is not None:  # noqa: SIM102 (the first test is made when compiling)
        if step >= first_steps:
            left, right, k = factors[2], factors[3], (step - first_steps) * DEPTH
    left_block = left.load([k, row]).T if FORM.a_transposed else left.load([row, k])
    if FORM.paired:
        right_block = right.load([0, column, k]).reshape(sums.shape[1], DEPTH).T
    else:
        right_block = right.load([k, column]) if FORM.b_transposed else right.load([column, k]).T
    return add_product(sums, left_block, right_block)


@triton.jit(do_not_specialize=_SIZES)
def product_kernel(
    a: tl.tensor,
    b: tl.tensor,
    second_a: tl.tensor,
    second_b: tl.tensor,
    first_out: tl.tensor,
    second_out: tl.tensor,
    count: tl.tensor,
    extras: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    EPILOGUE: tl.constexpr,
    AHEAD: tl.constexpr,
    BLOCKING: tl.constexpr,
    FORM: tl.constexpr,
    LEAVES_TAIL: tl.constexpr,
) -> None:
    """Triton 3.6 takes no descriptor inside a tuple, so the epilogue's are arguments of their own."""
    ROWS: tl.constexpr = BLOCKING.rows
    COLUMNS: tl.constexpr = BLOCKING.columns
    DEPTH: tl.constexpr = BLOCKING.depth
    WIDTH: tl.constexpr = COLUMNS // 2 if FORM.paired else COLUMNS  # of each matrix of `b`
    rows, depth = _counted(count, rows, depth, FORM)
    tiles, first_steps = tl.cdiv(rows, ROWS) * tl.cdiv(columns, WIDTH), tl.cdiv(depth, DEPTH)
    steps = first_steps if second_a is None else 2 * first_steps
    if LEAVES_TAIL:
        tiles -= tail_of(tiles, tl.num_programs(0))[0]
    own_tiles = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))

    # One loop takes all steps of all tiles, so that a tile's first loads are under way during the last one's epilogue.
    sums, step, row, column = tl.zeros((ROWS, COLUMNS), tl.float32), 0, 0, 0
    loading, finishing = tl.program_id(0), tl.program_id(0)  # tiles: the loads run ahead, and so count by themselves
    for _ in range(own_tiles * steps):
        if step == 0:
            next_corner = corner_of(loading, rows, columns, ROWS, WIDTH)
            row, column = next_corner.row, next_corner.column
            loading += tl.num_programs(0)
        sums = _add_step(sums, (a, b, second_a, second_b), row, column, step, first_steps, DEPTH, FORM)
        if AHEAD is not None:  # noqa: SIM102 (likewise)
            if step == tl.maximum(steps - _STEPS_AHEAD, 0):
                AHEAD(corner_of(finishing, rows, columns, ROWS, WIDTH), extras, BLOCKING)
        if step == steps - 1:
            corner = corner_of(finishing, rows, columns, ROWS, WIDTH)
            EPILOGUE(sums, corner, (first_out, second_out), extras, BLOCKING)
            sums = tl.zeros_like(sums)
            finishing += tl.num_programs(0)
        step = tl.where(step == steps - 1, 0, step + 1)


@triton.jit
def store(sums: tl.tensor, corner: Corner, outs: tl.tuple, extras: tl.tuple, BLOCKING: tl.constexpr) -> None:
    """The plain epilogue. A second descriptor is added to the sums, and `extras` may hold the address of a factor."""
    pieces = column_pieces(sums, BLOCKING.piece)
    for at in tl.static_range(len(pieces)):
        piece, where = pieces[at], [corner.row, corner.column + at * BLOCKING.piece]
        if len(extras):
            piece *= tl.load(extras[0])
        if outs[1] is not None:
            piece += outs[1].load(where)
        outs[0].store(where, piece.to(outs[0].dtype))


@triton.jit(do_not_specialize=_SIZES)
def tail_kernel(
    a: tl.tensor,
    b: tl.tensor,
    second_a: tl.tensor,
    second_b: tl.tensor,
    count: tl.tensor,
    slice_sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    BLOCKING: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """`slice_sums` has a tile for each program. Neighbours take the same slice, and share its operands in the cache."""
    ROWS: tl.constexpr = BLOCKING.rows
    COLUMNS: tl.constexpr = BLOCKING.columns
    rows, depth = _counted(count, rows, depth, FORM)
    tiles, first_steps = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS), tl.cdiv(depth, BLOCKING.depth)
    steps = first_steps if second_a is None else 2 * first_steps
    program = tl.program_id(0)
    tail, slices = tail_of(tiles, tl.num_programs(0))
    if program < tail * slices:
        corner = corner_of(tiles - tail + program % tail, rows, columns, ROWS, COLUMNS)
        sums, factors, own = tl.zeros((ROWS, COLUMNS), tl.float32), (a, b, second_a, second_b), program // tail
        for step in range(own * steps // slices, (own + 1) * steps // slices):
            sums = _add_step(sums, factors, corner.row, corner.column, step, first_steps, BLOCKING.depth, FORM)
        pieces = column_pieces(sums, BLOCKING.piece)
        for at in tl.static_range(len(pieces)):
            tl.store(slice_sums + _in_slice_sums(program, at, BLOCKING), pieces[at])


@triton.jit
def _in_slice_sums(program: tl.tensor, piece: tl.tensor, BLOCKING: tl.constexpr) -> tl.tensor:
    row = program.to(tl.int64) * BLOCKING.rows + tl.arange(0, BLOCKING.rows)[:, None]
    return row * BLOCKING.columns + tl.cast(piece, tl.int64) * BLOCKING.piece + tl.arange(0, BLOCKING.piece)[None, :]


@triton.jit(do_not_specialize=[*_SIZES, "programs"])
def add_slices_kernel(
    first_out: tl.tensor,
    second_out: tl.tensor,
    count: tl.tensor,
    extras: tl.tuple,
    slice_sums: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    programs: tl.tensor,
    BLOCKING: tl.constexpr,
    FORM: tl.constexpr,
) -> None:
    """Each program stores one piece of one of the tail's tiles. `programs` are those of `tail_kernel`."""
    ROWS: tl.constexpr = BLOCKING.rows
    COLUMNS: tl.constexpr = BLOCKING.columns
    PIECE: tl.constexpr = BLOCKING.piece
    rows, in_tail, piece = _counted(count, rows, depth, FORM)[0], tl.program_id(0), tl.program_id(1)
    tiles = tl.cdiv(rows, ROWS) * tl.cdiv(columns, COLUMNS)
    tail, slices = tail_of(tiles, programs)
    if in_tail < tail:
        sums = tl.zeros((ROWS, PIECE), tl.float32)
        for program in range(in_tail, tail * slices, tail):
            sums += tl.load(slice_sums + _in_slice_sums(program, piece, BLOCKING))
        tile = corner_of(tiles - tail + in_tail, rows, columns, ROWS, COLUMNS)
        corner = Corner(tile.row, tile.column + piece * PIECE, rows, columns)
        store(sums, corner, (first_out, second_out), extras, BLOCKING)
