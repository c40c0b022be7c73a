"""Keeps the worst of billions of results, with one wait for the device a chunk."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fkverify.numerics import metrics


@dataclass
class Extreme:
    """The largest value of one measure of error, and where it was."""

    value: float = -1.0
    inputs: list[float] = field(default_factory=list)
    got: float = 0.0
    exact: float = 0.0


class Extremes:
    """The worst errors so far: in ULPs, as a share of the bound, and relative."""

    def __init__(self) -> None:
        self.ulp, self.share, self.relative = Extreme(), Extreme(), Extreme()
        self.count = self.flushed = 0

    def add(
        self, inputs: Sequence[Tensor], got: Tensor, exact: Tensor, error: Tensor, ulp: Tensor, allowed: Tensor | None
    ) -> None:
        """Takes in one chunk. `error` is absolute, and 0 where nothing is promised.

        A wrong NaN or infinity has an infinite error, which is past any bound, even one that is not finite there.
        """
        size, tiny = exact.abs(), torch.finfo(got.dtype).tiny
        measures = [(self.ulp, error / ulp), (self.relative, torch.where(size >= tiny, error / size, 0.0))]
        measures += [] if allowed is None else [(self.share, (error / allowed).masked_fill_(error.isinf(), torch.inf))]
        found = []
        for _, values in measures:
            largest, at = values.nan_to_num_(0.0, torch.inf).flatten().max(0, keepdim=True)
            found += [largest, *(each.reshape(-1)[at].double() for each in (got, exact, *inputs))]
        found.append(((got == 0) & (size > ulp)).sum().double()[None])
        *numbers, flushed = torch.cat(found).tolist()
        self.count, self.flushed, width = self.count + got.numel(), self.flushed + int(flushed), 3 + len(inputs)
        for index, (extreme, _) in enumerate(measures):
            value, result, right, *where = numbers[index * width : (index + 1) * width]
            if value > extreme.value:
                extreme.value, extreme.inputs, extreme.got, extreme.exact = value, where, result, right


def absolute_error(got: Tensor, exact: Tensor) -> tuple[Tensor, Tensor]:
    """The error, and the ULP."""
    return metrics.signed_error(got, exact).abs_(), metrics.ulp(exact, got.dtype)
