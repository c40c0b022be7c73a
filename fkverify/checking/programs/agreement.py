"""Whether two results that were computed with the roundings off are the same function's.

What is left between two right ones is the rounding of fp32 constants, as far as the formula's conditioning enlarges
it. So the limit is a multiple of what fp32 steps cost, as in the logic test of `compare`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fkverify.checking import patterns

_ROUNDING = 0.42 * 2.0**-24  # the RMS of one rounding to fp32, relative to the value
# A constant is wrong by up to 2.4 such roundings, the same in every element, and this admits four of them in a row.
RMS_MARGIN = 10
ELEMENT_MARGIN = 40  # the largest of many errors is some four times their RMS
LEAST_LIMIT = RMS_MARGIN * _ROUNDING
LARGEST_VALUE = 2.0**24  # a larger one that both sides have stands for infinity, and would hide all the others


def rms(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest and largest * float((values / largest).square().mean().sqrt())


class Distance:
    """The distance of `got` from `expected`, both in float64.

    Elements that are not finite on both sides are left out.

    Each of `shifts` is how `got - expected` changed in a run with fp32 steps and nudged constants. Without them the
    limit is that of a well-conditioned formula. `noise` is an absolute error that any element may have, and `allowed`
    a relative one.
    """

    def __init__(
        self, got: Tensor, expected: Tensor, shifts: Sequence[Tensor] = (), noise: float = 0.0, allowed: float = 0.0
    ) -> None:
        is_mask = (expected.abs() > LARGEST_VALUE) & ((got - expected).abs() <= LEAST_LIMIT * expected.abs())
        counts = got.isfinite() & expected.isfinite()
        if (counts & ~is_mask).any():
            counts &= ~is_mask
        self._got, self._expected = torch.where(counts, got, 0.0), torch.where(counts, expected, 0.0)
        self.elements = int(counts.sum())
        self._size = rms(expected[counts])
        self._spread = float(expected[counts].max() - expected[counts].min()) if self.elements else 0.0
        error = (self._got - self._expected).abs()
        moved = [shift[counts].nan_to_num(0.0, 0.0, 0.0).abs() for shift in shifts if self.elements]
        self._rms = rms(error[counts])
        self._rms_limit = RMS_MARGIN * max([_ROUNDING * self._size, *map(rms, moved)]) + noise + allowed * self._size
        most_moved = max((float(shift.max()) for shift in moved), default=0.0)
        relative = ELEMENT_MARGIN * (_ROUNDING + allowed / RMS_MARGIN)
        self._is_off = error > relative * (self._expected.abs() + self._size) + RMS_MARGIN * most_moved + noise
        self._largest = float(error.max()) if error.numel() else 0.0

    def _relative(self, value: float) -> float:
        return value / self._size if self._size else math.inf if value else 0.0

    @property
    def relative(self) -> float:
        return self._relative(self._rms)

    @property
    def limit(self) -> float:
        """The limit on `relative`."""
        return self._relative(self._rms_limit)

    @property
    def is_of_a_constant(self) -> bool:
        """Whether many wrong functions would give the expected result too: zeros, or the 1 to which rows sum."""
        return not self._size or (self.elements > 1 and self._spread <= LEAST_LIMIT * self._size)

    @property
    def is_within_limit(self) -> bool:
        return self._rms <= self._rms_limit and not bool(self._is_off.any())

    def __str__(self) -> str:
        wrong = self._is_off if self._is_off.any() else (self._got - self._expected).abs() > self._rms_limit
        pattern = patterns.describe(self._got, self._expected, wrong)
        if self._size and self._rms > self._rms_limit:
            return f"{self.relative:.1e} away, where a right kernel is within {self.limit:.0e}; {pattern}"
        return f"off by up to {self._largest:.1e}; {pattern}"
