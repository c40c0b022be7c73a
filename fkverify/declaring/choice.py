"""A choice: one value for each axis of an op, from which a case is made."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

AxisValues = Mapping[str, Any]  # values for some of the axes


class Extent(Enum):
    CAPPED = auto()  # its sizes give way to the profile's limit on elements
    SAMPLE = auto()  # whole, and RMS error and bias are limited on it
    LARGE = auto()  # whole
    HUGE = auto()  # whole, with a contiguous tensor past 2**31 elements


@dataclass(frozen=True, eq=False)
class Choice(Mapping[str, Any]):
    """`choice[axis]` reads a value, and `choice | {axis: value}` is another choice.

    In release 0.1.0 this was a dict with the keys `seed`, `sample`, `large` and `huge` too. They can still be read and
    given so, unless an axis has that name.
    """

    by_axis: Mapping[str, Any]
    seed: int = 0
    extent: Extent = Extent.CAPPED

    @staticmethod
    def of(given: Mapping[str, Any], axes: Collection[str]) -> Choice:
        if isinstance(given, Choice):
            return given
        words = {key: value for key, value in given.items() if key not in axes and key in ("seed", *_EXTENT_WORDS)}
        extent = next((extent for word, extent in _EXTENT_WORDS.items() if words.get(word)), Extent.CAPPED)
        return Choice({key: value for key, value in given.items() if key not in words}, words.get("seed", 0), extent)

    def _as_released(self) -> dict[str, Any]:
        words = {word: True for word, extent in _EXTENT_WORDS.items() if extent is self.extent}
        return {"seed": self.seed, **words, **({"large": True} if self.extent is Extent.HUGE else {}), **self.by_axis}

    def __getitem__(self, name: str) -> Any:
        return self.by_axis[name] if name in self.by_axis else self._as_released()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._as_released())

    def __len__(self) -> int:
        return len(self._as_released())

    def __or__(self, pins: AxisValues) -> Choice:
        return replace(self, by_axis={**self.by_axis, **pins})


_EXTENT_WORDS = {"huge": Extent.HUGE, "sample": Extent.SAMPLE, "large": Extent.LARGE}
