"""`tl.dot` as a tensor core computes it.

One step takes some exact products and the accumulator. It aligns them to the largest exponent, where a product's
exponent is the sum of its factors', truncates each to a fixed number of fractional bits, adds them, and rounds the sum
toward zero to fp32. `records.architectures` has each GPU's figures.
"""

from __future__ import annotations

import numpy as np
import torch

from fkverify.emulation.formats import Array, fma, is_float, round_to, smallest_normal, to_tf32, unsigned
from fkverify.errors import EmulationUnsupported
from fkverify.records.architectures import HOPPER_MODEL, TensorCore

_FP64_EXPONENT_FIELD = 0x7FF0_0000_0000_0000
_FP32_OVERFLOW = 2.0**128
_BELOW_ANY_PRODUCT = 2.0**-300  # stands for the exponent of a step whose terms are all 0; the least other is 2**-252


def _binade(x: torch.Tensor, element: str) -> torch.Tensor:
    """2 to the power of the exponent field that the fp64 values `x` have in this format; 0 for 0."""
    power = (x.view(torch.int64) & _FP64_EXPONENT_FIELD).view(torch.float64)
    return torch.where(x == 0, 0.0, power.clamp_min(smallest_normal(element)))


def _accumulate(a: Array, b: Array, accumulator: Array, operands: str, core: TensorCore) -> Array:
    """Into an fp32 accumulator. All is done in fp64, where the products and the sum of a step are exact."""
    # Products run along the first axis, so that each reduction adds whole (batch, M, N) slabs.
    left = torch.from_numpy(np.moveaxis(a, -1, 0).astype(np.float64, order="C"))[..., :, None]
    right = torch.from_numpy(np.moveaxis(b, -2, 0).astype(np.float64, order="C"))[..., None, :]
    exponents_of = "f32" if operands == "tf32" else operands
    left_binade, right_binade = _binade(left, exponents_of), _binade(right, exponents_of)
    total = torch.from_numpy(accumulator.astype(np.float64))
    products_per_step = core.products_per_step[operands]
    for start in range(0, len(left), products_per_step):
        step = slice(start, start + products_per_step)
        largest = torch.maximum((left_binade[step] * right_binade[step]).amax(0), _binade(total, "f32"))
        # A unit is the last bit that is kept. Where a term is not finite any scale will do, as the sum is not either.
        per_unit = 2.0**core.fraction_bits / largest.nan_to_num(nan=1.0, posinf=1.0).clamp_min(_BELOW_ANY_PRODUCT)
        units = ((left[step] * per_unit) * right[step]).trunc_().sum(0) + (total * per_unit).trunc_()
        exact = (units / per_unit).numpy()
        # Unlike IEEE's rounding toward zero, this one overflows to infinity.
        truncated = np.where(np.abs(exact) >= _FP32_OVERFLOW, exact * np.inf, round_to(exact, "f32", toward_zero=True))
        total = torch.from_numpy(truncated)
    return total.numpy().astype(np.float32)


def _accumulate_in_fp16(a: Array, b: Array, accumulator: Array, core: TensorCore) -> Array:
    """An fp16 accumulator is rounded after each step."""
    products_per_step = core.products_per_step["f16"]
    for start in range(0, a.shape[-1], products_per_step):
        step = slice(start, start + products_per_step)
        accumulator = round_to(a[..., step].astype(np.float64) @ b[..., step, :] + accumulator, "f16")
    return accumulator


def _three_tf32_products(a: Array, b: Array, accumulator: Array, core: TensorCore) -> Array:
    """`tf32x3`: each operand is a high part and a low one, and all products but low times low are added."""
    a_high, b_high = to_tf32(a, nearest=True), to_tf32(b, nearest=True)
    small = _accumulate(to_tf32(a - a_high), b_high, np.zeros_like(accumulator), "tf32", core)
    small = _accumulate(a_high, to_tf32(b - b_high), small, "tf32", core)
    small = np.where(np.isnan(small), np.float32(0), small)  # the low part of an infinity is NaN
    return _accumulate(a_high, b_high, small, "tf32", core) + accumulator


def _dot(a: Array, b: Array, accumulator: Array, element: str, result: str, precision: str, core: TensorCore) -> Array:
    if element == "f64" or not is_float(element):
        return a.astype(accumulator.dtype) @ b.astype(accumulator.dtype) + accumulator
    if element in ("bf16", "f16") and result == "f32":
        return _accumulate(a, b, accumulator, element, core)
    if element == "f16":
        return _accumulate_in_fp16(a, b, accumulator, core)
    if (element, precision) == ("f32", "tf32"):
        return _accumulate(to_tf32(a), to_tf32(b), accumulator, "tf32", core)
    if (element, precision) == ("f32", "tf32x3"):
        return _three_tf32_products(a, b, accumulator, core)
    if (element, precision) == ("f32", "ieee"):  # a chain of multiply-adds, with no tensor core
        for k in range(a.shape[-1]):
            accumulator = fma(a[..., :, k, None], b[..., None, k, :], accumulator)
        return accumulator
    raise EmulationUnsupported(f"emulation lacks tl.dot on {element} with input_precision={precision}")


def _length_before_repeats(axis: int, *arrays: Array) -> int:
    """How many leading rows or columns there are before all the rest repeat the last of them."""
    length = 1
    for array in arrays:
        bits = unsigned(np.moveaxis(array, axis, 0))
        unlike_the_last = np.flatnonzero((bits != bits[-1]).any(tuple(range(1, bits.ndim))))
        if unlike_the_last.size:
            length = max(length, unlike_the_last[-1] + 2)  # through that one, and the first of the repeats
    return length


def _depth_before_zeros(a: Array, b: Array, core: TensorCore) -> int:
    """How many products there are, in whole steps, before all the rest are 0 times 0."""
    used_in_a = a.any(tuple(range(a.ndim - 1)))
    used_in_b = b.any((*range(b.ndim - 2), b.ndim - 1))
    used = np.flatnonzero(used_in_a | used_in_b)
    last_used = used[-1] if used.size else 0
    longest_step = max(core.products_per_step.values())
    return (last_used // longest_step + 1) * longest_step


def dot(
    a: Array,
    b: Array,
    accumulator: Array,
    element: str,
    result: str,
    precision: str,
    core: TensorCore = HOPPER_MODEL.tensor_core,
) -> Array:
    """`a @ b + accumulator` over the last two axes. `element` and `result` are the types of `a` and the accumulator.

    Much of a tile is often padding. Its repeated rows and columns are computed once, and its steps of zeros skipped.
    """
    rows = _length_before_repeats(-2, a, accumulator)
    columns = _length_before_repeats(-1, b, accumulator)
    depth = _depth_before_zeros(a, b, core)
    unpadded = a[..., :rows, :depth], b[..., :depth, :columns], accumulator[..., :rows, :columns]
    total = _dot(*unpadded, element=element, result=result, precision=precision, core=core)
    # "clip" repeats the last row and column up to the full size.
    return total.take(np.arange(a.shape[-2]), -2, mode="clip").take(np.arange(b.shape[-1]), -1, mode="clip")
