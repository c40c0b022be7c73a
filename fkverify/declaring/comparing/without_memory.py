"""Runs PyTorch code for its shapes and its cost alone, with no tensor in memory."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from fkverify.declaring.costs import TooCostly
from fkverify.hooks.dispatch import TorchDispatchMode, reads_a_number, tree_leaves, tree_map_only, writes_in_place

_META = torch.device("meta")


def _form(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return tuple(map(_form, value)) if isinstance(value, list | tuple) else (value, type(value))


def _another(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


class WithoutMemory(TorchDispatchMode):
    """Keeps tensors on the meta device, also where a problem names another, and counts the work of their ops.

    A number that is read from one is 0. torch's shape rules are slow, so each runs once for one form of arguments.
    """

    def __init__(self, known: dict[Any, Any], most_steps: float) -> None:
        super().__init__()
        self._known, self._most_steps = known, most_steps
        self.operations = self.steps = self.largest = 0

    def _result(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not (args and isinstance(args[0], Tensor) and args[0].is_meta) or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if (key := (op, _form(args), _form(list(kwargs.items())))) in self._known:
            return args[0] if writes_in_place(op) else tree_map_only(Tensor, _another, self._known[key])
        result = op(*args, **kwargs)
        if result is args[0] or not writes_in_place(op):
            self._known[key] = tree_map_only(Tensor, _another, result)
        return result

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if reads_a_number(op) and args[0].is_meta:
            return torch.zeros((), dtype=args[0].dtype, device="cpu").item()
        named = {name: _META if name == "device" else value for name, value in (kwargs or {}).items()}
        if op.is_view:
            return op(*args, **named)
        result = self._result(op, args, named)
        if op is torch.ops.aten.convolution.default and args[0].numel() and not result.numel():
            raise RuntimeError("a convolution's window is larger than its input")  # as it is with memory
        if count := flop_registry.get(op.overloadpacket):
            self.operations += count(*args, **named, out_val=result)
        self.steps += 1
        if self.steps > self._most_steps:
            raise TooCostly
        self.largest = max([self.largest, *(one.numel() for one in tree_leaves(result) if isinstance(one, Tensor))])
        return result


class ShapeRuns:
    """Runs of one piece of code at several sizes."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    @contextlib.contextmanager
    def run(self, most_steps: float = math.inf) -> Iterator[WithoutMemory]:
        """It raises `TooCostly` past the most steps."""
        with _META, torch.no_grad(), WithoutMemory(self._known, most_steps) as spent:
            yield spent
