"""`tl.dot` as a tensor core computes it.

One step takes some exact products and the accumulator. It aligns them to the largest exponent, where a product's
exponent is the sum of its factors', truncates each to a fixed number of fractional bits, adds them, and rounds the sum.
`records.architectures` has each GPU's figures, and `compiled.products` the loops.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from fkverify.emulation.arithmetic import compiled
from fkverify.emulation.arithmetic.formats import (
    Array,
    flat,
    format_of,
    is_float,
    round_to,
    smallest_normal,
    to_tf32,
    unsigned,
)
from fkverify.errors import EmulationUnsupported
from fkverify.records.architectures import HOPPER_MODEL, Step, TensorCore

_LONGEST_STEP = 32  # every other divides it
# By the accumulator's type: its fraction bits, where it overflows, and the least bit that a step's terms can keep.
_ACCUMULATORS = {"f32": (23, 2.0**128, 2.0**-158), "f16": (10, 2.0**16, 2.0**-46)}
# By `input_precision`: the parts of the operands, the high one being 0, that are multiplied before the high ones are.
_SMALL_PRODUCTS = {
    "tf32x3": ((1, 0), (0, 1)),
    "bf16x3": ((1, 0), (0, 1)),
    "bf16x6": ((1, 1), (2, 0), (0, 2), (1, 0), (0, 1)),
}


class Operand(NamedTuple):
    """An operand of a product, in fp64."""

    values: Array
    binades: Array  # 2 to the power of each value's exponent field, and 0 for 0

    @staticmethod
    def of(x: Array, least_normal: float | np.float32) -> Operand:
        return Operand(*(part.reshape(x.shape) for part in compiled.products.widened(flat(x), float(least_normal))))


def _stacked(x: Array, batch: tuple[int, ...]) -> Array:
    """`x` with one axis for the batch, of length 1 if `x` is the same throughout it."""
    if math.prod(x.shape[:-2]) > 1 and x.shape[:-2] != batch:
        x = np.broadcast_to(x, batch + x.shape[-2:])
    return np.require(x, requirements=("C", "W")).reshape(-1, *x.shape[-2:])


def _totals(a: Array, b: Array, accumulator: Array, dtype: np.dtype[np.generic]) -> Array:
    """A copy of the accumulator at its full size."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2], accumulator.shape[:-2])
    totals = np.empty((*batch, a.shape[-2], b.shape[-1]), dtype)
    totals[...] = accumulator
    return totals


def _padded(x: Array, axis: int, multiple: int) -> Array:
    missing = -x.shape[axis] % multiple
    return np.insert(x, [x.shape[axis]] * missing, 0, axis) if missing else x


def truncation(step: Step, core: TensorCore, result: str) -> tuple[float, float, tuple[float, float, float]]:
    """The last bit, the least binade and the accumulator's format, as NVIDIA's loop takes them."""
    bits, overflow, least_bit = _ACCUMULATORS[result]
    format = 2.0 ** -min(bits, step.result_bits), smallest_normal(result), overflow
    return 2.0**-step.fraction_bits, least_bit * 2.0 ** core.steps["16 bits"].fraction_bits, format


def accumulate(a: Operand, b: Operand, accumulator: Array, step: Step, core: TensorCore, result: str = "f32") -> Array:
    totals = _totals(a.values, b.values, accumulator, np.dtype(np.float64))
    parts = [*(_padded(x, -1, step.products) for x in a), *(_padded(x, -2, step.products) for x in b), totals]
    stacks = [_stacked(x, totals.shape[:-2]) for x in parts]
    if core.adds_accumulator_last:  # it has no fp16 accumulator, so the compiler converts
        compiled.products.accumulate_last(*stacks, step.products, 2.0**-step.fraction_bits, step.groups)
        return round_to(totals, result)
    compiled.products.accumulate_truncating(*stacks, step.products, *truncation(step, core, result), result == "f16")
    return totals.astype(np.float32)


def accumulate_fp4(a: Array, b: Array, a_scales: Operand, b_scales: Operand, accumulator: Array) -> Array:
    """A product of fp4 operands as sm_100 computes it.

    Here `b` too has its products along the last axis, and each element has its scale.
    """

    def in_groups(values: Array, scales: Operand) -> list[Array]:
        parts = (values.astype(np.float32), *(np.broadcast_to(x, values.shape) for x in scales))
        values, *of_scales = (_padded(x, -1, compiled.products.FP4_STEP) for x in parts)
        return [values, *(x[..., :: compiled.products.FP4_GROUP] for x in of_scales)]

    totals = _totals(a, b.swapaxes(-1, -2), accumulator, np.dtype(np.float64))
    parts = [*in_groups(a, a_scales), *(x.swapaxes(-1, -2) for x in in_groups(b, b_scales)), totals]
    compiled.products.accumulate_fp4(*(_stacked(x, totals.shape[:-2]) for x in parts))
    return totals.astype(np.float32)


