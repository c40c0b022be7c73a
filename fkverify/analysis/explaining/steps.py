"""The steps on a tape. Each knows what its own rounding lost, and how its result moves with its operands.

Every float that a step makes has a number, counted over the whole tape; 0 stands for an input or a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fkverify.analysis.explaining.origins import Origin
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.formulas import SUMS, Formula
from fkverify.emulation.unrounded.torch_ops import TorchCall

# A forward difference over this fraction of its argument is right to half of float64's digits.
_STEP = 2.0**-26
_FLAT = ("floor", "ceil", "trunc", "rint", "nearbyint", "round")
_CHOICES = ("fmax", "fmin", "maximum", "minimum", "clamp", "clamp with NaN")
_SIGNS = {"cast": (1,), "neg": (-1,), "add": (1, 1), "sub": (1, -1)}
_TORCH_SUMS = ("add", "sub", "rsub", "addcmul", "addcdiv", "lerp")
_TORCH_COPIES = ("_to_copy", "copy_", "clone")


class NoDerivative(Exception):
    """Errors that reach this step cannot be followed through it."""


class TapedOperand(NamedTuple):
    """What a step was given."""

    values: Array
    source: (
        TapeStep | Array | None
    )  # the step whose whole result it is, or else its elements' numbers; None if all are 0

    def numbers(self) -> Array:
        if isinstance(self.source, TapeStep):
            return np.arange(self.source.start, self.source.start + self.values.size).reshape(self.values.shape)
        return np.zeros(self.values.shape, np.int32) if self.source is None else self.source


def _summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


def finite(x: Array) -> Array:
    """The values, with 0 in place of each NaN and infinity."""
    return x if np.isfinite(x.sum()) else np.where(np.isfinite(x), x, 0.0)


def _by_difference(function: Callable[..., Array], values: list[Array], at: int) -> Array:
    """The slope of an elementwise function in one of its arguments."""
    step = np.where(values[at] == 0, _STEP, values[at] * _STEP)
    return (function(*values[:at], values[at] + step, *values[at + 1 :]) - function(*values)) / step


@dataclass(eq=False, slots=True)
class TapeStep:
    """One operation on the tape, on all the elements that it had at once."""

    origin: Origin
    start: int  # the number of its first element
    result: Array
    lost: Array | None  # the result less what its operands give exactly; None if nothing
    operands: list[TapedOperand]

    def traced(self) -> list[int]:
        """Which operands come from other steps."""
        return [at for at, operand in enumerate(self.operands) if operand.source is not None]

    def wide_operands(self) -> list[Array]:
        return [x.astype(np.float64) if x.dtype.kind == "f" else x for x, _ in self.operands]

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        """Carries an output's derivative from this step's result back to each of its traced operands."""
        raise NotImplementedError

    def term(self) -> Array | None:
        """One of the step's terms, if it is a sum."""
        return None

    def taken_for(self, index: tuple[int, ...], at: int, x: Array) -> Array:
        """The elements of `x`, which has the shape of an operand, that go into one element of the result."""
        return np.broadcast_to(x, self.result.shape)[index].reshape(1)


@dataclass(eq=False, slots=True)
class Elementwise(TapeStep):
    """An operation of a kernel that treats each element by itself."""

    formula: Formula

    def _slope(self, at: int) -> Any:
        name, values = self.formula.name, [operand.values for operand in self.operands]
        if name in _SIGNS:
            return _SIGNS[name][at]
        if name in ("mul", "fma", "fms", "fnma"):
            if at == 2:
                return -1 if name == "fms" else 1
            return -values[1 - at] if name == "fnma" else values[1 - at]
        if name in _CHOICES:  # of equal operands, the first
            is_chosen = values[at] == self.result
            for earlier in values[:at]:
                is_chosen = is_chosen & (earlier != self.result)
            return is_chosen
        if name in ("exp", "exp2"):
            return self.result if name == "exp" else self.result * np.log(2.0)
        return _by_difference(self.formula.function, self.wide_operands(), at)

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        for at in () if self.formula.name in _FLAT else self.traced():
            slope = self._slope(at)
            moved = weights if type(slope) is int and slope == 1 else finite(weights * slope)
            yield at, _summed_to(moved, self.operands[at].values.shape)

    def term(self) -> Array | None:
        return self.operands[-1].values if self.formula.name in SUMS else None


@dataclass(eq=False, slots=True)
class Dot(TapeStep):
    """`a @ b + accumulator`, with `a` and `b` at their full size."""

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        for at in self.traced():
            moved = weights
            if at < 2:
                other = finite(self.operands[1 - at].values.astype(np.float64)).swapaxes(-1, -2)
                moved = other @ weights if at else weights @ other
            yield at, _summed_to(moved, self.operands[at].values.shape)

    def taken_for(self, index: tuple[int, ...], at: int, x: Array) -> Array:
        if at == 2:
            return TapeStep.taken_for(self, index, at, x)
        *batch, row, column = index
        matrix = np.broadcast_to(x, (*self.result.shape[:-2], *x.shape[-2:]))[tuple(batch)]
        return matrix[:, column] if at else matrix[row]


@dataclass(eq=False, slots=True)
class TorchOp(TapeStep):
    """One result of a torch op."""

    call: TorchCall
    position: int  # of this result among the op's

    def _evaluate(self, *values: Array) -> Array:
        return self.call.in_float64([torch.from_numpy(np.array(x)) for x in values])[self.position].numpy()

    def _by_autograd(self, at: int, weights: Array) -> Array | None:
        floats = [torch.from_numpy(x) for x in self.wide_operands()]
        with torch.inference_mode(False), torch.enable_grad():
            floats[at].requires_grad_()
            result = self.call.in_float64(floats, for_autograd=True)[self.position]
            if not result.requires_grad:  # this operand is only overwritten, as `out=` is
                return None
            (gradient,) = torch.autograd.grad(result, floats[at], torch.from_numpy(weights.copy()), allow_unused=True)
        return None if gradient is None else gradient.numpy()

    def _moved(self, at: int, weights: Array) -> Array | None:
        shape = self.operands[at].values.shape
        if self.call.name in _TORCH_COPIES:
            return _summed_to(weights, shape) if self.call.floats[at] is self.call.tensors[-1] else None
        try:
            return self._by_autograd(at, weights)
        except (RuntimeError, TypeError) as error:
            if torch.Tag.pointwise not in self.call.op.tags:
                raise NoDerivative from error
            return _summed_to(finite(weights * _by_difference(self._evaluate, self.wide_operands(), at)), shape)

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        """Carries an output's derivative back to each traced operand.

        If it raises, it has first given all that it can.
        """
        takes_only_a_shape, failure = self.call.name.endswith("_like") or self.call.name.startswith("new_"), None
        for at in () if takes_only_a_shape else self.traced():
            try:
                if (moved := self._moved(at, weights)) is not None:
                    yield at, finite(moved)
            except NoDerivative as error:
                failure = error
        if failure:
            raise failure

    def term(self) -> Array | None:
        return self.operands[0].values if self.operands and self.call.name.rstrip("_") in _TORCH_SUMS else None

    def taken_for(self, index: tuple[int, ...], at: int, x: Array) -> Array:
        is_copy = self.call.name in _TORCH_COPIES
        if is_copy and self.call.floats[at] is not self.call.tensors[-1]:  # it is overwritten
            return x.ravel()[:0]
        return (
            TapeStep.taken_for(self, index, at, x) if is_copy or torch.Tag.pointwise in self.call.op.tags else x.ravel()
        )
