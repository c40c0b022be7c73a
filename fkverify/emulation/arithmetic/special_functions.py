"""NVIDIA's approximate instructions in fp32, with the bits that sm_90 gives."""

from __future__ import annotations

import tomllib
from functools import cache
from pathlib import Path

import numpy as np

from fkverify.emulation.arithmetic import compiled
from fkverify.emulation.arithmetic.formats import SMALLEST_NORMAL, Array, flat, flush, fma

NAMES = ("ex2", "lg2", "rcp", "rsqrt", "sqrt", "tanh", "sin", "cos")
_LARGE_DIVISOR = np.float32(2.0**126)  # beyond it, the reciprocal is subnormal
_UP = np.float32(2**24)  # makes any subnormal value normal


@cache
def _tables() -> dict[str, Array]:
    tables = {}
    for name, table in tomllib.loads(Path(__file__).with_suffix(".toml").read_text()).items():
        rows = np.column_stack([table["constant"], table["linear"], table["quadratic"]])
        tables[name] = np.ldexp(rows.astype(np.float64), table["exponents"]) + np.array(
            [float.fromhex(table["bias"]), 0, 0]
        )
    return tables


def table(name: str) -> Array:
    """A row of three coefficients for each segment."""
    return _tables()["sin" if name == "cos" else name]


def flushing(name: str, x: Array) -> Array:
    """`NAME.approx.ftz.f32`, which is the unit itself."""
    out = np.empty(x.shape, np.float32)
    if name in ("sin", "cos"):
        compiled.special.sine(flat(x), table(name), out.ravel(), int(name == "cos"))
    else:
        getattr(compiled.special, name)(flat(x), table(name), out.ravel())
    return out


def divisors_scale(b: Array) -> Array:
    """The power of 2 by which a divisor and its reciprocal are both normal."""
    size = np.abs(b)
    return np.where(size < SMALLEST_NORMAL, _UP, np.where(size > _LARGE_DIVISOR, np.float32(0.25), np.float32(1)))


def approximate(name: str, x: Array) -> Array:
    """`NAME.approx.f32`. The assembler reaches subnormal values by scaling before and after the unit."""
    if name == "rcp":
        scale = divisors_scale(x)
        return flushing(name, x * scale) * scale
    result = flushing(name, x)
    is_rescaled = x < -126 if name == "ex2" else flush(x) != x
    if name in ("tanh", "sin", "cos") or not is_rescaled.any():
        return result
    x = x[is_rescaled]
    if name == "ex2":
        result[is_rescaled] = np.square(flushing(name, x * np.float32(0.5)))
    elif name == "lg2":
        result[is_rescaled] = flushing(name, x * _UP) - 24
    else:
        result[is_rescaled] = flushing(name, x * _UP) * np.float32(2.0**12 if name == "rsqrt" else 2.0**-12)
    return result


def divide(a: Array, b: Array, addend: Array | None = None, *, by_constant: bool = False) -> Array:
    """`div.full.f32`: a product with the reciprocal, rescaled where that would leave the range.

    The assembler works out a constant's reciprocal itself, and rounds it correctly.
    """
    scale = divisors_scale(b)
    if (scale != 1).any():
        a, b = a * scale, b * scale
    reciprocal = 1 / b if by_constant else flushing("rcp", b)
    return a * reciprocal if addend is None else fma(a, reciprocal, addend)