def _on_core(a: Array, b: Array, accumulator: Array, elements: tuple[str, str], result: str, core: TensorCore) -> Array:
    """fp32 operands are taken as TF32."""
    if elements[0] == "f32":
        a, b, step = to_tf32(a), to_tf32(b), core.steps["tf32"]
    elif set(elements) <= set(core.fp8_formats):
        step = core.steps["fp8"]
    else:
        step = core.steps["16 bits"]
        elements = ("f16", "f16") if format_of(elements[0]).bits == 8 else elements
    left, right = (Operand.of(x, smallest_normal(element)) for x, element in zip((a, b), elements, strict=True))
    return accumulate(left, right, accumulator, step, core, result)


def _parts(x: Array, element: str, count: int) -> list[Array]:
    """Values in TF32 or bf16, each what the ones before it leave of `x`."""
    if element == "f32":
        high = to_tf32(x, "rna")
        return [high, x - high]
    parts = []
    for _ in range(count):
        parts.append(round_to(x, element))
        x = x - parts[-1]
    return parts


def _in_parts(a: Array, b: Array, accumulator: Array, precision: str, core: TensorCore) -> Array:
    """The small products of the operands' parts come first, and the accumulator is added last, off the core."""
    element, pairs = "f32" if precision == "tf32x3" else "bf16", _SMALL_PRODUCTS[precision]
    a_parts, b_parts = (_parts(x, element, count=max(map(max, pairs)) + 1) for x in (a, b))
    total = np.zeros((1, 1), np.float32)
    for left, right in pairs:
        total = _on_core(a_parts[left], b_parts[right], total, (element, element), "f32", core)
    total = np.where(np.isnan(total), np.float32(0), total)  # the low part of an infinity is NaN
    return _on_core(a_parts[0], b_parts[0], total, (element, element), "f32", core) + accumulator


def multiply_add(a: Array, b: Array, accumulator: Array) -> Array:
    """A chain of fused multiply-adds, with no tensor core."""
    totals = _totals(a, b, accumulator, accumulator.dtype)
    compiled.arithmetic.fma_chain(*(_stacked(x, totals.shape[:-2]) for x in (a, b, totals)))
    return totals


def _length_before_repeats(axis: int, *arrays: Array) -> int:
    """How many leading rows or columns there are before all the rest repeat the last of them."""
    length = 1
    for array in arrays:
        bits = unsigned(array.swapaxes(axis, 0))
        if len(bits) > 1 and (bits[-1] != bits[-2]).any():
            return len(bits)
        unlike_the_last = np.flatnonzero((bits != bits[-1]).any(tuple(range(1, bits.ndim))))
        if unlike_the_last.size:
            length = max(length, unlike_the_last[-1] + 2)  # through that one, and the first of the repeats
    return length


def _depth_before_zeros(a: Array, b: Array) -> int:
    """How many products there are, in whole steps, before all the rest are 0 times 0."""
    if a[..., -1].any():
        return a.shape[-1]
    used = np.flatnonzero(a.any(tuple(range(a.ndim - 1))) | b.any((*range(b.ndim - 2), b.ndim - 1)))
    last_used = used[-1] if used.size else 0
    return (last_used // _LONGEST_STEP + 1) * _LONGEST_STEP


def dot(
    a: Array,
    b: Array,
    accumulator: Array,
    element: str,
    result: str,
    precision: str,
    core: TensorCore = HOPPER_MODEL.tensor_core,
    b_element: str | None = None,
) -> Array:
    """`a @ b + accumulator` over the last two axes. `element` and `result` are the types of `a` and the accumulator.

    Much of a tile is often padding. Its repeated rows and columns are computed once, and its steps of zeros skipped.
    """
    if not is_float(element):  # in fp64, sums of 8-bit products are exact
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(accumulator.dtype) + accumulator
    height, width = a.shape[-2], b.shape[-1]
    rows = _length_before_repeats(-2, a, accumulator)
    columns = _length_before_repeats(-1, b, accumulator)
    depth = _depth_before_zeros(a, b)
    a, b, accumulator = a[..., :rows, :depth], b[..., :depth, :columns], accumulator[..., :rows, :columns]
    if element == "f64" or (element, precision) == ("f32", "ieee"):
        total = multiply_add(a, b, accumulator)
    elif element != "f32" or precision == "tf32":
        total = _on_core(a, b, accumulator, (element, b_element or element), result, core)
    elif precision in _SMALL_PRODUCTS:
        total = _in_parts(a, b, accumulator, precision, core)
    else:
        raise EmulationUnsupported(f"emulation lacks tl.dot on {element} with input_precision={precision}")
    # "clip" repeats the last row and column up to the full size.
    if rows < height:
        total = total.take(np.arange(height), -2, mode="clip")
    return total.take(np.arange(width), -1, mode="clip") if columns < width else total
