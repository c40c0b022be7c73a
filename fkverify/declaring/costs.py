"""Stops a reference, or a function that makes inputs, before it takes more memory or steps than it may."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves
from fkverify.numerics.bounds import tables
from fkverify.numerics.yardstick.wide import multiplications, name_of


class TooCostly(BaseException):
    """The limit was reached. It is no `Exception`, so that the user's code cannot catch it."""


def _foreseen_elements(op: Any, args: Any) -> int:
    """The size of the result, for the ops whose result can be far larger than their arguments."""
    tensors = [argument for argument in args if isinstance(argument, Tensor)]
    if not tensors:  # a factory, which is given its shape
        shapes = (argument for argument in args if isinstance(argument, list | tuple))
        return max((math.prod(shape) for shape in shapes if all(isinstance(size, int) for size in shape)), default=0)
    if name_of(op) in tables.MATRIX_PRODUCTS:
        return math.prod(tensors[0].shape[:-1]) * tensors[1].shape[-1]
    if torch.Tag.pointwise in op.tags and len(tensors) > 1:
        return math.prod(np.broadcast_shapes(*(tensor.shape for tensor in tensors)))
    return 0


class CostLimit(TorchDispatchMode):
    """Raises `TooCostly` at a result of more than `elements`, or after `steps` ops. It also counts both."""

    def __init__(self, elements: float = math.inf, steps: float = math.inf) -> None:
        super().__init__()
        self._most_elements, self._most_steps = elements, steps
        self.largest = self.steps = 0
        self.elements = self.products = 0  # of all results, and the multiplications of its products

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.is_view:
            return op(*args, **(kwargs or {}))
        if _foreseen_elements(op, args) > self._most_elements:
            raise TooCostly
        result = op(*args, **(kwargs or {}))
        self.steps += 1
        sizes = [one.numel() for one in tree_leaves(result) if isinstance(one, Tensor)]
        self.largest, self.elements = max([self.largest, *sizes]), self.elements + sum(sizes)
        self.products += multiplications(op, args, result)
        if self.steps > self._most_steps or self.largest > self._most_elements:
            raise TooCostly
        return result
