"""Where bounds are kept: beside each storage lies another, so views and in-place edits need no rules.

A stored bound is negative where the step may have overflowed: a kernel then holds either a value within that bound or
an infinity of its sign. Masks such as `finfo.min` are such steps, and `exp` makes 0 of both.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import torch
from torch import Tensor

from fkverify.records import dtypes


def is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def is_quantised(dtype: torch.dtype) -> bool:
    """Whether it is fp8 or an integer type."""
    return dtype != torch.bool and dtypes.is_quantised(dtypes.short_name(dtype))


def with_overflow_marked(bound: Tensor, may_overflow: Tensor) -> Tensor:
    return torch.where(may_overflow & bound.isfinite(), -bound, bound)


class Store:
    def __init__(self) -> None:
        self._by_storage: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def signed(self, tensor: Tensor) -> Tensor:
        """A tensor's bounds as they are stored, in a view that can be written. They start at 0."""
        storage = tensor.untyped_storage()
        if storage not in self._by_storage:
            elements = storage.nbytes() // tensor.element_size()
            self._by_storage[storage] = torch.zeros(elements, dtype=torch.float64, device=tensor.device)
        return self._by_storage[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def of(self, tensor: Tensor) -> Tensor:
        """The bounds of a tensor's elements. One that may have overflowed has an infinite one."""
        signed = self.signed(tensor)
        return signed.masked_fill(signed < 0, math.inf)

    def is_bounded_integer(self, value: object) -> bool:
        """Whether it is an integer tensor that was made from floats, so that a tie may have gone either way."""
        if not isinstance(value, Tensor) or value.is_floating_point():
            return False
        return value.untyped_storage() in self._by_storage

    def widened(self, value: Any) -> Any:
        """A quantised tensor in float64, with its bounds. Anything else is returned as it is."""
        if not self.is_bounded_integer(value) and not (is_float(value) and is_quantised(value.dtype)):
            return value
        wide = value.double()
        self.signed(wide).copy_(self.signed(value))
        return wide
