"""Number formats and their rounding. Floats narrower than fp32 are held as fp32 values.

An `element` is a type as Triton's IR spells it: "f32", "i1", "!tt.ptr<bf16>". `records.dtypes` has the formats.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fkverify.emulation import compiled
from fkverify.errors import EmulationUnsupported
from fkverify.records.dtypes import FORMATS, Format

Array = np.ndarray[Any, Any]
SMALLEST_NORMAL = np.float32(2.0**-126)  # of fp32

_BY_IR_NAME = {format.ir_name: format for format in FORMATS.values()}
_ADDRESS, _FP32 = FORMATS["int64"], FORMATS["fp32"]
_DROPPED_BY_TF32 = np.uint32((1 << (23 - 10)) - 1)  # it keeps 10 of fp32's 23 fraction bits


def format_of(element: str) -> Format:
    if element.startswith("!tt.ptr"):
        return _ADDRESS
    if element not in _BY_IR_NAME or not _BY_IR_NAME[element].is_emulated:
        raise EmulationUnsupported(f"emulation lacks the type {element}")
    return _BY_IR_NAME[element]


def is_float(element: str) -> bool:
    return format_of(element).is_float


def _is_narrow_float(format: Format) -> bool:
    return format.is_float and format.bits < _FP32.bits


@cache
def stored(element: str) -> np.dtype[Any]:
    """The dtype that an IR type has in memory."""
    return np.dtype(format_of(element).torch_name)  # importing ml_dtypes teaches NumPy the names that it lacks


@cache
def held(element: str) -> np.dtype[Any]:
    """The dtype in which the machine holds it."""
    return np.dtype(np.float32) if _is_narrow_float(format_of(element)) else stored(element)


def stored_unsigned(element: str) -> np.dtype[Any]:
    """The unsigned integer that takes as much memory."""
    return np.dtype(f"u{stored(element).itemsize}")


@cache
def smallest_normal(element: str) -> float:
    return float(ml_dtypes.finfo(stored(element)).smallest_normal)


def bitcast(x: Array, source: str, element: str) -> Array:
    return x.astype(stored(source), copy=False).view(stored(element)).astype(held(element), copy=False)


def unsigned(x: Array) -> Array:
    """The same bits. The IR's integers have no sign of their own, and the machine holds them as signed."""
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
    format, dtype = format_of(element), stored(element)
    if x.dtype == dtype:
        return x
    exact = x
    if _is_narrow_float(format) and x.dtype != np.float32:  # a cast that went by way of fp32 would round twice
        nearest = x.astype(np.float32)
        x = _to_odd(nearest, remainder=x - nearest)
    if format.saturates:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    rounded = x.astype(dtype)
    if toward_zero:
        overshot = np.abs(rounded.astype(np.float64)) > np.abs(exact)
        rounded = (unsigned(rounded) - overshot).view(dtype)  # one less, in its bits, is the neighbour toward zero
    return rounded.astype(held(element), copy=False)


def _two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and exactly what the rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def _flat(x: Array, shape: tuple[int, ...]) -> Array:
    """As the compiled loops take it: a read-only array would be a type of its own, and be compiled for anew."""
    if x.shape != shape or not x.flags.writeable:
        whole = np.empty(shape, x.dtype)
        whole[...] = x
        x = whole
    return x.ravel()


def fma(a: Array, b: Array, c: Array, element: str = "f32") -> Array:
    """`a * b + c` with one rounding."""
    if _is_narrow_float(format_of(element)):
        return round_to(_to_odd(*_two_sum(a.astype(np.float64) * b, c.astype(np.float64))), element)
    out = np.empty(np.broadcast(a, b, c).shape, held(element))
    a, b = (b, a) if a.size == 1 else (a, b)
    others = (_flat(x, x.shape if x.size == 1 else out.shape) for x in (b, c))
    compiled.arithmetic.fma(_flat(a, out.shape), *others, out.ravel())
    return out


def to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates and saturates; NaN gives 0."""
    limits, wide = np.iinfo(dtype), np.nan_to_num(x.astype(np.float64))
    # fp64 cannot hold the largest int64, so the values from there on are set apart.
    inside = np.clip(wide, limits.min, np.nextafter(float(limits.max) + 1, 0)).astype(dtype)
    return np.where(wide >= float(limits.max), dtype.type(limits.max), inside)


def to_tf32(x: Array, nearest: bool = False) -> Array:
    """Keeps 10 fraction bits: by truncation, or to nearest with ties away (`cvt.rna`)."""
    bits = x.view(np.uint32)
    if nearest:
        bits = bits + (_DROPPED_BY_TF32 + 1) // 2
    return np.where(np.isfinite(x), (bits & ~_DROPPED_BY_TF32).view(np.float32), x)
