"""From a few draws of a result's errors to the usual error of each element."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fkverify.numerics import metrics
from fkverify.numerics.yardstick.limits import as_rows

_UNIFORM_RMS = 12**-0.5  # of one rounding, in ULP
_FLUSHED = torch.finfo(torch.float32).tiny
# An element's own draws count only where they stand out: twice the RMS is passed by one normal draw in twenty.
_STANDS_OUT = 2
# A tie that none of 32 draws broke is broken with a chance of under 1 in 32, and few rows are so near a tie.
_ROWS_FOR_A_JUMP = 256


def least_usual(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """A lower bound of `Spread.usual`, for each row: a ULP is over eps / 2 of its value."""
    return rms_of_rows(exact) * (_UNIFORM_RMS * torch.finfo(dtype).eps / 2)


def rms_of_rows(values: Tensor) -> Tensor:
    return torch.linalg.vector_norm(rows := as_rows(values), dim=1, keepdim=True) / math.sqrt(rows.shape[1])


def _pooled(squares: Tensor) -> Tensor:
    """The RMS of an element's row, and more in a column that is worse than the others."""
    table = as_rows(squares)
    rows = table.nanmean(1, keepdim=True)
    columns = (table / rows).nanmean(0, keepdim=True).nan_to_num_(1.0).clamp_min_(1)
    return torch.fmax(rows * columns, table / _STANDS_OUT**2).sqrt_().reshape(squares.shape)


class Spread:
    """The errors of one result over several draws."""

    def __init__(self, exact: Tensor) -> None:
        self.exact, self.draws = exact.double(), 0
        self._squares, self._largest = torch.zeros_like(self.exact), torch.zeros_like(self.exact)

    def add(self, drawn: Tensor) -> None:
        drawn = drawn.double()
        error = torch.where(drawn == self.exact, 0.0, drawn - self.exact).abs_().nan_to_num_(math.inf, math.inf)
        self._squares += error.square()
        self._largest = torch.maximum(self._largest, error)
        self.draws += 1

    def largest(self) -> Tensor:
        """Each element's largest error in any draw."""
        return self._largest

    def usual(self, dtype: torch.dtype) -> Tensor:
        """Each element's RMS error. It is at least that of rounding to `dtype`, and infinite where a draw was NaN."""
        if not self.exact.numel():
            return self._squares
        known = self._squares.isfinite() & (self.exact.abs() <= torch.finfo(dtype).max)

        def where_known(squares: Tensor) -> Tensor:
            return squares.masked_fill(~known, math.nan)

        drawn = _pooled(where_known(self._squares / max(self.draws, 1)))
        stored = _pooled(where_known((_UNIFORM_RMS * metrics.ulp(self.exact, dtype)).square()))
        # What the reference gets exactly, such as a first step's 0, is a difference in another form of the same sum.
        # So no element is held to less than the typical one.
        usual = torch.maximum(drawn, stored)
        typical = usual.masked_fill(self.exact == 0, math.nan).nanmedian().nan_to_num(0.0)
        usual = usual.nan_to_num_(0.0).clamp_min_(typical + _FLUSHED)
        return usual.masked_fill_(~self._squares.isfinite(), math.inf)

    def with_rare_jumps(self, usual: Tensor, got: Tensor, multiple: float) -> Tensor:
        """`usual`, raised in a few rows that are over a `multiple` of it, but no further off than a draw's row was.

        That is what another expert or another fp4 code does to a row, and it may happen where no draw had it.
        """
        if got.numel() < _ROWS_FOR_A_JUMP or len(as_rows(got)) < _ROWS_FOR_A_JUMP:
            return usual
        error, size = (got.double() - self.exact).abs_(), rms_of_rows(self.exact)
        is_over = rms_of_rows(error / usual) > multiple
        if not 0 < int(is_over.sum()) <= len(is_over) // _ROWS_FOR_A_JUMP:
            return usual
        farthest = (rms_of_rows(self._largest) / size).nan_to_num_(0.0, 0.0).max()
        has_jumped = is_over & (rms_of_rows(error) <= farthest * size)
        return torch.maximum(as_rows(usual), torch.where(has_jumped, rms_of_rows(error), 0.0)).reshape(usual.shape)
