"""An fp32 weight as bf16 terms, w = t0 + t1 / 2**7 + t2 / 2**16.

Each term is the rounded remainder of those before, so two are good to 2**-17 and three are exact. Scaling the later
terms up keeps them out of bf16's subnormal range, which makes that true down to fp32's smallest value.

A split is one matrix. Its rows come in groups of 8 experts, each group's terms in turn: a tensor core then leaves all
terms of one logit in the same thread.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host

GROUP = tl.constexpr(8)  # columns of the narrowest tensor-core instruction
# Of each term over the one before. The first is not 2**8, which would overflow for the largest weights.
SECOND_SCALE, THIRD_SCALE = tl.constexpr(2.0**7), tl.constexpr(2.0**9)
_LARGEST_BF16 = tl.constexpr(3.3895313892515355e38)  # a larger fp32 could round to infinity
_BLOCK = 1024  # weights of one program: 16 bytes of each term for each of its 128 threads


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


def shape_for(weight: Tensor, terms: int) -> tuple[int, int]:
    experts, size = weight.shape
    return _host.round_up(experts, GROUP.value) * terms, size


def of(weight: Tensor, terms: int, out: Tensor | None = None) -> Tensor:
    rows, size = shape_for(weight, terms)
    split = weight.new_empty((rows, size), dtype=torch.bfloat16) if out is None else out
    arguments = weight, *weight.stride(), split, weight.shape[0], size, terms, _BLOCK
    _host.launch(split_kernel, (rows // terms * _host.ceil_div(size, _BLOCK),), weight, arguments)
    return split


def _fingerprint(weight: Tensor) -> tuple[int, ...] | None:
    """What tells a weight's state.

    It changes with every write that torch counts, and torch counts none to a tensor made in inference mode.
    """
    return None if weight.is_inference() else (weight.data_ptr(), weight._version, *weight.stride())


def to_keep(weight: Tensor, terms: int, out: Tensor | None) -> Tensor:
    """A split that `is_current` can be asked about."""
    split = of(weight, terms, out)
    vars(split)["made_from"] = _fingerprint(weight), weight.detach()  # held, so that its address is not reused
    return split


def is_current(split: Tensor | None, weight: Tensor) -> bool:
    fingerprint, _ = getattr(split, "made_from", (None, None))
    return fingerprint is not None and fingerprint == _fingerprint(weight)
