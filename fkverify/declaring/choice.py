"""A choice: one value for each axis of an op, from which a case is made."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

AxisValues = Mapping[str, Any]  # values for some of the axes


class Extent(Enum):
    """How large a case may be."""

    CAPPED = auto()  # its sizes give way to the profile's limit on elements
    SAMPLE = auto()  # whole, and RMS error and bias are limited on it
    LARGE = auto()  # whole
    HUGE = auto()  # whole, with a contiguous tensor past 2**31 elements


@dataclass(frozen=True, eq=False)
class Choice(Mapping[str, Any]):
    """A value for each axis. `choice[axis]` reads one, and `choice | {axis: value}` is another choice."""

    by_axis: Mapping[str, Any]
    seed: int = 0
    extent: Extent = Extent.CAPPED

    def __getitem__(self, name: str) -> Any:
        return self.by_axis[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.by_axis)

    def __len__(self) -> int:
        return len(self.by_axis)

    def __or__(self, settings: AxisValues) -> Choice:
        return replace(self, by_axis={**self.by_axis, **settings})
