"""Watches a reference run: takes each of torch's ops in float64, and stores a bound beside its result."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.hooks.decompositions import decomposition
from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves, tree_map, tree_map_only, writes_in_place
from fkverify.numerics.bounds import tables
from fkverify.numerics.bounds.rules import Rules
from fkverify.numerics.bounds.store import Store, is_float, is_quantised
from fkverify.references.model import Arithmetic

_ADVICE = "use the budget `measured`, which needs none, or write it with simpler ops"


def _in_float64(value: Any) -> Any:
    """The reference's own casts, such as `.float()` and `.to(x.dtype)`, must not round. One to fp8 is its meaning."""
    if isinstance(value, torch.dtype) and value.is_floating_point and value.itemsize > 1:
        return torch.float64
    return value.double() if is_float(value) and value.element_size() > 1 else value


def wide(tensors: Any) -> Any:
    """Copies in float64, for a reference to run on."""
    return tree_map_only(Tensor, lambda tensor: _in_float64(tensor.detach()).clone(), tensors)


def _out_of_place(op: Any) -> Any:
    """An in-place op that writes to a copy, since a rule runs its op several times."""

    def on_a_copy(first: Any, *rest: Any, **options: Any) -> Any:
        return op(first.clone(), *rest, **options)

    on_a_copy.tags = op.tags  # type: ignore[attr-defined]
    return on_a_copy


def _view(op: Any, args: Any, kwargs: Any) -> Any:
    """Runs an op that gives a view.

    It shares its storage, and so its bounds. But those are laid out for one size of element.
    """
    result = op(*args, **kwargs)
    if isinstance(result, Tensor) and result.element_size() != args[0].element_size():
        return result.clone()
    return result


class Bounds(TorchDispatchMode):
    """Run a reference within this mode, and then ask for the bounds `of` its results."""

    def __init__(self, arithmetic: Arithmetic, device: torch.device | None = None) -> None:
        """With a `device`, what the reference makes or keeps on another is moved there."""
        super().__init__()
        self.arithmetic, self._store, self._device = arithmetic, Store(), device
        self._rules = Rules(arithmetic, self._store)

    def of(self, tensor: Tensor) -> Tensor:
        """The bounds of a tensor's elements, in u. One that may have overflowed has an infinite one."""
        return self._store.of(tensor)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = args[0] if writes_in_place(op) else None  # the caller's own tensor, before it is widened
        args, kwargs = tree_map(lambda value: _in_float64(self._moved(value)), (args, kwargs or {}))
        name = op.overloadpacket.__name__.removesuffix("_")
        if op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags:
            return _view(op, args, kwargs)
        takes_only_a_shape = name.endswith("_like") or name.startswith("new_")
        if takes_only_a_shape or not any(map(self._may_have_error, tree_leaves(args))):
            return op(*args, **kwargs)

        if any(isinstance(leaf, Tensor) and leaf.is_complex() for leaf in tree_leaves(args)) or "complex" in name:
            raise CannotVerify(f"no error bound can be derived through complex numbers: {_ADVICE}")
        pure = op if written is None else _out_of_place(op)
        result = pure(*args, **kwargs)
        # Of several results, as from `sort`, the first float is the one that has a bound.
        bounded = next((leaf for leaf in tree_leaves(result) if is_float(leaf)), result)
        if self._is_taken_as_exact(name, op, bounded):
            return result if written is None else op(*args, **kwargs)
        bound = self._bound(name, pure, bounded, args, kwargs)
        if bound is None:
            return self._taken_apart(op, args, kwargs)
        if written is not None:
            result = bounded = written.copy_(bounded)
        self._store.signed(bounded).copy_(bound.nan_to_num(nan=math.inf, posinf=math.inf, neginf=math.inf))
        return result

    def _moved(self, value: Any) -> Any:
        if isinstance(value, Tensor) and self._device:
            return value.to(self._device)
        return (self._device or value) if isinstance(value, torch.device) else value

    def _may_have_error(self, value: object) -> bool:
        return is_float(value) or self._store.is_bounded_integer(value)

    @staticmethod
    def _is_taken_as_exact(name: str, op: Any, result: object) -> bool:
        """A Python number, a comparison or an index."""
        if not isinstance(result, Tensor) or result.dtype == torch.bool:
            return True
        return not (result.is_floating_point() or name in tables.INTEGER_MOVES or torch.Tag.pointwise in op.tags)

    def _bound(self, name: str, op: Any, result: Tensor, args: Any, kwargs: Any) -> Tensor | None:
        """The bound on an op's result, or None if no rule fits the op."""
        if name in tables.CASTS and is_quantised(result.dtype) and is_float(source := args[tables.CASTS[name]]):
            return self._rules.of_cast(self._store.widened(source), result.dtype)
        if not result.is_floating_point():
            return self._rules.of_integers(op, result, args, kwargs)
        # An op that may take integers as indices must get them as they are. To any other they are numbers.
        may_index = name in tables.MOVES | tables.INDEXED_SUMS and name not in tables.INTEGER_MOVES
        widened = tree_map(lambda arg: arg if may_index and not is_float(arg) else self._store.widened(arg), args)
        return self._rules.of_floats(name, op, widened, kwargs)

    def _taken_apart(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs a fused op as its simpler steps, so that cancellation inside it shows."""
        steps = decomposition(op)
        with self:  # torch leaves a mode while the mode handles an op
            result = NotImplemented if steps is None else steps(*args, **kwargs)
        if result is NotImplemented:
            raise CannotVerify(f"no error bound can be derived through {op}: {_ADVICE}")
        return result
