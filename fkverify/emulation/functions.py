"""The special-function unit and libdevice.

Each approximate instruction returns the correctly rounded value, flushed where the hardware flushes. What a compiler
builds around them is kept: `tl.exp` rounds `x * log2(e)` first, and that is nearly all of its error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from fkverify.emulation.formats import SMALLEST_NORMAL, Array, flush, fma, stored, to_integer
from fkverify.errors import EmulationUnsupported

Function = Callable[..., Array]

# `div.full` scales both operands by a power of 2 where the divisor, or its reciprocal, would be subnormal.
_LARGE_DIVISOR, _LARGE_DIVISORS_SCALE = 2.0**126, np.float32(0.25)
_SUBNORMAL_DIVISORS_SCALE = np.float32(2**24)


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x.copy())).numpy()


# By libdevice's names. Each is evaluated in fp64, which is exact as far as fp32 can tell.
_EXACT: dict[str, Function] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "cbrt")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "hypot", "fmod", "copysign")},
    **{name: getattr(np, name) for name in ("asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh", "pow")},
    **{name: getattr(np, name) for name in ("floor", "ceil", "trunc", "rint", "fabs", "fmax", "fmin")},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": lambda x: 0.5 * _EXACT["erfc"](-x / math.sqrt(2)),
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "exp10": lambda x: np.power(10.0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": np.reciprocal,
    "powi": np.power,
    "ldexp": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
}


def rounded(name: str, *args: Array) -> Array:
    """The function's value, rounded to its first argument's dtype. Going through fp64 hides the host's SIMD."""
    return _EXACT[name](*(arg.astype(np.float64) for arg in args)).astype(args[0].dtype)


def flushed(name: str, *args: Array) -> Array:
    """As `rounded`, with subnormal fp32 arguments and results taken for 0."""
    if args[0].dtype == np.float64:
        return rounded(name, *args)
    return flush(rounded(name, *(flush(arg) if arg.dtype.kind == "f" else arg for arg in args)))


def exp(x: Array) -> Array:
    """`tl.exp`: a multiplication and `ex2.approx`, which keeps subnormal results."""
    return rounded("exp", x) if x.dtype == np.float64 else rounded("exp2", x * np.float32(math.log2(math.e)))


def divide(a: Array, b: Array) -> Array:
    """Triton's `/` in fp32, `div.full`: a product with the reciprocal, rescaled where that would leave the range."""
    if b.dtype == np.float64:
        return a / b
    size = np.abs(b)
    scale = np.where(size < SMALLEST_NORMAL, _SUBNORMAL_DIVISORS_SCALE, np.float32(1))
    scale = np.where(size > _LARGE_DIVISOR, _LARGE_DIVISORS_SCALE, scale)
    return (a * scale) * np.reciprocal(b * scale)


def fast_divide(a: Array, b: Array) -> Array:
    return flush(flush(a) * flushed("rcp", b))


# The symbols that are not simply one of `_EXACT`, flushed.
_LIBDEVICE: dict[str, Function] = {
    "fast_expf": lambda x: flush(exp(x)),
    "fast_logf": lambda x: flushed("log2", x) * np.float32(math.log(2)),
    "fast_fdividef": fast_divide,
    "fmaf": fma,
    "fmaf_rn": fma,
    "fadd_rn": np.add,
    "fsub_rn": np.subtract,
    "fmul_rn": np.multiply,
    "fdiv_rn": np.divide,
    "frcp_rn": np.reciprocal,
    "fsqrt_rn": np.sqrt,
    "frsqrt_rn": lambda x: flushed("rsqrt", x),
    "float2int_rn": lambda x: to_integer(np.rint(x), stored("i32")),
    "float2int_rz": lambda x: to_integer(x, stored("i32")),
    "float_as_int": lambda x: x.view(np.int32),
    "int_as_float": lambda x: x.view(np.float32),
    **dict.fromkeys(("isnanf", "isnand"), np.isnan),
    **dict.fromkeys(("isinff", "isinfd"), np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbitf", "signbitd"), np.signbit),
}


def libdevice(symbol: str) -> Function:
    """Triton links libdevice with flush to zero on."""
    name = symbol.removeprefix("__nv_")
    if name in _LIBDEVICE:
        return _LIBDEVICE[name]
    for stem in (name, name.removeprefix("fast_").removesuffix("f")):  # "erf" is in fp64, and "erff" in fp32
        if stem in _EXACT:
            return partial(flushed, stem)
    raise EmulationUnsupported(f"emulation lacks the libdevice function {symbol}")
