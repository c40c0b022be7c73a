"""`gate_up`, silu(x @ w_gate.T) * (x @ w_up.T), and the mixture of experts built on it.

16-bit products may be summed on a tensor core. `moe` may round its activations to the storage dtype, so its scale
counts that rounding in every arithmetic.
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
_SIGMOID_AND_PRODUCTS = EXP + 1 + DIVISION + 2


def _activations(x: Tensor, w_gate: Tensor, w_up: Tensor, arithmetic: Arithmetic) -> Exact:
    gate, up = products.sums(x, w_gate), products.sums(x, w_up)
    g_scale, u_scale = (
        each.scale(arithmetic, x.element_size() == 2) + arithmetic.step * each.value.abs() for each in (gate, up)
    )
    g, u = gate.value, up.value
    near = g.clamp(-700, 700)
    s, rest = torch.sigmoid(near), torch.sigmoid(-near)
    silu = g * s
    # The gate's error need not be small, so silu's slope is taken at its steepest within reach. It never passes 1.1.
    reach = (2 * U * g_scale).clamp_max(50)
    slope = (torch.sigmoid(near + reach) * (1 + (near.abs() + reach) * torch.sigmoid(reach - near))).clamp_max(1.1)
    slope = torch.where(g + 2 * U * g_scale > 0, slope.clamp_min(1), slope)
    silu_scale = slope * g_scale + silu.abs() * (
        _SIGMOID_AND_PRODUCTS + EXP_ARGUMENT * near.abs() * rest + arithmetic.step
    )
    scale = silu_scale * (u.abs() + U * u_scale) + silu.abs() * u_scale + arithmetic.product_range(g, s, u)
    return Exact(silu * u, scale.nan_to_num_(math.inf, math.inf), g)


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor, *, arithmetic: Arithmetic = FP32) -> Iterator[Piece]:
    for where in products.row_chunks(len(x), *w_gate.shape, device=x.device):
        yield Piece("out", where, _activations(x[where], w_gate, w_up, arithmetic))


def _expert(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    inner, stored, tensor_core = down_proj.shape[1], torch.finfo(x.dtype), x.element_size() == 2
    activations, scale, *_ = _activations(x, gate_up_proj[:inner], gate_up_proj[inner:], arithmetic)
    sizes = activations.abs()
    scale += stored.eps / 2 / U * sizes.clamp_min(stored.tiny)
    scale.masked_fill_(sizes + U * scale > stored.max, math.inf)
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
            out, out_scale = _expert(rows[token], gate_up_proj[expert], down_proj[expert], arithmetic)
            weight = weights[token, k, None]
            value.index_add_(0, token, weight * out)
            size.index_add_(0, token, (weight * out).abs())
            scale.index_add_(0, token, weight.abs() * out_scale)
        # A product and a sum for each expert. Stored steps: its output, the weight, their product and the sums.
        scale += (top_k + 1 + (top_k + 2) * arithmetic.step) * size + top_k * arithmetic.floor
        scale.masked_fill_(~(size < arithmetic.ceiling) | scale.isnan(), math.inf)
        yield Piece("out", where, Exact(value, scale, value))


def _twin_activations(x: Matrix, w_gate: Matrix, w_up: Matrix) -> list[list[mpmath.mpf]]:
    rows = zip(products.twin(x, w_gate), products.twin(x, w_up), strict=True)
    return [[g / (1 + mpmath.exp(-g)) * u for g, u in zip(*row, strict=True)] for row in rows]


def gate_up_twin(x: Matrix, w_gate: Matrix, w_up: Matrix) -> dict[str, list[mpmath.mpf]]:
    with mpmath.workprec(800):
        return {"out": [each for row in _twin_activations(x, w_gate, w_up) for each in row]}


def moe_twin(
    x: Matrix, gate_up_proj: list[Matrix], down_proj: list[Matrix], top_k_index: list[list[int]], top_k_weights: Matrix
) -> dict[str, list[mpmath.mpf]]:
    def expert(token: list[float], e: int) -> list[mpmath.mpf]:
        inner = len(gate_up_proj[e]) // 2
        return products.twin(
            _twin_activations([token], gate_up_proj[e][:inner], gate_up_proj[e][inner:]), down_proj[e]
        )[0]

    with mpmath.workprec(800):
        tokens = zip(x, top_k_index, top_k_weights, strict=True)
        return {
            "out": [
                mpmath.fdot(column, weights)
                for token, index, weights in tokens
                for column in zip(*(expert(token, e) for e in index), strict=True)
            ]
        }
