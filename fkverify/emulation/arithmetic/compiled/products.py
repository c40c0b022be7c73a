"""The steps of tensor cores. All is done in fp64, where the products and the sum of a step are exact.

A `binade` is 2 to the power of a value's exponent field, and 0 for 0. Operands have the shapes (batch, M, K) and
(batch, K, N), where a batch of 1 serves for any. The innermost loops run along N, and become vector instructions.
"""

from typing import Any

import numba
import numpy as np

Array = np.ndarray[Any, Any]
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")
_inlined = numba.njit(inline="always")

_EXPONENT_FIELD = 0x7FF << 52
_TWICE_THE_BIAS = 2046 << 52
# Any finite product lies between these. Where a term is not finite any scale will do, as the sum is not either.
_BELOW_ANY_PRODUCT, _ABOVE_ANY_PRODUCT = 2.0**-600, 2.0**600
_FP32_SMALLEST_NORMAL, _FP32_OVERFLOW = 2.0**-126, 2.0**128
_FP32 = 2.0**-23, _FP32_SMALLEST_NORMAL, _FP32_OVERFLOW
FP4_STEP, FP4_GROUP = 64, 16  # products
_FP4_LAST_BIT, _FP4_LEAST_BINADE = 2.0**-35, 2.0**-139
_AMD_SUM_BITS = 31  # the fraction bits of the sum of the products and the accumulator, before it is rounded


@_inlined
def _larger(a: Any, b: Any) -> Any:
    """`b`, if `a` is NaN."""
    return a if a > b else b


@_inlined
def _binade(x: Any, smallest_normal: float) -> Any:
    """The power of two at or below `x`'s size, as if 0 were subnormal."""
    return _larger(np.int64(np.float64(x).view(np.int64) & _EXPONENT_FIELD).view(np.float64), smallest_normal)


@_inlined
def binade_of(x: Any, smallest_normal: float) -> Any:
    return 0.0 if x == 0 else _binade(x, smallest_normal)


@_inlined
def _bounded(binade: Any) -> Any:
    return binade if binade < _ABOVE_ANY_PRODUCT else _ABOVE_ANY_PRODUCT


@_inlined
def _inverse(power_of_two: Any) -> Any:
    return np.int64(_TWICE_THE_BIAS - np.float64(power_of_two).view(np.int64)).view(np.float64)


@_inlined
def _rounded_down(x: Any, unit: Any) -> Any:
    return np.floor(x * _inverse(unit)) * unit


@_inlined
def _accumulated(exact: Any, result: tuple[float, float, float], to_nearest: bool) -> Any:
    """A sum as NVIDIA's accumulator holds it.

    Unlike IEEE's rounding toward zero, this one overflows to infinity. No result is -0.
    """
    result_bit, smallest_normal, overflow = result
    ulp = _bounded(_binade(exact, smallest_normal)) * result_bit
    ulps = exact * _inverse(ulp)
    rounded = (np.rint(ulps) if to_nearest else np.trunc(ulps)) * ulp
    return rounded * np.inf if abs(rounded) >= overflow else rounded + 0.0


@_compiled
def widened(x: Array, smallest_normal: float) -> tuple[Array, Array]:
    """The fp32 values in fp64, and their binades in a format with that smallest normal value."""
    values, binades = np.empty(len(x)), np.empty(len(x))
    for i in range(len(x)):
        values[i] = x[i]
        binades[i] = binade_of(x[i], smallest_normal)
    return values, binades


@_inlined
def _raise_to_products(largest: Array, a: Array, b: Array, ks: range) -> None:
    """Raises `largest` to the products of the binades `a[k]` and `b[k]`. Four at a time save loads and stores."""
    step = ks.step
    for k in range(ks.start, ks.stop, 4 * step):
        a0, a1, a2, a3 = a[k], a[k + step], a[k + 2 * step], a[k + 3 * step]
        b0, b1, b2, b3 = b[k], b[k + step], b[k + 2 * step], b[k + 3 * step]
        for j in range(len(largest)):
            first_two = _larger(a0 * b0[j], _larger(a1 * b1[j], largest[j]))
            largest[j] = _larger(a2 * b2[j], _larger(a3 * b3[j], first_two))


