"""Repeats a torch op in float64, on the shadows of its arguments."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.unrounded.shadows import float_format
from fkverify.hooks import following


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and float_format(value.dtype) is not None


class TorchCall:
    """One op with its arguments."""

    def __init__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.op, self.name = op, following.name_of(op)
        self._args, self._kwargs = args, kwargs
        self._leaves, self._structure = following.tree_flatten((args, kwargs))
        self.tensors = [leaf for leaf in self._leaves if isinstance(leaf, Tensor)]
        self.floats = [tensor for tensor in self.tensors if is_float_tensor(tensor)]
        self.written = following.written_arguments(op, args, kwargs)

    def is_written(self, tensor: Tensor) -> bool:
        return any(tensor is written for written in self.written)

    def run(self) -> Any:
        return self.op(*self._args, **self._kwargs)

    def results(self, returned: Any, written: Sequence[Tensor] | None = None) -> list[Any]:
        """What it wrote, and then what else it returned."""
        written = self.written if written is None else written
        leaves = following.tree_flatten(returned)[0]
        return [*written, *(leaf for leaf in leaves if leaf is not None and not any(leaf is w for w in written))]

    def detached(self) -> TorchCall:
        """A copy to repeat later: without the floats, and with copies of the integers, which may change meanwhile."""

        def keep(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            return torch.empty(0, dtype=leaf.dtype) if is_float_tensor(leaf) else leaf.clone()

        return TorchCall(self.op, *following.tree_unflatten([keep(leaf) for leaf in self._leaves], self._structure))

    def in_float64(self, floats: Sequence[Tensor], for_autograd: bool = False) -> list[Any]:
        """The call's `results` in float64, with `floats` in place of its own. No argument is changed."""
        given = iter(floats)

        def widen(leaf: Any) -> Any:
            if isinstance(leaf, Tensor):
                wide = next(given) if is_float_tensor(leaf) else leaf
                return wide.clone() if self.is_written(leaf) or (for_autograd and wide.is_inference()) else wide
            return torch.float64 if isinstance(leaf, torch.dtype) and float_format(leaf) else leaf

        args, kwargs = following.tree_unflatten([widen(leaf) for leaf in self._leaves], self._structure)
        op = self.op
        if self.name.startswith("nan_to_num"):  # its defaults are the dtype's limits
            limits, defaults = torch.finfo(self.floats[0].dtype), [*args[1:], None, None, None]
            nan, high, low = defaults[:3]
            args = args[0], nan, limits.max if high is None else high, limits.min if low is None else low
        written = following.written_arguments(op, args, kwargs)
        if for_autograd and (functional := following.without_out(op, kwargs))[0] is not op:
            (op, kwargs), written = functional, []
        with _float64_by_default():
            return self.results(op(*args, **kwargs), written)
