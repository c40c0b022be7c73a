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
from fkverify.kernels.cross_entropy._options import Options
from fkverify.kernels.cross_entropy._triton_row import Tiling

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
    """For Hopper: programs a row, their warps, and loads a thread.

    Small programs with a few tiles each keep the rows that are open within the L2 cache (docs/performance.md).
    """
    share, warps, loads = (16384, 8, 2) if element_size == 2 else (4096, 4, 4)
    return min(_triton.MOST_PARTS.value, 1 << (_host.ceil_div(classes, share) - 1).bit_length()), warps, loads


@cache
def _tiling(architecture: str, element_size: int, warps: int, loads: int, smooth: bool) -> Any:
    threads = warps * (64 if architecture.startswith("gfx") else 32)
    return tl.constexpr(Tiling(loads=loads, threads=threads, vector=_host.VECTOR_BYTES // element_size, smooth=smooth))


class Problem(NamedTuple):
    logits: Tensor  # [rows, classes], with any strides
    target: Tensor  # int64 and contiguous
    weight: Tensor | None  # fp32 and contiguous
    options: Options

    def planned(self, plan: Callable[[Problem], Any]) -> Any:
        """`plan(self)`, worked out once for all problems that differ only in their values and addresses."""
        logits, _, weight, options = self
        where = logits.get_device() if logits.is_cuda else _host.architecture(logits)  # the CPU emulates several
        key = plan, options, where, logits.dtype, logits.shape, logits.stride(), weight is None
        return _host.plans.get(key) or _host.plans.keep(key, plan(self))

    def sizes(self) -> tuple[int, ...]:
        return *self.logits.shape, self.options.ignore_index

    def scalars(self) -> tuple[Any, ...]:
        """The fields of a `Cap`, or None, and those of a `Smoothing`."""
        cap, epsilon = self.options.softcap, float(self.options.label_smoothing)
        return None if cap is None else (float(cap), 1 / cap), (epsilon, 1 - epsilon, 1 / self.logits.shape[1])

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


def _upstream(d_loss: Tensor | None, stand_in: Tensor) -> tuple[Tensor, int]:
    """The tensor and its step. One that is absent is not None, which would double the kernels to compile."""
    if d_loss is None or d_loss.dim() == 0:
        return (stand_in, -1) if d_loss is None else (d_loss, 0)
    d_loss = d_loss.reshape(-1)
    return d_loss, d_loss.stride(0)


def _plan_reduce(problem: Problem) -> Callable[..., None]:
    """Takes the target, the weight, the state and the loss."""
    fixed = *problem.sizes(), problem.options.reduction == "mean", _REDUCED_ROWS
    options = {"num_warps": 8, "sanitize_overflow": False}
    return _host.prepare(_triton.reduce_kernel, (1,), problem.logits, lambda *tensors: tensors + fixed, **options)


def _reduce(problem: Problem, state: Tensor, loss: Tensor | None) -> None:
    problem.planned(_plan_reduce)(problem.target, problem.weight, state, loss)


def _prepare_on_rows(
    kernel: Any, programs: int, problem: Problem, last: tuple[Any, ...], warps: int
) -> Callable[..., None]:
    """For a kernel that takes the logits, their strides, more that changes, the sizes, the scalars and `last`."""
    strides, fixed = _strides(problem.logits), (*problem.sizes(), *problem.scalars(), *last)
    return _host.prepare(
        kernel, (programs,), problem.logits, lambda logits, *more: (logits, *strides, *more, *fixed), num_warps=warps
    )


def _plan_forward(problem: Problem) -> tuple[int, Callable[..., None], Callable[..., None]]:
    """The parts of a row, the launch that scans them, and the one that concludes from them."""
    rows, classes = problem.logits.shape
    count = _PARTS if rows < FEW_ROWS and classes > _PARTS * _NARROW // 2 else 1
    tiling, warps = problem.row_tiling() if count == 1 else problem.tiling(warps=4, loads=2)
    scan = _prepare_on_rows(_triton.scan_kernel, rows * count, problem, (count, tiling), warps)

    rows_at_once = _CONCLUDED_PARTS // count
    fixed = *problem.sizes(), *problem.scalars(), float(problem.options.lse_square_scale), count, rows_at_once
    grid = (_host.ceil_div(rows, rows_at_once),)
    conclude = _host.prepare(
        _triton.conclude_kernel, grid, problem.logits, lambda *tensors: tensors + fixed, sanitize_overflow=False
    )
    return count, scan, conclude


def forward(problem: Problem, loss: Tensor, state: Tensor) -> None:
    rows, reduces = problem.logits.shape[0], problem.options.reduction != "none"
    if rows:
        count, scan, conclude = problem.planned(_plan_forward)
        parts = state.new_empty(_triton.PART_FIELDS.value * rows * count)
        scan(problem.logits, problem.target, problem.smoothing_weight(), state, parts)
        conclude(problem.target, problem.weight, state, parts, state.new_empty(rows) if reduces else loss)
    if reduces or not rows:
        _reduce(problem, state, loss if reduces else None)


def _plan_backward(problem: Problem) -> Callable[..., None]:
    rows, classes = problem.logits.shape
    tiling, warps = problem.tiling(warps=8 if problem.options.softcap is None else 4, loads=4)
    programs = rows * _host.ceil_div(classes, tiling.value.loads * tiling.value.threads * tiling.value.vector)
    return _prepare_on_rows(_triton.gradient_kernel, programs, problem, (problem.in_phase((classes, 1)), tiling), warps)


def backward(
    problem: Problem, state: Tensor, d_loss: Tensor, d_logits: Tensor, written_for: Tensor | None = None
) -> None:
    if problem.logits.shape[0]:
        inputs = problem.logits, problem.target, problem.smoothing_weight(), state, *_upstream(d_loss, state)
        problem.planned(_plan_backward)(*inputs, d_logits, written_for)


def fused(problem: Problem, loss: Tensor, state: Tensor, d_loss: Tensor | None, d_logits: Tensor) -> None:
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

        losses = state.new_empty(rows) if reduces else loss
        tensors = (
            problem.logits,
            *_strides(problem.logits),
            problem.target,
            problem.weight,
            state,
            losses,
            *_upstream(d_loss, state),
            d_logits,
            *_strides(d_logits),
        )
        scalars = *problem.sizes(), *problem.scalars(), float(problem.options.lse_square_scale)
        arguments = *tensors, *scalars, slots, arrivals, count, prefetch, problem.in_phase(d_logits.stride()), tiling
        _host.launch(_triton.fused_kernel, (rows * count,), state, arguments, num_warps=warps)
    if reduces:
        _reduce(problem, state, loss)
