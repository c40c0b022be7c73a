"""A dense matrix product, summed in fp32 and handed to an epilogue tile by tile.

One program makes the whole sum of a tile, so the order is fixed. Tensors are read and written through descriptors,
which clip at the edges: the copy engine moves them from Hopper on, and Triton makes plain accesses of them elsewhere.
So their rows must be contiguous, and start on 16-byte boundaries.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._blocks import column_pieces

_BAND = tl.constexpr(16)  # rows of tiles that go across the product together, and share its operands in the L2 cache
_STEPS_AHEAD = tl.constexpr(16)  # of a tile's end, at which its epilogue may prefetch: about 12 us on Hopper
_FARTHEST = 1 << 40  # bytes: the copy engine's limit on a stride


class Blocking(NamedTuple):
    """One program's tile of a product, and how its kernel is compiled."""

    rows: int
    columns: int
    depth: int  # of one step of the sum
    warps: int
    stages: int  # steps whose loads are under way at once
    piece: int  # columns that the epilogue finishes at a time
    is_persistent: bool = False  # one program on each multiprocessor takes tile after tile


_HOPPER = Blocking(128, 256, 64, warps=8, stages=4, piece=64, is_persistent=True)
_HOPPER_SMALL = Blocking(64, 64, 64, warps=4, stages=4, piece=32)
# These fit in 64 KiB of shared memory, the least of any supported GPU. They are not measured.
_ELSEWHERE = Blocking(128, 128, 32, warps=8, stages=3, piece=64)
_FP32 = Blocking(64, 64, 16, warps=4, stages=2, piece=32)  # multiplied with plain fused multiply-adds


def blocking_for(like: Tensor, rows: int, columns: int) -> Blocking:
    if like.element_size() == 4:
        return _FP32
    if _host.architecture(like) != "sm_90":
        return _ELSEWHERE
    tiles = _host.ceil_div(rows, _HOPPER.rows) * _host.ceil_div(columns, _HOPPER.columns)
    return _HOPPER if rows > _HOPPER_SMALL.rows and 2 * tiles >= _host.multiprocessors(like) else _HOPPER_SMALL


class ProductForm(NamedTuple):
    """Which product it is. By default, `a @ b.T`."""

    a_transposed: bool = False  # `a` is [depth, rows]
    b_transposed: bool = False  # `b` is [depth, columns]
    counted: str = ""  # "rows" or "depth": that size ends early, at a number that only the GPU knows
    # `b` is two matrices, and the left and right half of a tile's sums are those of the same columns of each. With a
    # sum for each, Triton would wait for both in a row, after which ptxas no longer overlaps the tensor cores'
    # instructions.
    paired: bool = False


class Corner(NamedTuple):
    """The first row and column of a tile, in a product of so many."""

    row: tl.tensor
    column: tl.tensor
    rows: tl.tensor
    columns: tl.tensor


@triton.jit
def _corner_of(tile: tl.tensor, rows: tl.tensor, columns: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> Corner:
    """Tiles go down a band, and then across it."""
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, WIDTH)
    band_start, in_band = tile // (across * _BAND) * _BAND, tile % (across * _BAND)
    height = tl.minimum(down - band_start, _BAND)
    return Corner((band_start + in_band % height) * ROWS, in_band // height * WIDTH, rows, columns)


@triton.jit(do_not_specialize=["rows", "columns", "depth"])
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
) -> None:
    """Triton 3.6 takes no descriptor inside a tuple, so the epilogue's are arguments of their own."""
    ROWS: tl.constexpr = BLOCKING.rows
    COLUMNS: tl.constexpr = BLOCKING.columns
    DEPTH: tl.constexpr = BLOCKING.depth
    WIDTH: tl.constexpr = COLUMNS // 2 if FORM.paired else COLUMNS  # of each matrix of `b`
    if FORM.counted == "rows":
        rows = tl.maximum(tl.load(count), 1)  # a later product reads one step of these, even of none
    if FORM.counted == "depth":
        depth = tl.maximum(tl.load(count), 1)
    tiles, first_steps = tl.cdiv(rows, ROWS) * tl.cdiv(columns, WIDTH), tl.cdiv(depth, DEPTH)
    steps = first_steps if second_a is None else 2 * first_steps
    own_tiles = tl.cdiv(tiles - tl.program_id(0), tl.num_programs(0))

    # One loop takes all steps of all tiles, so that a tile's first loads are under way during the last one's epilogue.
    sums, step, row, column = tl.zeros((ROWS, COLUMNS), tl.float32), 0, 0, 0
    loading, finishing = tl.program_id(0), tl.program_id(0)  # tiles: the loads run ahead, and so count by themselves
    for _ in range(own_tiles * steps):
        if step == 0:
            next_corner = _corner_of(loading, rows, columns, ROWS, WIDTH)
            row, column = next_corner.row, next_corner.column
            loading += tl.num_programs(0)
        left, right, k = a, b, step * DEPTH
        if second_a is not None:  # noqa: SIM102 (the first test is made when compiling)
            if step >= first_steps:
                left, right, k = second_a, second_b, (step - first_steps) * DEPTH
        left_block = left.load([k, row]).T if FORM.a_transposed else left.load([row, k])
        if FORM.paired:
            right_block = right.load([0, column, k]).reshape(COLUMNS, DEPTH).T
        else:
            right_block = right.load([k, column]) if FORM.b_transposed else right.load([column, k]).T
        sums = tl.dot(left_block, right_block, sums, "ieee")
        if AHEAD is not None:  # noqa: SIM102
            if step == tl.maximum(steps - _STEPS_AHEAD, 0):
                AHEAD(_corner_of(finishing, rows, columns, ROWS, WIDTH), extras, BLOCKING)
        if step == steps - 1:
            corner = _corner_of(finishing, rows, columns, ROWS, WIDTH)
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


