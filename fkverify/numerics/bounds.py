"""Derives each element's scale from a reference in plain PyTorch, by carrying a running error bound through it.

The reference runs in float64, forward and backward, under a dispatch mode. Beside each storage lies another with the
bound, in u = 2**-24, on what an fp32 kernel that took the same steps would have lost there. Views and in-place edits
therefore need no rules. Fused ops are first taken apart, so that cancellation inside them shows.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.hooks.decompositions import decomposition
from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves, tree_map, tree_map_only, writes_in_place
from fkverify.records import dtypes
from fkverify.references import products
from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, TANH, Arithmetic, U

# The roundings of an elementwise op, relative to its result. One that is not listed and cannot be taken apart gets 4.
_ROUNDINGS = {
    **dict.fromkeys(("neg", "abs", "sign", "sgn", "floor", "ceil", "round", "trunc", "maximum", "minimum"), 0.0),
    **dict.fromkeys(("relu", "clamp", "clamp_min", "clamp_max", "threshold_backward"), 0.0),
    **dict.fromkeys(("add", "sub", "rsub", "mul"), 1.0),
    **dict.fromkeys(("div", "reciprocal", "sqrt", "rsqrt", "pow", "erf", "erfc", "log1p", "expm1"), DIVISION),
    **dict.fromkeys(("log", "log2", "log10", "sin", "cos"), DIVISION),
    **{"exp": EXP, "exp2": EXP, "sigmoid": EXP + 1 + DIVISION, "tanh": TANH},
}
# What approximate instructions add to that, of the argument x and the result y.
_ABSOLUTE: dict[str, Callable[[Tensor, Tensor], Tensor | float]] = {
    "exp": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(1e3) * y,
    "sigmoid": lambda x, y: EXP_ARGUMENT * x.abs().clamp_max(1e3) * y * (1 - y),
    **dict.fromkeys(("log", "log2", "log10", "erf"), lambda x, y: 4.0),
    **dict.fromkeys(("sin", "cos"), lambda x, y: 8 + x.abs()),
}
# Ops that only move elements. The same op moves their bounds.
_MOVES = frozenset(
    """_to_copy clone copy cat stack where masked_fill index index_select gather embedding flip roll repeat tril triu
    constant_pad_nd scatter select_scatter slice_scatter select_backward slice_backward fill zero""".split()  # noqa: SIM905
)
_DATA_ARGUMENTS = {  # of those that may take integers for data, by position
    **{"cat": (0,), "stack": (0,), "copy": (1,), "fill": (1,), "where": (1, 2)},
    **{"masked_fill": (2,), "constant_pad_nd": (2,), "scatter": (3,)},
}
_ADDS_AT = ("index_add", "scatter_add", "index_put", "_index_put_impl", "embedding_dense_backward")
_HEADROOM = 4  # a kernel may apply a constant factor later than the reference does
_SUMS = ("sum", "mean", "cumsum")
_CHOICES = ("amax", "amin", "max", "min", "sort", "topk")
_FP32 = torch.finfo(torch.float32)
# Steps that jump. An argument is moved twice as far, since a kernel may have twice the roundings that are counted.
_JUMPS, _JUMP_MARGIN = frozenset({"floor", "ceil", "round", "trunc", "_to_copy"}), 2.0
# What may be done to an integer that a tie has left open. Any other use, as an index above all, takes it for exact.
_INTEGER_MOVES = frozenset({"_to_copy", "clone", "copy", "cat", "stack", "masked_fill", "flip", "constant_pad_nd"})
_MAY_BE_EXACT = frozenset({"add", "sub", "rsub", "mul", "div"})
_LARGEST_SIZE = 1e290  # of a value, in a bound: `finfo(float64).min` is a common mask, and its bound must be finite


def _is_float(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _is_quantised(dtype: torch.dtype) -> bool:
    return dtype != torch.bool and dtypes.is_quantised(dtypes.short_name(dtype))


def _in_float64(value: Any) -> Any:
    """The reference's own casts, such as `.float()` and `.to(x.dtype)`, must not round. One to fp8 is its meaning."""
    if isinstance(value, torch.dtype) and value.is_floating_point and not _is_quantised(value):
        return torch.float64
    return value.double() if _is_float(value) and not _is_quantised(value.dtype) else value


