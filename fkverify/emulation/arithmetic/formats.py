"""Number formats and their rounding. Floats narrower than fp32 are held as fp32 values.

An `element` is a type as Triton's IR spells it: "f32", "i1", "!tt.ptr<bf16>". `records.dtypes` has the formats.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from fkverify.emulation.arithmetic import compiled
from fkverify.emulation.ir.ttir import Type
from fkverify.errors import EmulationUnsupported
from fkverify.records.dtypes import FORMATS, Format

Array = np.ndarray[Any, Any]
Function = Callable[..., Array]
DIRECTED = ("rz", "rm", "rp")  # as PTX names roundings: toward zero, minus and plus infinity; "rn" is to nearest even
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


def expand(x: Array, kind: Type) -> Array:
    """Gives every axis of the tensor its full length."""
    return x if x.shape[1:] == kind.shape else np.broadcast_to(x, (len(x), *kind.shape))


def bitcast(x: Array, source: str, element: str) -> Array:
    return x.astype(stored(source), copy=False).view(stored(element)).astype(held(element), copy=False)


def unsigned(x: Array) -> Array:
    """The same bits. The IR's integers have no sign of their own, and the machine holds them as signed."""
    return x if x.dtype == np.bool_ else x.view(f"u{x.itemsize}")


def flush(x: Array, least: Any = SMALLEST_NORMAL) -> Array:
    """Subnormal values become zeros of the same sign."""
    return x * (np.abs(x) >= least)


def directed(nearest: Array, loss: Array, mode: str) -> Array:
    """Rounds `nearest + loss` as one of `DIRECTED` says, or to "odd". Only the sign of `loss` matters."""
    bits, is_negative = unsigned(nearest), np.signbit(nearest)
    is_inexact, lies_further_out = np.abs(loss) > 0, (loss > 0) != is_negative
    toward_zero = bits - (is_inexact & ~lies_further_out)  # one less, in its bits, is the neighbour toward zero
    if mode == "odd":
        return np.where(np.isfinite(nearest), toward_zero | is_inexact, bits).view(nearest.dtype)
    return (toward_zero + (is_inexact & (mode != "rz") & (is_negative == (mode == "rm")))).view(nearest.dtype)


def to_odd(a: Array, b: Array) -> Array:
    """The sum, or else the odd one of its neighbours: narrowing that is as good as rounding the exact sum once."""
    total = a + b
    b_part = total - a
    return directed(total, (a - (total - b_part)) + (b - b_part), "odd")


def _loss(x: Array, rounded: Array) -> Array:
    if x.dtype.kind == "f" or x.itemsize < 8:
        return x.astype(np.float64) - rounded.astype(np.float64)
    low = x & 0xFFFF  # fp64 holds both parts of a long integer
    return (x - low).astype(np.float64) - rounded.astype(np.float64) + low


def narrowed(x: Array, dtype: np.dtype[Any], mode: str = "rn") -> Array:
    """Floats or integers, rounded once to a float dtype."""
    if dtype.itemsize < 4 and x.dtype != np.float32:  # a cast goes by way of fp32, and would round twice
        x = narrowed(x, np.dtype(np.float32), "odd")
    nearest = x.astype(dtype, copy=False)
    return nearest if mode == "rn" else directed(nearest, _loss(x, nearest), mode)


def round_to(x: Array, element: str, mode: str = "rn") -> Array:
    """`x` rounded to a format, as the machine holds it. Conversions to fp8 saturate, as the hardware's do."""
    dtype = stored(element)
    if x.dtype == dtype:
        return x
    if format_of(element).saturates:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        x = np.clip(x, -largest, largest)
    return narrowed(x, dtype, mode).astype(held(element), copy=False)


def flat(x: Array, shape: tuple[int, ...] | None = None) -> Array:
    """`x` as a flat, writable array. A read-only one would be a type of its own, and be compiled for anew."""
    if (shape and x.shape != shape) or not x.flags.writeable:
        whole = np.empty(shape or x.shape, x.dtype)
        whole[...] = x
        x = whole
    return x.ravel()


def fma(a: Array, b: Array, c: Array, element: str = "f32", flushes: bool = False) -> Array:
    """`a * b + c` with one rounding."""
    if _is_narrow_float(format_of(element)):
        return round_to(to_odd(a.astype(np.float64) * b, c.astype(np.float64)), element)
    out = np.empty(np.broadcast(a, b, c).shape, held(element))
    a, b = (b, a) if a.size == 1 else (a, b)
    others = (flat(x, None if x.size == 1 else out.shape) for x in (b, c))
    (compiled.arithmetic.fma_flushing if flushes else compiled.arithmetic.fma)(flat(a, out.shape), *others, out.ravel())
    return out


def extremum(is_largest: bool, keeps_nan: bool, a: Array, b: Array) -> Array:
    """-0 is less than 0, which NumPy leaves to the processor."""
    result = ((np.fmin, np.minimum), (np.fmax, np.maximum))[is_largest][keeps_nan](a, b)
    if result.all():
        return result
    return np.where((a == 0) & (b == 0), a + b if is_largest else -(-a - b), result)


def multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the product. That of long integers goes by way of Python's, which do not wrap."""
    wide = object if a.itemsize == 8 else f"{a.dtype.kind}8"
    return ((a.astype(wide) * b.astype(wide)) >> (8 * a.itemsize)).astype(a.dtype)


def to_integer(x: Array, dtype: np.dtype[Any]) -> Array:
    """Truncates and saturates. NaN gives 0, or only the top bit where either type has 64."""
    limits, wide = np.iinfo(dtype), x.astype(np.float64)
    # fp64 cannot hold the largest int64, so the values from there on are set apart.
    inside = np.clip(wide, limits.min, np.nextafter(float(limits.max) + 1, 0)).astype(dtype)
    of_nan = np.array(8 in (dtype.itemsize, x.itemsize), dtype) << (limits.bits - 1)
    return np.where(np.isnan(x), of_nan, np.where(wide >= float(limits.max), dtype.type(limits.max), inside))


def to_tf32(x: Array, mode: str = "rz") -> Array:
    """Keeps 10 fraction bits. With "rna", ties go away from zero."""
    bits = x.view(np.uint32)
    if mode != "rz":
        bits = bits + _DROPPED_BY_TF32 // 2 + (1 if mode == "rna" else bits // (_DROPPED_BY_TF32 + 1) & 1)
    return np.where(np.isfinite(x), (bits & ~_DROPPED_BY_TF32).view(np.float32), x)
