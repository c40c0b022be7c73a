"""PTX's types, and how a register's bits become values of them.

A register is a flat array with an element for each thread, or one for all. It has the dtype of what last wrote it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from fkverify.emulation.arithmetic.formats import Array, flat, unsigned

_NARROW_FLOATS = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
}
_SCALARS = {
    **{f"{letter}{8 * size}": f"{'i' if letter == 's' else 'u'}{size}" for letter in "bsu" for size in (1, 2, 4, 8)},
    **{"pred": "?", "f32": "f4", "tf32": "f4", "f64": "f8"},
}
NAMES = {*_SCALARS, *_NARROW_FLOATS, *(f"{name}x2" for name in _NARROW_FLOATS)}


class Instruction(NamedTuple):
    function: Callable[..., Any]  # of the operands' values
    result: str
    operands: tuple[str, ...]  # their kinds; the last stands for any more


def is_pair(kind: str) -> bool:
    return kind.endswith("x2")


def is_float(kind: str) -> bool:
    return dtype_of(kind).kind not in "iub"


@cache
def dtype_of(kind: str) -> np.dtype[Any]:
    """Of a pair, that of each half."""
    return np.dtype(_SCALARS.get(kind) or _NARROW_FLOATS[kind.removesuffix("x2")])


def bits_of(kind: str) -> int:
    return 4 if kind.startswith("e2m1") else 8 * dtype_of(kind).itemsize


def as_bits(register: Array, size: int) -> Array:
    """Cut to `size` bytes, or extended as the sign of what wrote it says."""
    return (register if register.dtype.kind in "iu" else unsigned(register)).astype(f"u{size}", copy=False)


def read(register: Array, kind: str) -> Array:
    """Narrow floats become fp32. A pair gets a first axis, with the low half first."""
    dtype = dtype_of(kind)
    if is_pair(kind):
        both, bits = as_bits(register, 4), bits_of(kind)
        register = np.stack([both, both >> bits]) & ((1 << bits) - 1)
    if register.dtype != dtype:
        register = as_bits(register, dtype.itemsize).view(dtype)
    return register.astype(np.float32) if is_float(kind) and dtype.itemsize < 4 else register


def written(values: Array, kind: str) -> Array:
    """The register that holds these values, which `kind` can represent."""
    register = values.astype(dtype_of(kind), copy=False)
    if is_float(kind) and register.itemsize < 4 and (is_nan := np.isnan(values)).any():
        all_but_the_sign = (1 << (bits_of(kind) - (kind != "ue8m0x2"))) - 1
        register = np.where(is_nan, all_but_the_sign, unsigned(register)).astype(f"u{register.itemsize}")
    if not is_pair(kind):
        return flat(register)
    low, high = as_bits(register, 4)
    return low | high << bits_of(kind)
