"""The special-function unit of sm_90, bit for bit. It takes subnormal inputs for 0, and gives no subnormal result.

It reduces its input to a segment and a place of 17 bits in it, evaluates that segment's quadratic, and truncates the
sum to fp32. Every sum is exact in fp64. `table` has a row of three coefficients for each segment.
"""

from typing import Any

import numba
import numpy as np

Array = np.ndarray[Any, Any]
_compiled = numba.njit(cache=True, nogil=True, error_model="numpy")

_FRACTION_BITS, _PLACE_BITS = 23, 17
_FRACTION = (1 << _FRACTION_BITS) - 1
_SMALLEST_NORMAL = 2.0**-126
_LEAST_COLUMN = 19  # of the 34 in the square of a place
_TURNS_PER_RADIAN = float(np.float32(1 / (2 * np.pi)))
# From the binade of 2**-8 on: into how many segments tanh divides each.
_TANH_SEGMENTS = np.array([1, 1, 1, 2, 2, 4, 4, 4, 8, 16, 8])
_TANH_FIRST_SEGMENT = np.cumsum(_TANH_SEGMENTS) - _TANH_SEGMENTS


def _truncated_squares() -> Array:
    """The squarer adds only the partial products in its upper columns, which the lowest two bits never reach."""
    places = np.arange(0, 1 << _PLACE_BITS, 4)
    bits = [(places >> i) & 1 for i in range(_PLACE_BITS)]
    columns = {(i, j): i + j + (i != j) for i in range(_PLACE_BITS) for j in range(i + 1)}  # i, j and j, i are one
    kept = [(bits[i] & bits[j]) << (at - _LEAST_COLUMN) for (i, j), at in columns.items() if at >= _LEAST_COLUMN]
    return np.sum(kept, 0).astype(np.uint16)


_SQUARES = _truncated_squares()


@_compiled
def _quadratic(table: Array, position: int) -> float:
    """A table's quadratic at one position. `position` is the segment, and then the place's bits."""
    segment, place = np.uint64(position >> _PLACE_BITS), position & ((1 << _PLACE_BITS) - 1)
    square = _SQUARES[place >> 2] * 2.0 ** (_LEAST_COLUMN - 2 * _PLACE_BITS)
    return table[segment, 0] + table[segment, 1] * (place * 2.0**-_PLACE_BITS) + table[segment, 2] * square


@_compiled
def _truncated(x: float) -> float:
    """`x` truncated to fp32's precision."""
    return np.int64(np.float64(x).view(np.int64) & ~((1 << (52 - _FRACTION_BITS)) - 1)).view(np.float64)


@_compiled
def _power_of_two(exponent: int) -> float:
    return np.int64((exponent + 1023) << 52).view(np.float64)


@_compiled
def _fields(x: Any) -> tuple[Any, Any]:
    """The exponent and the fraction."""
    bits = np.int64(np.float32(x).view(np.int32))
    return ((bits >> _FRACTION_BITS) & 0xFF) - 127, bits & _FRACTION


@_compiled
def _flushed(x: float) -> float:
    return x * 0.0 if abs(x) < _SMALLEST_NORMAL else x


@_compiled
def ex2(xs: Array, table: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        fixed = np.int64((abs(x) if abs(x) < 256 else 256.0) * 2.0**_FRACTION_BITS)
        if x < 0:  # the one's complement, unless it is a whole number
            fixed = -fixed - ((fixed & _FRACTION) != 0)
        power = _truncated(_quadratic(table, fixed & _FRACTION)) * _power_of_two(fixed >> _FRACTION_BITS)
        out[i] = x if np.isnan(x) else _flushed(power)


@_compiled
def rcp(xs: Array, table: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        exponent, fraction = _fields(x)
        if -127 < exponent < 128:  # its segments are half as long, so a place has 16 bits
            size = _truncated(_quadratic(table, fraction << 1)) * _power_of_two(-exponent)
            out[i] = np.copysign(_flushed(size), x)
        else:
            out[i] = 1 / _flushed(x)


@_compiled
def rsqrt(xs: Array, table: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        exponent, fraction = _fields(x)
        if _SMALLEST_NORMAL <= x < np.inf:
            position = (exponent & 1) << _FRACTION_BITS | fraction
            out[i] = (_truncated(_quadratic(table, position)) if position else 1.0) * _power_of_two(-(exponent >> 1))
        else:
            out[i] = 1 / np.sqrt(_flushed(x))


@_compiled
def sqrt(xs: Array, table: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        exponent, fraction = _fields(x)
        if _SMALLEST_NORMAL <= x < np.inf:
            position = (exponent & 1) << _FRACTION_BITS | fraction
            out[i] = _truncated(_quadratic(table, position)) * _power_of_two(exponent >> 1)
        else:
            out[i] = np.sqrt(_flushed(x))


@_compiled
def lg2(xs: Array, table: Array, out: Array) -> None:
    """The sum keeps 36 fraction bits, so near 1 the error is absolute. A negative one is negated by its complement."""
    for i, x in enumerate(xs):
        exponent, fraction = _fields(x)
        if _SMALLEST_NORMAL <= x < np.inf and x != 1:
            units = np.floor(_quadratic(table, fraction) * 2.0**36) + (exponent < 0)
            out[i] = _truncated(exponent + units * 2.0**-36)
        else:
            out[i] = np.log2(_flushed(x))


@_compiled
def tanh(xs: Array, table: Array, out: Array) -> None:
    for i, x in enumerate(xs):
        exponent, fraction = _fields(x)
        if -8 <= exponent < 3:
            first, count = _TANH_FIRST_SEGMENT[exponent + 8], _TANH_SEGMENTS[exponent + 8]
            position = (first << _PLACE_BITS) + (fraction * count >> (_FRACTION_BITS - _PLACE_BITS))
            out[i] = np.copysign(_truncated(_quadratic(table, position)), x)
        else:
            out[i] = np.sign(x) if abs(x) > 1 else x


@_compiled
def sine(xs: Array, table: Array, out: Array, quarters_ahead: int) -> None:
    """The angle is multiplied into turns, toward zero. A cosine is one quarter ahead."""
    for i, x in enumerate(xs):
        if not np.isfinite(x):
            out[i] = np.nan
            continue
        turns = _truncated(abs(np.float64(x)) * _TURNS_PER_RADIAN)
        fixed = np.int64((turns - np.floor(turns)) * 2.0 ** (_FRACTION_BITS + 2))
        quarter = (fixed >> _FRACTION_BITS) + quarters_ahead
        position = (~fixed if quarter & 1 else fixed) & _FRACTION
        size = _truncated(np.floor(_quadratic(table, position) * 2.0**37) * 2.0**-37)
        is_negative = bool(quarter & 2) != (np.signbit(x) and not quarters_ahead)
        out[i] = -size if is_negative else size
