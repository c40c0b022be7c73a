"""Compares one output with its reference, a chunk at a time."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from fkverify import metrics
from fkverify.histogram import ERRORS, INPUTS, Bins
from fkverify.references.model import Piece, U
from fkverify.runs import SUM_UNIT, Row, Worst

_GROSS = 2.0**-4  # a relative error past this is no matter of rounding
_PLOTTED = 1 << 16  # elements of a chunk that go into the plot of error against input


def _bin(values: Tensor, bins: Bins) -> Tensor:
    """Indices from 0, for `-bins.last`, up. An fp32's leading bits are its bin."""
    single = values.float()
    leading = single.abs().view(torch.int32) >> (23 - bins.bits)
    size = (leading - (((127 + bins.lowest) << bins.bits) - 1)).clamp_(0, bins.last)
    return torch.where(single < 0, -size, size).add_(bins.last).flatten()


class Tally:
    """Gathers the chunks of one output into a row."""

    def __init__(self, row: Row, got: Tensor, sample: bool) -> None:
        self._row, self._got, self._sample = row, got, sample
        self._counts = torch.zeros(2 * ERRORS.last + 1, dtype=torch.int64, device=got.device)
        self._curve = torch.full((2 * INPUTS.last + 1,), -1.0, dtype=torch.float64, device=got.device)
        self.nonfinite = 0  # elements that are over budget because one side is NaN or infinite
        self.first_nonfinite: Worst | None = None
        self.worst_finite: tuple[float, Worst] | None = None
        self.gross = False

    def add(self, piece: Piece) -> None:
        got, (exact, scale, against, nan_allowed), row = self._got[piece.where], piece.exact, self._row
        if not got.numel():
            return
        spacing, error = metrics.ulp(exact, got.dtype), metrics.signed_error(got, exact)
        if nan_allowed is not None and bool(nan_allowed.any()):
            error.masked_fill_(nan_allowed & got.isnan(), 0.0)
        if not bool(scale.isfinite().all()):
            # A waived element is still wrong if it hides a NaN or an infinity.
            waived = (scale.isinf() | (scale.isnan() & exact.isfinite())) & (exact.isfinite() | ~got.isfinite())
            row.waived += int(waived.sum())
            error, scale = error.masked_fill_(waived, 0.0), scale.nan_to_num(0.0, 0.0)
        ulps = error / spacing
        share = error.abs().div_((spacing * row.budget.max_ulp).add_(scale, alpha=row.budget.cond * U))

        def element(flat: Tensor) -> Worst:
            at = int(flat)
            values = [float(each.reshape(-1)[at]) for each in (got, exact, ulps)]
            return Worst(metrics.locate(at, got.shape, piece.where), values[0], values[1], abs(values[2]))

        used, at = share.flatten().max(0)
        if row.worst is None or float(used) > row.budget_used:
            row.budget_used, row.worst = float(used), element(at)
        if used > 1:
            over = share > 1
            special = over & ~(got.isfinite() & (exact.abs() <= 2 * torch.finfo(got.dtype).max))
            row.over_budget += int(over.sum())
            self.nonfinite += int(special.sum())
            if self.first_nonfinite is None and special.any():
                self.first_nonfinite = element(special.flatten().byte().argmax())
            used, at = share.masked_fill_(special, 0.0).flatten().max(0)
            if used > (self.worst_finite[0] if self.worst_finite else 1):
                self.worst_finite = float(used), element(at)
            self.gross |= bool(((share > 8) & (error.abs() > _GROSS * exact.abs())).any())

        row.elements += got.numel()
        row.max_ulp = max(row.max_ulp, float(ulps.abs().max()))
        self._counts += torch.bincount(_bin(ulps, ERRORS), minlength=len(self._counts))
        if against is not None:
            step = slice(None, None, (got.numel() // _PLOTTED) | 1)
            bins = _bin(against.expand_as(ulps).flatten()[step], INPUTS).long()
            self._curve.scatter_reduce_(0, bins, ulps.flatten()[step].abs(), "amax")
        if self._sample:
            # Below the normal range most results round to zero, which is no bias of the kernel's.
            kept = (exact.abs() >= torch.finfo(got.dtype).tiny) & error.isfinite()
            units = (error / (spacing + U * scale))[kept].clamp_(-1e9, 1e9)
            row.sampled += units.numel()
            row.error_sum += round(math.fsum(units.tolist()) / SUM_UNIT)
            row.square_sum += round(math.fsum(units.square().tolist()) / SUM_UNIT)

    def row(self) -> Row:
        counts, curve = enumerate(self._counts.tolist(), -ERRORS.last), enumerate(self._curve.tolist(), -INPUTS.last)
        return replace(
            self._row,
            cases=1,
            histogram={str(index): count for index, count in counts if count},
            max_ulp_by_input={str(index): float(f"{value:.4g}") for index, value in curve if value >= 0},
        )
