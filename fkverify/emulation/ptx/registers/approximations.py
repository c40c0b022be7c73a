"""The `.approx` and `.full` instructions, as ptxas builds them around the special-function unit."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from fkverify.emulation.arithmetic.special_functions import NAMES
from fkverify.emulation.ptx.engine.state import MachineState, Request
from fkverify.emulation.ptx.opcodes import Opcode
from fkverify.emulation.ptx.registers.encoding import flushed
from fkverify.emulation.ptx.registers.lanes import Lanes, larger, where

_SMALLEST_NORMAL, _UP = 2.0**-126, 2.0**24  # the second makes any subnormal value normal
_LARGE_DIVISOR = 2.0**126  # beyond it, the reciprocal is subnormal
_UPPER_HALF = 0xFFFF_FFFF << 32


def _unit(name: str, x: Lanes) -> Lanes:
    """`NAME.approx.ftz.f32`. The engine has the unit's one model."""
    code, signature = x.code, "i64 (i64, i64, i64, i64)"
    engine = code.value(
        f"inttoptr i64 {code.load_scalar('%machine', MachineState.engine.offset, 'i64')} to {signature}*"
    )
    place = code.spill(x)
    code.value(f"call i64 {engine}(i64 %machine, i64 {Request.APPROXIMATE:d}, i64 {NAMES.index(name)}, i64 {place})")
    return code.load(place, 0, "float")


def _divisors_scale(b: Lanes) -> Lanes:
    """The power of 2 by which a divisor and its reciprocal are both normal."""
    return where(abs(b) < _SMALLEST_NORMAL, _UP, where(abs(b) > _LARGE_DIVISOR, 0.25, b.like(1.0)))


def _with_subnormals(name: str, x: Lanes) -> Lanes:
    """A special function that takes and gives subnormals, by scaling before and after the unit."""
    if name == "rcp":
        return _unit(name, x * (scale := _divisors_scale(x))) * scale
    if name == "ex2":
        power = _unit(name, where(is_tiny := x < -126.0, x * 0.5, x))
        return where(is_tiny, power * power, power)
    if name in ("tanh", "sin", "cos"):
        return _unit(name, x)
    result = _unit(name, where(is_tiny := abs(x) < _SMALLEST_NORMAL, x * _UP, x))
    return where(is_tiny, result - 24.0 if name == "lg2" else result * 2.0 ** (12 if name == "rsqrt" else -12), result)


def quotient(op: Opcode, finish: Callable[..., Lanes]) -> Callable[..., Lanes]:
    """`finish` multiplies by the reciprocal, and may add. Without `.full`, the largest divisors give 0."""
    is_full, flushes, is_by_a_constant = op.has("full"), op.has("ftz"), op.has("constant")

    def divide(a: Lanes, b: Lanes, *addend: Lanes) -> Lanes:
        scale = _divisors_scale(b) if is_full else larger(_divisors_scale(b), 1.0)
        reciprocal = flushed(1.0 / (b * scale)) if is_by_a_constant else _unit("rcp", b * scale)
        return finish(flushed(a * scale) if flushes else a * scale, reciprocal, *addend)

    return divide


def _of_upper_half(name: str, x: Lanes) -> Lanes:
    """`rcp` or `rsqrt` of fp64: the unit reads and writes only the upper 32 bits."""
    x = (x.bitcast() & _UPPER_HALF).bitcast()
    exponent = (x.bitcast() >> 52 & 0x7FF).signed() - 1023
    of_result = exponent >> 1 if name == "rsqrt" else exponent
    reduced = (x.bitcast() - ((of_result * 2 if name == "rsqrt" else exponent) << 52)).bitcast()
    result = _unit(name, reduced.to_float("float")).to_float("double") * (1024 - of_result << 52).bitcast() * 0.5
    at_the_ends = 1.0 / (x.call("sqrt") if name == "rsqrt" else x)
    return where((abs(x) > 0) & (abs(x) < math.inf), (result.bitcast() & _UPPER_HALF).bitcast(), at_the_ends)


def _rsqrt_in_fp64(x: Lanes) -> Lanes:
    """The reciprocal root of a double.

    With e = 1 - x y**2, the unit's estimate y is multiplied by 1 + e / 2 + 3 e**2 / 8.
    """
    x = where(is_subnormal := abs(x) < 2.0**-1022, x * 2.0**54, x)
    estimate = _of_upper_half("rsqrt", x)
    error = x.call("fma", -(estimate * estimate), 1.0)
    refined = error.call("fma", 0.375, 0.5).call("fma", estimate * error, estimate)
    return where(refined.is_nan(), 1.0 / x.call("sqrt"), where(is_subnormal, refined * 2.0**27, refined))


def of(op: Opcode, element: str) -> Callable[..., Lanes]:
    """A narrow result is yet to be truncated."""
    op.require(op.name in (("rcp", "rsqrt") if element == "f64" else NAMES))
    if element == "f64":
        op.require(op.has("ftz") or op.name == "rsqrt")
        return partial(_of_upper_half, op.name) if op.has("ftz") else _rsqrt_in_fp64
    if element == "f16":  # unlike a truncation, it overflows to infinity
        return lambda x: where((result := _unit(op.name, x)) >= 2.0**16, math.inf, result)
    return partial(_with_subnormals if element == "f32" and not op.has("ftz") else _unit, op.name)
