"""Chooses tiles for cross-entropy's kernels and launches them."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.cross_entropy import _triton
from fkverify.kernels.cross_entropy._options import CallOptions
from fkverify.kernels.cross_entropy._triton_row import RowTiling

_ONE = tl.constexpr(1)  # the only stride that is worth a kernel of its own
_NARROW = 2048  # classes up to which one warp takes a row
FEW_ROWS = 256  # below this, one program a row would leave much of the GPU idle
_PARTS = 16  # programs that then scan each row, if that leaves each over half of _NARROW
_CONCLUDED_PARTS = 128  # by one program of `conclude_kernel`: one for each of its threads
_REDUCED_ROWS = 2048  # in one step of `reduce_kernel`: 8 for each of its threads


def state_size(rows: int) -> int:
    return _triton.HEADER.value + _triton.PLANES.value * rows


def row_warps(architecture: str, element_size: int) -> int:
    """Warps for a program that scans a whole row.

    On an H100 at 8192 x 128256, bf16 takes 707 us with 8 warps, 720 with 16 and 844 with 32; fp32 takes 1344, 1337 and
    1392. Others report 8 as best for 16-bit logits on Blackwell, and 16 on AMD.
    """
    return 8 if element_size == 2 and not architecture.startswith("gfx") else 16


def fused_tiling(classes: int, element_size: int) -> tuple[int, int, int]:
    """The tiling for Hopper: programs a row, their warps, and loads a thread.

    Small programs with a few tiles each keep the rows that are open within the L2 cache (docs/performance.md).
    """
    share, warps, loads = (16384, 8, 2) if element_size == 2 else (4096, 4, 4)
    return min(_triton.MOST_PARTS.value, 1 << (_host.ceil_div(classes, share) - 1).bit_length()), warps, loads


@cache
def _tiling(architecture: str, element_size: int, warps: int, loads: int, smooth: bool) -> Any:
    threads = warps * (64 if architecture.startswith("gfx") else 32)
    return tl.constexpr(
        RowTiling(loads=loads, threads=threads, vector=_host.VECTOR_BYTES // element_size, smooth=smooth)
    )


class LossProblem(NamedTuple):
    logits: Tensor  # [rows, classes], with any strides
    target: Tensor  # int64 and contiguous
    weight: Tensor | None  # fp32 and contiguous
    options: CallOptions

    def planned(self, plan: Callable[..., Any], *more: Any) -> Any:
        """`plan(self, *more)`, worked out once for all problems that differ only in their values and addresses."""
        logits, _, weight, options = self
        key = plan, options, _host.place(logits), logits.dtype, logits.shape, logits.stride(), weight is None, more
        return _host.plans.get(key) or _host.plans.keep(key, plan(self, *more))

    def sizes(self) -> tuple[int, ...]:
        return *self.logits.shape, self.options.ignore_index

    def scalars(self) -> tuple[Any, ...]:
        return self.options.scalars(self.logits.shape[1])

    def smoothing_weight(self) -> Tensor | None:
        return self.weight if self.options.label_smoothing else None

    def tiling(self, warps: int, loads: int) -> tuple[Any, int]:
        """A kernel's TILING, and its warps."""
        warps = 1 if self.logits.shape[1] <= _NARROW else warps
        architecture, smooth = _host.architecture(self.logits), self.options.label_smoothing > 0
        return _tiling(architecture, self.logits.element_size(), warps, loads, smooth), warps

    def row_tiling(self) -> tuple[Any, int]:
        return self.tiling(warps=row_warps(_host.architecture(self.logits), self.logits.element_size()), loads=2)

    def in_phase(self, out_strides: tuple[int, ...]) -> bool:
        """Whether each row's 16-byte boundaries fall on the same columns in the gradient as in the logits."""
        row_stride, step = self.logits.stride()
        out_row_stride, out_step = out_strides
        drift = (row_stride - out_row_stride) * self.logits.element_size()
        return step == out_step == 1 and drift % _host.VECTOR_BYTES == 0


def _strides(matrix: Tensor) -> tuple[int, Any]:
    row_stride, step = matrix.stride()
    return row_stride, _ONE if step == 1 else step