@_inlined
def _add_truncated_products(units: Array, per_unit: Array, a: Array, b: Array, ks: range) -> None:
    step = ks.step
    for k in range(ks.start, ks.stop, 4 * step):
        a0, a1, a2, a3 = a[k], a[k + step], a[k + 2 * step], a[k + 3 * step]
        b0, b1, b2, b3 = b[k], b[k + step], b[k + 2 * step], b[k + 3 * step]
        for j in range(len(units)):
            scale = per_unit[j]
            first_two = np.trunc(a0 * b0[j] * scale) + np.trunc(a1 * b1[j] * scale)
            units[j] += first_two + (np.trunc(a2 * b2[j] * scale) + np.trunc(a3 * b3[j] * scale))


@_inlined
def truncating_step(
    a: tuple[Array, Array],
    b: tuple[Array, Array],
    totals: Array,
    ks: range,
    alignment: tuple[float, float],
    result: tuple[float, float, float],
    to_nearest: bool,
    work: Array,
) -> None:
    """One step of `accumulate_truncating`, on matrices with their binades. `work` has three rows like a total's."""
    last_bit, least_binade = alignment
    largest, per_unit, units = work[0], work[1], work[2]
    for i in range(len(totals)):
        total = totals[i]
        for j in range(len(total)):
            largest[j] = least_binade if total[j] == 0 else _binade(total[j], result[1])
        _raise_to_products(largest, a[1][i], b[1], ks)
        for j in range(len(total)):
            per_unit[j] = _inverse(_bounded(largest[j]) * last_bit)
            units[j] = np.trunc(total[j] * per_unit[j])
        _add_truncated_products(units, per_unit, a[0][i], b[0], ks)
        for j in range(len(total)):
            total[j] = _accumulated(units[j] * _inverse(per_unit[j]), result, to_nearest)


@_compiled
def accumulate_truncating(
    a: Array,
    a_binades: Array,
    b: Array,
    b_binades: Array,
    totals: Array,
    products: int,
    last_bit: float,
    least_binade: float,
    result: tuple[float, float, float],
    to_nearest: bool,
) -> None:
    """Adds products as NVIDIA's tensor cores do.

    Terms keep `last_bit` times the largest binade, which is at least `least_binade`.

    `result` is the accumulator's format: its last bit at 1, its smallest normal value, and where it overflows.
    """
    work = np.empty((3, totals.shape[2]))
    for batch in range(len(totals)):
        left, right = min(batch, len(a) - 1), min(batch, len(b) - 1)
        rows, columns = (a[left], a_binades[left]), (b[right], b_binades[right])
        for start in range(0, a.shape[2], products):
            ks = range(start, start + products, 1)
            truncating_step(rows, columns, totals[batch], ks, (last_bit, least_binade), result, to_nearest, work)


