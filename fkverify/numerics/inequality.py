"""The budget's inequality and its waivers: `|got - exact| <= max_ulp * ulp(exact) + cond * 2**-24 * scale`."""

from __future__ import annotations

import math
from functools import cached_property

import torch
from torch import Tensor

from fkverify.numerics import metrics
from fkverify.records.budgets import MEASURED, Limit
from fkverify.references.model import Exact, U


class Tolerance:
    """What a limit allows each element of a result in `dtype`."""

    def __init__(self, exact: Exact, dtype: torch.dtype, limit: Limit) -> None:
        self._reference, self.dtype, self._limit = exact, dtype, limit
        self.exact, self.scale = exact.value.double(), exact.scale.expand_as(exact.value)
        self._unbounded: Tensor | None = None  # None saves the usual case some passes
        if not bool(self.scale.isfinite().all()):
            self._unbounded = self.scale.isinf() | (self.scale.isnan() & self.exact.isfinite())
            self.scale = self.scale.nan_to_num(0.0, 0.0)
        self.ulp = metrics.ulp(self.exact, dtype)
        self.allowed = (self.ulp * limit.max_ulp).add_(self.scale, alpha=limit.cond * U)

    def error(self, got: Tensor) -> Tensor:
        """Positive away from zero, and 0 where a waiver admits the result."""
        error, nan_allowed = metrics.signed_error(got, self._reference.value), self._reference.nan_allowed
        if nan_allowed is not None and bool(nan_allowed.any()):
            error.masked_fill_(nan_allowed & got.double().isnan(), 0.0)
        if self._unbounded is not None:
            # A number must not hide a NaN or an infinity, and those are admitted only where the reference says so.
            is_number, may_be_none = got.double().isfinite(), True if nan_allowed is None else nan_allowed
            error.masked_fill_(
                self._unbounded & ((is_number & self.exact.isfinite()) | (~is_number & may_be_none)), 0.0
            )
        return error

    @cached_property
    def waived(self) -> Tensor:
        """Where any number passes."""
        if self._unbounded is None:
            return torch.zeros_like(self.exact, dtype=torch.bool)
        return self._unbounded & self.exact.isfinite()

    @cached_property
    def bounded(self) -> Tensor:
        """Where the result must be a number near the exact one."""
        largest = torch.finfo(self.dtype).max if self.dtype.is_floating_point else math.inf
        return (self.exact.abs() <= largest) & ~self.waived

    @cached_property
    def loose(self) -> Tensor:
        """Where the bound is finite, and yet every plausible number passes.

        A result that cancels to 0 is held to a bound that is larger than itself, and is checked all the same. So the
        yardstick is the largest result nearby, and at least 1.
        """
        largest = self.exact.abs().nan_to_num_(0.0, 0.0).max()
        # A measured bound is in proportion to its case, however small, so there the least is what may underflow.
        underflow = self._limit.cond * torch.finfo(self.dtype).tiny if self.dtype.is_floating_point else 1
        largest = largest.clamp_min(2 * underflow if self._limit.arithmetic == MEASURED and underflow < 1 else 1)
        return (self.allowed > largest) & self.bounded
