"""The steps on a tape. Each knows what its own rounding lost, and how its result moves with its operands.

Every float that a step makes has a number, counted over the whole tape; 0 stands for an input or a constant. A value
travels as a complex number: itself in the real part, and its number in the imaginary one. So it keeps its number
through whatever merely moves it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fkverify.emulation.formats import Array
from fkverify.emulation.unrounded.formulas import Formula
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.explaining.origins import SUMS, Origin

# A forward difference over this fraction of its argument is right to half of float64's digits.
_STEP = 2.0**-26
_FLAT = ("floor", "ceil", "trunc", "rint", "nearbyint", "round")
_CHOICES = ("fmax", "fmin", "maximum", "minimum", "clamp", "clamp with NaN")
_SIGNS = {"cast": (1,), "neg": (-1,), "add": (1, 1), "sub": (1, -1)}
_TORCH_SUMS = ("add", "sub", "rsub", "addcmul", "addcdiv", "lerp")


class NoDerivative(Exception):
    """Errors that reach this step cannot be followed through it."""


def _summed_to(x: Array, shape: tuple[int, ...]) -> Array:
    """Undoes broadcasting."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(axis for axis, size in enumerate(padded) if size == 1)).reshape(shape)


@dataclass(eq=False, slots=True)
class Step:
    origin: Origin
    start: int  # the number of its first element
    result: Array
    lost: Array | None  # the result less what its operands give exactly; None if nothing
    operands: list[Array]
    traced: list[int]  # which of them come from other steps

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        """From how an output moves with each element of the result, how it does with each traced operand's."""
        raise NotImplementedError

    def term(self) -> Array | None:
        """If it is a sum, one of its terms."""
        return None

    def operands_of(self, index: tuple[int, ...]) -> list[Array]:
        """For each operand, the elements that this one of the result was made from."""
        return [np.broadcast_to(x, self.result.shape)[index].reshape(1) for x in self.operands]


@dataclass(eq=False, slots=True)
class Elementwise(Step):
    formula: Formula

    def _slope(self, at: int) -> Any:
        name, values = self.formula.name, [x.real for x in self.operands]
        if name in _SIGNS:
            return _SIGNS[name][at]
        if name in ("mul", "fma", "fms", "fnma"):
            if at == 2:
                return -1 if name == "fms" else 1
            return -values[1 - at] if name == "fnma" else values[1 - at]
        if name in _CHOICES:  # of equal operands, the first
            is_chosen = values[at] == self.result.real
            for earlier in values[:at]:
                is_chosen = is_chosen & (earlier != self.result.real)
            return is_chosen
        if name == "exp":
            return self.result.real
        before, step = self.formula.function(*values), np.where(values[at] == 0, _STEP, values[at] * _STEP)
        values[at] = values[at] + step
        return (self.formula.function(*values) - before) / step

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        for at in () if self.formula.name in _FLAT else self.traced:
            slope = self._slope(at)
            moved = weights if type(slope) is int and slope == 1 else weights * slope
            if moved.shape != self.operands[at].shape:
                moved = _summed_to(np.where(weights == 0, 0.0, moved), self.operands[at].shape)  # not 0 * inf
            yield at, moved

    def term(self) -> Array | None:
        return self.operands[-1].real if self.formula.name in SUMS else None


def _finite(x: Array) -> Array:
    values = np.ascontiguousarray(x.real)
    return values if np.isfinite(values.sum()) else np.where(np.isfinite(values), values, 0.0)


@dataclass(eq=False, slots=True)
class Dot(Step):
    """`a @ b + accumulator`, with `a` and `b` at their full size."""

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        a, b, _ = self.operands
        for at in self.traced:
            if at == 2:
                moved = weights
            else:
                moved = _finite(a).swapaxes(-1, -2) @ weights if at else weights @ _finite(b).swapaxes(-1, -2)
            yield at, _summed_to(moved, self.operands[at].shape)

    def operands_of(self, index: tuple[int, ...]) -> list[Array]:
        *batch, row, column = index
        a, b = (np.broadcast_to(x, (*self.result.shape[:-2], *x.shape[-2:])) for x in self.operands[:2])
        accumulator = np.broadcast_to(self.operands[2], self.result.shape)
        return [a[*batch, row], b[*batch, :, column], accumulator[index].reshape(1)]


@dataclass(eq=False, slots=True)
class TorchOp(Step):
    call: TorchCall
    position: int  # of this result among the op's

    def pull(self, weights: Array) -> Iterator[tuple[int, Array]]:
        if not self.traced:
            return
        floats = [torch.from_numpy(x.real.copy()).requires_grad_(at in self.traced) for at, x in enumerate(self.operands)]
        try:
            with torch.inference_mode(False), torch.enable_grad():
                result = self.call.in_float64(floats, for_autograd=True)[self.position]
                if not result.requires_grad:
                    if self.call.name.endswith("_like") or self.call.name.startswith("new_"):  # it takes only a shape
                        return
                    raise NoDerivative
                traced = [floats[at] for at in self.traced]
                gradients = torch.autograd.grad(result, traced, torch.from_numpy(weights.copy()), allow_unused=True)
        except (RuntimeError, TypeError) as error:
            raise NoDerivative from error
        for at, gradient in zip(self.traced, gradients, strict=True):
            if gradient is not None:
                yield at, gradient.numpy()

    def term(self) -> Array | None:
        return self.operands[0].real if self.operands and self.call.name.rstrip("_") in _TORCH_SUMS else None

    def operands_of(self, index: tuple[int, ...]) -> list[Array]:
        is_alike = all(x.shape == self.result.shape for x in self.operands)
        if torch.Tag.pointwise in self.call.op.tags or (is_alike and self.call.name in ("_to_copy", "copy_")):
            return Step.operands_of(self, index)
        return [x.ravel() for x in self.operands]
