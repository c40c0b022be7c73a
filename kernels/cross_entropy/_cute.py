"""Cross-entropy's kernels for Hopper, in CuTe DSL. One call from Python starts all that a pass needs."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import cutlass
import torch
from cutlass import Float32, Int32, Int64, cute
from torch import Tensor

from fkverify.kernels import _cute_cluster as cluster
from fkverify.kernels import _host
from fkverify.kernels._cute_cluster import REDUCTION_BYTES, WORD, load, store
from fkverify.kernels._cute_formulas import WARP, Scalar, absolute, divide, where
from fkverify.kernels._cute_launcher import anchored, fake_anchor
from fkverify.kernels.cross_entropy import _cute_row
from fkverify.kernels.cross_entropy._cute_part import PART_OFFSET, Arguments, LossVariant
from fkverify.kernels.cross_entropy._cute_row import MOST_BLOCKS, MOST_THREADS, formulas
from fkverify.kernels.cross_entropy._launch import LossProblem

_REDUCING_THREADS = 1024  # the most that a block can have
_FEW_ROWS = 16  # up to which smaller parts are faster, as they use more of the GPU
_PART, _SMALL_PART = 2560, 512  # vectors that a block should have at most: 40 KiB, or 8 KiB with few rows
_FLOATS = 6  # that the kernel takes: see `RowPart`


class _Kernels:
    def __init__(self, variant: LossVariant) -> None:
        self.variant = variant

    @cute.jit
    def __call__(self, anchor: Any, numbers: Any, floats: Any, stream: Any) -> None:
        args = Arguments(*numbers)
        alone = {"grid": (1, 1, 1), "block": (_REDUCING_THREADS, 1, 1), "smem": PART_OFFSET, "stream": stream}
        if (args.loss != 0) & (args.d_logits != 0) & (args.mean != 0):  # a fused gradient needs the denominators first
            self.reduce_kernel(numbers, Int32(0)).launch(**alone)
        if args.rows > 0:
            self.row_kernel(numbers, floats).launch(
                grid=(Int32(args.rows * args.blocks), 1, 1),
                block=(Int32(args.threads), 1, 1),
                cluster=(Int32(args.blocks), 1, 1),
                smem=Int32(PART_OFFSET + _host.VECTOR_BYTES * args.vectors_per_block),
                max_number_threads=(MOST_THREADS, 1, 1),
                stream=stream,
            )
        if ((args.loss != 0) & (args.reduces != 0)) | (args.rows == 0):
            self.reduce_kernel(numbers, Int32(args.reduces)).launch(**alone)

    @cute.kernel
    def row_kernel(self, numbers: Any, floats: Any) -> None:
        _cute_row.process(self.variant, Arguments(*numbers), floats)

    @cute.kernel
    def reduce_kernel(self, numbers: Any, adds_losses: Int32) -> None:
        """One block, so the order is fixed. It writes a mean's denominators, and the total if it `adds_losses`."""
        args, thread = Arguments(*numbers), cute.arch.thread_idx()[0]
        # The weights, the losses and the z-losses, each as a total and what rounding lost of it.
        count, sums = Int32(0), ((Scalar(Float32(0)),) * 2,) * 3
        for row in cutlass.range(thread, Int32(args.rows), _REDUCING_THREADS, unroll=1):
            losses = [Scalar(load(_cute_row.state_at(args, plane, Int64(row)), "f", adds_losses)) for plane in (0, 1)]
            _, counted, weight = _cute_row.target_of(args, Int64(row))
            count += Int32(counted)
            sums = tuple(
                formulas.add_compensated(*pair, term) for pair, term in zip(sums, (weight, *losses), strict=True)
            )
        finished = [where(absolute(total) < math.inf, total + lost, total) for total, lost in sums]
        scratch = cluster.shared_memory()
        (rows,) = cluster.block_reduce(operator.add, [Scalar(count)], 0, scratch, WARP)
        weights, loss, z_loss = cluster.block_reduce(operator.add, finished, 0.0, scratch + REDUCTION_BYTES, WARP)
        divides = (args.mean != 0) & (rows.value > 0)
        denominator, z_denominator = where(divides, weights, 1.0), where(divides, Scalar(Float32(rows.value)), 1.0)
        if thread == 0:
            store(args.state, denominator.value)
            store(args.state + WORD, z_denominator.value)
            total = divide(loss, denominator) + divide(z_loss, z_denominator)
            store(args.loss, total.value, (adds_losses != 0) & (args.loss != 0))


