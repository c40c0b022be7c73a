"""Rotary position embedding: x * cos + rotate_half(x) * sin, where rotate_half turns the halves (a, b) into (-b, a).

Each element is two products and their sum. `compensated` arithmetic loses nothing where those cancel.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import mpmath
import torch
from torch import Tensor

from fkverify.references import moe, moe_gradients
from fkverify.references.model import FP32, Arithmetic, Exact, Piece
from fkverify.references.moe import Matrix


def _rotate_half(x: Tensor) -> Tensor:
    first, second = x.tensor_split(2, -1)
    return torch.cat([-second, first], -1)


def _sum(straight: Tensor, crossed: Tensor, arithmetic: Arithmetic) -> Exact:
    value, sizes = straight + crossed, straight.abs() + crossed.abs()
    # Each product is rounded, may be stored and may underflow. The sum is rounded.
    scale = (arithmetic.plain + arithmetic.step) * sizes + arithmetic.plain * value.abs() + 2 * arithmetic.floor
    scale = scale.nan_to_num(0.0, 0.0).masked_fill(
        (sizes > arithmetic.ceiling) & sizes.isfinite() & arithmetic.plain, math.inf
    )
    return Exact(value, scale, value)


def rotated(x: Tensor, cos: Tensor, sin: Tensor, arithmetic: Arithmetic) -> Exact:
    return _sum(x * cos, _rotate_half(x) * sin, arithmetic)


def rotated_back(d_out: Tensor, cos: Tensor, sin: Tensor, arithmetic: Arithmetic) -> Exact:
    return _sum(d_out * cos, -_rotate_half(d_out * sin), arithmetic)


def evaluate(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, upstream: dict[str, Tensor], arithmetic: Arithmetic = FP32
) -> Iterator[Piece]:
    """`q_out` and `k_out`, for inputs [batch, heads, tokens, size]. Given their `upstream`, also `d_q` and `d_k`."""
    cos, sin = cos.double().unsqueeze(-3), sin.double().unsqueeze(-3)
    for name, tensor in (("q", q), ("k", k)):
        yield Piece(f"{name}_out", (), moe.result(rotated(tensor.double(), cos, sin, arithmetic), tensor.dtype))
        if upstream:
            d_out = upstream[f"{name}_out"].double()
            yield Piece(f"d_{name}", (), moe.result(rotated_back(d_out, cos, sin, arithmetic), tensor.dtype))


def rotated_exactly(q: Any, cos: Matrix, sin: Matrix) -> list[mpmath.mpf]:
    """In the caller's precision."""
    half = len(q[0]) // 2
    return [
        mpmath.fdot([x[at], -x[at + half] if at < half else x[at - half]], [c[at], s[at]])
        for x, c, s in zip(q, cos, sin, strict=True)
        for at in range(2 * half)
    ]


def twin(q: Matrix, cos: Matrix, sin: Matrix, d_out: Matrix) -> dict[str, list[mpmath.mpf]]:
    """The definition in mpmath, for one head, as [tokens, size]. mpmath differentiates it numerically."""
    out = partial(rotated_exactly, cos=cos, sin=sin)
    with mpmath.workprec(moe.TWIN_BITS):
        return {"q_out": out(q), **moe_gradients.differentiated(out, d_out, q=q)}
