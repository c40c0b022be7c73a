"""A plain example at other sizes. Sizes that are equal stay equal, so a size is known by its value."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.comparing import domains, integers
from fkverify.declaring.comparing.examples import seeded
from fkverify.declaring.comparing.integers import Structure
from fkverify.declaring.comparing.scalars import ScalarArguments

Sizes = Mapping[int, int]  # from the example's sizes to others
_LARGEST_AXIS_NUMBER = 4  # a scalar as small that equals a size is more likely `dim=2`, or a stride


def inner_ones(tensors: Mapping[str, Tensor]) -> list[int]:
    """The axes between the first and the last that may count one head, or one token.

    Every tensor of the highest rank has 1 there, after the same sizes, so none is broadcast to another.
    """
    first = next(iter(tensors.values())).shape
    shapes = [tensor.shape for tensor in tensors.values() if tensor.dim() >= len(first)]
    is_shared = (all(shape[: axis + 1] == first[: axis + 1] for shape in shapes) for axis in range(len(first)))
    return [axis for axis, shared in enumerate(is_shared) if shared and first[axis] == 1 and 0 < axis < len(first) - 1]


def axes_of(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Each distinct size, named for where it first stands. A 1 that may be for broadcasting is no size."""
    named: dict[int, str] = {}
    ones = [0, *inner_ones(tensors)] if tensors and next(iter(tensors.values())).dim() > 1 else []
    for place, (name, tensor) in enumerate(tensors.items()):
        for axis, size in enumerate(tensor.shape):
            if size > 1 or (size == 1 and place == 0 and axis in ones):
                named.setdefault(size, f"{name}.shape[{axis}]")
    return {name: size for size, name in named.items()}


def _tiled(tensor: Tensor, shape: list[int]) -> Tensor:
    """A tensor cut or repeated along each axis, with its axes in the same order in memory."""
    order = sorted(range(tensor.dim()), key=lambda axis: -tensor.stride()[axis])
    is_contiguous, dtype = tensor.is_contiguous(), tensor.dtype
    if tensor.element_size() == 1:  # torch has few ops for fp8
        tensor = tensor.view(torch.uint8)
    for axis, size in sorted(enumerate(shape), key=lambda each: each[1] > tensor.shape[each[0]]):  # the cuts first
        if size != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
    if not is_contiguous:
        tensor = tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
    return tensor.view(dtype)


class Resizing:
    """Knows which sizes of an example are free, and makes its tensors and scalars at others.

    Only the scalars that the example has `passed` can stand for a size.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        structures: Mapping[str, Structure],
        scalars: ScalarArguments,
        passed: Collection[str],
        fixed: set[int],
    ) -> None:
        self._tensors, self._structures = tensors, structures
        self._first = next(iter(tensors.values())).shape
        self.inner_ones = inner_ones(tensors)  # those that grow as a leading 1 does
        self.fixed = set(fixed)
        for name, tensor in tensors.items():
            if name in structures:
                self.fixed.update(structures[name].fixed_sizes(tensor))
            elif tensor.is_floating_point():
                self.fixed.update(tensor.shape[axis] for axis in domains.patterned_axes(tensor))
        # The scalars that follow the sizes, each as the shape of which it is the product.
        self._following: dict[str, torch.Size] = {}
        for name, value in scalars.given.items():
            if type(value) is int and value > 1 and name in passed:
                self._link(name, value, scalars)

    def _link(self, name: str, value: int, scalars: ScalarArguments) -> None:
        shapes = [tensor.shape for tensor in self._tensors.values()]
        sizes = {size for shape in shapes for size in shape if size > 1}
        products = [torch.Size([value])] if value in sizes else [shape for shape in shapes if shape.numel() == value]
        if products and (value > _LARGEST_AXIS_NUMBER or scalars.is_a_hint(name)):
            self._following[name] = products[0]
        elif not products and scalars.is_a_hint(name):  # such as a stride, or a block that must hold a row
            self.fixed.update(size for size in sizes if value % size == 0 or size < value < 2 * size)

    def _shape(self, tensor: Tensor, sizes: Sizes) -> list[int]:
        def is_free(axis: int) -> bool:
            if axis in self.inner_ones and tensor.shape[: axis + 1] == self._first[: axis + 1]:
                return True
            return tensor.shape[axis] > 1 or (axis == 0 and tensor.dim() >= max(2, len(self._first) - 1))

        return [sizes.get(size, size) if is_free(axis) else size for axis, size in enumerate(tensor.shape)]

    def tensors(self, sizes: Sizes) -> dict[str, Tensor]:
        resized = {name: _tiled(tensor, self._shape(tensor, sizes)) for name, tensor in self._tensors.items()}
        with seeded(0):
            return resized | {name: one.resized(resized[name], sizes) for name, one in self._structures.items()}

    def scalars(self, sizes: Sizes) -> dict[str, Any]:
        """The integer arguments that change with these sizes."""
        resized = {name: [sizes.get(size, size) for size in shape] for name, shape in self._following.items()}
        return {name: math.prod(shape) for name, shape in resized.items() if shape != list(self._following[name])}

    def least(self, size: int) -> int:
        """Rows may be as few as 1. An innermost size keeps its alignment, which vector loads may need."""
        rank = min(2, max(tensor.dim() for tensor in self._tensors.values()))
        is_innermost = any(tensor.dim() >= rank and size in tensor.shape[-1:] for tensor in self._tensors.values())
        return integers.alignment(size) if is_innermost else 1
