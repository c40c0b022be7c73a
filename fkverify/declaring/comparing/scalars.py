"""Other values for an example's numbers, flags and reductions: those that change the reference's results."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.comparing.calls import CPU, Calls
from fkverify.errors import CannotVerify
from fkverify.numerics.yardstick.wide import Wide, name_of
from fkverify.records.dtypes import torch_dtype

MOST_SCALARS = 12  # that are tried. A list of many numbers is a table.
_WORDS = (("mean", "sum", "none", "batchmean"), ("tanh", "none"))  # as PyTorch spells reductions and approximations
_SMALL, _IN_PLACE_OF_SMALL = 1e-3, 0.125  # an epsilon shows only if it is near the values that it is added to
_MATTERS = 1e-4  # a relative change of the results that no rounding of the logic test hides


def is_an_epsilon(value: float) -> bool:
    return 0 < abs(value) < _SMALL


def _candidates(value: Any, sizes: set[int], labels: list[int]) -> list[Any]:
    """Other values, from the most usual. A size is not passed, and a negative number may be a label to ignore."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        return [word for words in _WORDS if value in words for word in words if word != value]
    if isinstance(value, int):
        smaller = [value // 2, value - 1] if value % 8 == 0 else [value - 1, value // 2]
        larger = [] if value in sizes else [value + 1, 2 * value]
        near = [smaller[0], 0, smaller[1], *larger, 1] if value > 0 else [value + 1, value - 1, 0, 1, *labels]
        return [other for other in dict.fromkeys(near) if other != value]
    if not math.isfinite(value):
        return [math.copysign(1.5, value)]
    if is_an_epsilon(value):
        return [_IN_PLACE_OF_SMALL]
    scaled = [float(f"{factor * value:.4g}") for factor in (0.7, 2.5, 0.1, 0.01)] if value else [_IN_PLACE_OF_SMALL]
    # A kernel may take a short cut at 0 or at 1, or count on the side of 1 that the example has.
    others = [scaled[0], 0.0, 1.0, 2.5 if abs(value) <= 1 else 0.7, *scaled[1:]]
    return [other for other in dict.fromkeys(others) if other != value]


class _DivisionWatch(Wide):
    """Notes a division by the number 0, as with a cap of 0, which kernels take to mean that there is none."""

    divides_by_zero = False

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        self.divides_by_zero |= name_of(op) == "div" and isinstance(args[1], int | float) and args[1] == 0
        return op(*args, **kwargs)


def differs(got: Tensor, usual: Tensor) -> bool:
    if got.shape != usual.shape:
        return True
    got, usual = (tensor.double().nan_to_num(0.0, 0.0, 0.0) for tensor in (got, usual))
    return bool((got - usual).norm() > _MATTERS * usual.norm())


def _has_numbers(got: Tensor, usual: Tensor) -> bool:
    """Whether it is neither empty nor NaN, unless the usual result is."""
    is_newly_empty = usual.numel() > 0 and not got.numel()
    return not is_newly_empty and (bool(usual.double().isnan().any()) or not got.double().isnan().any())


class ScalarArguments:
    """The arguments of an example that are no tensors."""

    def __init__(self, calls: Calls, given: dict[str, Any]) -> None:
        self._calls, self.given = calls, given
        self._sizes = {size for tensor in calls.tensors.values() for size in tensor.shape}
        indices = (one for one in calls.tensors.values() if one.dtype in (torch.int32, torch.int64) and one.numel())
        self._labels = [int(tensor.max()) for tensor in indices]
        self._results: dict[tuple[str, Any], list[Tensor] | None] = {}

    @cached_property
    def _usual(self) -> list[Tensor]:
        return self._calls.in_float64({})

    def _with(self, name: str, value: Any) -> list[Tensor] | None:
        """The reference's outputs. None if it rejects the value, draws random numbers, or changes a result's dtype."""
        if (name, value) not in self._results:
            try:
                watch = _DivisionWatch(CPU, torch_dtype(self._calls.dtype))
                results = self._calls.in_float64({name: value}, watch)
                results = [] if watch.divides_by_zero else results
            except CannotVerify:
                results = []
            is_alike = [result.dtype for result in results] == [result.dtype for result in self._usual]
            self._results[name, value] = results if is_alike else None
        return self._results[name, value]

    def keeps_the_form(self, name: str, value: Any) -> bool:
        """Whether the reference takes the value, and gives the same outputs in the same dtypes."""
        return self._with(name, value) is not None

    def _with_the_other_sign(self, name: str) -> list[float]:
        """Only for a factor or a term of the results. A negative cap or temperature is no real call."""
        if type(value := self.given[name]) is not float or not _SMALL <= abs(value) < math.inf:
            return []
        zero, opposite = self._with(name, 0.0), self._with(name, -value)
        if not (zero and opposite and [one.shape for one in opposite] == [one.shape for one in zero]):
            return []
        mirrored = (2 * middle.double() - other.double() for middle, other in zip(zero, opposite, strict=True))
        return [] if any(map(differs, mirrored, self._usual)) else [-value]

    def others(self, name: str) -> Iterator[Any]:
        for value in [*self._with_the_other_sign(name), *_candidates(self.given[name], self._sizes, self._labels)]:
            results = self._with(name, value)
            if results and any(map(differs, results, self._usual)) and all(map(_has_numbers, results, self._usual)):
                yield value

    def is_a_hint(self, name: str) -> bool:
        """Whether it is a whole number that the reference ignores, and so tells the kernel something of the others."""
        if type(value := self.given[name]) is not int or value < 2:
            return False
        results = [self._with(name, other) for other in (value - 1, 1)]
        return all(one is not None and all(map(torch.equal, one, self._usual)) for one in results)