def build(variant: LossVariant, options: str = "") -> Any:
    """Compiles against fake arguments, so it needs no GPU."""
    numbers, floats = tuple(Int64(0) for _ in Arguments._fields), tuple(Float32(0) for _ in range(_FLOATS))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(
        _Kernels(variant), fake_anchor(), numbers, floats, stream, options=f"--enable-tvm-ffi {options}".strip()
    )


@cache
def _compiled(device: int, *variant: Any) -> Callable[..., None]:
    return _host.bound_to_device(device, anchored(build(LossVariant(*variant)), device))


def tiling(few_rows: bool, classes: int, element_size: int) -> tuple[int, int, int]:
    """Blocks a row, threads a block, and vectors a block.

    Parts of 20 to 40 KiB let five or more blocks share a multiprocessor, so that some copy while others compute. On an
    H100 the forward pass at 8192 x 128256 in bf16 takes 713 us in 8 parts, 792 in 4 and 872 in 16; with twice the
    threads, each of which repeats the row's own arithmetic, it takes 811.
    """
    vectors = _host.ceil_div(classes * element_size, _host.VECTOR_BYTES)
    blocks = min(MOST_BLOCKS, 1 << (_host.ceil_div(vectors, _SMALL_PART if few_rows else _PART) - 1).bit_length())
    share = _host.ceil_div(vectors, 8 * blocks) * 8  # whole cache lines of 8 vectors
    threads = MOST_THREADS if share > 2 * _PART else 256 if few_rows or share > _PART else 128
    return blocks, min(threads, WARP * _host.ceil_div(share, 2 * WARP)), share  # two vectors a thread, or more


def _plan(problem: LossProblem) -> tuple[Callable[..., None], tuple[int, ...], tuple[float, ...]]:
    """The kernel, the first of its `Arguments`, and its floats."""
    logits, options, (cap, smoothing) = problem.logits, problem.options, problem.scalars()
    (rows, classes), device = logits.shape, logits.get_device()
    blocks, threads, vectors_per_block = tiling(rows <= _FEW_ROWS, classes, logits.element_size())
    if rows * blocks >= 2**31:
        raise ValueError(f"cross_entropy: {rows} rows of {classes} classes need more blocks than a GPU can launch")
    variant = logits.dtype, cap is not None, options.label_smoothing > 0, problem.smoothing_weight() is not None
    with _host.on_device(device):
        kernel = _compiled(device, *variant)
    reduces, mean = int(options.reduction != "none"), int(options.reduction == "mean")
    numbers = *logits.stride(), rows, classes, options.ignore_index, reduces, mean, blocks, threads, vectors_per_block
    return kernel, numbers, (*(cap or (1.0, 1.0)), *smoothing, float(options.lse_square_scale))


def _launch(
    problem: LossProblem,
    state: Tensor,
    loss: Tensor | None,
    d_loss: Tensor | None = None,
    d_logits: Tensor | None = None,
    written_for: Tensor | None = None,
) -> None:
    (logits, target, weight, _), (kernel, numbers, floats) = problem, problem.planned(_plan)
    if d_loss is not None and (d_loss.dim() > 1 or d_loss.dtype != torch.float32):
        d_loss = (d_loss.reshape(-1) if d_loss.dim() > 1 else d_loss).float()
    numbers += (  # in the order of `Arguments`, which would take the host longer to build by keyword
        *[0 if tensor is None else tensor.data_ptr() for tensor in (logits, target, weight, state, loss, d_loss)],
        d_loss.stride(0) if d_loss is not None and d_loss.dim() else 0,
        *((0, 0, 0) if d_logits is None else (d_logits.data_ptr(), *d_logits.stride())),
        0 if written_for is None else written_for.data_ptr(),
    )
    kernel(numbers, floats)


def forward(problem: LossProblem, loss: Tensor, state: Tensor) -> None:
    _launch(problem, state, loss)


def backward(
    problem: LossProblem, state: Tensor, d_loss: Tensor, d_logits: Tensor, written_for: Tensor | None = None
) -> None:
    if d_logits.numel():
        _launch(problem, state, None, d_loss, d_logits, written_for)


def fused(problem: LossProblem, loss: Tensor, state: Tensor, d_loss: Tensor | None, d_logits: Tensor) -> None:
    _launch(problem, state, loss, d_loss, d_logits)
