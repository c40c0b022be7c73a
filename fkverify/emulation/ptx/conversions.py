"""PTX's `cvt`."""

from __future__ import annotations

from functools import partial

import ml_dtypes
import numpy as np

from fkverify.emulation.arithmetic.formats import DIRECTED, Array, Function, flush, narrowed, to_integer, to_tf32
from fkverify.emulation.ptx import floats
from fkverify.emulation.ptx.kinds import Instruction, bits_of, dtype_of, is_float, is_pair

_TO_WHOLE: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ROUNDINGS = {"rn", "rna", *DIRECTED, *_TO_WHOLE}
_MODIFIERS = {*_ROUNDINGS, "ftz", "sat", "satfinite", "relu", "pack"}
_SCALE_BIAS, _SCALE_NAN = 127, 255  # ue8m0 is a bare exponent field


def _clipped(x: Array, kind: str) -> Array:
    limits, own = np.iinfo(dtype_of(kind)), np.iinfo(x.dtype)
    return np.clip(x, max(limits.min, own.min), min(limits.max, own.max))


def _packed(kind: str, a: Array, b: Array, rest: Array | None = None) -> Array:
    """Two saturated integers, below the low bits of `rest`."""
    bits = bits_of(kind)
    high, low = (_clipped(x, kind) & ((1 << bits) - 1) for x in (a, b))
    return high << bits | low if rest is None else rest << 2 * bits | high << bits | low


def _to_scale(x: Array, is_up: bool, saturates: bool) -> Array:
    """A power of 2 from 2**-127 on. The sign is dropped."""
    fraction, exponent = np.frexp(np.maximum(np.abs(x), 2.0**-_SCALE_BIAS))
    field = np.where(np.isinf(x), _SCALE_NAN, exponent - 1 + (is_up & (fraction > 0.5)) + _SCALE_BIAS)
    field = np.where(np.isnan(x), _SCALE_NAN, np.minimum(field, _SCALE_NAN - saturates))
    return field.astype(np.uint8).view(ml_dtypes.float8_e8m0fnu)


def _to_float(result: str, mode: str, modifiers: set[str], x: Array) -> Array:
    dtype = dtype_of(result)
    if mode in _TO_WHOLE:
        x, mode = _TO_WHOLE[mode](x), "rn"
    if modifiers & {"sat", "relu"}:
        x = floats.saturated(x) if "sat" in modifiers else floats.rectified(x)
    if result == "ue8m0x2":
        return _to_scale(x, mode == "rp", "satfinite" in modifiers)
    if "satfinite" in modifiers:
        largest = np.float32(ml_dtypes.finfo(dtype).max)
        largest = to_tf32(np.array([largest]))[0] if result == "tf32" else largest
        x = np.clip(x, -largest, largest)
        if result.startswith(("e2m", "e3m")):  # they have no NaN
            x = np.where(np.isnan(x), largest, x)
    if result == "tf32":
        return to_tf32(x, mode)
    rounded = narrowed(x, dtype, mode)
    return flush(rounded) if "ftz" in modifiers and result == "f32" else rounded


def instruction(modifiers: set[str], kinds: list[str]) -> Instruction | None:
    if not modifiers <= _MODIFIERS or len(kinds) < 2:
        return None
    result, source = kinds[:2]
    mode = next(iter(modifiers & _ROUNDINGS), "rn")
    if "pack" in modifiers:
        return Instruction(partial(_packed, result), "b32", (source,))
    convert: Function
    if is_float(result):
        convert = partial(_to_float, result, mode, modifiers)
    elif is_float(source):
        convert = lambda x: to_integer(_TO_WHOLE[mode](x), dtype_of(result))  # noqa: E731
    else:
        convert = partial(_clipped, kind=result) if "sat" in modifiers else np.asarray
    if "ftz" in modifiers and source == "f32":
        convert = floats.flushing(convert, source, result_too=False)
    if is_pair(result) and not is_pair(source):
        return Instruction(lambda high, low: convert(np.stack(np.broadcast_arrays(low, high))), result, (source,))
    return Instruction(convert, result, (source,))