def upstream(d_loss: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The tensor and its step. One that is absent is not None, which would double the kernels to compile."""
    if d_loss is None or d_loss.dim() == 0:
        return (stand_in, -1) if d_loss is None else (d_loss, 0)
    d_loss = d_loss.reshape(-1)
    return d_loss, d_loss.stride(0)


def _plan_reduce(like: Tensor, rows: int, classes: int, options: CallOptions) -> Callable[..., None]:
    """Takes the target, the weight, the state and the loss."""
    fixed = rows, classes, options.ignore_index, options.reduction == "mean", _REDUCED_ROWS
    settings = {"num_warps": 8, "sanitize_overflow": False}
    return _host.prepare(_triton.reduce_kernel, (1,), like, _host.followed_by(*fixed), **settings)


def reduce(
    target: Tensor, weight: Tensor | None, state: Tensor, loss: Tensor | None, classes: int, options: CallOptions
) -> None:
    _host.planned(_plan_reduce, state, target.shape[0], classes, options)(target, weight, state, loss)


def _reduce(problem: LossProblem, state: Tensor, loss: Tensor | None) -> None:
    reduce(problem.target, problem.weight, state, loss, problem.logits.shape[1], problem.options)


def _prepare_on_rows(
    kernel: Any, programs: int, problem: LossProblem, last: tuple[Any, ...], warps: int
) -> Callable[..., None]:
    """Prepares a kernel that takes its tensors, the logits' strides, the sizes, the scalars and `last`."""
    strides, fixed = _strides(problem.logits), (*problem.sizes(), *problem.scalars(), *last)
    return _host.prepare(kernel, (programs,), problem.logits, _host.followed_by(*strides, *fixed), num_warps=warps)


def _plan_forward(problem: LossProblem) -> tuple[int, Callable[..., None], Callable[..., None], bool]:
    """The parts of a row, the launch that scans them, the one that concludes, and whether a third must reduce.

    If one program concludes all rows it reduces them too, as such a call is all host time.
    """
    rows, classes = problem.logits.shape
    count = _PARTS if rows < FEW_ROWS and classes > _PARTS * _NARROW // 2 else 1
    tiling, warps = problem.row_tiling() if count == 1 else problem.tiling(warps=4, loads=2)
    scan = _prepare_on_rows(_triton.scan_kernel, rows * count, problem, (count, tiling), warps)

    rows_at_once = _CONCLUDED_PARTS // count
    grid, reduction = (_host.ceil_div(rows, rows_at_once),), problem.options.reduction
    left_to_reduce = reduction != "none" and rows > rows_at_once
    settings = float(problem.options.lse_square_scale), count, rows_at_once, "later" if left_to_reduce else reduction
    complete = _host.followed_by(*problem.sizes(), *problem.scalars(), *settings)
    conclude = _host.prepare(_triton.conclude_kernel, grid, problem.logits, complete, sanitize_overflow=False)
    return count, scan, conclude, left_to_reduce


def forward(problem: LossProblem, loss: Tensor, state: Tensor) -> None:
    logits, target, weight, options = problem
    if not (rows := logits.shape[0]):
        return _reduce(problem, state, None if options.reduction == "none" else loss)
    count, scan, conclude, left_to_reduce = problem.planned(_plan_forward)
    parts = state.new_empty(_triton.PART_FIELDS.value * rows * count)
    scan(logits, target, problem.smoothing_weight(), state, parts)
    conclude(target, weight, state, parts, loss)
    if left_to_reduce:
        _reduce(problem, state, loss)


def _plan_backward(problem: LossProblem, d_loss_step: int) -> Callable[..., None]:
    rows, classes = problem.logits.shape
    tiling, warps = problem.tiling(warps=8 if problem.options.softcap is None else 4, loads=4)
    programs = rows * _host.ceil_div(classes, tiling.value.loads * tiling.value.threads * tiling.value.vector)
    last = d_loss_step, problem.in_phase((classes, 1)), tiling
    return _prepare_on_rows(_triton.gradient_kernel, programs, problem, last, warps)


def backward(
    problem: LossProblem, state: Tensor, d_loss: Tensor, d_logits: Tensor, written_for: Tensor | None = None
) -> None:
    if problem.logits.shape[0]:
        d_loss, step = upstream(d_loss, state)
        launch = problem.planned(_plan_backward, step)
        launch(problem.logits, problem.target, problem.smoothing_weight(), state, d_loss, d_logits, written_for)


def fused(problem: LossProblem, loss: Tensor, state: Tensor, d_loss: Tensor | None, d_logits: Tensor) -> None:
    rows, reduces = len(problem.logits), problem.options.reduction != "none"
    _reduce(problem, state, None)  # this also checks the targets, before any logit is overwritten
    if rows:
        classes, size = problem.logits.shape[1], problem.logits.element_size()
        shared = _host.architecture(state) == "sm_90" and classes > _NARROW  # other GPUs are not measured
        count, warps, loads = fused_tiling(classes, size) if shared else (1, 16, 4)
        tiling, warps = problem.tiling(warps, loads)
        slots = state.new_empty(_triton.PART_FIELDS.value * _triton.SLOTS.value) if shared else None
        arrivals = state.new_zeros(rows, dtype=torch.int32) if shared else None
        prefetch = shared and size == 2 and problem.logits.stride(1) == 1  # it slows fp32

        losses = None if reduces else loss
        tensors = (
            problem.logits,
            *_strides(problem.logits),
            problem.target,
            problem.weight,
            state,
            losses,
            *upstream(d_loss, state),
            d_logits,
            *_strides(d_logits),
        )
        scalars = *problem.sizes(), *problem.scalars(), float(problem.options.lse_square_scale)
        arguments = *tensors, *scalars, slots, arrivals, count, prefetch, problem.in_phase(d_logits.stride()), tiling
        _host.launch(_triton.fused_kernel, (rows * count,), state, arguments, num_warps=warps)
    if reduces:
        _reduce(problem, state, loss)
