"""From a float's bits to its value, and back with each of PTX's roundings. Narrow floats are held in fp32."""

from __future__ import annotations

import math

from fkverify.emulation.ptx.opcodes import FLOATS, FloatType
from fkverify.emulation.ptx.registers.lanes import Lanes, clamped, larger, where

TO_WHOLE = {"rn": "rint", "rz": "trunc", "rm": "floor", "rp": "ceil", "rna": "round"}  # LLVM's names
_DOUBLE_BIAS, _DOUBLE_FRACTION = 1023, 52
_SCALE_BIAS, _SCALE_NAN = 127, 255  # ue8m0 is a bare exponent field


def _sign_bit(kind: FloatType) -> int:
    return kind.exponent_bits + kind.fraction_bits


def _rebias(kind: FloatType) -> float:
    """A value over this has, as a double, the exponent field and the fraction that it has in `kind`."""
    return 2.0 ** (_DOUBLE_BIAS - 1 + kind.least_exponent)


def decoded(bits: Lanes, name: str) -> Lanes:
    kind = FLOATS[name]
    if kind.bits >= 32:
        return bits.bitcast()
    if name == "f16":
        return bits.bitcast().to_float("float")
    wide = bits.resized(32)
    if name == "bf16":
        return (wide << 16).bitcast()
    if name == "e5m2":
        return decoded(bits.resized(16) << 8, "f16")
    if name == "ue8m0":
        return where(wide == _SCALE_NAN, math.nan, where(wide == 0, 2.0**-_SCALE_BIAS, (wide << 23).bitcast()))
    size = wide & (all_ones := (1 << _sign_bit(kind)) - 1)
    value = ((size.resized(64) << _DOUBLE_FRACTION - kind.fraction_bits).bitcast() * _rebias(kind)).to_float("float")
    value = where(size == all_ones, math.nan, value) if kind.has_nan else value
    return where(wide >> _sign_bit(kind) & 1 != 0, -value, value)


def _rounded(x: Lanes, kind: FloatType, mode: str) -> Lanes:
    """A double, to the precision and the range of `kind`."""
    binade = (x.bitcast() & 0x7FF << _DOUBLE_FRACTION).bitcast()
    step = larger(binade, 2.0**kind.least_exponent) * 2.0**-kind.fraction_bits
    rounded = (x / step).call(TO_WHOLE[mode]) * step
    # What is rounded toward zero stops at the largest finite value.
    above = kind.largest if mode in ("rz", "rm") else math.inf
    below = -kind.largest if mode in ("rz", "rp") else -math.inf
    rounded = where(rounded > kind.largest, above, where(rounded < -kind.largest, below, rounded))
    return where(abs(x) < math.inf, rounded, x)


def _scale(x: Lanes, mode: str, saturates: bool) -> Lanes:
    """A power of 2 from 2**-127 on. The sign is dropped."""
    bits = larger(abs(x), 2.0**-_SCALE_BIAS).bitcast()
    rounding_up = (1 << _DOUBLE_FRACTION) - 1 if mode == "rp" else 0
    exponent = (bits + rounding_up >> _DOUBLE_FRACTION) - (_DOUBLE_BIAS - _SCALE_BIAS)
    return where(x.is_nan(), _SCALE_NAN, clamped(exponent, 0, _SCALE_NAN - saturates)).resized(8)


def _finite_or_infinite(x: Lanes, name: str, mode: str) -> Lanes:
    kind = FLOATS[name]
    if name == "f32":
        return x.code.rounding(mode if x.bits > 32 else "rn", lambda x: x.to_float("float"), x).bitcast()
    if (x.bits, mode, name) == (32, "rn", "f16"):
        return x.to_float("half").bitcast()
    if (x.bits, mode, name) == (32, "rn", "bf16"):
        bits = x.bitcast()
        return (bits + 0x7FFF + (bits >> 16 & 1) >> 16).resized(16)
    exact = _rounded(x.to_float("double"), kind, mode)
    if name in ("tf32", "bf16", "f16"):
        return _finite_or_infinite(exact.to_float("float"), "f32" if name == "tf32" else name, "rn")
    size = (abs(exact) / _rebias(kind)).bitcast() >> _DOUBLE_FRACTION - kind.fraction_bits
    return (size | exact.bitcast() >> 63 << _sign_bit(kind)).resized(kind.bits)


def encoded(x: Lanes, name: str, mode: str = "rn", saturates: bool = False) -> Lanes:
    """Rounds a float or a double. Every NaN but fp64's becomes the one that has all its bits set but the sign."""
    kind = FLOATS[name]
    if name == "f64":
        return x.to_float("double").bitcast()
    if name == "ue8m0":
        return _scale(x.to_float("double"), mode, saturates)
    if saturates:
        x = clamped(x, -kind.largest, kind.largest)
    nan = 0x7FFF_E000 if name == "tf32" else (1 << _sign_bit(kind)) - 1  # or else the largest value
    return where(x.is_nan(), nan, _finite_or_infinite(x, name, mode))


def flushed(x: Lanes, name: str = "f32") -> Lanes:
    """A subnormal value becomes a zero of the same sign."""
    return where(abs(x) < 2.0 ** FLOATS[name].least_exponent, x.like(0.0).call("copysign", x), x)
