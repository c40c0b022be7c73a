"""Cross-entropy of `input @ linear_weight.T + linear_bias`.

The logits bring the error of their sums into `cross_entropy`'s scales. Their gradient then meets the weight and the
input on a tensor core, which reads 16-bit factors. So in every arithmetic the scales count one rounding of it to the
storage dtype. For 16-bit inputs they also count one to fp16 of the softmax's terms, which a kernel may keep between its
passes. Rounding the logits themselves is a stored step, which only `eager` allows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import mpmath
import torch
from torch import Tensor

from fkverify.references import cross_entropy, moe, products
from fkverify.references.model import FP32, SAFE_EXPONENT, Arithmetic, Exact, Piece, U
from fkverify.references.moe import Matrix

_FP16 = torch.finfo(torch.float16)
_FP16_ROUNDING = _FP16.eps / 2 / U
# Numbers that are scaled to put their largest at 2**15 lose half of fp16's least subnormal, 2**-25.
_FP16_UNDERFLOW = 2.0**-40 / U
_SCALING = 3  # roundings in fp32: of such a scale, of the division by it, and of the product that undoes it


def _logits(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None, arithmetic: Arithmetic) -> Exact:
    sums = products.sums(input, linear_weight)
    value = sums.value if linear_bias is None else sums.value + linear_bias.double()
    scale = sums.scale(arithmetic, arithmetic.tensor_cores) + arithmetic.step * sums.value.abs()
    if linear_bias is not None:
        scale += (1 + arithmetic.step) * value.abs().nan_to_num_(math.inf, 0.0)  # a mask of -inf is exact
    # The loss's scales are first order, at the exact softmax. Errors of up to e move each probability by exp(2 * e).
    return Exact(value, scale * torch.exp((2 * U * scale.amax(1, keepdim=True)).clamp_max(SAFE_EXPONENT)))


def _rounding(d_logits: Tensor, shares: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The errors that the logits' gradient takes on by being stored. `largest` bounds each row's entries."""
    limits = torch.finfo(dtype)
    errors = limits.eps / 2 / U * d_logits.abs() + _SCALING * d_logits.abs()
    if dtype == torch.float32:
        return errors
    errors += _FP16_ROUNDING * (d_logits.abs() + shares) + _FP16_UNDERFLOW * largest
    return errors + _FP16_UNDERFLOW * largest.max() * (largest > 0) if dtype == torch.float16 else errors


def _sizes(logits: Tensor, target: Tensor, d_loss: Tensor, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The size of each entry's share of the smoothing, and a bound on each row's entries."""
    (rows, classes), counted = logits.shape, target != options["ignore_index"]
    weights = logits.new_ones(classes) if options["weight"] is None else options["weight"].double().abs()
    upstream = z_upstream = d_loss.double().abs().expand(rows) * counted
    if options["reduction"] == "mean" and counted.any():
        upstream, z_upstream = upstream / weights[target[counted].long()].sum(), upstream / counted.sum()
    z = logits if options["softcap"] is None else options["softcap"] * torch.tanh(logits / options["softcap"])
    z_slope = 2 * options["lse_square_scale"] * z.logsumexp(1).abs()
    largest = (upstream * weights.max() + z_upstream * z_slope).nan_to_num_(0.0, 0.0)
    return upstream[:, None] * options["label_smoothing"] * weights / classes, largest[:, None]


def _times(d_logits: Exact, rounding: Tensor, other: Tensor, arithmetic: Arithmetic, dtype: torch.dtype) -> Exact:
    """`d_logits @ other.T`. The entries of a row share the error of its sum, so only their roundings average out."""
    sums = products.sums(d_logits.value, other)
    scale = sums.scale(arithmetic, arithmetic.tensor_cores) + d_logits.scale @ other.double().abs().T
    scale += products.independent(rounding, other, alike=d_logits.value)
    return moe.result(Exact(sums.value, scale.nan_to_num_(math.inf, math.inf), sums.value), dtype)


def evaluate(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    *,
    d_loss: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`loss` and, given `d_loss`, `d_input`, `d_linear_weight` and with a bias `d_linear_bias`."""
    options: dict[str, Any] = {"weight": weight, "ignore_index": ignore_index, "reduction": reduction}
    options |= {"label_smoothing": label_smoothing, "softcap": softcap, "lse_square_scale": lse_square_scale}
    input = input.masked_fill((target == ignore_index)[:, None], 0)  # such a row takes no part, whatever it holds
    logits = _logits(input, linear_weight, linear_bias, arithmetic)
    d_logits = Exact(torch.zeros_like(logits.value), torch.zeros_like(logits.value))
    given: dict[str, Any] = {"d_loss": d_loss, "arithmetic": arithmetic, "logits_scale": logits.scale}
    for piece in cross_entropy.evaluate(logits.value, target, **options, **given):
        if piece.output == "loss":
            yield piece
        else:
            d_logits.value[piece.where], d_logits.scale[piece.where] = piece.exact[:2]
    if d_loss is None:
        return

    dtype, by_class = input.dtype, Exact(d_logits.value.T, d_logits.scale.T)
    rounding = d_logits.value  # of no rows
    if len(target):
        rounding = _rounding(d_logits.value, *_sizes(logits.value, target, d_loss, options), dtype)
    yield Piece("d_input", (), _times(d_logits, rounding, linear_weight.T, arithmetic, dtype))
    yield Piece("d_linear_weight", (), _times(by_class, rounding.T, input.T, arithmetic, dtype))
    if linear_bias is not None:
        value, scale, *_ = _times(by_class, rounding.T, input.new_ones(1, len(input)), arithmetic, linear_bias.dtype)
        yield Piece("d_linear_bias", (), Exact(value[:, 0], scale[:, 0], value[:, 0]))


def twin(
    input: Matrix, linear_weight: Matrix, target: list[int], linear_bias: list[float], **options: Any
) -> dict[str, list[mpmath.mpf]]:
    """`cross_entropy`'s twin on unrounded logits, and the chain rule. It takes the options of that twin."""
    with mpmath.workprec(1200):
        logits = [[z + b for z, b in zip(row, linear_bias, strict=True)] for row in products.twin(input, linear_weight)]
        plain, classes = cross_entropy.twin(logits, target, **options), len(linear_weight)
        by_row = [plain["d_logits"][row * classes : (row + 1) * classes] for row in range(len(input))]
        by_class = list(zip(*by_row, strict=True))
        return {
            "loss": plain["loss"],
            "d_input": [mpmath.fdot(row, column) for row in by_row for column in zip(*linear_weight, strict=True)],
            "d_linear_weight": [mpmath.fdot(row, column) for row in by_class for column in zip(*input, strict=True)],
            "d_linear_bias": [mpmath.fsum(row) for row in by_class],
        }