@_compiled
def accumulate_last(
    a: Array, a_binades: Array, b: Array, b_binades: Array, totals: Array, products: int, last_bit: float, groups: int
) -> None:
    """Adds products as AMD's matrix cores do.

    Each group of products is summed as above. The groups and the accumulator are aligned by rounding down.
    """
    width = totals.shape[2]
    largest, sums, per_unit = np.empty((2, width)), np.empty((2, width)), np.empty(width)
    largest[1], sums[1] = _BELOW_ANY_PRODUCT, 0.0  # the second group, where there is only one
    for batch in range(len(totals)):
        left, right = min(batch, len(a) - 1), min(batch, len(b) - 1)
        for start in range(0, a.shape[2], products):
            for i in range(totals.shape[1]):
                for group in range(groups):
                    ks, binade, units = range(start + group, start + products, groups), largest[group], sums[group]
                    binade[:], units[:] = _BELOW_ANY_PRODUCT, 0.0
                    _raise_to_products(binade, a_binades[left, i], b_binades[right], ks)
                    for j in range(width):
                        per_unit[j] = _inverse(_bounded(binade[j]) * last_bit)
                    _add_truncated_products(units, per_unit, a[left, i], b[right], ks)
                    for j in range(width):
                        units[j] *= _inverse(per_unit[j])
                    if binade.max() >= _FP32_OVERFLOW / 2:  # rare: a product that fp32 cannot hold is infinite
                        for k in ks:
                            for j in range(width):
                                product = a[left, i, k] * b[right, k, j]
                                units[j] += product * np.inf if abs(product) >= _FP32_OVERFLOW else 0.0
                total, even, odd, of_even, of_odd = totals[batch, i], sums[0], sums[1], largest[0], largest[1]
                for j in range(width):
                    of_products = _bounded(_larger(of_even[j], of_odd[j]))
                    unit = of_products * last_bit
                    dot = _rounded_down(even[j], unit) + _rounded_down(odd[j], unit)
                    of_total = _bounded(_binade(total[j], _FP32_SMALLEST_NORMAL))
                    of_both = _larger(of_products, of_total)
                    is_shifted_out = (groups == 2) & (of_total < of_both * last_bit / 2)
                    addend = 0.0 * total[j] if is_shifted_out else _rounded_down(total[j], of_both * last_bit)
                    exact = _rounded_down(dot, of_both * 2.0 ** -(_AMD_SUM_BITS + 1)) + addend
                    unit = _bounded(_binade(exact, _FP32_SMALLEST_NORMAL)) * 2.0**-_AMD_SUM_BITS
                    total[j] = np.float32(_rounded_down(exact, unit))


@_inlined
def _sum_of_group(sums: Array, sizes: Array, a: Array, b: Array, start: int) -> None:
    """Sums one group's products in fp32, which holds a sum of 16 products of fp4 exactly.

    `sizes` is 0 where every product is.
    """
    sums[:], sizes[:] = 0, 0
    for k in range(start, start + FP4_GROUP, 4):
        a0, a1, a2, a3 = a[k], a[k + 1], a[k + 2], a[k + 3]
        b0, b1, b2, b3 = b[k], b[k + 1], b[k + 2], b[k + 3]
        for j in range(len(sums)):
            p0, p1, p2, p3 = a0 * b0[j], a1 * b1[j], a2 * b2[j], a3 * b3[j]
            sums[j] += (p0 + p1) + (p2 + p3)
            sizes[j] += (abs(p0) + abs(p1)) + (abs(p2) + abs(p3))


@_compiled
def accumulate_fp4(
    a: Array, a_scales: Array, a_binades: Array, b: Array, b_scales: Array, b_binades: Array, totals: Array
) -> None:
    """Adds fp4 products as sm_100 does.

    A term is the exact sum of a group, times its two scales. The binades are those of the scales.
    """
    width, groups = totals.shape[2], FP4_STEP // FP4_GROUP
    sums, sizes = np.empty(width, np.float32), np.empty(width, np.float32)
    largest, terms = np.empty(width), np.empty((groups, width))
    for batch in range(len(totals)):
        left, right = min(batch, len(a) - 1), min(batch, len(b) - 1)
        for first in range(0, a_scales.shape[2], groups):
            for i in range(totals.shape[1]):
                total = totals[batch, i]
                for j in range(width):
                    largest[j] = _FP4_LEAST_BINADE if total[j] == 0 else _binade(total[j], _FP32_SMALLEST_NORMAL)
                for group in range(first, first + groups):
                    _sum_of_group(sums, sizes, a[left, i], b[right], group * FP4_GROUP)
                    scale, binade, term = a_scales[left, i, group], a_binades[left, i, group], terms[group - first]
                    scales, binades = b_scales[right, group], b_binades[right, group]
                    for j in range(width):
                        term[j] = sums[j] * (scale * scales[j])
                        largest[j] = _larger(binade * binades[j] if sizes[j] > 0 else 0.0, largest[j])
                for j in range(width):
                    per_unit = _inverse(_bounded(largest[j]) * _FP4_LAST_BIT)
                    units = np.trunc(total[j] * per_unit)
                    for group in range(groups):
                        units += np.trunc(terms[group, j] * per_unit)
                    total[j] = _accumulated(units * _inverse(per_unit), _FP32, False)
