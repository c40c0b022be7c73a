"""Counts work, so that a budget of it gives the same run on every machine.

The unit is a second of one core. The prices are fitted to the study of other people's kernels, and leave out compiles.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

CALL = 1e-2  # of a target, with its guarded memory and the reading of its results
TILE_OPERATION, TILE_ELEMENT, TILE_PRODUCT = 1.2e-5, 3e-9, 6e-10
WARP_INSTRUCTION, UNIT_CALL = 3e-8, 6e-5
REFERENCE_STEP, REFERENCE_ELEMENT, REFERENCE_PRODUCT = 3e-5, 2e-9, 6e-11  # in float64
CASE_ELEMENT = 1.5e-7  # of its inputs, which are drawn and copied, and of the results that are measured
ROUNDED_STEP = 5  # times as much

_NANOSECONDS = 1e9  # whole ones add up alike in any order


@dataclass
class Meter:
    nanoseconds: int = 0
    largest_part: float = 0.0  # seconds, of one metered block inside this one

    @property
    def seconds(self) -> float:
        return self.nanoseconds / _NANOSECONDS


_meters: list[Meter] = []


def of_a_reference(steps: float, elements: float, products: float, is_rounded: bool = False) -> float:
    """One run of it: its ops, the elements that they give, and the multiplications of its products."""
    seconds = steps * REFERENCE_STEP + elements * REFERENCE_ELEMENT
    return seconds * (ROUNDED_STEP if is_rounded else 1) + products * REFERENCE_PRODUCT


def spend(seconds: float) -> None:
    if _meters:
        _meters[-1].nanoseconds += int(seconds * _NANOSECONDS)


@contextlib.contextmanager
def metered() -> Iterator[Meter]:
    _meters.append(meter := Meter())
    try:
        yield meter
    finally:
        _meters.pop()
        for outer in _meters[-1:]:
            outer.nanoseconds += meter.nanoseconds
            outer.largest_part = max(outer.largest_part, meter.seconds)
