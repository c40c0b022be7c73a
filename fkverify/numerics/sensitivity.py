"""Measures what a pass is worth, by judging perturbed copies of the exact result."""

from __future__ import annotations

import bisect
import math

from fkverify.numerics.inequality import Tolerance
from fkverify.numerics.samples import SampleLimits
from fkverify.numerics.yardstick.limits import MeasuredLimits

# From below fp32's precision up to 100%, in steps that print well.
_ERRORS = [*(float(f"{digits}e{power}") for power in range(-8, 0) for digits in (1, 1.5, 2, 3, 5, 7)), 1.0]


def smallest_caught(tolerance: Tolerance, sample: SampleLimits | MeasuredLimits | None) -> float:
    """The smallest relative error that fails if every element has it, whether too large or too small.

    The copy is rounded to the result's dtype, as a kernel's would be. Infinite if even 100% would pass. Integers
    are perturbed by 1, and give 0 if that fails.
    """
    if not tolerance.dtype.is_floating_point:
        return 0.0 if bool((tolerance.allowed < 1).any()) else math.inf

    def fails(factor: float) -> bool:
        error = tolerance.error((tolerance.exact * factor).to(tolerance.dtype))
        return bool((error.abs() > tolerance.allowed).any()) or (sample is not None and sample.fail(error))

    at = bisect.bisect_left(_ERRORS, True, key=lambda error: fails(1 + error) and fails(1 - error))
    return _ERRORS[at] if at < len(_ERRORS) else math.inf


def passing_constants(tolerance: Tolerance) -> tuple[float, float]:
    """The lowest and the highest number that is within the bound of every element."""
    free = ~tolerance.bounded
    lowest = (tolerance.exact - tolerance.allowed).masked_fill_(free, -math.inf).max()
    highest = (tolerance.exact + tolerance.allowed).masked_fill_(free, math.inf).min()
    if not tolerance.dtype.is_floating_point:
        lowest, highest = lowest.ceil(), highest.floor()
    return float(lowest), float(highest)
