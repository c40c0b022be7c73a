"""Holds a result's errors against the yardstick's: as a whole, in each row and in each column."""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fkverify.numerics import metrics
from fkverify.numerics.inequality import Tolerance
from fkverify.records.budgets import Limit
from fkverify.references.model import U

_SHORTEST_ROW = 8  # shorter ones are joined with their neighbours, or an RMS would mean little
# The RMS of n normal errors passes 1 + 3 / sqrt(n) of its true value about once in 10**5 times.
_CHANCE = 3
Count = TypeVar("Count", float, Tensor)


def with_chance(count: Count) -> Count:
    """How many times its true value the RMS of so many errors may be."""
    return 1 + _CHANCE / count**0.5


def row_axes(shape: torch.Size) -> int:
    """How many of the last axes make a row."""
    axes = range(1, len(shape) + 1)
    return next((count for count in axes if math.prod(shape[-count:]) >= _SHORTEST_ROW), len(shape))


def as_rows(values: Tensor) -> Tensor:
    return values.reshape(-1, math.prod(values.shape[values.dim() - row_axes(values.shape) :]))


class Excess(NamedTuple):
    """How far the worst part of a result goes."""

    share: float  # of its limit
    times: float  # the yardstick's error
    where: str  # empty for the whole


class MeasuredLimits:
    """The limits of the budget `measured`. `limit.rms` is the multiple of the yardstick's error that is allowed."""

    def __init__(self, tolerance: Tolerance, limit: Limit) -> None:
        self._tolerance, self._multiple = tolerance, limit.rms

    def worst(self, error: Tensor) -> Excess:
        """The whole comes first if it fails: its figure is the one that a reader can use."""
        tolerance, shape = self._tolerance, error.shape
        counted = tolerance.bounded & error.isfinite() & (tolerance.scale > 0)
        if not bool(counted.any()):
            return Excess(0.0, 0.0, "")
        squares = as_rows(torch.where(counted, error / (U * tolerance.scale), 0.0).square_())
        counted = as_rows(counted)
        split = len(shape) - row_axes(shape)
        parts = [("", (0, 1), shape[:0]), ("row", (1,), shape[:split]), ("column", (0,), shape[split:])]
        worst = Excess(0.0, 0.0, "")
        for part, axes, places in parts:
            count = counted.sum(axes).clamp_min(1).double().reshape(-1)
            times = (squares.sum(axes).reshape(-1) / count).sqrt_()
            share, at = (times / (self._multiple * with_chance(count))).max(0)
            if float(share) > worst.share:
                index = metrics.locate(int(at), places, ())
                worst = Excess(float(share), float(times[at]), f"{part} {index}" if index else "")
            if worst.share > 1:
                break
        return worst

    def fail(self, error: Tensor) -> bool:
        if bool((error.abs() <= self._tolerance.scale * (self._multiple * U)).all()):  # so no RMS is over either
            return False
        return self.worst(error).share > 1
