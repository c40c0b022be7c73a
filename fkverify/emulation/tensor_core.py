"""`tl.dot` as Hopper computes it.

One step takes 16 exact products (8 in TF32) and the accumulator. It aligns them to the largest exponent, where a
product's exponent is the sum of its factors', truncates each to 25 fractional bits, adds them, and rounds the sum
toward zero to fp32.
"""

from __future__ import annotations

import numpy as np
import torch

from fkverify.emulation.formats import Array, fma, round_to, to_tf32
from fkverify.errors import EmulationUnsupported

_FRACTION_BITS = 25
_PRODUCTS_PER_STEP = {"bf16": 16, "f16": 16, "tf32": 8}


def _binade(x: torch.Tensor, smallest_normal: float) -> torch.Tensor:
    """2 to the power of the exponent field; 0 for 0."""
    power = (x.view(torch.int64) & 0x7FF0_0000_0000_0000).view(torch.float64)
    return torch.where(x == 0, 0.0, power.clamp_min(smallest_normal))


def _accumulate(a: Array, b: Array, accumulator: Array, kind: str) -> Array:
    # Products run along the first axis, so that each reduction adds whole (batch, M, N) slabs.
    left = torch.from_numpy(np.moveaxis(a, -1, 0).astype(np.float64, order="C"))[..., :, None]
    right = torch.from_numpy(np.moveaxis(b, -2, 0).astype(np.float64, order="C"))[..., None, :]
    smallest = 2.0**-14 if kind == "f16" else 2.0**-126
    left_binade, right_binade = _binade(left, smallest), _binade(right, smallest)
    total = torch.from_numpy(accumulator.astype(np.float64))
    for start in range(0, len(left), _PRODUCTS_PER_STEP[kind]):
        step = slice(start, start + _PRODUCTS_PER_STEP[kind])
        largest = torch.maximum((left_binade[step] * right_binade[step]).amax(0), _binade(total, 2.0**-126))
        per_unit = 2.0**_FRACTION_BITS / largest.nan_to_num(1.0, 1.0).clamp_min(2.0**-300)
        units = ((left[step] * per_unit) * right[step]).trunc_().sum(0) + (total * per_unit).trunc_()
        exact = (units / per_unit).numpy()
        truncated = np.where(np.abs(exact) >= 2.0**128, exact * np.inf, round_to(exact, "f32", toward_zero=True))
        total = torch.from_numpy(truncated)
    return total.numpy().astype(np.float32)


def _distinct(axis: int, *arrays: Array) -> int:
    """How many leading rows or columns there are before all the rest repeat one, as a tile's padding does."""
    count = 1
    for array in arrays:
        bits = np.moveaxis(array, axis, 0).view(f"u{array.itemsize}")
        changes = np.flatnonzero((bits != bits[-1]).any(tuple(range(1, bits.ndim))))
        count = max(count, changes[-1] + 2 if changes.size else 1)
    return count


def dot(a: Array, b: Array, accumulator: Array, element: str, result: str, precision: str) -> Array:
    """`a @ b + accumulator` over the last two axes."""
    rows, columns = _distinct(-2, a, accumulator), _distinct(-1, b, accumulator)
    used = np.flatnonzero(a.any(tuple(range(a.ndim - 1))) | b.any((*range(b.ndim - 2), b.ndim - 1)))
    depth = (used[-1] if used.size else 0) // 16 * 16 + 16  # a step of zeros changes nothing
    parts = a[..., :rows, :depth], b[..., :depth, :columns], accumulator[..., :rows, :columns]
    total = _dot(*parts, element, result, precision)
    return total.take(np.arange(a.shape[-2]), -2, mode="clip").take(np.arange(b.shape[-1]), -1, mode="clip")


def _dot(a: Array, b: Array, accumulator: Array, element: str, result: str, precision: str) -> Array:
    if element[0] == "i" or element == "f64":
        return a.astype(accumulator.dtype) @ b.astype(accumulator.dtype) + accumulator
    if element in ("bf16", "f16") and result == "f32":
        return _accumulate(a, b, accumulator, element)
    if element == "f16":  # an fp16 accumulator is rounded after each step
        for k in range(0, a.shape[-1], 16):
            accumulator = round_to(a[..., k : k + 16].astype(np.float64) @ b[..., k : k + 16, :] + accumulator, "f16")
        return accumulator
    if (element, precision) == ("f32", "tf32"):
        return _accumulate(to_tf32(a), to_tf32(b), accumulator, "tf32")
    if (element, precision) == ("f32", "tf32x3"):
        a_high, b_high = to_tf32(a, nearest=True), to_tf32(b, nearest=True)
        small = _accumulate(to_tf32(a - a_high), b_high, np.zeros_like(accumulator), "tf32")
        small = _accumulate(a_high, to_tf32(b - b_high), small, "tf32")
        return _accumulate(a_high, b_high, np.where(np.isnan(small), np.float32(0), small), "tf32") + accumulator
    if (element, precision) == ("f32", "ieee"):
        for k in range(a.shape[-1]):
            accumulator = fma(a[..., :, k, None], b[..., None, k, :], accumulator)
        return accumulator
    raise EmulationUnsupported(f"emulation lacks tl.dot on {element} with input_precision={precision}")