def _is_inexact(value: object) -> bool:
    """A constant that fp32 has to round."""
    return isinstance(value, float) and abs(value) < _FP32.max and float(np.float32(value)) != value


def _change(moved: Tensor, value: Tensor) -> Tensor:
    return torch.where(moved == value, 0.0, moved - value).abs()


def _replaced(args: Any, at: int, value: Any) -> tuple[Any, ...]:
    return *args[:at], value, *args[at + 1 :]


def _data_as_floats(name: str, args: Any) -> tuple[Any, ...]:
    """Integers that a move puts among floats are values with no error, and must not be taken for their own bounds."""
    data = _DATA_ARGUMENTS.get(name, ())
    as_float = lambda value: value.double() if isinstance(value, Tensor) else float(value)  # noqa: E731
    return tuple(tree_map(as_float, each) if at in data else each for at, each in enumerate(args))


class Bounds(TorchDispatchMode):
    """A stored bound is negative where the step may have overflowed: a kernel then holds either a value within that
    bound or an infinity of its sign. Masks such as `finfo.min` are such steps, and `exp` makes 0 of both."""

    def __init__(self, arithmetic: Arithmetic) -> None:
        super().__init__()
        self.arithmetic = arithmetic
        self._beside: weakref.WeakKeyDictionary[Any, Tensor] = weakref.WeakKeyDictionary()

    def _stored(self, tensor: Tensor) -> Tensor:
        """A view that can be written."""
        storage = tensor.untyped_storage()
        if storage not in self._beside:
            self._beside[storage] = torch.zeros(
                storage.nbytes() // tensor.element_size(), dtype=torch.float64, device=tensor.device
            )
        return self._beside[storage].as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def of(self, tensor: Tensor) -> Tensor:
        """The bounds of a tensor's elements. One that may have overflowed has none."""
        stored = self._stored(tensor)
        return stored.masked_fill(stored < 0, math.inf)

    def _is_open(self, value: object) -> bool:
        """Whether it is an integer tensor that was made from floats."""
        return isinstance(value, Tensor) and not value.is_floating_point() and value.untyped_storage() in self._beside

    def _widened(self, value: Any) -> Any:
        """A quantised tensor in float64, with its bounds."""
        if not self._is_open(value) and not (_is_float(value) and _is_quantised(value.dtype)):
            return value
        wide = value.double()
        self._stored(wide).copy_(self._stored(value))
        return wide

    def _rounded(self, value: Tensor, bound: Tensor, may_overflow: Tensor | bool = False) -> Tensor:
        """Adds the loss of storing a step. An exact 0 loses nothing, even if a huge mask then multiplies it."""
        arithmetic, size = self.arithmetic, value.abs().nan_to_num_(math.nan, 0.0).clamp_max_(_LARGEST_SIZE)
        underflow = ((size != 0) | (bound != 0)).double() * arithmetic.floor
        bound = (bound + arithmetic.step * size + underflow).nan_to_num_(math.inf, math.inf)
        return self._marked(bound, (size > arithmetic.ceiling / _HEADROOM) | may_overflow)

    @staticmethod
    def _marked(bound: Tensor, may_overflow: Tensor) -> Tensor:
        return torch.where(may_overflow & bound.isfinite(), -bound, bound)

    def _inherited(self, step: Callable[..., Tensor], args: Any, margin: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
        """(value, the effect on it of its arguments' errors, where it inherits an overflow).

        Each argument is moved by its bound, both ways. float64 has 29 bits to spare for that.
        """
        value = step(*args)
        bound, overflows = torch.zeros_like(value), torch.zeros_like(value, dtype=torch.bool)
        for at, argument in enumerate(args):
            stored = self._stored(argument) if _is_float(argument) else None
            if not (_is_inexact(argument) if stored is None else bool(stored.any())):
                continue
            reach = margin * U * abs(argument if stored is None else stored)
            up, down = (_change(step(*_replaced(args, at, argument + way * reach)), value) for way in (1, -1))
            bound += torch.fmax(up, down).masked_fill_(value.isinf(), 0.0) / U
            if stored is not None and bool((stored < 0).any()):
                beyond = step(*_replaced(args, at, torch.where(stored < 0, argument * math.inf, argument)))
                saturates = beyond.isinf() & (beyond.sign() == value.sign()) & (beyond != value)
                bound += _change(beyond, value).masked_fill_(saturates, 0.0) / U
                overflows |= saturates
        return value, bound.nan_to_num_(math.inf, math.inf), overflows

    def _elementwise(self, name: str, step: Callable[..., Tensor], args: Any) -> Tensor:
        value, bound, overflows = self._inherited(step, args, _JUMP_MARGIN if name in _JUMPS else 1.0)
        stored = [self._stored(each) for each in args if _is_float(each)]
        for each in stored:
            bound.masked_fill_(each.isinf(), math.inf)
        if len(stored) == 2:  # inf - inf and inf / inf
            bound.masked_fill_((stored[0] < 0) & (stored[1] < 0), math.inf)
        roundings = 0.0 if name in _JUMPS else _ROUNDINGS.get(name, DIVISION)
        if not roundings:
            return self._marked(bound, overflows)
        own = roundings * value.abs().clamp_max(_LARGEST_SIZE)
        if name in _ABSOLUTE:
            own += _ABSOLUTE[name](args[0], value)
        rounded = self._rounded(value, bound + own.masked_fill_(value.isinf(), 0.0), overflows)
        if name not in _MAY_BE_EXACT:
            return rounded
        return torch.where(self._is_exact(name, args, value), self._marked(bound, overflows), rounded)

    def _is_exact(self, name: str, args: Any, value: Tensor) -> Tensor:
        """Where a step rounds nothing: on small integers, or by a power of two. Otherwise the `+ 128` of a quantiser
        would put every element within the error of a tie."""
        size, arithmetic = value.abs(), self.arithmetic
        if name in ("mul", "div") and isinstance(args[1], int | float) and abs(math.frexp(args[1])[0]) == 0.5:
            return (size >= arithmetic.smallest_normal) & (size <= arithmetic.ceiling / _HEADROOM)
        if name == "div" or value.frac().ne(0).all():  # which is usual, and saves the rest
            return torch.zeros_like(value, dtype=torch.bool)
        largest = 2 / torch.finfo(arithmetic.storage if arithmetic.stores_steps else torch.float32).eps
        exact = size <= largest
        for number in (value, *(argument for argument in args if isinstance(argument, Tensor | float))):
            exact &= torch.as_tensor(number, dtype=torch.float64, device=value.device).frac() == 0
        return exact

    def _sum(self, total: Callable[[Tensor], Tensor], terms: Tensor, count: int) -> Tensor:
        """As `products` has it, for any order. The terms' errors add as independent ones do, or all one way."""
        errors, value = self.of(terms), total(terms)
        inherited = torch.minimum(
            total(errors), products.SPREAD * total(errors.square()).sqrt() + total(errors * terms.sign()).abs()
        )
        own = math.sqrt(count) * (2 * total(terms.square()).sqrt() + value.abs())
        bound = self._rounded(value, inherited + own + count * self.arithmetic.floor)
        return bound.masked_fill_(total(terms.abs()) > self.arithmetic.ceiling, math.inf)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dim() == 3:
            return torch.stack([self._product(x, y) for x, y in zip(a, b, strict=True)]) if len(a) else a @ b
        sums, tensor_cores = products.sums(a, b.T), self.arithmetic.tensor_cores
        bound = sums.scale(self.arithmetic, tensor_core=tensor_cores)
        for x, y, flip in ((a, b.T, False), (b.T, a, True)):
            carried = self.of(x)
            if not bool(carried.any()):
                continue
            # A computed factor must be rounded to reach a tensor core.
            errors = carried + tensor_cores * torch.finfo(self.arithmetic.storage).eps / 2 / U * x.abs()
            inherited = products.independent(errors, y) + (carried * x.sign() @ y.T).abs()
            bound += inherited.T if flip else inherited
        return self._rounded(sums.value, bound)

    def _bound(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Of the op's first result, which is a float. None if there is no rule."""

        def on(values: Callable[[Tensor], Tensor]) -> Tensor:
            moved = tree_map(
                lambda each: values(each) if _is_float(each) else 0.0 if isinstance(each, float) else each, args
            )
            return op(*moved, **kwargs)

        def step(*moved: Any) -> Tensor:
            return tree_leaves(op(*moved, **kwargs))[0]

        if name in _MOVES:
            args = _data_as_floats(name, args)
            return on(self._stored)
        if name in _ADDS_AT:
            count = on(torch.ones_like)
            return self._rounded(step(*args), on(self.of) + 2 * count.sqrt() * on(torch.abs) * (count > 1))
        if name in _SUMS:
            adds, value = torch.cumsum if name == "cumsum" else torch.sum, step(*args)
            count = args[0].shape[args[1]] if name == "cumsum" else args[0].numel() // max(value.numel(), 1)
            bound = self._sum(lambda terms: adds(terms, *args[1:], **kwargs), args[0], count)
            return bound / max(count, 1) + (DIVISION * value.abs()).copysign(bound) if name == "mean" else bound
        if name in ("mm", "bmm"):
            return self._product(*args)
        if name in _CHOICES and not any(map(_is_float, args[1:])):  # whichever element is chosen, it is this near
            return self._marked(*self._inherited(step, args)[1:])
        if name in _ROUNDINGS or (torch.Tag.pointwise in op.tags and decomposition(op) is None):
            return self._elementwise(name, step, args)
        return None

    def _cast_bound(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """Of a cast to fp8 or to an integer: 0, or a whole step where the value is within its error of a tie."""
        cast = (lambda x: x.to(dtype).double()) if dtype.is_floating_point else torch.trunc
        return self._elementwise("_to_copy", cast, (source,)).abs_()

    def _integer_bound(self, op: Any, result: Tensor, args: Any, kwargs: Any) -> Tensor:
        """Of clamping, packing or moving integers that ties have left open."""

        def moved(way: int) -> Tensor:
            def move(each: Tensor) -> Tensor:
                steps = (U * self.of(each)).clamp_max(2**31).round() if self._is_open(each) else None
                return each if steps is None else each + (way * steps).long().to(each.dtype)

            return op(*tree_map_only(Tensor, move, args), **kwargs).double()

        return torch.fmax(_change(moved(1), result.double()), _change(moved(-1), result.double())) / U

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        written = args[0] if writes_in_place(op) else None
        args, kwargs = tree_map(_in_float64, (args, kwargs or {}))
        name = op.overloadpacket.__name__.removesuffix("_")
        makes_new = name.endswith("_like") or name.startswith("new_")
        is_view = op.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in op.tags
        if is_view or makes_new or not any(_is_float(each) or self._is_open(each) for each in tree_leaves(args)):
            result = op(*args, **kwargs)
            if is_view and isinstance(result, Tensor) and result.element_size() != args[0].element_size():
                return result.clone()  # the bounds beside a storage are for one size of element
            return result

        def on_a_copy(first: Any, *rest: Any, **options: Any) -> Any:
            return op(first.clone(), *rest, **options)

        on_a_copy.tags = op.tags  # type: ignore[attr-defined]
        pure = op if written is None else on_a_copy
        result = pure(*args, **kwargs)
        first = next((each for each in tree_leaves(result) if _is_float(each)), result)
        if not isinstance(first, Tensor):
            return result if written is None else op(*args, **kwargs)
        source = args[1] if name == "copy" else args[0]
        if name in ("_to_copy", "copy") and _is_quantised(first.dtype) and _is_float(source):
            bound: Tensor | None = self._cast_bound(self._widened(source), first.dtype)
        elif first.is_floating_point():
            as_numbers = name not in _MOVES | set(_ADDS_AT) or name in _INTEGER_MOVES
            wide = tree_map(lambda each: self._widened(each) if as_numbers or _is_float(each) else each, args)
            bound = self._bound(name, pure, wide, kwargs)
        elif first.dtype != torch.bool and (name in _INTEGER_MOVES or torch.Tag.pointwise in op.tags):
            bound = self._integer_bound(pure, first, args, kwargs)
        else:  # a comparison or an index, which is taken as exact
            return result if written is None else op(*args, **kwargs)
        if bound is None:
            steps = decomposition(op)
            with self:
                result = NotImplemented if steps is None else steps(*args, **kwargs)
            if result is NotImplemented:
                raise CannotVerify(f"no error bound can be derived through {op}: write it with simpler ops")
            return result
        if written is not None:
            result = first = written.copy_(first)
        self._stored(first).copy_(bound.nan_to_num(math.inf, math.inf, math.inf))
        return result


def wide(tensors: Any) -> Any:
    return tree_map_only(Tensor, lambda each: _in_float64(each.detach()).clone(), tensors)
