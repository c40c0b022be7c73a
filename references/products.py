"""Matrix products, and the size of their rounding errors.

A sum of K products p in fp32 errs by the sum of its roundings, each at most u times a partial sum. The textbook bound
takes every partial sum as the sum of |p| and every rounding at its worst, and at K = 6144 passes TF32. But roundings
are independent, so they add as sqrt(K), and the partial sums of an order that does not look at the signs are about

    norm + drift:   norm = sqrt(sum of p**2),   drift = how far the sums of eighths of K can add up on one side.

A single chain, the worst such order, has a standard deviation of at most 0.58 * sqrt(K) times its typical partial sum.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import mpmath
import torch
from torch import Tensor

from fkverify.references.model import Arithmetic, U, chunks

_BLOCKS = 8
# A tensor core takes 16 products a step. It truncates each of them, and the sum: 2.5 ULP or 3.6 u of the partial sum on
# average, if all have one sign. The partial sums average half the drift.
_STEP, _TRUNCATION = 16, 2.0
# Two bf16 terms hold a weight to 2**-17 = 128 u at worst, with an RMS of 41 u. Independent errors stay within 6 RMS.
_TWO_TERMS, _TWO_TERMS_SPREAD, _TWO_TERMS_DEPTH = 128.0, 246.0, 512
SPREAD = 2.6  # likewise: a rounding has an RMS of 0.43 of its largest value


class Sums(NamedTuple):
    value: Tensor
    size: Tensor  # the sum of |p|
    norm: Tensor
    drift: Tensor
    factors: Tensor  # the sum of both factors' sizes
    depth: int  # K

    def rounded_terms(self) -> Tensor:
        """The effect of an independent relative error of up to 1 in each product."""
        return torch.minimum(self.size, SPREAD * self.norm)

    def scale(self, arithmetic: Arithmetic, tensor_core: bool = False) -> Tensor:
        """The scale of each sum.

        With `tensor_core`, the sum may stay in its truncating accumulator from start to end.
        """
        scale = math.sqrt(self.depth) * (self.norm + self.drift) + arithmetic.floor * self.depth
        if arithmetic.step:  # a CPU's 16-bit products take a subnormal factor for 0
            scale += arithmetic.floor * self.factors
        if tensor_core:
            scale += truncation(self.depth) * self.drift
        return scale.masked_fill_(~(self.size < arithmetic.ceiling), math.inf)

    def split_weight_scale(self) -> Tensor:
        """What two bf16 terms add. A subnormal weight is held to 2**-141."""
        weights = torch.minimum(_TWO_TERMS * self.size, _TWO_TERMS_SPREAD * self.norm) + self.factors * 2.0**-141 / U
        return weights + truncation(min(self.depth, _TWO_TERMS_DEPTH)) * self.drift


def truncation(depth: int) -> float:
    return _TRUNCATION * math.ceil(depth / _STEP)


def row_chunks(rows: int, *widths: int, device: torch.device) -> list[tuple[slice, ...]]:
    return [where or (slice(0, rows),) for where in chunks((rows, max(*widths, 1)), device, whole=1)]


def sums(a: Tensor, b: Tensor) -> Sums:
    """The sums of `a @ b.T`. `b` is widened a few rows at a time."""
    a, depth = a.double(), a.shape[1]
    sizes, squares, parts = a.abs(), a.square(), []
    blocks = max(1, min(_BLOCKS, depth))  # any more would be empty
    for where in row_chunks(len(b), depth, device=b.device):
        rows = b[where].double()
        pairs = zip(a.tensor_split(blocks, 1), rows.T.tensor_split(blocks), strict=True)
        block_sums = torch.stack([left @ right for left, right in pairs])
        value, row_sizes = block_sums.sum(0), rows.abs()
        size, norm = sizes @ row_sizes.T, (squares @ rows.square().T).sqrt_()
        drift, factors = (block_sums.abs_().sum(0) + value.abs()) / 2, sizes.sum(1, keepdim=True) + row_sizes.sum(1)
        parts.append((value, size, norm, drift, factors))
    joined = parts[0] if len(parts) == 1 else (torch.cat(field, 1) for field in zip(*parts, strict=True))
    value, size, norm, drift, factors = joined
    return Sums(value=value, size=size, norm=norm, drift=drift, factors=factors, depth=depth)


def row_sums(a: Tensor, b: Tensor) -> Sums:
    """The sums of each row of `a` times the same row of `b`."""
    a, b = a.double(), b.double()
    terms = a * b
    block_sums = torch.stack([block.sum(1) for block in terms.tensor_split(_BLOCKS, 1)])
    value = block_sums.sum(0)
    return Sums(
        value=value,
        size=terms.abs().sum(1),
        norm=terms.square().sum(1).sqrt_(),
        drift=(block_sums.abs().sum(0) + value.abs()) / 2,
        factors=a.abs().sum(1) + b.abs().sum(1),
        depth=a.shape[1],
    )


def _repeats(values: Tensor) -> Tensor:
    """How often each element's size occurs in its row, to fp32's precision."""
    sizes = values.abs().float().contiguous()
    ordered = sizes.sort().values
    return (torch.searchsorted(ordered, sizes, right=True) - torch.searchsorted(ordered, sizes)).clamp_min_(1)


def independent(errors: Tensor, b: Tensor, alike: Tensor | None = None) -> Tensor:
    """The effect on `a @ b.T` of independent errors in `a`, each within its bound in `errors`.

    Equal values round the same way, as those of repeated tokens do. Given `a` as `alike`, n equal values in a row
    count as one error of n times the size.
    """
    errors = errors.nan_to_num(math.inf, math.inf)
    squares = errors.square() if alike is None else errors.square() * _repeats(alike)
    parts = []
    for where in row_chunks(len(b), b.shape[1], device=b.device):
        rows = b[where].double()
        parts.append(torch.minimum(errors @ rows.abs().T, SPREAD * (squares @ rows.square().T).sqrt_()))
    return torch.cat(parts, 1)


def twin(a: list[list[float]], b: list[list[float]]) -> list[list[mpmath.mpf]]:
    """`a @ b.T` in the caller's precision."""
    return [[mpmath.fdot(x, y) for y in b] for x in a]
