"""Watches a reference run on its example, to learn what each argument is to it.

That says which sizes are free, which integers are indices or lengths, and which floats meet an `exp` or a clamp.
"""

from __future__ import annotations

import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fkverify.declaring.comparing.calls import CPU, Calls
from fkverify.declaring.plain import under
from fkverify.hooks.dispatch import tree_leaves, unwatched_tolist
from fkverify.numerics.yardstick.wide import Wide, has_tag, name_of
from fkverify.records.dtypes import torch_dtype

# Ops whose result holds the values of their first argument, or some of them.
_KEEP_VALUES = frozenset(
    {
        *("_to_copy", "clone", "_unsafe_view", "index", "index_select", "gather", "masked_select", "masked_fill"),
        *("clamp", "clamp_min", "clamp_max", "repeat", "flip"),
    }
)
_CONVERTS = frozenset({"_to_copy", "copy", "add", "sub", "mul", "div"})  # integers to floats
_LINEAR = frozenset({"add", "sub", "rsub", "mul", "neg", "clone", "where", "masked_fill", "copy"})
_LIMITS = frozenset({"clamp", "clamp_min", "clamp_max", "hardtanh", "threshold", "softplus", "lt", "le", "gt", "ge"})
# Ops that look for the largest or the smallest of their first argument, where a kernel starts from an infinity.
SEEK_THE_LARGEST = frozenset(
    {
        *("_softmax", "_safe_softmax", "_log_softmax", "logsumexp", "logcumsumexp", "amax", "max", "argmax", "cummax"),
        *("topk", "max_pool2d_with_indices", "max_pool3d_with_indices"),
    }
)
SEEK_THE_SMALLEST = frozenset({"amin", "min", "argmin", "cummin"})
_TAKE_AXIS_AND_INDEX = frozenset(
    {
        *("index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
        *("index_add", "index_copy", "index_fill", "index_reduce"),
    }
)
_SHORTEST_LOOP = 5  # an axis with fewer elements, each picked by itself, holds parts and not steps
_LARGEST_LIMIT = 1e30  # past it, a constant stands for an infinity


@dataclass
class TensorUse:
    """What the reference does with one tensor."""

    is_used: bool = False
    # As a float:
    is_curved: bool = False  # it meets a function that is not linear
    is_exponent: bool = False
    is_score: bool = False  # it meets a softmax, a maximum or a minimum
    largest_limit: float = 0.0  # among the constants that it is clamped to, or compared with
    is_cast_to_integer: bool = False
    is_a_probability: bool = False  # it is the target of a binary cross-entropy
    # As integers:
    bounds: set[int] = field(default_factory=set)  # the sizes that it indexes
    must_be_distinct: bool = False  # it says where to write
    makes_indices: bool = False  # by arithmetic, as a slot gives a page and an offset
    ignored: set[int] = field(default_factory=set)  # values that mean "none", such as `ignore_index`
    equals: set[int] = field(default_factory=set)  # the constants that it is tested for
    lengths_of: set[int] = field(default_factory=set)  # the sizes whose positions it is compared with
    is_compared: bool = False  # with itself or another argument
    is_read: bool = False  # into Python
    is_cast_to_float: bool = False
    is_a_count: bool = False  # it decides the size of a result
    is_returned: bool = False  # an integer result is computed from it


@dataclass
class Usage:
    """What the reference does with all of its arguments."""

    of: dict[str, TensorUse] = field(default_factory=lambda: defaultdict(TensorUse))
    fixed_sizes: set[int] = field(default_factory=set)  # it splits, slices or reshapes them, or a constant has them
    slice_ends: set[int] = field(default_factory=set)
    shapes_follow_values: bool = False  # as they may after `nonzero`, a mask as an index, or a value that Python reads


class _Origins(NamedTuple):
    """The arguments behind a tensor."""

    all: frozenset[str] = frozenset()
    by_arithmetic: frozenset[str] = frozenset()  # through integers alone
    unchanged: frozenset[str] = frozenset()  # whose own values it holds


class _Reshapes(TorchFunctionMode):
    """Notes the sizes that the reference's own code splits or repeats. torch's reshapes inside an op are not seen."""

    def __init__(self, usage: Usage, sizes: set[int]) -> None:
        super().__init__()
        self._usage, self._sizes = usage, sizes

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), getattr(function, "__name__", "")
        if args and isinstance(args[0], Tensor) and isinstance(result, Tensor):
            if name in ("view", "reshape", "unflatten", "view_as", "reshape_as"):
                self._note_splits(args[0].shape, result.shape)
            elif name == "repeat_interleave":
                self._usage.fixed_sizes |= set(args[0].shape) ^ set(result.shape)
                changed = (pair for pair in zip(args[0].shape, result.shape, strict=False) if pair[0] != pair[1])
                self._usage.fixed_sizes.update(*changed)
        return result

    def _note_splits(self, before: torch.Size, after: torch.Size) -> None:
        """An axis is split if one of the result's ends inside it, counting elements from the first axis on."""
        ends = list(itertools.accumulate(after, operator.mul))
        for size, end in zip(before, itertools.accumulate(before, operator.mul), strict=True):
            start = end // max(size, 1)
            if size in self._sizes and any(start < other < end for other in ends):
                parts = (part for part, other in zip(after, ends, strict=True) if start < other <= end)
                self._usage.fixed_sizes.update([size], parts)


