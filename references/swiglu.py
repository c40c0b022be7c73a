"""SwiGLU: with x = gate * gate_multiplier and s = sigmoid(x), out = x * s * up * down_multiplier."""

from __future__ import annotations

import math
from collections.abc import Iterator

import mpmath
import torch
from torch import Tensor

from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, FP32, Arithmetic, Exact, Piece, U, chunks

_SIGMOID = EXP + 1 + DIVISION


class _Silu:
    def __init__(self, gate: Tensor, gate_multiplier: float, down_multiplier: float, arithmetic: Arithmetic) -> None:
        self.gate, self.multipliers, self.arithmetic = gate.double(), (gate_multiplier, down_multiplier), arithmetic
        self.x = self.gate * gate_multiplier
        # Past 700, exp(-|x|) times any product of fp32 factors is 0 in every dtype.
        self.near = self.x.clamp(-700, 700)
        self.s, self.rest = torch.sigmoid(self.near), torch.sigmoid(-self.near)

        # A multiplier is rounded to fp32 and so is its product; the gate's also moves the sigmoid's argument.
        scaled = sum(multiplier != 1 for multiplier in self.multipliers)
        self.argument = (2 + arithmetic.step) * (gate_multiplier != 1) + EXP_ARGUMENT * arithmetic.plain
        self.roundings = 2 * scaled + (_SIGMOID + 3) * arithmetic.plain + (1 + scaled) * arithmetic.step

    def _exact(self, value: Tensor, scale: Tensor, *others: Tensor) -> Exact:
        """With an infinite input, limits and IEEE arithmetic disagree (torch's silu(-inf) is NaN): either will do."""
        waived = self.x.abs() > (self.arithmetic.ceiling if self.arithmetic.plain else 1e300)
        for other in others:
            waived = waived | other.isinf()
        return Exact(value, scale.masked_fill(waived, math.inf), self.x)

    def times(self, other: Tensor) -> Exact:
        """silu(x) * other * down_multiplier: the output, and the gradient of `up`."""
        silu = torch.where(self.x == -math.inf, 0.0, self.x * self.s)
        value = silu * other * self.multipliers[1]
        scale = value.abs() * (self.roundings + self.argument * self.near.abs() * self.rest)
        scale += self.arithmetic.product_range(self.gate, self.s, other, *self.multipliers)
        return self._exact(value, scale, other)

    def d_gate(self, up: Tensor, d_out: Tensor) -> Exact:
        """silu'(x) = s * (1 + x * (1 - s)), whose two terms cancel at x = -1.278."""
        x, size, s, rest = self.near, self.near.abs(), self.s, self.rest
        outer = up * d_out * math.prod(self.multipliers)
        terms = 1 + size * rest
        error = self.roundings * terms + self.argument * size * rest * (2 + size * (rest - s).abs())
        if self.arithmetic.plain:  # 1 - s inherits the error of s, until s rounds to 1
            error += 3 * terms + size * torch.minimum(_SIGMOID * s, rest / U)
        else:  # in (1 + x + exp(x)) * (1 - s), 1 + x is exact near the root and only the exponential's error is left
            error += (EXP + 0.5) * s * ((x > -2) & (x < -0.5))
        scale = outer.abs() * s * error + self.arithmetic.product_range(s, terms, up, d_out, *self.multipliers)
        return self._exact(outer * s * (1 + x * rest), scale, up, d_out)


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

    with mpmath.workprec(400):
        point = mpmath.mpf(gate), mpmath.mpf(up)
        return {
            "out": out(*point),
            "d_gate": d_out * mpmath.diff(out, point, (1, 0)),
            "d_up": d_out * mpmath.diff(out, point, (0, 1)),
        }
