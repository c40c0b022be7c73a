"""Number formats and their rounding. Floats narrower than fp32 are held as fp32 values."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from fkverify.errors import EmulationUnsupported

Array = np.ndarray[Any, Any]
SMALLEST_NORMAL = np.float32(2.0**-126)

_STORED: dict[str, Any] = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f8E4M3FN": ml_dtypes.float8_e4m3fn,
    "f8E5M2": ml_dtypes.float8_e5m2,
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
}


def stored(element: str) -> np.dtype[Any]:
    """The dtype that an IR type has in memory."""
    if element.startswith("!tt.ptr"):
        return np.dtype(np.int64)
    if element not in _STORED:
        raise EmulationUnsupported(f"emulation lacks the type {element}")
    return np.dtype(_STORED[element])


def held(element: str) -> np.dtype[Any]:
    """The dtype in which the machine holds it."""
    return np.dtype(np.float32) if element[0] in "bf" and element != "f64" else stored(element)


def bitcast(x: Array, source: str, element: str) -> Array:
    return x.astype(stored(source), copy=False).view(stored(element)).astype(held(element), copy=False)


def unsigned(x: Array) -> Array:
    return x if x.dtype == np.bool_ else x.view(f"u{x.itemsize}")


def flush(x: Array) -> Array:
    """Subnormal values become zeros of the same sign."""
    return x * (np.abs(x) >= SMALLEST_NORMAL)


def _to_odd(nearest: Array, remainder: Array) -> Array:
    """Of the two neighbours of `nearest + remainder`, the odd one: rounding that again is as good as rounding once."""
    even = (unsigned(nearest) & 1) == 0
    away = np.nextafter(nearest, np.copysign(np.inf, remainder).astype(nearest.dtype))
    return np.where(even & (remainder != 0) & np.isfinite(nearest), away, nearest)


def round_to(x: Array, element: str, toward_zero: bool = False) -> Array:
    """Rounds once, to nearest even or toward zero. Conversions to fp8 saturate, as the hardware's do."""
    dtype = stored(element)
    if x.dtype == dtype:
        return x
    source = x
    if dtype.itemsize < 4 and x.dtype != np.float32:
        x = _to_odd(x.astype(np.float32), x - x.astype(np.float32))
    if dtype.itemsize == 1:
        limit = np.float32(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -limit, limit)
    rounded = x.astype(dtype)
    if toward_zero:
        overshot = np.abs(rounded.astype(np.float64)) > np.abs(source)
        rounded = (unsigned(rounded) - overshot).view(dtype)
    return rounded.astype(held(element), copy=False)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _halves(x: Array) -> tuple[Array, Array]:
    high = (x.view(np.int64) & -(1 << 27)).view(np.float64)
    return high, x - high


def fma(a: Array, b: Array, c: Array, element: str = "f32") -> Array:
    """`a * b + c` with one rounding. In fp64 the last bit may differ from the hardware's."""
    if element == "f64":
        product, (a1, a2), (b1, b2) = a * b, _halves(a), _halves(b)
        total, lost = _two_sum(product, c)
        refined = total + (lost + (((a1 * b1 - product) + a1 * b2 + a2 * b1) + a2 * b2))
        return np.where(np.isfinite(refined), refined, total)
    product = a.astype(np.float64) * b  # exact
    total = product + c
    # Rounding `total` again goes wrong only if it fell on a tie, and every tie ends in 28 zero bits.
    doubtful = (total.view(np.int64) & ((1 << 28) - 1)) == 0
    if doubtful.any():
        addend = c.astype(np.float64)
        if (doubtful & ((total - product != addend) | (total - addend != product))).any():
            total = _to_odd(*_two_sum(product, addend))
    return round_to(total, element)


def to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates and saturates; NaN gives 0."""
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    inside = np.clip(wide, limits.min, np.nextafter(float(limits.max) + 1, 0)).astype(dtype)
    return np.where(wide >= float(limits.max), dtype.type(limits.max), inside)


def to_tf32(x: Array, nearest: bool = False) -> Array:
    """Keeps 10 fraction bits: by truncation, or to nearest with ties away (`cvt.rna`)."""
    bits = x.view(np.uint32) + np.uint32(0x1000 if nearest else 0)
    return np.where(np.isfinite(x), (bits & np.uint32(0xFFFFE000)).view(np.float32), x)
