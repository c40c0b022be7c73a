"""An fp32 weight as bf16 terms, w = t0 + t1 / 2**7 + t2 / 2**16, and the splits that routers keep.

Each term is the rounded remainder of those before, so two are good to 2**-17 and three are exact. Scaling the later
terms up keeps them out of bf16's subnormal range, which makes that true down to fp32's smallest value.

A split is one matrix. Its rows come in groups of 8 experts, each group's terms in turn: a tensor core then leaves all
terms of one logit in the same thread.
"""

import weakref
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from fkverify.kernels import _host

GROUP = tl.constexpr(8)
# Of each term over the one before. The first is not 2**8, which would overflow for the largest weights.
SECOND_SCALE, THIRD_SCALE = tl.constexpr(2.0**7), tl.constexpr(2.0**9)
_LARGEST_BF16 = tl.constexpr(3.3895313892515355e38)


@triton.jit
def row_of(expert: tl.tensor, term: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    return (expert // GROUP * TERMS + term) * GROUP + expert % GROUP


@triton.jit(do_not_specialize=["experts", "expert_stride"])
def split_kernel(
    weight: tl.tensor,
    expert_stride: tl.tensor,
    step: tl.tensor,
    split: tl.tensor,
    experts: tl.tensor,
    size: tl.tensor,
    TERMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(size, BLOCK)
    expert = (tl.program_id(0) // blocks).to(tl.int64)
    k = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rest = tl.load(weight + expert * expert_stride + k * step, (k < size) & (expert < experts), other=0.0)
    for term in tl.static_range(TERMS):
        finite = tl.abs(rest) < float("inf")  # an infinity or a NaN goes into the first term whole
        rounded = tl.where(finite, tl.clamp(rest, -_LARGEST_BF16, _LARGEST_BF16), rest).to(tl.bfloat16)
        tl.store(split + row_of(expert, term, TERMS) * size + k, rounded, k < size)
        rest = tl.where(finite, (rest - rounded.to(tl.float32)) * (THIRD_SCALE if term else SECOND_SCALE), 0.0)


def _write(weight: Tensor, terms: int, split: Tensor | None = None) -> Tensor:
    (experts, size), block = weight.shape, 1024
    padded = _host.ceil_div(experts, GROUP.value) * GROUP.value
    if split is None:
        with torch.inference_mode(False):
            split = weight.new_empty((padded * terms, size), dtype=torch.bfloat16)
    arguments = weight, *weight.stride(), split, experts, size, terms, block
    _host.launch(split_kernel, (padded * _host.ceil_div(size, block),), weight, arguments)
    return split


def _identity(weight: Tensor, terms: int) -> tuple[Any, ...]:
    return weight.device, weight.data_ptr(), weight.shape, weight.stride(), weight.dtype, terms


class Kept:
    """The split of a router's weight. The op finds it by the weight's address, so it serves compiled graphs too."""

    def __init__(self, weight: Tensor, terms: int) -> None:
        self._weight = weight.detach()  # it shares the count of edits, and keeps the address from being reused
        self.terms, self.identity = terms, _identity(weight, terms)
        self.version: int | None = None  # of the weight when it was split
        self._split: Tensor | None = None
        _kept[self.identity] = self
        _follow_optimizers()

    def is_of(self, weight: Tensor, terms: int) -> bool:
        return _identity(weight, terms) == self.identity

    def current(self) -> Tensor:
        version = 0 if self._weight.is_inference() else self._weight._version
        if self._split is not None and version == self.version:
            return self._split
        if self._weight.is_cuda and torch.cuda.is_current_stream_capturing():  # nothing runs until a replay
            return _write(self._weight, self.terms, self._split)
        self._split, self.version = _write(self._weight, self.terms, self._split), version
        return self._split

    def refresh(self) -> None:
        self.version = None
        if self._weight.is_cuda and self._weight.numel():
            self.current()


_kept: weakref.WeakValueDictionary[tuple[Any, ...], Kept] = weakref.WeakValueDictionary()


def _kept_of(weight: Tensor) -> list[Kept]:
    return [kept for terms in (2, 3) if (kept := _kept.get(_identity(weight, terms)))]


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if _kept and not torch.compiler.is_compiling():
        shapes = {kept.identity[2] for kept in _kept.values()}
        for group in optimizer.param_groups:
            for weight in group["params"]:
                for kept in _kept_of(weight) if weight.shape in shapes and not _host.is_traced(weight) else ():
                    kept.refresh()


@cache
def _follow_optimizers() -> None:
    """Fused optimizers, and those that write through `.data`, do not count as edits."""
    register_optimizer_step_post_hook(_after_step)


def expect_edit(weight: Tensor) -> None:
    """A weight that has just got a gradient is about to change, by whatever means."""
    for kept in () if _host.is_traced(weight) else _kept_of(weight):
        kept.version = None


def of(weight: Tensor, terms: int) -> Tensor:
    kept = _kept.get(_identity(weight, terms))
    return kept.current() if kept else _write(weight, terms)
