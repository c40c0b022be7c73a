"""A derived op's long cases: thousands of rows, and sizes past each integer option.

A size may cost in proportion to its square, or a Python step each. So the reference is first tried under a cost limit.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from fkverify.declaring.cases import MANY_ROWS, Axis
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.costs import CostLimit, TooCostly
from fkverify.declaring.derived.definition import Definition
from fkverify.errors import CannotVerify
from fkverify.records.cases import MOST_ELEMENTS

# Deriving bounds keeps some 30 float64 tensors like the largest, and takes about a millisecond for each op.
_MOST_OPS = 10_000
_MOST_ELEMENTS_FOR_ROWS, _MOST_ELEMENTS_FOR_OPTION = 1 << 21, 5 << 20  # the second admits a window of 2048 squared
_ROWS = (521, 1031, 2053, MANY_ROWS)  # each about twice the one before, so that no trial is far past the limit
_VOCABULARIES = (16411, 50257)
_FEW_ELEMENTS = 1 << 18
_LARGEST_OPTION = 1 << 17  # a larger integer is a seed or a sentinel, and no length
_NARROW = 7
_BEYOND = 67  # past the option by more than a usual tile, and odd


class LongCases:
    """Finds the longest cases that a derived op's reference can afford."""

    def __init__(self, definition: Definition) -> None:
        self._definition, self._sizes = definition, definition.sizes
        self.untried: dict[str, str] = {}

    def _fits(self, settings: AxisValues, elements: int) -> bool:
        try:
            with CostLimit(elements, _MOST_OPS):
                self._definition.on_zeros(settings, "fp32", MOST_ELEMENTS)
        except (TooCostly, CannotVerify):
            return False
        return True

    def _narrow(self, smallest: bool) -> AxisValues:
        def size(axis: Axis) -> int:
            return _NARROW if axis.any_size and not smallest else min(filter(None, axis.values), default=0)

        return {name: size(axis) for name, axis in self._sizes.items()}

    def _affordable(self, settings: AxisValues, elements: int) -> AxisValues | None:
        """The settings with the other sizes narrow, or else as small as they go. None if neither is affordable."""
        choices = ({**self._narrow(smallest), **settings} for smallest in (False, True))
        return next((choice for choice in choices if self._fits(choice, elements)), None)

    def _longest(self, name: str, sizes: Sequence[int]) -> AxisValues:
        """The settings with the longest size that is affordable, or none if not even the first is."""
        longest: AxisValues = {}
        for size in sizes:
            if (settings := self._affordable({name: size}, _MOST_ELEMENTS_FOR_ROWS)) is None:
                break
            longest = settings
        return longest

    def many_rows(self) -> Iterator[AxisValues]:
        """A long case for each size that is free: thousands of rows, or a row as long as a vocabulary."""
        for name, axis in self._sizes.items():
            if not axis.any_size:
                continue
            listed = max(axis.values)
            sizes = _ROWS if listed < MANY_ROWS else (*_ROWS, *_VOCABULARIES)
            longest = self._longest(name, sizes)
            reached = max(listed, longest.get(name, 0))
            if reached < MANY_ROWS:
                self.untried[f"sizes past {name} = {reached}"] = "the reference rejects them, or costs too much"
            if reached > listed:
                yield longest

    def _past(self, option: str, value: int) -> Iterator[AxisValues]:
        """Any size may be the one that the option bounds. A size that was listed keeps to its list."""
        for name, axis in self._sizes.items():
            # An error of one in a window shows in few elements, so many windows are better where they are cheap.
            cheap = [(times * value + _BEYOND, _FEW_ELEMENTS) for times in (8, 2) if times * value <= MANY_ROWS]
            listed = sorted(size for size in axis.values if size > value)[:1]
            needed = [
                (size, _MOST_ELEMENTS_FOR_OPTION)
                for size in ((value + _BEYOND, 2 * value) if axis.any_size else listed)
            ]
            # A size that costs its square is found out at a small one, before it asks for gigabytes.
            if value > MANY_ROWS and self._longest(name, _ROWS).get(name) != MANY_ROWS:
                continue
            for size, elements in [*cheap, *needed] if axis.any_size else needed:
                if settings := self._affordable({option: value, name: size}, elements):
                    yield settings
                    break

    def past_options(self) -> Iterator[AxisValues]:
        """A window or a chunk that no size passes has no effect, and a wrong one would not show."""
        shortest = min((axis.base for axis in self._sizes.values()), default=0)
        for option, axis in self._definition.options.items():
            for value in axis.values:
                if type(value) is not int or not max(shortest, 2) <= value <= _LARGEST_OPTION:
                    continue
                yield from (choices := list(self._past(option, value)))
                if not choices:
                    self.untried[f"sizes past {option} = {value}"] = "none is listed, or the reference costs too much"
