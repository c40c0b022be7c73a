"""What every reference shares: the result type, and the kinds of arithmetic whose roundings a scale counts.

A scale is the first-order sum, over the roundings of the op's plain formula, of each one's effect on the element, in
units of u = 2**-24. An approximate instruction counts as several roundings. So in the references a bare number in
a scale is a count of fp32 roundings, each worth at most 1 u, and a number times `arithmetic.step` is a count of
roundings to the storage dtype. The final rounding is the budget's `max_ulp`, and no scale needs to count it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

U = 2.0**-24  # the largest relative error of one rounding to fp32

# The relative errors of approximate instructions, in u.
EXP = 2.5  # ex2.approx: at most 1.46e-7 over all inputs
EXP_ARGUMENT = 1.25  # rounding x * log2(e), and the constant's own 0.22; each is multiplied by |x|
DIVISION = 4.0  # div.full: 2 ULP
TANH = 193.0  # tanh.approx: under 1.15e-5 over all inputs
SIGMOID = EXP + 1 + DIVISION  # 1 / (1 + exp(-x)): the exponential, the sum and the division

# exp(-x) is 0 in float64 well before this. A scale caps |x| here, so that a mask's error is 0 and not 0 * inf.
FAR_EXPONENT = 1e3
# exp(x) and exp(-x) are normal float64 numbers up to here.
SAFE_EXPONENT = 700

_FP32_SMALLEST_NORMAL = 2.0**-126  # a GPU may flush anything below it to zero
_ROUNDINGS_BELOW_OVERFLOW = 4  # a margin, in eps: a step this near the largest number may be rounded past it
# Elements in a chunk: a GPU needs large launches, and a CPU needs float64 temporaries that fit its cache.
_GPU_CHUNK, _CPU_CHUNK = 1 << 22, 1 << 17

Index = tuple[slice, ...]


class Exact(NamedTuple):
    """An output's unrounded value and its scale. An infinite scale waives the bound on that element.

    A waiver admits a NaN or an infinity too, unless `nan_allowed` is given and is false for the element.
    """

    value: Tensor
    scale: Tensor
    against: Tensor | None = None  # the input along which a report plots the error
    nan_allowed: Tensor | None = None  # where a target may answer NaN


class Piece(NamedTuple):
    """The exact values of `output[where]`. References work in chunks, so that a check needs little memory."""

    output: str
    where: Index
    exact: Exact


class Wrong(NamedTuple):
    """A reference's objection to an output that is a choice and not a number, such as the indices of experts."""

    output: str
    message: str


class _Kind(NamedTuple):
    plain: bool = True  # each step is rounded to fp32, may be approximated, and may leave fp32's range
    stores_steps: bool = False  # each step may also be rounded to the storage dtype
    splits_weight: bool = False  # an fp32 weight may be held as two bf16 terms for the tensor cores


# From the tightest to the loosest. `compensated` carries an exponent's rounding error, and never leaves the range.
KINDS = {
    "compensated": _Kind(plain=False),
    "fp32": _Kind(),
    "split": _Kind(splits_weight=True),
    "eager": _Kind(stores_steps=True),
}
_TENSOR_CORE_DTYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Arithmetic:
    """One of `KINDS`, for tensors that are stored in one dtype. The other fields follow from those two."""

    name: str = "fp32"
    storage: torch.dtype = torch.float32
    plain: bool = field(init=False)
    stores_steps: bool = field(init=False)
    splits_weight: bool = field(init=False)
    tensor_cores: bool = field(init=False)  # whether products of the storage dtype may be summed on one
    step: float = field(init=False)  # one rounding to the storage dtype, in u; 0 unless `stores_steps`
    smallest_normal: float = field(init=False)  # of a step
    ceiling: float = field(init=False)  # a step past this may overflow
    floor: float = field(init=False)  # what a step loses by underflow, in u; 0 unless `plain`

    def __post_init__(self) -> None:
        kind = KINDS[self.name]
        step_format = torch.finfo(self.storage if kind.stores_steps else torch.float32)
        rounded_to_subnormal = step_format.tiny * step_format.eps / 2  # half of the smallest subnormal
        # The class is frozen, so its derived fields cannot be assigned.
        vars(self).update(
            kind._asdict(),
            tensor_cores=self.storage in _TENSOR_CORE_DTYPES,
            step=step_format.eps / 2 / U if kind.stores_steps else 0.0,
            smallest_normal=step_format.tiny,
            ceiling=step_format.max * (1 - _ROUNDINGS_BELOW_OVERFLOW * step_format.eps),
            floor=max(_FP32_SMALLEST_NORMAL, rounded_to_subnormal) / U if kind.plain else 0.0,
        )

    def product_range(self, *factors: Tensor | float) -> Tensor | float:
        """The scale that underflow or overflow adds to a product, whatever the order of its factors."""
        if not self.plain:
            return 0.0
        sizes = [torch.as_tensor(factor, dtype=torch.float64).abs() for factor in factors]
        # The largest and the smallest partial product that any order can reach.
        large = math.prod(size.clamp_min(1) for size in sizes)
        small = math.prod(size.clamp_max(1) for size in sizes)
        assert isinstance(large, Tensor) and isinstance(small, Tensor)
        lost = torch.where(small < self.smallest_normal, self.floor * large, 0.0)
        return torch.where(large > self.ceiling, math.inf, lost)

    def summation(self, terms: int) -> float:
        """The relative error of a sum of terms of one sign.

        Roundings in a chain of n grow as sqrt(n) when they are independent. Equal terms round the same way and
        reach n / 4, which this covers for up to 256 terms in one chain and for 65536 in 32 chains.
        """
        margin, independent, one_way = 2, 2 * math.sqrt(terms), terms / 512
        return margin + independent + one_way


FP32 = Arithmetic()


def chunks(shape: Sequence[int], device: torch.device, whole: int = 0) -> Iterator[Index]:
    """Cuts a shape into blocks, leaving its last `whole` dimensions uncut. An empty shape gives one block."""
    limit = _GPU_CHUNK if device.type == "cuda" else _CPU_CHUNK
    if len(shape) <= whole or math.prod(shape) <= limit:
        yield ()
        return
    step = max(1, limit // math.prod(shape[1:]))
    for start in range(0, shape[0], step):
        for rest in chunks(shape[1:], device, whole):
            yield (slice(start, start + step), *rest)
