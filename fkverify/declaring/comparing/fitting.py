"""Shrinks the sizes of a benchmark's problem until it is small enough to check."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from fkverify.errors import CannotVerify

Sizes = dict[str, int]
# What emulation and a float64 reference take about a second over. A GPU gets the same, so that a run replays anywhere.
MOST_ELEMENTS = 1 << 18
ROOM = 8  # times as much, for the few cases that keep a size at its own value
TILES = (128, 64, 32, 16, 8, 4)  # a solution may rely on a size being whole tiles of any of these
_MOST_AT_OWN_SIZES = 3
# The sizes that fit are numbered from 1, and those from here. Hard values go to the number nearest 3, one that fits.
FIRST_AT_OWN_SIZES = 9
NEAREST, OWN = 20, 21  # the numbers of the sizes in `OwnSizes`
# What a single run may take: elements of a tensor that is no weight, of one that is, and multiplications.
ONCE_ELEMENTS, ONCE_WEIGHTS, ONCE_PRODUCTS = 1 << 24, 1 << 26, 1 << 33
UTMOST_ELEMENTS = 1 << 28  # in all tensors. Each is held in float64, so these take some GiB and a minute.
# A run of a benchmark's problem stores this in place of an example. One that lacks it had other sizes and values.
AS_ITS_HARNESS = "as its harness"


@dataclass(frozen=True)
class Fitter:
    """Halves a problem's sizes until they fit."""

    excess: Callable[[Sizes], float]  # how many times too large they are. It raises if they are invalid.
    multiples: Mapping[str, int]  # what each size is a multiple of, wherever the problem is posed
    least: int

    def _halved(self, sizes: Sizes, tile: int, held: str | None) -> Iterator[Sizes]:
        """A batch first, and then the largest. Equal sizes may have to stay equal."""
        for name in sorted(sizes, key=lambda name: ("batch" not in name.lower(), -sizes[name])):
            step = math.gcd(self.multiples[name], tile)
            half = sizes[name] // 2 // step * step
            if name != held and half >= max(self.least, tile // 2):
                yield sizes | {name: half}
                equal = [other for other, size in sizes.items() if size == sizes[name]]
                if len(equal) > 1 and held not in equal:
                    yield sizes | dict.fromkeys(equal, half)

    def best(self, halvings: Iterable[Sizes], excess: float) -> tuple[float, Sizes] | None:
        """The first halving that helps, or else the first that does least harm: two tensors may be equally large."""
        candidates = []
        for smaller in halvings:
            with contextlib.suppress(Exception):  # the problem rejects them
                candidates.append((self.excess(smaller), smaller))
                if candidates[-1][0] < excess:
                    break
        return min(candidates, key=lambda candidate: candidate[0], default=None)

    def fitted(self, sizes: Sizes, tiles: Sequence[int], held: str | None = None) -> Sizes:
        """Sizes that fit, or else the least. They stay whole `tiles` of the largest width that lets them."""
        excess = self.excess(sizes)
        for tile in tiles:
            while excess > 1 and (following := self.best(self._halved(sizes, tile, held), excess)):
                excess, sizes = following
        return sizes

    def at_own_sizes(self, own: Sizes, tried: Sequence[Sizes], tiles: Sequence[int], room: int = ROOM) -> list[Sizes]:
        """Further sizes to try, in which the largest of those that were shrunk keep their own values, one at a time."""
        found: list[Sizes] = []
        most = max(room, min(map(self.excess, tried)))
        shrunk = [name for name in own if all(sizes[name] < own[name] for sizes in tried)]
        for name in sorted(shrunk, key=lambda name: -own[name])[:_MOST_AT_OWN_SIZES]:
            if all(sizes[name] < own[name] for sizes in found):
                try:
                    sizes = self.fitted(tried[0] | {name: own[name]}, tiles, held=name)
                except Exception:  # it is tied to another size, so both start from their own
                    sizes = self.fitted(own, tiles, held=name)
                found += [sizes] if self.excess(sizes) <= most else []
        return found


def require_affordable(name: str, elements: int) -> None:
    if elements > UTMOST_ELEMENTS:
        raise CannotVerify(
            f"{name} has {elements:,} elements at its smallest, and the limit is {UTMOST_ELEMENTS:,}: "
            "call compare with the kernel, its reference and a smaller example"
        )


def changes(own: Sizes, sizes: Sizes) -> str:
    return ", ".join(f"{name} {own[name]} to {size}" for name, size in sizes.items() if size != own[name])


def describe(sizes: Sizes) -> str:
    return ", ".join(f"{name}={size}" for name, size in sizes.items())
