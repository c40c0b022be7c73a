"""A dense matrix product, summed in fp32 and handed to an epilogue tile by tile.

No step is atomic, so the order of each sum is fixed. Tensors are read and written through descriptors,
which clip at the edges: the copy engine moves them from Hopper on, and Triton makes plain accesses of them elsewhere.
So their rows must be contiguous, and start on 16-byte boundaries.

On Hopper, 16-bit products have a faster kernel in `_cute`, for which each epilogue has a twin.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._product import _triton
from fkverify.kernels._product._triton import Corner

__all__ = [
    "Blocking",
    "Corner",
    "ProductForm",
    "blocking_for",
    "blocks",
    "cute",
    "launch",
    "multiply",
    "pair",
    "plain",
    "require_backend",
]

_FARTHEST = 1 << 40  # bytes: the copy engine's limit on a stride
_FEWEST_SLICED_STEPS = 128  # of a tile: 75 us on Hopper, of which half pays for one more launch
_LEAST_BUSY = 0.93  # of the rounds' time. If our tiles leave more idle, cuBLAS has others that fit better.


class Blocking(NamedTuple):
    """One program's tile of a product, and how its kernel is compiled."""

    rows: int
    columns: int
    depth: int  # of one step of the sum
    warps: int
    stages: int  # steps whose loads are under way at once
    piece: int  # columns that the epilogue finishes at a time
    is_persistent: bool = False  # one program on each multiprocessor takes tile after tile
    is_cute: bool = False
    alternates: bool = False  # see `_cute`


_HOPPER = Blocking(128, 256, 64, warps=8, stages=4, piece=64, is_persistent=True)
_HOPPER_SMALL = Blocking(64, 64, 64, warps=4, stages=4, piece=32)
CUTE_PLAIN = _HOPPER._replace(is_cute=True)
CUTE_FUSED = CUTE_PLAIN._replace(columns=192, piece=32, alternates=True)
CLUSTER = 2  # programs of `_cute` that take one tile of `add_slices_kernel`
# These fit in 64 KiB of shared memory, the least of any supported GPU. They are not measured.
_ELSEWHERE = Blocking(128, 128, 32, warps=8, stages=3, piece=64)
_FP32 = Blocking(64, 64, 16, warps=4, stages=2, piece=32)  # multiplied with plain fused multiply-adds


def cute(folder: str = "_product") -> Any:
    """The CuTe DSL module of a folder, for a blocking that `is_cute`."""
    return _host.cute_module(folder)


def require_backend(op: str, backend: str, like: Tensor) -> None:
    if backend == "cute":
        _host.require_cute(op, "_product", like)
        if (architecture := _host.architecture(like)) != "sm_90":
            raise ValueError(f'{op}: backend="cute" is for Hopper (sm_90), and this GPU is {architecture}')
        if like.element_size() != 2:
            raise TypeError(f'{op}: backend="cute" is for bfloat16 and float16, not {like.dtype}')


def blocking_for(like: Tensor, rows: int, columns: int, backend: str) -> Blocking:
    """The blocking of a product that has an epilogue of its own."""
    if like.element_size() == 4:
        return _FP32
    if backend == "cute":
        return CUTE_FUSED
    if _host.architecture(like) != "sm_90":
        return _ELSEWHERE
    tiles = _host.ceil_div(rows, _HOPPER.rows) * _host.ceil_div(columns, _HOPPER.columns)
    if rows <= _HOPPER_SMALL.rows or 2 * tiles < _host.multiprocessors(like):
        return _HOPPER_SMALL
    # With one row of tiles, the second program of each cluster would have nothing to do.
    cute_wins = backend == "auto" and rows > _HOPPER.rows and _host.is_real_gpu(like)
    return CUTE_FUSED if cute_wins and not isinstance(cute(), str) else _HOPPER


class ProductForm(NamedTuple):
    """Which product it is. By default, `a @ b.T`."""

    a_transposed: bool = False  # `a` is [depth, rows]
    b_transposed: bool = False  # `b` is [depth, columns]
    counted: str = ""  # "rows" or "depth": that size ends early, at a number that only the GPU knows
    # `b` is two matrices, and the left and right half of a tile's sums are those of the same columns of each. With a
    # sum for each, Triton would wait for both in a row, after which ptxas no longer overlaps the tensor cores'
    # instructions.
    paired: bool = False

    def sizes(self, a: Tensor, b: Any) -> tuple[int, int, int]:
        """The rows, the columns and the depth. The columns of a paired product are those of one matrix."""
        rows, depth = a.shape[::-1] if self.a_transposed else a.shape
        return rows, b.shape[-1 if self.b_transposed else -2], depth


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


def _slices(tiles: int, programs: int, steps: int, form: ProductForm, launches: int) -> bool:
    """Whether a plain product's tail is sliced, if it has one. That takes more `launches`."""
    may_have_tail = form.counted == "rows" or 0 < 2 * (tiles % programs) <= programs
    return may_have_tail and steps >= launches * _FEWEST_SLICED_STEPS


def _plan_adding(like: Tensor, sizes: tuple[int, ...], programs: int, form: ProductForm, blocking: Blocking) -> Any:
    grid = _host.ceil_div(programs, 2), blocking.columns // blocking.piece
    last = *sizes, programs, _host.constant(blocking), _host.constant(form)
    return _host.prepare_ends(_triton.add_slices_kernel, grid, like, last, num_warps=blocking.warps)


