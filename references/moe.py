"""`gate_up`, silu(x @ w_gate.T) * (x @ w_up.T), and the mixture of experts built on it.

16-bit products may be summed on a tensor core. `moe` may round its activations to the storage dtype, so its scale
counts that rounding in every arithmetic. `moe_gradients` has the backward passes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import mpmath
import torch
from torch import Tensor

from fkverify.references import products
from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, FP32, Arithmetic, Exact, Piece, U

Matrix = list[list[float]]
TWIN_BITS = 800  # a product of five fp32 factors spans 640 bits, and 160 more resolve what cancellation leaves of it
_SIGMOID = EXP + 1 + DIVISION  # the exponential, 1 + e, and the quotient
_SIGMOID_AND_PRODUCTS = _SIGMOID + 2
_STEEPEST_SILU, _STEEPEST_SLOPE = 1.1, 0.5  # the largest sizes of silu' and silu''


class Projections:
    """The gate and up projections of some tokens, and the elementwise steps that follow from them."""

    def __init__(self, x: Tensor, w_gate: Tensor, w_up: Tensor, arithmetic: Arithmetic, kept: bool = False) -> None:
        """Projections that are `kept` for a backward pass may be rounded to the storage dtype in any arithmetic."""
        self.arithmetic = arithmetic
        self.gate, self.up = (
            Exact(sums.value, sums.scale(arithmetic, arithmetic.tensor_cores) + arithmetic.step * sums.value.abs())
            for sums in (products.sums(x, w_gate), products.sums(x, w_up))
        )
        if kept and not arithmetic.stores_steps:
            self.gate, self.up = stored(self.gate, x.dtype), stored(self.up, x.dtype)
        # Past 700, exp(-|gate|) times any product of fp32 factors is 0 in every dtype.
        self.near = self.gate.value.clamp(-700, 700)
        self.s, self.rest = torch.sigmoid(self.near), torch.sigmoid(-self.near)
        self.reach = 2 * U * self.gate.scale  # the gate's error need not be small: it may lie this far away

    def silu_times(self, other: Exact) -> Exact:
        gate, near, reach = self.gate.value, self.near, self.reach.clamp_max(50)
        silu = gate * self.s
        # The slope at its steepest within reach.
        slope = torch.sigmoid(near + reach) * (1 + (near.abs() + reach) * torch.sigmoid(reach - near))
        slope = slope.clamp_max(_STEEPEST_SILU)
        slope = torch.where(gate + self.reach > 0, slope.clamp_min(1), slope)
        roundings = _SIGMOID_AND_PRODUCTS + EXP_ARGUMENT * near.abs() * self.rest + self.arithmetic.step
        silu_scale = slope * self.gate.scale + silu.abs() * roundings
        scale = silu_scale * (other.value.abs() + U * other.scale) + silu.abs() * other.scale
        scale += self.arithmetic.product_range(gate, self.s, other.value)
        return Exact(silu * other.value, scale.nan_to_num_(math.inf, math.inf), gate)

    def activations(self) -> Exact:
        return self.silu_times(self.up)

    def d_gate(self, d_activations: Exact) -> Exact:
        """silu'(g) = s * (1 + g * (1 - s)), whose two terms cancel at g = -1.278."""
        size, s, rest, step = self.near.abs(), self.s, self.rest, self.arithmetic.step
        (up, up_scale, *_), (upstream, upstream_scale, *_) = self.up, d_activations
        slope, terms = s * (1 + self.near * rest), 1 + size * rest
        # Its own error: the sigmoid and four more steps, two of which may be stored, on terms that may cancel; the
        # exponential's argument; and that 1 - s inherits the error of s, until s rounds to 1.
        roundings = (_SIGMOID + 4 + 2 * step) * terms + EXP_ARGUMENT * size * rest * (2 + size)
        roundings += size * torch.minimum((_SIGMOID + step) * s, rest / U)
        # And the gate's: |silu''(t)| <= (2 + |t|) * exp(-|t|), which is largest at the t in reach that is nearest to 0.
        nearest = (self.gate.value.abs() - self.reach).clamp(0, 700)
        curvature = ((2 + nearest) * torch.exp(-nearest)).clamp_max(_STEEPEST_SLOPE)
        slope_scale = s * roundings + curvature * self.gate.scale

        outer = up * upstream
        outer_scale = up_scale * (upstream.abs() + U * upstream_scale) + upstream_scale * up.abs()
        scale = slope_scale * (outer.abs() + U * outer_scale) + slope.abs() * outer_scale
        scale += self.arithmetic.product_range(s, terms, up, upstream)
        return Exact(slope * outer, scale.nan_to_num_(math.inf, math.inf), self.gate.value)


