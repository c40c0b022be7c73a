"""RMSNorm. With h = input + residual, r = 1 / sqrt(mean(h**2) + eps), n = h * r and g = d_out * weight:

    out      = n * weight
    d_h      = r * (g - n * mean(g * n)) + d_total
    d_weight = the sum over rows of d_out * n

A backward pass has only the stored sum to read. So with a residual, the gradients' scales count the rounding of h to
the storage dtype in every arithmetic. In the forward pass that is a stored step, which only `eager` allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import mpmath
import torch
from torch import Tensor

from fkverify.references import moe, moe_gradients, products
from fkverify.references.model import DIVISION, FP32, Arithmetic, Exact, Piece, U
from fkverify.references.moe import Matrix

_RSQRT = 4.0  # rsqrt.approx: 2 ULP
_UNDER_THE_ROOT = 1 + DIVISION + 2  # roundings beside the sum's: the square, the mean, eps and its addition


class _Normalised:
    """n and r, with their errors in u."""

    def __init__(self, h: Tensor, eps: float, h_error: float, arithmetic: Arithmetic) -> None:
        """`h_error` is relative."""
        size, squares = h.shape[1], h.square().sum(1, keepdim=True)
        variance = squares / size + eps
        self.r = variance.rsqrt()
        self.n, self.h_error = h * self.r, h_error
        # How far independent relative errors of h, each up to 1, move r.
        from_h = products.row_sums(self.n, self.n).rounded_terms()[:, None] / size
        # Relative. The root halves what is under it, and a square may underflow.
        under = arithmetic.summation(size) + _UNDER_THE_ROOT + FP32.floor / variance
        self.r_error = under / 2 + _RSQRT + h_error * from_h
        out_of_range = ~(squares < FP32.ceiling) | (variance < FP32.smallest_normal)
        if h_error > 1:  # a stored h may overflow
            out_of_range |= (h.abs() > torch.finfo(arithmetic.storage).max).any(1, keepdim=True)
        self.r_error.masked_fill_(out_of_range, math.inf)


def _finished(value: Tensor, scale: Tensor, dtype: torch.dtype, against: Tensor) -> Exact:
    return moe.result(Exact(value, scale.nan_to_num(math.inf, math.inf), against), dtype)


def _d_h(rows: _Normalised, g: Tensor, arithmetic: Arithmetic) -> tuple[Tensor, Tensor]:
    n, size, step = rows.n, g.shape[1], arithmetic.step
    sums = products.row_sums(g, n)
    mean = sums.value[:, None] / size
    # Each term has the roundings of g, of n and of their product. r's error is common to them, and is counted below.
    of_terms = (3 + 3 * step + rows.h_error) * sums.rounded_terms()
    mean_error = (sums.scale(arithmetic) + of_terms)[:, None] / size + arithmetic.floor * rows.r
    # g: its product, the difference and the product with r. The second term has r three times, and five more steps.
    scale = g.abs() * (rows.r_error + 3 + 3 * step) + n.abs() * mean_error + arithmetic.floor * 2
    scale += (n * mean).abs() * (3 * rows.r_error + DIVISION + 5 + 4 * step + rows.h_error)
    overflows = ~(sums.size[:, None] / rows.r < FP32.ceiling) | ~(g.abs() < arithmetic.ceiling)
    return rows.r * (g - n * mean), (rows.r * scale + arithmetic.floor).masked_fill(overflows, math.inf)


def evaluate(
    input: Tensor,
    weight: Tensor,
    eps: float,
    residual: Tensor | None = None,
    *,
    d_out: Tensor | None = None,
    d_total: Tensor | None = None,
    d_out_scale: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`out` and, given `d_out`, `d_input` and `d_weight`; with a residual also `total` and `d_residual`.

    `d_out_scale` is the error of a `d_out` that was itself computed.
    """
    dtype, step, w, has_sum = input.dtype, arithmetic.step, weight.double(), residual is not None
    h = input.double() if residual is None else input.double() + residual.double()
    rows = _Normalised(h, eps, has_sum * (1 + step), arithmetic)
    out = rows.n * w
    scale = out.abs() * (rows.r_error + rows.h_error + 2 + step) + arithmetic.floor * (1 + w.abs())
    yield Piece("out", (), _finished(out, scale, dtype, rows.n))
    if has_sum:
        yield Piece("total", (), Exact(h, h.abs().nan_to_num(0.0, 0.0), h))
    if d_out is None:
        return

    if has_sum:
        rows = _Normalised(h, eps, 1 + torch.finfo(dtype).eps / 2 / U, arithmetic)
    d_h, scale = _d_h(rows, d_out.double() * w, arithmetic)
    if d_out_scale is not None:
        of_g = d_out_scale * w.abs()
        scale += rows.r * (of_g + rows.n.abs() * (of_g * rows.n.abs()).mean(1, keepdim=True))
    if d_total is not None:
        d_h, scale = d_h + d_total.double(), scale + (1 + step) * d_h.abs() + (d_h + d_total.double()).abs()
    for name in ("d_input", "d_residual")[: 1 + has_sum]:
        yield Piece(name, (), _finished(d_h, scale, dtype, d_h))

    sums, terms = products.row_sums(d_out.T, rows.n.T), (d_out.double() * rows.n).abs()
    # The rows' r may all err to one side. Their other roundings are independent, but for equal values.
    scale = sums.scale(arithmetic) + (terms * rows.r_error).sum(0) + arithmetic.floor * d_out.double().abs().sum(0)
    errors = terms.T * (2 + 2 * step + rows.h_error)
    if d_out_scale is not None:
        errors = errors + (d_out_scale * rows.n.abs()).T
    scale += products.independent(errors, h.new_ones(1, len(h)), alike=terms.T)[:, 0]
    yield Piece("d_weight", (), _finished(sums.value, scale, weight.dtype, sums.value))


def twin(
    input: Matrix, weight: list[float], eps: float, residual: Matrix, d_out: Matrix, d_total: Matrix
) -> dict[str, Any]:
    """The definition in mpmath, with a residual. mpmath differentiates it numerically."""

    def results(input: Any, weight: Any, residual: Any) -> list[mpmath.mpf]:
        total = [[mpmath.fadd(*pair) for pair in zip(*rows, strict=True)] for rows in zip(input, residual, strict=True)]
        roots = [mpmath.sqrt(mpmath.fdot(row, row) / len(row) + eps) for row in total]
        out = [h / root * w for row, root in zip(total, roots, strict=True) for h, w in zip(row, weight, strict=True)]
        return out + [h for row in total for h in row]

    inputs: dict[str, Any] = {"input": input, "weight": weight, "residual": residual}
    with mpmath.workprec(moe.TWIN_BITS):
        both, count = results(**inputs), len(input) * len(weight)
    gradients = moe_gradients.differentiated(results, d_out + d_total, **inputs)
    return {"out": both[:count], "total": both[count:], **gradients}
