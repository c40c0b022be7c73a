"""How the classes are cut into ranges, and where each range's terms are kept.

A range's terms, and then its gradient, are a matrix [classes, rows]. There are two places for one:

    lodged    the first classes, at the end of the memory that becomes the weight's gradient
    own       the next classes, in a buffer; later each of the ranges that remain

The lodged classes' gradient is written from the start of the same memory, in steps. Each step fills what lies before
the first terms that are still needed. A class frees more than it fills, so the steps grow.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fkverify.kernels import _host

# One part in this many of the gradient's memory is left free, for the first step.
_HEADROOM = 64
# A narrower range would leave multiprocessors idle, and go over the fp32 d_input too often. Yet a range that is wider
# than the buffer allows has at most one part in `_FEWEST_RANGES` of the classes.
_NARROWEST, _FEWEST_RANGES = 4096, 4


class Ranges(NamedTuple):
    classes: int
    hidden: int  # padded to whole vectors
    pitch: int  # the rows, likewise
    lodged: int  # classes
    own: int  # classes

    @staticmethod
    def of(classes: int, hidden: int, pitch: int, tile: int, may_lodge: bool, buffer: int) -> Ranges:
        """Splits the classes into ranges. Each range starts at a multiple of `tile`. `buffer` is in elements."""
        pitch = max(pitch, 1)  # of no rows
        headroom, fitting = _host.ceil_div(classes, _HEADROOM), buffer // pitch
        own = min(classes, _host.round_up(max(fitting, min(_NARROWEST, classes // _FEWEST_RANGES), 1), tile))
        room = (classes - headroom) * hidden // pitch // tile * tile
        lodged = min(room, _host.round_up(classes - own, tile)) if may_lodge and pitch > hidden else 0
        return Ranges(classes, hidden, pitch, lodged, min(own, classes - lodged))

    @property
    def lodging_start(self) -> int:
        """Where the lodged terms start, in elements of the weight's gradient."""
        return self.classes * self.hidden - self.lodged * self.pitch

    def steps(self) -> Iterator[slice]:
        """The ranges of the lodged classes."""
        done = 0
        while done < self.lodged:
            stop = min(self.lodged, (self.lodging_start + done * self.pitch) // self.hidden)
            yield slice(done, stop)
            done = stop

    def after_lodged(self) -> Iterator[slice]:
        for start in range(self.lodged, self.classes, self.own):
            yield slice(start, min(start + self.own, self.classes))