def _descriptor(base: Tensor, shape: Sequence[int], strides: Sequence[int], block: list[int]) -> TensorDescriptor:
    """On a GPU it skips Triton's checks, which take longer than a launch: the driver makes them again."""
    if not base.is_cuda:
        return TensorDescriptor(base, shape, strides, block)
    descriptor = object.__new__(TensorDescriptor)
    descriptor.__dict__ = {"base": base, "shape": shape, "strides": strides, "block_shape": block}
    return descriptor


def blocks(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    return _descriptor(matrix, matrix.shape, matrix.stride(), [rows, columns])


def pair(first: Tensor, second: Tensor, blocking: Blocking) -> tuple[TensorDescriptor, bool]:
    """The `b` of a paired product, and whether `second` comes first in it.

    On a GPU the two matrices stay where they are, and the distance between them serves as a stride. An emulator holds
    each access to the allocation that it started from, so there they are copied into one.
    """
    distance = second.data_ptr() - first.data_ptr()
    if not (_host.is_real_gpu(first) and first.stride() == second.stride() and 0 < abs(distance) < _FARTHEST):
        first, second = torch.stack([first, second])
        distance = first.nbytes
    strides = abs(distance) // first.element_size(), *first.stride()
    block = [2, blocking.columns // 2, blocking.depth]
    return _descriptor(first if distance > 0 else second, (2, *first.shape), strides, block), distance < 0


def launch(
    a: tuple[Tensor, ...],
    b: tuple[Any, ...],
    form: ProductForm,
    blocking: Blocking,
    epilogue: Any,
    outs: tuple[TensorDescriptor | None, ...] = (),
    extras: tuple[Any, ...] = (),
    count: Tensor | None = None,
    ahead: Any = None,
) -> None:
    """With two each of `a` and `b`, the sums are those of both products together.

    `epilogue` takes a tile's sums, its `Corner`, the descriptors `outs`, `extras` and the blocking. `ahead` takes the
    corner, `extras` and the blocking some steps earlier.
    """
    (rows, depth), a_block = a[0].shape, (blocking.rows, blocking.depth)
    if form.a_transposed:
        rows, depth, a_block = depth, rows, a_block[::-1]
    columns = b[0].shape[1 if form.b_transposed or form.paired else 0]
    b_block = (blocking.depth, blocking.columns) if form.b_transposed else (blocking.columns, blocking.depth)
    first = blocks(a[0], *a_block), b[0] if form.paired else blocks(b[0], *b_block)
    second = (blocks(a[1], *a_block), blocks(b[1], *b_block)) if len(a) == 2 else (None, None)
    changing = *first, *second, *(*outs, None, None)[:2], count, extras
    arguments = *changing, rows, columns, depth, epilogue, ahead, _host.constant(blocking), _host.constant(form)
    tiles = _host.ceil_div(rows, blocking.rows) * _host.ceil_div(columns * (1 + form.paired), blocking.columns)
    grid = (min(tiles, _host.multiprocessors(a[0])) if blocking.is_persistent else tiles,)
    _host.launch(product_kernel, grid, a[0], arguments, num_warps=blocking.warps, num_stages=blocking.stages)
