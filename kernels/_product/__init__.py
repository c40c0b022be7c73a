"""A dense matrix product, summed in fp32 and handed to an epilogue tile by tile.

No step is atomic, so the order of each sum is fixed. Tensors are read and written through descriptors,
which clip at the edges: the copy engine moves them from Hopper on, and Triton makes plain accesses of them elsewhere.
So their rows must be contiguous, and start on 16-byte boundaries.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._product import _triton
from fkverify.kernels._product._triton import Corner, store

__all__ = ["Blocking", "Corner", "ProductForm", "blocking_for", "blocks", "launch", "pair", "store"]

_FARTHEST = 1 << 40  # bytes: the copy engine's limit on a stride
_FEWEST_SLICED_STEPS = 256  # of a tile: 150 us on Hopper, of which half pays for two more launches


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


def _plan(
    like: Tensor,
    sizes: tuple[int, ...],
    products: int,
    form: ProductForm,
    blocking: Blocking,
    epilogue: Any,
    ahead: Any,
) -> Callable[..., None]:
    """The result takes the four factors, and then the two outs, the count and the extras."""
    rows, columns, depth = sizes
    tiles = _host.ceil_div(rows, blocking.rows) * _host.ceil_div(columns * (1 + form.paired), blocking.columns)
    programs, steps = _host.multiprocessors(like), products * _host.ceil_div(depth, blocking.depth)
    may_have_tail = form.counted == "rows" or 0 < 2 * (tiles % programs) <= programs
    slices = epilogue is store and blocking.is_persistent and may_have_tail and steps >= _FEWEST_SLICED_STEPS
    if not slices:
        programs = min(tiles, programs) if blocking.is_persistent else tiles

    constants = _host.constant(blocking), _host.constant(form)
    options = {"num_warps": blocking.warps, "num_stages": blocking.stages}
    last = *sizes, epilogue, ahead, *constants, slices
    multiply = _host.prepare_ends(_triton.product_kernel, (programs,), like, last, **options)
    if not slices:
        return multiply
    multiply_tail = _host.prepare_ends(_triton.tail_kernel, (programs,), like, (*sizes, *constants), **options)
    grid, last = (_host.ceil_div(programs, 2), blocking.columns // blocking.piece), (*sizes, programs, *constants)
    add_slices = _host.prepare_ends(_triton.add_slices_kernel, grid, like, last, num_warps=blocking.warps)

    def in_slices(factors: tuple[Any, ...], others: tuple[Any, ...]) -> None:
        multiply(factors, others)
        slice_sums = factors[0].base.new_empty(programs * blocking.rows * blocking.columns, dtype=torch.float32)
        multiply_tail(factors, (others[2], slice_sums))
        add_slices((), (*others, slice_sums))

    return in_slices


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
    plan = _host.planned(_plan, a[0], (rows, columns, depth), len(a), form, blocking, epilogue, ahead)
    plan((*first, *second), (*(*outs, None, None)[:2], count, extras))
