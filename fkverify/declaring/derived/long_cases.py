"""A derived op's long cases: thousands of rows, and sizes past each integer option.

A size may cost in proportion to its square, or a Python step each. So the reference is first tried under a cost limit.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fkverify.declaring.cases import MANY_ROWS, Axis
from fkverify.declaring.choice import Pins
from fkverify.declaring.derived.definition import Definition
from fkverify.errors import CannotVerify
from fkverify.records.cases import MOST_ELEMENTS

# Deriving bounds keeps some 30 float64 tensors like the largest, and takes about a millisecond for each op.
_MOST_OPS = 10_000
_MOST_ELEMENTS_FOR_ROWS, _MOST_ELEMENTS_FOR_OPTION = 1 << 21, 5 << 20  # the second admits a window of 2048 squared
_ROWS = (521, 1031, 2053, MANY_ROWS)  # each about twice the one before, so that no trial is far past the limit
_NARROW = 7
_BEYOND = 67  # past the option by more than a usual tile, and odd


class _TooCostly(BaseException):
    """No `Exception`, so that a reference cannot catch it."""


class _CostLimit(TorchDispatchMode):
    def __init__(self, elements: int) -> None:
        super().__init__()
        self._elements, self._ops = elements, 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        self._ops += not op.is_view
        sizes = (each.numel() for each in tree_leaves(result) if isinstance(each, Tensor))
        if self._ops > _MOST_OPS or max(sizes, default=0) > self._elements:
            raise _TooCostly
        return result


class LongCases:
    def __init__(self, definition: Definition) -> None:
        self._definition, self._sizes = definition, definition.sizes
        self.untried: dict[str, str] = {}

    def _fits(self, pins: Pins, elements: int) -> bool:
        try:
            with _CostLimit(elements):
                self._definition.on_zeros(pins, "fp32", MOST_ELEMENTS)
        except (_TooCostly, CannotVerify):
            return False
        return True

    def _narrow(self, smallest: bool) -> Pins:
        def size(axis: Axis) -> int:
            return _NARROW if axis.any_size and not smallest else min(filter(None, axis.values), default=0)

        return {name: size(axis) for name, axis in self._sizes.items()}

    def _affordable(self, pins: Pins, elements: int) -> Pins | None:
        """With the other sizes narrow, or else as small as they go."""
        choices = ({**self._narrow(smallest), **pins} for smallest in (False, True))
        return next((choice for choice in choices if self._fits(choice, elements)), None)

    def many_rows(self) -> Iterator[Pins]:
        """For each size that is free, and that the other cases leave short."""
        for name, axis in self._sizes.items():
            if not axis.any_size or max(axis.values) >= MANY_ROWS:
                continue
            longest = None
            for rows in _ROWS:
                if (choice := self._affordable({name: rows}, _MOST_ELEMENTS_FOR_ROWS)) is None:
                    reached = longest[name] if longest else max(axis.values)
                    self.untried[f"sizes past {name} = {reached}"] = "the reference rejects them, or costs too much"
                    break
                longest = choice
            yield from [longest] if longest else []

    def _past(self, option: str, value: int) -> Iterator[Pins]:
        """Any size may be the one that the option bounds. A size that was listed keeps to its list."""
        for name, axis in self._sizes.items():
            listed = sorted(size for size in axis.values if size > value)[:1]
            for size in (value + _BEYOND, 2 * value) if axis.any_size else listed:
                if choice := self._affordable({option: value, name: size}, _MOST_ELEMENTS_FOR_OPTION):
                    yield choice
                    break

    def past_options(self) -> Iterator[Pins]:
        """A window or a chunk that no size passes has no effect, and a wrong one would not show."""
        shortest = min((axis.base for axis in self._sizes.values()), default=0)
        for option, axis in self._definition.options.items():
            for value in axis.values:
                if type(value) is not int or value < max(shortest, 2):
                    continue
                yield from (choices := list(self._past(option, value)))
                if not choices:
                    self.untried[f"sizes past {option} = {value}"] = "none is listed, or the reference costs too much"
