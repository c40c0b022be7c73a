"""The gradients of `gate_up` and `moe`.

A tensor core reads 16-bit factors, so in every arithmetic the scales count one rounding to the storage dtype of each
factor that is computed: d_gate, d_up and the activation. Rounding the gate and up projections themselves, or an
expert's part of d_x, is a stored step, which only `eager` allows.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import mpmath
import torch
from torch import Tensor

from fkverify.references import moe as forward
from fkverify.references import products
from fkverify.references.model import FP32, Arithmetic, Exact, Piece, chunks
from fkverify.references.moe import Matrix, Projections

MOE_GRADIENTS = ("d_x", "d_gate_up_proj", "d_down_proj", "d_top_k_weights")
# A tensor core's truncation shrinks a whole factor alike, so that part of its error does not average out. It comes from
# up, from d_activation, and from the gate, which counts twice in silu; no factor has more than three of these.
_TRUNCATED_SUMS = 3


def times(factor: Exact, other: Tensor, hidden: int, arithmetic: Arithmetic) -> Exact:
    """`factor @ other.T`, where `factor` was computed from sums over `hidden` and `other` is an input."""
    tensor_core = arithmetic.tensor_cores
    sums = products.sums(factor.value, other)
    scale = sums.scale(arithmetic, tensor_core) + products.independent(factor.scale, other, alike=factor.value)
    if tensor_core:
        scale += _TRUNCATED_SUMS * products.truncation(hidden) * sums.value.abs()
    scale += 2 * arithmetic.step * sums.drift  # the gate's part and the up projection's may each be stored
    return Exact(sums.value, scale.nan_to_num_(math.inf, math.inf), sums.value)


def transposed(matrix: Exact) -> Exact:
    return Exact(matrix.value.T, matrix.scale.T, matrix.value.T)


def stored_d_projections(projections: Projections, d_activations: Exact, dtype: torch.dtype) -> Exact:
    """d_gate and d_up side by side, as stored."""
    parts = projections.d_gate(d_activations), projections.silu_times(d_activations)
    value, scale = (torch.cat(halves, 1) for halves in zip(*(part[:2] for part in parts), strict=True))
    return forward.stored(Exact(value, scale), dtype)


def gate_up(
    x: Tensor, w_gate: Tensor, w_up: Tensor, d_out: Tensor, *, arithmetic: Arithmetic = FP32
) -> Iterator[Piece]:
    upstream, projections = d_out.double(), Projections(x, w_gate, w_up, arithmetic)
    return through_projections(x, w_gate, w_up, projections, Exact(upstream, torch.zeros_like(upstream)))


def through_projections(
    x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Projections, d_activations: Exact
) -> Iterator[Piece]:
    """`d_x`, `d_w_gate` and `d_w_up`."""
    (inner, hidden), arithmetic = w_gate.shape, projections.arithmetic
    d_projections = stored_d_projections(projections, d_activations, x.dtype)
    d_x = times(d_projections, torch.cat([w_gate, w_up]).T, hidden, arithmetic)
    yield Piece("d_x", (), forward.result(d_x, x.dtype))
    value, scale, *_ = forward.result(times(transposed(d_projections), x.T, hidden, arithmetic), x.dtype)
    for name, rows in (("d_w_gate", slice(inner)), ("d_w_up", slice(inner, None))):
        yield Piece(name, (), Exact(value[rows], scale[rows], value[rows]))


class _Expert:
    """One expert's backward pass. The rows of `x`, `d_out` and `weights` are its pairs."""

    def __init__(
        self, x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, weights: Tensor, d_out: Tensor, arithmetic: Arithmetic
    ) -> None:
        self.x, self.gate_up_proj, self.down_proj, self.d_out = x, gate_up_proj, down_proj, d_out
        self.weights, self.arithmetic = weights.double()[:, None], arithmetic
        self.hidden, inner = down_proj.shape
        projections = Projections(x, gate_up_proj[:inner], gate_up_proj[inner:], arithmetic)
        self.activations = projections.activations()

        sums, step = products.sums(d_out, down_proj.T), arithmetic.step
        self.d_activations = Exact(sums.value, sums.scale(arithmetic, arithmetic.tensor_cores))
        # The routing weight may meet d_out before the sum, or the sum after it, and either product may be stored.
        size = self.weights.abs()
        scale = size * (self.d_activations.scale + (1 + step) * (sums.rounded_terms() + sums.value.abs()))
        scale += arithmetic.floor * (1 + down_proj.double().abs().sum(0))
        scale.masked_fill_(~(size * sums.size < arithmetic.ceiling), math.inf)
        self.d_projections = stored_d_projections(projections, Exact(self.weights * sums.value, scale), x.dtype)

    def d_x(self) -> Exact:
        return times(self.d_projections, self.gate_up_proj.T, self.hidden, self.arithmetic)

    def d_gate_up_proj(self) -> Exact:
        return times(transposed(self.d_projections), self.x.T, self.hidden, self.arithmetic)

    def d_down_proj(self) -> Exact:
        """The activation may be stored before it meets the routing weight, or after."""
        (activation, scale, *_), step, dtype = self.activations, self.arithmetic.step, self.x.dtype
        weighted = self.weights * activation
        scale = self.weights.abs() * (scale + (1 + 2 * step) * activation.abs())
        before = self.weights.abs() * forward.stored(self.activations, dtype).scale
        factor = Exact(weighted, torch.maximum(before, forward.stored(Exact(weighted, scale), dtype).scale))
        product = times(transposed(factor), self.d_out.T, self.hidden, self.arithmetic)
        product.scale.add_(self.arithmetic.floor * activation.abs().sum(0)[:, None])  # weight * d_out may underflow
        return transposed(product)

    def d_top_k_weights(self) -> Exact:
        """The routing weights' gradient.

        It is the activation times d_activation, and also the expert's output times d_out. Either sum is allowed.
        """
        activation, activation_scale, *_ = forward.stored(self.activations, self.x.dtype)
        d_activation, d_activation_scale, *_ = self.d_activations
        arithmetic, outputs = self.arithmetic, activation @ self.down_proj.double().T
        over_inner, over_hidden = products.row_sums(activation, d_activation), products.row_sums(outputs, self.d_out)
        errors = activation_scale * d_activation.abs() + d_activation_scale * activation.abs()
        scale = products.row_sums(errors, torch.ones_like(errors)).rounded_terms()
        scale += torch.maximum(over_inner.scale(arithmetic), over_hidden.scale(arithmetic))
        scale += arithmetic.step * 2 * (over_hidden.rounded_terms() + over_inner.drift)  # stored terms and part sums
        if self.arithmetic.tensor_cores:
            scale += (_TRUNCATED_SUMS + 1) * products.truncation(self.hidden) * over_inner.value.abs()
        return Exact(over_inner.value, scale.nan_to_num_(math.inf, math.inf))