class _Tracing(Wide):
    """Follows each argument through the reference's ops."""

    def __init__(self, nominal: torch.dtype) -> None:
        super().__init__(CPU, nominal)
        self.usage = Usage()
        self._origins: weakref.WeakKeyDictionary[Any, _Origins] = weakref.WeakKeyDictionary()  # by storage
        self._picked: dict[int, set[int]] = defaultdict(set)  # by the size of an axis, the indices taken from it

    def argument(self, name: str, tensor: Tensor) -> Tensor:
        copy, own = self.take(tensor), frozenset([name])
        self._origins[copy.untyped_storage()] = _Origins(own, frozenset() if copy.is_floating_point() else own, own)
        return copy

    def origins(self, value: Any) -> _Origins:
        return self._origins.get(value.untyped_storage(), _Origins()) if isinstance(value, Tensor) else _Origins()

    def _uses(self, names: frozenset[str]) -> list[TensorUse]:
        return [self.usage.of[name] for name in names]

    def read(self, tensor: Tensor) -> None:
        self.usage.shapes_follow_values = True
        for use in self._uses(self.origins(tensor).by_arithmetic):
            use.is_read = True
        for use in self._uses(self.origins(tensor).all):
            use.is_used = True

    def _argument(self, value: Any) -> Any:
        """A tensor that the run did not make is a constant of the reference's, which fixes its sizes."""
        if isinstance(value, Tensor) and value.untyped_storage() not in self._origins:
            self.usage.fixed_sizes |= set(value.shape) - {1}
        return super()._argument(value)

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name, result = name_of(op), op(*args, **kwargs)
        self._note_slices(name, args)
        if not op.is_view:
            by_mask = name != "index" or any(index is not None and index.dtype == torch.bool for index in args[1])
            self.usage.shapes_follow_values |= has_tag(op, "dynamic_output_shape") and by_mask
            self._note_indices(name, args, kwargs)
            self._note_comparisons(name, args)
            self._note_floats(name, op, args)
            self._follow(name, args, result)
        return result

    def _follow(self, name: str, args: list[Any], result: Any) -> None:
        given = [self.origins(leaf) for leaf in tree_leaves(args)]
        everything = frozenset().union(*(origins.all for origins in given))
        if name in _KEEP_VALUES:
            sources = given[:1]
        else:
            sources = given[1:] if name in ("where", "copy") else given
        by_arithmetic = frozenset().union(*(origins.by_arithmetic for origins in sources))
        unchanged = frozenset[str]()
        if name in (*_KEEP_VALUES, "where", "copy"):
            unchanged = unchanged.union(*(origins.unchanged for origins in sources))
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            is_integer = not tensor.is_floating_point() and tensor.dtype != torch.bool
            origins = _Origins(everything, by_arithmetic if is_integer else frozenset(), unchanged)
            self._origins[tensor.untyped_storage()] = origins
            for use in self._uses(by_arithmetic) if tensor.is_floating_point() and name in _CONVERTS else ():
                use.is_cast_to_float = True
            for use in self._uses(unchanged) if is_integer else ():
                use.is_cast_to_integer = True
        for use in self._uses(by_arithmetic) if name in ("repeat_interleave", "bincount") else ():
            use.is_a_count = True
        if name == "_local_scalar_dense" and (given[0].unchanged or args[0].dtype != torch.bool):
            self.read(args[0])

    def _note_slices(self, name: str, args: list[Any]) -> None:
        if name not in ("slice", "select", "unbind", "split", "split_with_sizes", "unfold") or not args[0].dim():
            return
        axis = [*args, 0][2] if name.startswith("split") else [*args, 0][1]
        size = args[0].shape[axis]
        if name == "slice":
            start, end, stride = [*args[2:], None, None, None][:3]
            if end is not None and end <= size:
                self.usage.slice_ends |= {end, end - (start or 0)}
            if len(range(size)[start:end:stride]) < size:
                self.usage.fixed_sizes.add(size)
        elif name in ("select", "unbind"):
            if size > 1 or axis == 0:
                self._picked[size].update([args[2] % size] if name == "select" else range(size))
        else:
            self.usage.fixed_sizes.add(size)

    def _indexed(self, name: str, args: list[Any]) -> Iterator[tuple[Tensor, int]]:
        """The tensors of indices that an op takes, each with the size that it indexes."""
        if name in ("index", "index_put", "_index_put_impl"):
            axis = 0
            for index in args[1]:
                is_mask = index is not None and index.dtype == torch.bool
                if index is not None and not is_mask:
                    yield index, args[0].shape[axis]
                axis += index.dim() if is_mask else 1
        elif name in _TAKE_AXIS_AND_INDEX and args[0].dim():
            yield args[2], args[0].shape[args[1]]
        elif name in ("embedding", "_embedding_bag", "_embedding_bag_forward_only"):
            yield args[1], len(args[0])
        elif name in ("nll_loss_forward", "nll_loss2d_forward"):
            yield args[1], args[0].shape[min(1, args[0].dim() - 1)]
        elif name == "take":
            yield args[1], args[0].numel()
        elif name == "bincount" and len(args) > 2 and args[2]:
            yield args[0], args[2]

    def _note_indices(self, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
        if name in ("index_put", "_index_put_impl"):
            overwrites = not any(args[3:4]) and args[2].numel() > 1
        else:
            overwrites = name == "index_copy" or (name == "scatter" and isinstance(args[3], Tensor) and not kwargs)
        for index, size in self._indexed(name, args):
            origins = self.origins(index)
            for use in self._uses(origins.unchanged):
                use.bounds.add(size)
                use.must_be_distinct |= overwrites
                use.ignored.update(args[4:5] if name.startswith("nll_loss") else ())
                use.ignored.update(padding for padding in args[2:3] if name == "embedding" and padding >= 0)
            for use in self._uses(origins.by_arithmetic - origins.unchanged):
                use.makes_indices = True
                self.usage.fixed_sizes.add(size)

    def _note_comparisons(self, name: str, args: list[Any]) -> None:
        if name not in ("eq", "ne", "lt", "le", "gt", "ge"):
            return
        for one, other in (args[:2], args[1::-1]):
            if isinstance(other, Tensor) and other.numel() == 1 and not self.origins(other).all:
                other = other.item()
            for use in self._uses(self.origins(one).by_arithmetic):
                if not isinstance(other, Tensor):
                    is_sign_test = (name, other) in (("lt", 0), ("ge", 0), ("gt", -1), ("le", -1))
                    use.ignored.update([-1] if is_sign_test else ())
                    use.equals.update([other] if name in ("eq", "ne") else ())
                elif self.origins(other).all or not other.numel():
                    use.is_compared = True
                elif name in ("eq", "ne"):
                    use.equals.update(unwatched_tolist(other.unique()))
                else:
                    use.lengths_of.add(int(other.max()) + 1)

    def _note_floats(self, name: str, op: Any, args: list[Any]) -> None:
        for use in self._uses(self.origins(args[1]).unchanged) if name.startswith("binary_cross_entropy") else ():
            use.is_a_probability = True
        is_score = name in SEEK_THE_LARGEST or name in SEEK_THE_SMALLEST
        if not (is_score or name in _LIMITS or (torch.Tag.pointwise in op.tags and name not in _LINEAR)):
            return
        constants = [abs(arg) for arg in args if isinstance(arg, int | float)] if name in _LIMITS else []
        for use in self._uses(self.origins(args[0]).all):
            use.is_curved |= name != "div"
            use.is_exponent |= name in ("exp", "exp2")
            use.is_score |= is_score
            use.largest_limit = max([use.largest_limit, *(one for one in constants if one < _LARGEST_LIMIT)])

    def conclude(self, outputs: list[Tensor]) -> Usage:
        for use in self._uses(frozenset().union(*(self.origins(output).all for output in outputs))):
            use.is_used = True
        for use in self._uses(frozenset().union(*(self.origins(output).by_arithmetic for output in outputs))):
            use.is_returned = True
        parts = (size for size, picked in self._picked.items() if len(picked) < max(size, _SHORTEST_LOOP))
        self.usage.fixed_sizes.update(parts)
        return self.usage


def of(calls: Calls) -> Usage:
    tracing = _Tracing(torch_dtype(calls.dtype))
    copies = {name: tracing.argument(name, tensor) for name, tensor in calls.tensors.items()}
    sizes = {size for tensor in copies.values() for size in tensor.shape}

    def tolist(tensor: Tensor) -> Any:
        tracing.read(tensor)
        return unwatched_tolist(tensor)

    with under(tracing), _Reshapes(tracing.usage, sizes), mock.patch.object(Tensor, "tolist", tolist):
        outputs = calls.reference(copies)
    return tracing.conclude(outputs)
