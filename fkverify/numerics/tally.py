"""Compares one output with its reference, a chunk at a time."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fkverify.numerics import metrics, samples, sensitivity
from fkverify.numerics.inequality import Tolerance
from fkverify.numerics.samples import SampleLimits
from fkverify.numerics.yardstick.limits import Excess, MeasuredLimits
from fkverify.records import dtypes
from fkverify.records.budgets import MEASURED
from fkverify.records.histogram import ERRORS, INPUTS, Bins
from fkverify.records.results import SUM_UNIT, Row, Worst, Worth
from fkverify.references.model import Exact, Piece

# A relative error past this, at so many times its budget, is no matter of rounding.
_GROSS, GROSS_SHARE = 2.0**-4, 8
_PLOTTED = 1 << 16  # elements of a chunk that go into the plot of error against input
_PERTURBED = 1 << 9  # elements of a chunk that are perturbed. More could only show a smaller error caught.
# Under `measured`, a result that fails is held against more draws, and what is said to be caught must fail then too.
# Of a sample's 12 draws the first may have been exact, and chance in the others overstates a squared ratio by 11 / 9.
# Another case has had only one draw, and shows no small error.
_WITH_MORE_DRAWS, _CAUGHT_BY_ONE_DRAW = (12 / 11 * 11 / 9) ** 0.5, 0.01


def _bin(values: Tensor, bins: Bins) -> Tensor:
    """Indices from 0, for `-bins.last`, up. An fp32's leading bits are its bin."""
    single = values.float()
    leading = single.abs().view(torch.int32) >> (23 - bins.bits)
    size = (leading - (((127 + bins.lowest) << bins.bits) - 1)).clamp_(0, bins.last)
    return torch.where(single < 0, -size, size).add_(bins.last).flatten()


