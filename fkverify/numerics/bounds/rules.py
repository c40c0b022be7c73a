"""The bound of one step's result, from the bounds of its arguments and the step's own roundings."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fkverify.hooks.decompositions import decomposition
from fkverify.hooks.dispatch import tree_leaves, tree_map, tree_map_only
from fkverify.numerics.bounds import tables
from fkverify.numerics.bounds.store import Store, is_float, with_overflow_marked
from fkverify.references import products
from fkverify.references.model import DIVISION, Arithmetic, U

_HEADROOM = 4  # a margin below overflow: a kernel may apply a constant factor later than the reference does
_JUMP_MARGIN = 2.0  # a jump's argument is moved this many bounds: a kernel may have twice the roundings counted
_LARGEST_SIZE = 1e290  # of a value, in a bound: `finfo(float64).min` is a common mask, and its bound must be finite
_FARTHEST_INTEGER = 2**31  # how far an integer is moved at most, since an infinite bound has no cast to one
_FP32_MAX = torch.finfo(torch.float32).max


class _Inherited(NamedTuple):
    """What a step gets from its arguments, before it rounds anything itself."""

    value: Tensor
    bound: Tensor
    may_overflow: Tensor


def _is_inexact(value: object) -> bool:
    """A constant that fp32 has to round."""
    return isinstance(value, float) and abs(value) < _FP32_MAX and float(np.float32(value)) != value


def _is_power_of_two(value: object) -> bool:
    return isinstance(value, int | float) and abs(math.frexp(value)[0]) == 0.5


def _distance(moved: Tensor, value: Tensor) -> Tensor:
    """Equal infinities are 0 apart."""
    return torch.where(moved == value, 0.0, moved - value).abs()


def _replaced(args: Any, position: int, value: Any) -> tuple[Any, ...]:
    return *args[:position], value, *args[position + 1 :]


def _data_as_floats(name: str, args: Any) -> tuple[Any, ...]:
    """Integers that a move puts among floats are values with no error, and must not be taken for their own bounds."""

    def as_float(value: Any) -> Any:
        return value.double() if isinstance(value, Tensor) else float(value)

    data = tables.DATA_ARGUMENTS.get(name, ())
    return tuple(tree_map(as_float, arg) if position in data else arg for position, arg in enumerate(args))


def _on_stand_ins(op: Any, args: Any, kwargs: Any, stand_in: Callable[[Tensor], Tensor]) -> Tensor:
    """Runs an op with the same indices, but with `stand_in` of each float tensor and 0 for each float constant."""

    def replace(arg: Any) -> Any:
        if is_float(arg):
            return stand_in(arg)
        return 0.0 if isinstance(arg, float) else arg

    return op(*tree_map(replace, args), **kwargs)


class Rules:
    """The rules of error propagation, for each kind of op.

    Each rule gives a bound as `Store` keeps it: in u, and negative where the step may have overflowed.
    """

    def __init__(self, arithmetic: Arithmetic, store: Store) -> None:
        self.arithmetic, self.store = arithmetic, store

    def of_floats(self, name: str, op: Any, args: Any, kwargs: Any) -> Tensor | None:
        """The bound of the op's first result, which is a float. None if there is no rule."""

        def step(*moved: Any) -> Tensor:
            return tree_leaves(op(*moved, **kwargs))[0]

        if name in tables.MOVES:
            return _on_stand_ins(op, _data_as_floats(name, args), kwargs, self.store.signed)
        if name in tables.INDEXED_SUMS:
            return self._indexed_sum(op, step(*args), args, kwargs)
        if name in tables.SUMS:
            return self._reduction(name, step(*args), args, kwargs)
        if name in tables.MATRIX_PRODUCTS:
            return self._product(*args)
        # With a second float tensor, `max` and `min` are elementwise.
        if name in tables.SELECTIONS and not any(map(is_float, args[1:])):
            inherited = self._inherited(step, args)  # whichever element is chosen, it is this near
            return with_overflow_marked(inherited.bound, inherited.may_overflow)
        if name in tables.ROUNDINGS or (torch.Tag.pointwise in op.tags and decomposition(op) is None):
            return self._elementwise(name, step, args)
        return None

    def of_cast(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        """The bound of a cast to fp8 or an integer: 0, or a whole step where the value is within its error of a tie."""
        cast = (lambda x: x.to(dtype).double()) if dtype.is_floating_point else torch.trunc
        return self._elementwise("_to_copy", cast, (source,)).abs_()

    def of_integers(self, op: Any, result: Tensor, args: Any, kwargs: Any) -> Tensor:
        """The bound of clamping, packing or moving integers that a tie may have sent either way."""

        def change(direction: int) -> Tensor:
            def move(tensor: Tensor) -> Tensor:
                if not self.store.is_bounded_integer(tensor):
                    return tensor
                reach = (U * self.store.of(tensor)).clamp_max(_FARTHEST_INTEGER).round()
                return tensor + (direction * reach).long().to(tensor.dtype)

            return _distance(op(*tree_map_only(Tensor, move, args), **kwargs).double(), result.double())

        return torch.fmax(change(1), change(-1)) / U

    def _stored(self, value: Tensor, bound: Tensor, may_overflow: Tensor | bool = False) -> Tensor:
        """Adds the loss of storing a step. An exact 0 loses nothing, even if a huge mask then multiplies it."""
        arithmetic = self.arithmetic
        size = value.abs().nan_to_num_(nan=math.nan, posinf=0.0).clamp_max_(_LARGEST_SIZE)  # an infinity is exact
        underflow = ((size != 0) | (bound != 0)).double() * arithmetic.floor
        bound = (bound + arithmetic.step * size + underflow).nan_to_num_(nan=math.inf, posinf=math.inf)
        return with_overflow_marked(bound, (size > arithmetic.ceiling / _HEADROOM) | may_overflow)

    def _inherited(self, step: Callable[..., Tensor], args: Any, margin: float = 1.0) -> _Inherited:
        """Moves each argument by its bound, both ways, and adds up the effects. float64 has 29 bits to spare."""
        value = step(*args)
        bound, may_overflow = torch.zeros_like(value), torch.zeros_like(value, dtype=torch.bool)
        for position, argument in enumerate(args):
            signed = self.store.signed(argument) if is_float(argument) else None
            has_error = _is_inexact(argument) if signed is None else bool(signed.any())
            if not has_error:
                continue
            reach = margin * U * abs(argument if signed is None else signed)  # a constant has one rounding
            up, down = (
                _distance(step(*_replaced(args, position, argument + direction * reach)), value)
                for direction in (1, -1)
            )
            bound += torch.fmax(up, down).masked_fill_(value.isinf(), 0.0) / U
            if signed is not None and bool((signed < 0).any()):
                # Where the argument may have overflowed, try its infinity too. Either the result becomes an infinity
                # of its own sign, and so may overflow in turn, or the change counts as an error.
                overflowed = step(*_replaced(args, position, torch.where(signed < 0, argument * math.inf, argument)))
                carries_on = overflowed.isinf() & (overflowed.sign() == value.sign()) & (overflowed != value)
                bound += _distance(overflowed, value).masked_fill_(carries_on, 0.0) / U
                may_overflow |= carries_on
        return _Inherited(value, bound.nan_to_num_(nan=math.inf, posinf=math.inf), may_overflow)

    def _elementwise(self, name: str, step: Callable[..., Tensor], args: Any) -> Tensor:
        jumps = name in tables.JUMPS
        value, bound, may_overflow = self._inherited(step, args, margin=_JUMP_MARGIN if jumps else 1.0)
        of_arguments = [self.store.signed(arg) for arg in args if is_float(arg)]
        for signed in of_arguments:
            bound.masked_fill_(signed.isinf(), math.inf)
        if len(of_arguments) == 2:  # if both may have overflowed, the step may be inf - inf or inf / inf
            bound.masked_fill_((of_arguments[0] < 0) & (of_arguments[1] < 0), math.inf)

        roundings = 0.0 if jumps else tables.ROUNDINGS.get(name, tables.UNLISTED_ROUNDINGS)
        if not roundings:
            return with_overflow_marked(bound, may_overflow)
        own = roundings * value.abs().clamp_max(_LARGEST_SIZE)
        if name in tables.ABSOLUTE:
            own += tables.ABSOLUTE[name](args[0], value)
        rounded = self._stored(value, bound + own.masked_fill_(value.isinf(), 0.0), may_overflow)
        if name not in tables.MAY_BE_EXACT:
            return rounded
        return torch.where(self._is_exact(name, args, value), with_overflow_marked(bound, may_overflow), rounded)

    def _is_exact(self, name: str, args: Any, value: Tensor) -> Tensor:
        """Where a step rounds nothing: on small integers, or by a power of two. Otherwise the `+ 128` of a quantiser
        would put every element within the error of a tie."""
        size, arithmetic = value.abs(), self.arithmetic
        if name in ("mul", "div") and _is_power_of_two(args[1]):
            return (size >= arithmetic.smallest_normal) & (size <= arithmetic.ceiling / _HEADROOM)
        if name == "div" or value.frac().ne(0).all():  # which is usual, and saves the rest
            return torch.zeros_like(value, dtype=torch.bool)
        step_format = torch.finfo(arithmetic.storage if arithmetic.stores_steps else torch.float32)
        exact = size <= 2 / step_format.eps  # the format holds every integer up to here
        for number in (value, *(arg for arg in args if isinstance(arg, Tensor | float))):
            exact &= torch.as_tensor(number, dtype=torch.float64, device=value.device).frac() == 0
        return exact

    def _indexed_sum(self, op: Any, value: Tensor, args: Any, kwargs: Any) -> Tensor:
        count = _on_stand_ins(op, args, kwargs, torch.ones_like)  # how many terms meet in each element
        inherited = _on_stand_ins(op, args, kwargs, self.store.of)
        size = _on_stand_ins(op, args, kwargs, torch.abs)
        # Independent roundings, as in `Arithmetic.summation`, of partial sums that are at most `size`.
        return self._stored(value, inherited + 2 * count.sqrt() * size * (count > 1))

    def _reduction(self, name: str, value: Tensor, args: Any, kwargs: Any) -> Tensor:
        """The bound of `sum`, `mean` and `cumsum`."""
        terms, *dimensions = args
        if name == "cumsum":
            return self._sum(lambda x: torch.cumsum(x, *dimensions, **kwargs), terms, terms.shape[dimensions[0]])
        count = terms.numel() // max(value.numel(), 1)
        bound = self._sum(lambda x: torch.sum(x, *dimensions, **kwargs), terms, count)
        if name == "mean":  # the sign keeps the mark of an overflow
            return bound / max(count, 1) + (DIVISION * value.abs()).copysign(bound)
        return bound

    def _sum(self, total: Callable[[Tensor], Tensor], terms: Tensor, count: int) -> Tensor:
        """The bound of a sum in any order, as `products` has it. `total` adds up each set of `count` terms."""
        errors, value = self.store.of(terms), total(terms)
        # The terms' errors add as independent ones do, and may also share a relative error. Never past the worst case.
        independent = products.SPREAD * total(errors.square()).sqrt()
        shared = total(errors * terms.sign()).abs()
        inherited = torch.minimum(total(errors), independent + shared)
        # sqrt(K) * (norm + drift). The terms are not cut into eighths here: |value| and a second norm stand for drift.
        norm = total(terms.square()).sqrt()
        own = math.sqrt(count) * (2 * norm + value.abs())
        bound = self._stored(value, inherited + own + count * self.arithmetic.floor)
        return bound.masked_fill_(total(terms.abs()) > self.arithmetic.ceiling, math.inf)

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if a.dim() == 3:  # a batch; the product of an empty one has the right shape for its bound
            return torch.stack([self._product(x, y) for x, y in zip(a, b, strict=True)]) if len(a) else a @ b
        sums, tensor_cores = products.sums(a, b.T), self.arithmetic.tensor_cores
        bound = sums.scale(self.arithmetic, tensor_core=tensor_cores)
        # A computed factor must be rounded to the storage dtype to reach a tensor core.
        narrowing = tensor_cores * torch.finfo(self.arithmetic.storage).eps / 2 / U
        for factor, other, transposed in ((a, b.T, False), (b.T, a, True)):
            errors = self.store.of(factor)
            if not bool(errors.any()):
                continue
            independent = products.independent(errors + narrowing * factor.abs(), other)
            shared = (errors * factor.sign() @ other.T).abs()
            inherited = independent + shared
            bound += inherited.T if transposed else inherited
        return self._stored(sums.value, bound)
