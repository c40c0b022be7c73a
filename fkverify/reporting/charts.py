"""The geometry of a row's two small charts."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass

from fkverify.records.histogram import ERRORS, INPUTS
from fkverify.records.results import Row

WIDTH, HEIGHT = 280, 70
_BLOCKS = " ▁▂▃▄▅▆▇█"
_OCTAVES = 12  # on each side; larger errors are gathered in the outermost bar


@dataclass
class Chart:
    """A bar chart, for SVG or as a line of block characters."""

    heights: list[float]  # of evenly spaced bars, from 0 to 1
    tips: list[str]
    ticks: list[tuple[float, str]]  # position from 0 to 1, label
    top: str  # what a full bar stands for

    def bars(self) -> list[tuple[float, float, float, str]]:
        """(x, width, height, tip) of those that show."""
        step = WIDTH / len(self.heights)
        return [
            (round(index * step, 1), round(step * 0.85, 1), round(max(1.5, height * HEIGHT), 1), tip)
            for index, (height, tip) in enumerate(zip(self.heights, self.tips, strict=True))
            if height > 0
        ]

    def sparkline(self) -> str:
        return "".join(_BLOCKS[math.ceil(height * 8)] for height in self.heights)


def _signed(value: float, sign: float) -> str:
    return f"{math.copysign(value, sign):+g}"


def errors(row: Row) -> Chart:
    """A histogram of a row's errors, on a log scale, by octave. Right of the middle is away from zero."""
    counts: Counter[int] = Counter()
    for key, count in row.histogram.items():
        octave = min(_OCTAVES, math.ceil(abs(int(key)) / (1 << ERRORS.bits)))
        counts[octave if int(key) > 0 else -octave] += max(count, 0)
    most, octaves = max([1, *counts.values()]), range(-_OCTAVES, _OCTAVES + 1)

    def tip(octave: int) -> str:
        edge = 2.0 ** (ERRORS.lowest + abs(octave))
        span = f"past {_signed(edge / 2, octave)}" if abs(octave) == _OCTAVES else f"up to {_signed(edge, octave)}"
        return f"{counts[octave]:,} elements, {span} ULP"

    edges = [
        (sign * (octave + 0.5), _signed(2.0 ** (ERRORS.lowest + octave), sign)) for octave in (3, 9) for sign in (-1, 1)
    ]
    ticks = [((at + _OCTAVES + 0.5) / len(octaves), label) for at, label in [(0, "0"), *edges]]
    heights = [math.log(1 + counts[octave]) / math.log(1 + most) for octave in octaves]
    return Chart(heights, list(map(tip, octaves)), ticks, f"{most:,} elements")


def against_input(row: Row) -> Chart | None:
    """The largest error in each bin of the input, on a log scale from 1/16 ULP."""
    if not row.max_ulp_by_input:
        return None
    bins = range(-INPUTS.last, INPUTS.last + 1)
    values = [min(max(0.0, row.max_ulp_by_input.get(str(index), 0.0)), 2.0**ERRORS.highest) for index in bins]
    top = max(1.0, *values)
    heights = [math.log(1 + 16 * value) / math.log(1 + 16 * top) for value in values]
    tips = [
        f"{value:.3g} ULP, input up to {_signed(INPUTS.upper_edge(index), index)}"
        for index, value in zip(bins, values, strict=True)
    ]
    marks = [(sign * (index + 0.5), _signed(INPUTS.upper_edge(index), sign)) for index in (8, 20) for sign in (-1, 1)]
    ticks = [((at + INPUTS.last + 0.5) / len(bins), label) for at, label in [(0, "0"), *marks]]
    return Chart(heights, tips, ticks, f"{top:.3g} ULP{' or more' if top == 2.0**ERRORS.highest else ''}")