class Tally:
    """Gathers the chunks of one output into a row."""

    def __init__(self, row: Row, got: Tensor, sample: bool) -> None:
        self._row, self._got = row, got
        is_rounded = not dtypes.is_quantised(row.output_dtype)  # the others are exact but for ties
        self._has_yardstick = is_rounded and row.budget.arithmetic == MEASURED  # it then comes in one piece
        self._sample = sample and is_rounded and not self._has_yardstick
        self._is_kept_whole = sample and is_rounded
        self.excess: Excess | None = None  # over the yardstick's error
        self._counts = torch.zeros(2 * ERRORS.last + 1, dtype=torch.int64, device=got.device)
        self._curve = torch.full((2 * INPUTS.last + 1,), -1.0, dtype=torch.float64, device=got.device)
        self._kept: list[Tensor] = []  # some exact values over their scales, to be perturbed
        self._constants = -math.inf, math.inf
        self.nonfinite = 0  # elements that are over budget because one side is NaN or infinite
        self.first_nonfinite: Worst | None = None
        self.worst_finite: tuple[float, Worst] | None = None
        self.gross = False
        self.is_measured = got.is_floating_point()  # integers only if the reference gives them

    def add(self, piece: Piece) -> None:
        got, row, self.is_measured = self._got[piece.where], self._row, True
        if not got.numel():
            return
        tolerance = Tolerance(piece.exact, got.dtype, row.budget)
        error = tolerance.error(got)
        ulps = error / tolerance.ulp
        self._note_worst(piece, tolerance, error, ulps)
        self._note_spread(ulps, piece.exact.against)
        self._note_worth(tolerance)
        row.elements += got.numel()
        row.waived += int(tolerance.waived.sum())
        row.loose += int(tolerance.loose.sum())
        if self._has_yardstick:
            self.excess = MeasuredLimits(tolerance, row.budget).worst(error)
        if self._sample:
            units = samples.in_units(tolerance, error)
            row.sampled += units.numel()
            row.error_sum += round(math.fsum(units.tolist()) / SUM_UNIT)
            row.square_sum += round(math.fsum(units.square().tolist()) / SUM_UNIT)

    def _note_worst(self, piece: Piece, tolerance: Tolerance, error: Tensor, ulps: Tensor) -> None:
        got, exact, row = self._got[piece.where], tolerance.exact, self._row
        share = error.abs().div_(tolerance.allowed)

        def element(flat: Tensor) -> Worst:
            at = int(flat)
            result, right, distance = (float(each.reshape(-1)[at]) for each in (got, exact, ulps))
            return Worst(metrics.locate(at, got.shape, piece.where), got=result, exact=right, ulp=abs(distance))

        used, at = share.flatten().max(0)
        if row.worst is None or float(used) > row.budget_used:
            row.budget_used, row.worst = float(used), element(at)
        if used <= 1:
            return
        over = share > 1
        largest = torch.finfo(got.dtype).max if got.is_floating_point() else math.inf
        special = over & ~(got.double().isfinite() & (exact.abs() <= 2 * largest))
        row.over_budget += int(over.sum())
        self.nonfinite += int(special.sum())
        if self.first_nonfinite is None and special.any():
            self.first_nonfinite = element(special.flatten().byte().argmax())
        used, at = share.masked_fill_(special, 0.0).flatten().max(0)
        if used > (self.worst_finite[0] if self.worst_finite else 1):
            self.worst_finite = float(used), element(at)
        self.gross |= bool(((share > GROSS_SHARE) & (error.abs() > _GROSS * exact.abs())).any())

    def _note_spread(self, ulps: Tensor, against: Tensor | None) -> None:
        self._row.max_ulp = max(self._row.max_ulp, float(ulps.abs().max()))
        self._counts += torch.bincount(_bin(ulps, ERRORS), minlength=len(self._counts))
        if against is not None:
            step = slice(None, None, (ulps.numel() // _PLOTTED) | 1)
            bins = _bin(against.expand_as(ulps).flatten()[step], INPUTS).long()
            self._curve.scatter_reduce_(0, bins, ulps.flatten()[step].abs(), "amax")

    def _note_worth(self, tolerance: Tolerance) -> None:
        lowest, highest = sensitivity.passing_constants(tolerance)
        self._constants = max(self._constants[0], lowest), min(self._constants[1], highest)
        # An error shows first where the bound is tightest. A sample is kept whole, for its RMS error and bias.
        size = tolerance.exact.abs() if self._got.is_floating_point() else 1
        tightness = (size / tolerance.allowed).masked_fill_(~tolerance.bounded, -1).flatten()
        count = len(tightness) if self._is_kept_whole else min(len(tightness), _PERTURBED)
        tightest, at = tightness.topk(count, sorted=False)
        exact, scale = (values.flatten()[at[tightest >= 0]] for values in (tolerance.exact, tolerance.scale))
        self._kept.append(torch.stack([exact, scale]).cpu())

    @cached_property
    def _kept_tolerance(self) -> Tolerance:
        exact, scale = torch.cat([torch.empty(2, 0, dtype=torch.float64), *self._kept], 1)
        scale = scale * _WITH_MORE_DRAWS if self._has_yardstick else scale
        return Tolerance(Exact(exact, scale), self._got.dtype, self._row.budget)

    @cached_property
    def sample_limits(self) -> SampleLimits | None:
        """The limits on RMS error and bias, once all chunks are in."""
        enough = self._row.sampled >= samples.SMALLEST_SAMPLE
        return SampleLimits(self._kept_tolerance, self._row.budget) if enough else None

    def row(self) -> Row:
        """The output's row, once all chunks are in."""
        return self._finished_row

    @cached_property
    def _finished_row(self) -> Row:
        counts, curve = enumerate(self._counts.tolist(), -ERRORS.last), enumerate(self._curve.tolist(), -INPUTS.last)
        kept, is_whole = self._kept_tolerance, self._has_yardstick and self._is_kept_whole
        limits = MeasuredLimits(kept, self._row.budget) if is_whole else self.sample_limits
        least = _CAUGHT_BY_ONE_DRAW if self._has_yardstick and not is_whole else 0.0
        return replace(
            self._row,
            cases=1,
            budget_used=max(self._row.budget_used, self.excess.share if self.excess else 0.0),
            worth=Worth(max(sensitivity.smallest_caught(kept, limits), least), *self._constants),
            histogram={str(index): count for index, count in counts if count},
            max_ulp_by_input={str(index): float(f"{value:.4g}") for index, value in curve if value >= 0},
        )