def _zeros(like: Tensor) -> Exact:
    value = torch.zeros(like.shape, dtype=torch.float64, device=like.device)
    return Exact(value, torch.zeros_like(value), value)


class _Sum(NamedTuple):
    """The running sum of each token's experts."""

    total: Exact
    size: Tensor

    def add(self, token: Tensor, term: Exact) -> None:
        self.total.value.index_add_(0, token, term.value)
        self.total.scale.index_add_(0, token, term.scale)
        self.size.index_add_(0, token, term.value.abs())

    def finished(self, terms: int, arithmetic: Arithmetic) -> Exact:
        scale = self.total.scale + terms * ((1 + arithmetic.step) * self.size + arithmetic.floor)
        scale.masked_fill_(~(self.size < arithmetic.ceiling) | scale.isnan(), math.inf)
        return self.total._replace(scale=scale)


def moe(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    d_out: Tensor,
    *,
    wanted: Collection[str] = MOE_GRADIENTS,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """The weights' gradients come a few experts at a time. An expert with no pairs has exact zeros."""
    d_x, d_weights = _Sum(_zeros(x), _zeros(x).value), _zeros(top_k_weights)
    weights = {"d_gate_up_proj": gate_up_proj, "d_down_proj": down_proj}
    used = set(top_k_index.unique().tolist())
    for where in chunks(gate_up_proj.shape, x.device, whole=2):
        gradients = {name: _zeros(weight[where]) for name, weight in weights.items() if name in wanted}
        for place, number in enumerate(range(len(down_proj))[where[0] if where else slice(None)]):
            if number not in used:
                continue
            token, k = (top_k_index == number).nonzero(as_tuple=True)
            expert = _Expert(
                x[token], gate_up_proj[number], down_proj[number], top_k_weights[token, k], d_out[token], arithmetic
            )
            d_x.add(token, expert.d_x())
            d_weights.value[token, k], d_weights.scale[token, k], *_ = expert.d_top_k_weights()
            for name, gradient in gradients.items():
                gradient.value[place], gradient.scale[place], *_ = getattr(expert, name)()
        yield from (Piece(name, where, forward.result(gradient, x.dtype)) for name, gradient in gradients.items())
    yield Piece("d_x", (), forward.result(d_x.finished(top_k_index.shape[1], arithmetic), x.dtype))
    yield Piece("d_top_k_weights", (), forward.result(d_weights, top_k_weights.dtype))


def _derivatives(loss: Callable[[], mpmath.mpf], values: list[Any]) -> Iterator[mpmath.mpf]:
    """The derivatives by each number of the nested lists `values`, which `loss` reads."""
    for index, value in enumerate(values):
        if isinstance(value, list):
            yield from _derivatives(loss, value)
            continue

        def moved(to: mpmath.mpf, index: int = index) -> mpmath.mpf:
            values[index] = to
            return loss()

        derivative = mpmath.diff(moved, value)
        values[index] = value
        yield derivative


def differentiated(
    out: Callable[..., list[mpmath.mpf]], d_out: Matrix, **inputs: list[Any]
) -> dict[str, list[mpmath.mpf]]:
    """The gradients as flat lists, from the definition alone: mpmath differentiates the forward pass numerically."""
    own = {name: torch.tensor(values, dtype=torch.float64).tolist() for name, values in inputs.items()}  # unshared
    upstream = [value for row in d_out for value in row]
    with mpmath.workprec(forward.TWIN_BITS):
        return {f"d_{name}": list(_derivatives(lambda: mpmath.fdot(out(**own), upstream), own[name])) for name in own}


def gate_up_twin(x: Matrix, w_gate: Matrix, w_up: Matrix, d_out: Matrix) -> dict[str, list[mpmath.mpf]]:
    return differentiated(lambda **inputs: forward.gate_up_twin(**inputs)["out"], d_out, x=x, w_gate=w_gate, w_up=w_up)


def moe_twin(
    x: Matrix,
    gate_up_proj: list[Matrix],
    down_proj: list[Matrix],
    top_k_index: list[list[int]],
    top_k_weights: Matrix,
    d_out: Matrix,
) -> dict[str, list[mpmath.mpf]]:
    def out(**inputs: Any) -> list[mpmath.mpf]:
        return forward.moe_twin(top_k_index=top_k_index, **inputs)["out"]

    return differentiated(out, d_out, x=x, gate_up_proj=gate_up_proj, down_proj=down_proj, top_k_weights=top_k_weights)