def stored(exact: Exact, dtype: torch.dtype) -> Exact:
    """A result with the error of rounding it to `dtype`."""
    sizes, limits = exact.value.abs(), torch.finfo(dtype)
    scale = exact.scale + limits.eps / 2 / U * sizes.clamp_min(limits.tiny)
    return exact._replace(scale=scale.masked_fill_(sizes + U * scale > limits.max, math.inf))


def result(exact: Exact, dtype: torch.dtype) -> Exact:
    """A budget allows half a ULP of the exact value for the last rounding. A scale of whole 16-bit ULPs can carry the
    result past the next power of two, where that rounding is larger, so there the difference is added."""

    def half_ulp(sizes: Tensor) -> Tensor:
        limits = torch.finfo(dtype)
        return torch.exp2(sizes.clamp(limits.tiny, limits.max).log2().floor()) * (limits.eps / 2)

    sizes = exact.value.abs()
    more = (half_ulp(sizes + U * exact.scale) - half_ulp(sizes)).nan_to_num_(0.0)
    return exact._replace(scale=exact.scale + more / U)


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor, *, arithmetic: Arithmetic = FP32) -> Iterator[Piece]:
    for where in products.row_chunks(len(x), *w_gate.shape, device=x.device):
        yield Piece("out", where, Projections(x[where], w_gate, w_up, arithmetic).activations())


def mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, down_proj: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    """One expert's output, and its scale."""
    tensor_core, projections = arithmetic.tensor_cores, Projections(x, w_gate, w_up, arithmetic)
    activations, scale, *_ = stored(projections.activations(), x.dtype)
    down = products.sums(activations, down_proj)
    scale = down.scale(arithmetic, tensor_core) + products.independent(scale, down_proj)
    if tensor_core:  # truncation shrinks all activations alike: the gate's counts twice, in silu
        scale += 3 * products.truncation(x.shape[1]) * down.value.abs()
    return down.value, scale.nan_to_num_(math.inf, math.inf)


def moe(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    top_k = top_k_index.shape[1]
    for where in products.row_chunks(len(x), *gate_up_proj.shape[1:], device=x.device):
        rows, index, weights = x[where], top_k_index[where], top_k_weights[where].double()
        value, scale, size = (torch.zeros_like(rows, dtype=torch.float64) for _ in range(3))
        for expert in index.unique().tolist():
            token, k = (index == expert).nonzero(as_tuple=True)
            w_gate, w_up = gate_up_proj[expert].tensor_split(2)
            out, out_scale = mlp(rows[token], w_gate, w_up, down_proj[expert], arithmetic)
            weight = weights[token, k, None]
            value.index_add_(0, token, weight * out)
            size.index_add_(0, token, (weight * out).abs())
            scale.index_add_(0, token, weight.abs() * out_scale)
        # A product and a sum for each expert. Stored steps: its output, the weight, their product and the sums.
        scale += (top_k + 1 + (top_k + 2) * arithmetic.step) * size + top_k * arithmetic.floor
        scale.masked_fill_(~(size < arithmetic.ceiling) | scale.isnan(), math.inf)
        yield Piece("out", where, result(Exact(value, scale, value), x.dtype))


def _twin_activations(x: Matrix, w_gate: Matrix, w_up: Matrix) -> list[list[mpmath.mpf]]:
    rows = zip(products.twin(x, w_gate), products.twin(x, w_up), strict=True)
    return [[g / (1 + mpmath.exp(-g)) * u for g, u in zip(*row, strict=True)] for row in rows]


def gate_up_twin(x: Matrix, w_gate: Matrix, w_up: Matrix) -> dict[str, list[mpmath.mpf]]:
    with mpmath.workprec(max(TWIN_BITS, mpmath.mp.prec)):
        return {"out": [each for row in _twin_activations(x, w_gate, w_up) for each in row]}


def moe_twin(
    x: Matrix, gate_up_proj: list[Matrix], down_proj: list[Matrix], top_k_index: list[list[int]], top_k_weights: Matrix
) -> dict[str, list[mpmath.mpf]]:
    def expert(token: list[float], e: int) -> list[mpmath.mpf]:
        inner = len(gate_up_proj[e]) // 2
        return products.twin(
            _twin_activations([token], gate_up_proj[e][:inner], gate_up_proj[e][inner:]), down_proj[e]
        )[0]

    with mpmath.workprec(max(TWIN_BITS, mpmath.mp.prec)):
        tokens = zip(x, top_k_index, top_k_weights, strict=True)
        return {
            "out": [
                mpmath.fdot(column, weights)
                for token, index, weights in tokens
                for column in zip(*(expert(token, e) for e in index), strict=True)
            ]
        }
