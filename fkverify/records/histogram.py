"""The bins in which a run file keeps errors. They are fixed, so that runs merge by adding counts."""

from __future__ import annotations

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Bins:
    """Bins on a log scale.

    Bin 0 holds sizes below 2**lowest. Bins 1, 2, ... cut each later binade into 2**bits equal parts, and their
    negatives hold the negative values. The last bin has no upper end.
    """

    lowest: int
    highest: int
    bits: int

    @property
    def last(self) -> int:
        return ((self.highest - self.lowest) << self.bits) + 1

    def upper_edge(self, index: int) -> float:
        """The largest size in a bin."""
        binade, part = divmod(abs(index), 1 << self.bits)
        return math.inf if abs(index) >= self.last else 2.0 ** (self.lowest + binade) * (1 + part / (1 << self.bits))


ERRORS = Bins(lowest=-4, highest=20, bits=3)  # signed error in ULPs; positive is away from zero
INPUTS = Bins(lowest=-4, highest=8, bits=1)


def percentile(counts: dict[str, int], fraction: float) -> float:
    """An upper bound on that quantile of the errors' sizes, within 12.5%."""
    remaining = fraction * sum(counts.values())
    for index in sorted(counts, key=lambda key: abs(int(key))):
        remaining -= counts[index]
        if remaining <= 0:
            return ERRORS.upper_edge(int(index))
    return 0.0