def _new_slice_sums(like: Tensor, programs: int, blocking: Blocking) -> Tensor:
    return like.new_empty(programs * blocking.rows * blocking.columns, dtype=torch.float32)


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
    slices = epilogue is _triton.store and blocking.is_persistent and _slices(tiles, programs, steps, form, 2)
    if not slices:
        programs = min(tiles, programs) if blocking.is_persistent else tiles

    constants = _host.constant(blocking), _host.constant(form)
    options = {"num_warps": blocking.warps, "num_stages": blocking.stages}
    last = *sizes, epilogue, ahead, *constants, slices
    multiply_whole = _host.prepare_ends(_triton.product_kernel, (programs,), like, last, **options)
    if not slices:
        return multiply_whole
    multiply_tail = _host.prepare_ends(_triton.tail_kernel, (programs,), like, (*sizes, *constants), **options)
    add_slices = _plan_adding(like, sizes, programs, form, blocking)

    def in_slices(factors: tuple[Any, ...], others: tuple[Any, ...]) -> None:
        multiply_whole(factors, others)
        slice_sums = _new_slice_sums(factors[0].base, programs, blocking)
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
    a_block = (blocking.depth, blocking.rows) if form.a_transposed else (blocking.rows, blocking.depth)
    b_block = (blocking.depth, blocking.columns) if form.b_transposed else (blocking.columns, blocking.depth)
    first = blocks(a[0], *a_block), b[0] if form.paired else blocks(b[0], *b_block)
    second = (blocks(a[1], *a_block), blocks(b[1], *b_block)) if len(a) == 2 else (None, None)
    plan = _host.planned(_plan, a[0], form.sizes(a[0], b[0]), len(a), form, blocking, epilogue, ahead)
    plan((*first, *second), (*(*outs, None, None)[:2], count, extras))


class PlainProduct:
    """How a product with no epilogue of its own is launched. `_host.planned` keeps one for each size."""

    def __init__(
        self, like: Tensor, sizes: tuple[int, int, int], products: int, form: ProductForm, is_wide: bool, backend: str
    ) -> None:
        """A result that `is_wide` is contiguous and in fp32, though the factors have 16 bits."""
        self.form, self.is_wide, blocking = form, is_wide, blocking_for(like, *sizes[:2], backend)
        self.is_cute, self.beats_cublas, self.add_slices = blocking.is_cute, False, None
        if self.is_cute:  # to Triton's kernels, a cluster is one program
            blocking = CUTE_PLAIN._replace(rows=CLUSTER * CUTE_PLAIN.rows)
        self.blocking = blocking._replace(piece=blocking.piece // 2) if is_wide else blocking
        if not self.is_cute:
            return
        self.clusters, steps = _host.multiprocessors(like) // CLUSTER, _host.ceil_div(sizes[2], blocking.depth)
        tiles = _host.ceil_div(sizes[0], blocking.rows) * _host.ceil_div(sizes[1], blocking.columns)
        rounds: float = _host.ceil_div(tiles, self.clusters)
        if _slices(tiles, self.clusters, products * steps, form, launches=1):
            self.add_slices = _plan_adding(like, sizes, self.clusters, form, self.blocking)
            rounds -= 1 / 3  # the tail takes half a round or less, and adding its slices a sixth or less
        self.beats_cublas = backend == "cute" or tiles >= _LEAST_BUSY * rounds * self.clusters

    def _ends(self, out: Tensor, factor: Tensor | None, adds: bool) -> tuple[tuple[Any, ...], tuple[Tensor, ...]]:
        """The outs and the extras of `_triton.store`."""
        result = blocks(out, self.blocking.rows, self.blocking.piece)
        return (result, result if adds else None), () if factor is None else (factor,)

    def __call__(
        self,
        a: tuple[Tensor, ...],
        b: tuple[Tensor, ...],
        out: Tensor,
        count: Tensor | None = None,
        factor: Tensor | None = None,
        adds: bool = False,
    ) -> None:
        """An fp32 result may be added to. One in the factors' dtype may be multiplied by a `factor`."""
        if not self.is_cute:
            launch(a, b, self.form, self.blocking, _triton.store, *self._ends(out, factor, adds), count)
            return
        epilogue: tuple[Any, ...]
        if self.is_wide:
            epilogue = cute().WideStore(), (), (out.data_ptr(), out.shape[0], int(adds))
        else:
            epilogue = cute().RoundedStore(), (out,), (0 if factor is None else factor.data_ptr(),)
        slice_sums = None if self.add_slices is None else _new_slice_sums(out, self.clusters, self.blocking)
        cute().launch(a, b, self.form, CUTE_PLAIN, *epilogue, count, slice_sums)
        if self.add_slices is not None:
            outs, extras = self._ends(out, factor, adds)
            self.add_slices((), (*outs, count, extras, slice_sums))


def plain(a: tuple[Tensor, ...], b: tuple[Tensor, ...], form: ProductForm, out: Tensor, backend: str) -> PlainProduct:
    return _host.planned(PlainProduct, a[0], form.sizes(a[0], b[0]), len(a), form, out.dtype != a[0].dtype, backend)


def multiply(
    a: tuple[Tensor, ...], b: tuple[Tensor, ...], form: ProductForm, out: Tensor, backend: str, **options: Any
) -> None:
    plain(a, b, form, out, backend)(a, b, out, **options)
