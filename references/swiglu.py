"""SwiGLU: with x = gate * gate_multiplier and s = sigmoid(x), out = x * s * up * down_multiplier."""

from __future__ import annotations

import math
from collections.abc import Iterator

import mpmath
import torch
from torch import Tensor

from fkverify.references.model import (
    EXP,
    EXP_ARGUMENT,
    FP32,
    SAFE_EXPONENT,
    SIGMOID,
    Arithmetic,
    Exact,
    Piece,
    U,
    chunks,
)

_MULTIPLIER = 2  # roundings: the multiplier's own to fp32, and its product's
_PRODUCTS = 3  # roundings: of x * s, and of the products with `up` and with one more factor, such as `d_out`
_BRACKET = 3  # roundings in 1 + x * (1 - s): the difference, the product and the sum
_NEAR_THE_ROOT = (-2, -0.5)  # of silu'. Here 1 + x is exact, by Sterbenz's lemma.
_EXP_AT_THE_ROOT = EXP + 0.5  # with a margin for what compensation leaves of its argument's error
_ANY_FINITE = 1e300  # past every product of an fp32 gate and multiplier


class _Silu:
    """x, s = sigmoid(x) and 1 - s for part of `gate`, with the errors that the output and its gradients share."""

    def __init__(self, gate: Tensor, gate_multiplier: float, down_multiplier: float, arithmetic: Arithmetic) -> None:
        self.gate, self.arithmetic = gate.double(), arithmetic
        self.down_multiplier, self.multipliers = down_multiplier, (gate_multiplier, down_multiplier)
        self.x = self.gate * gate_multiplier
        # Further out, exp(-|x|) times any product of fp32 factors is 0 in every dtype.
        self.clamped_x = self.x.clamp(-SAFE_EXPONENT, SAFE_EXPONENT)
        self.s, self.one_minus_s = torch.sigmoid(self.clamped_x), torch.sigmoid(-self.clamped_x)

        # The relative error of x as the sigmoid's exponential sees it.
        of_scaling = (_MULTIPLIER + arithmetic.step) * (gate_multiplier != 1)
        self.argument_error = of_scaling + EXP_ARGUMENT * arithmetic.plain

        # The relative error of a result from all else. A multiplier of 1 costs nothing.
        multiplications = sum(multiplier != 1 for multiplier in self.multipliers)
        stored_steps = 1 + multiplications  # silu(x), and one more tensor for each multiplier
        self.roundings = (
            _MULTIPLIER * multiplications + (SIGMOID + _PRODUCTS) * arithmetic.plain + stored_steps * arithmetic.step
        )

    def _exact(self, value: Tensor, scale: Tensor, *factors: Tensor) -> Exact:
        """A result with its scale.

        With an infinite input, limits and IEEE arithmetic disagree (torch's silu(-inf) is NaN): either will do.
        """
        waived = self.x.abs() > (self.arithmetic.ceiling if self.arithmetic.plain else _ANY_FINITE)
        for factor in factors:
            waived = waived | factor.isinf()
        return Exact(value, scale.masked_fill(waived, math.inf), against=self.x)

    def times(self, other: Tensor) -> Exact:
        """silu(x) * other * down_multiplier: the output, and the gradient of `up`."""
        silu = torch.where(self.x == -math.inf, 0.0, self.x * self.s)
        value = silu * other * self.down_multiplier
        # A relative error in x is |x| * (1 - s) times as large in s.
        from_argument = self.argument_error * self.clamped_x.abs() * self.one_minus_s
        scale = value.abs() * (self.roundings + from_argument)
        scale += self.arithmetic.product_range(self.gate, self.s, other, *self.multipliers)
        return self._exact(value, scale, other)

    def d_gate(self, up: Tensor, d_out: Tensor) -> Exact:
        """silu'(x) = s * (1 + x * (1 - s)). The two terms in the bracket cancel at x = -1.278."""
        x, size, s, one_minus_s = self.clamped_x, self.clamped_x.abs(), self.s, self.one_minus_s
        outer = up * d_out * math.prod(self.multipliers)

        # `error` is absolute, of the bracket. Roundings are relative to the size of its terms, not to their sum.
        terms = 1 + size * one_minus_s
        # An error in x moves silu' by silu''(x) = s * (1 - s) * (2 + x * (1 - 2 * s)).
        from_argument = self.argument_error * size * one_minus_s * (2 + size * (one_minus_s - s).abs())
        error = self.roundings * terms + from_argument
        if self.arithmetic.plain:  # 1 - s inherits the error of s, until s rounds to 1 and all of 1 - s is lost
            error += _BRACKET * terms + size * torch.minimum(SIGMOID * s, one_minus_s / U)
        else:  # the bracket is (1 + x + exp(x)) * (1 - s), in which only the exponential's error is left to cancel
            low, high = _NEAR_THE_ROOT
            error += _EXP_AT_THE_ROOT * s * ((x > low) & (x < high))
        scale = outer.abs() * s * error + self.arithmetic.product_range(s, terms, up, d_out, *self.multipliers)
        return self._exact(outer * s * (1 + x * one_minus_s), scale, up, d_out)


def evaluate(
    gate: Tensor,
    up: Tensor,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    *,
    d_out: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`out` and, given `d_out`, `d_gate` and `d_up`."""
    gate, up = torch.broadcast_tensors(gate, up)
    for where in chunks(gate.shape, gate.device):
        silu, up_part = _Silu(gate[where], gate_multiplier, down_multiplier, arithmetic), up[where].double()
        yield Piece("out", where, silu.times(up_part))
        if d_out is not None:
            yield Piece("d_gate", where, silu.d_gate(up_part, d_out[where].double()))
            yield Piece("d_up", where, silu.times(d_out[where].double()))


def twin(
    gate: float, up: float, gate_multiplier: float = 1.0, down_multiplier: float = 1.0, d_out: float = 1.0
) -> dict[str, mpmath.mpf]:
    """One element, from the definition alone: mpmath differentiates it numerically."""

    def out(g: mpmath.mpf, u: mpmath.mpf) -> mpmath.mpf:
        x = g * gate_multiplier
        return x / (1 + mpmath.exp(-x)) * u * down_multiplier

    with mpmath.workprec(400):  # bits: a wide margin over float64's 53, for what cancels
        point = mpmath.mpf(gate), mpmath.mpf(up)
        return {
            "out": out(*point),
            "d_gate": d_out * mpmath.diff(out, point, (1, 0)),
            "d_up": d_out * mpmath.diff(out, point, (0, 1)),
        }
