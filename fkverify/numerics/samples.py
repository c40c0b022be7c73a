"""The limits on RMS error and bias, for the values that a sample really has.

A budget derives them for at least 1024 elements whose roundings are independent and uniform. Values that repeat are
fewer than they seem, and values of one pattern all round one way: `m / 255` is always rounded up in bf16.
"""

from __future__ import annotations

from functools import cached_property

import torch
from torch import Tensor

from fkverify.numerics import metrics
from fkverify.numerics.inequality import Tolerance
from fkverify.records.budgets import Limit
from fkverify.references.model import U

SMALLEST_SAMPLE = 1024
_DEVIATIONS = 5  # as in the budgets
# Of independent errors with an RMS of 1, the mean deviates by 1 / sqrt(n). If they are uniform, the RMS does by this.
_DEVIATION_OF_RMS = 0.45


def in_units(tolerance: Tolerance, error: Tensor) -> Tensor:
    """The errors that count, in units of `ulp + 2**-24 * scale`."""
    # Below the normal range most results round to zero, which is no bias of the kernel's.
    normal = tolerance.exact.abs() >= torch.finfo(tolerance.dtype).tiny
    counted = normal & error.isfinite() & ~tolerance.waived
    return (error / (tolerance.ulp + U * tolerance.scale))[counted].clamp_(-1e9, 1e9)


def _rms(values: Tensor) -> float:
    return float(values.square().mean().sqrt())


class SampleLimits:
    """The budget's own limits, unless correct rounding of these very values shows that they do not apply."""

    def __init__(self, tolerance: Tolerance, limit: Limit) -> None:
        self._tolerance, self._limit = tolerance, limit

    @cached_property
    def _widened(self) -> tuple[float, float]:
        tolerance, limit = self._tolerance, self._limit
        best = in_units(tolerance, metrics.signed_error(tolerance.exact.to(tolerance.dtype), tolerance.exact))
        if not len(best):
            return limit.rms, limit.bias
        # What correct rounding has beyond uniform errors and their chance is the values' doing.
        uniform_rms = _rms(in_units(tolerance, tolerance.ulp)) / 12**0.5
        by_chance = _DEVIATIONS * uniform_rms / len(best) ** 0.5
        rms = max(0.0, _rms(best) - uniform_rms - _DEVIATION_OF_RMS * by_chance)
        bias = max(0.0, abs(float(best.mean())) - by_chance)
        # Values that differ by a power of two have one error.
        fractions = tolerance.exact[tolerance.bounded & (tolerance.exact != 0)].frexp().mantissa.abs()
        repeats = fractions.unique(return_counts=True)[1].double()
        independent = float(repeats.sum() ** 2 / repeats.square().sum().clamp_min(1))
        too_few = _DEVIATIONS * limit.rms * max(0.0, max(independent, 1) ** -0.5 - SMALLEST_SAMPLE**-0.5)
        return limit.rms + rms + _DEVIATION_OF_RMS * too_few, limit.bias + bias + too_few

    def rms_is_over(self, rms: float) -> bool:
        return rms > self._limit.rms and rms > self._widened[0]

    def bias_is_over(self, bias: float) -> bool:
        return abs(bias) > self._limit.bias and abs(bias) > self._widened[1]

    def fail(self, error: Tensor) -> bool:
        units = in_units(self._tolerance, error)
        return len(units) >= SMALLEST_SAMPLE and (
            self.rms_is_over(_rms(units)) or self.bias_is_over(float(units.mean()))
        )
