"""What each operation on floats means when nothing is rounded: a function of float64 arrays."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Function, unsigned


class Formula(NamedTuple):
    """The exact function that an operation approximates."""

    name: str  # one of `FUNCTIONS`, or "ptx" for several instructions of inline PTX
    function: Function
    is_approximate: bool = False  # whether a GPU's instruction for it is worse than correctly rounded


def _from_torch(function: Callable[[torch.Tensor], torch.Tensor]) -> Function:
    return lambda x: function(torch.from_numpy(x.copy())).numpy()


_NUMPYS = (
    "exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan sinh cosh tanh asin acos atan atan2 asinh acosh atanh "
    "hypot fmod copysign pow floor ceil trunc rint fabs fmax fmin"
)
# Of float64 arrays, by the names that C and the vendors' libraries give them.
MATHEMATICAL: dict[str, Function] = {
    **{name: getattr(np, name) for name in _NUMPYS.split()},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv", "i0", "i1")},
    **{name: _from_torch(getattr(torch.special, f"bessel_{name}")) for name in ("j0", "j1", "y0", "y1")},
    "lgamma": _from_torch(torch.lgamma),
    "normcdf": _from_torch(torch.special.ndtr),
    "normcdfinv": _from_torch(torch.special.ndtri),
    "nearbyint": np.rint,
    "round": lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x),
    "exp10": lambda x: np.power(10.0, x),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "rcp": np.reciprocal,
    "powi": np.power,
    "ldexp": lambda x, n: np.ldexp(x, n.astype(np.int32)),
    "saturate": lambda x: np.clip(np.nan_to_num(x), 0, 1),
    "sinpi": lambda x: np.sin(math.pi * x),
    "cospi": lambda x: np.cos(math.pi * x),
}

# By libdevice's names, where it has one.
FUNCTIONS: dict[str, Function] = {
    **MATHEMATICAL,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "fma": lambda a, b, c: a * b + c,
    "fms": lambda a, b, c: a * b - c,
    "fnma": lambda a, b, c: c - a * b,
    "dot": lambda a, b, accumulator: np.ascontiguousarray(a) @ np.ascontiguousarray(b) + accumulator,
    "cast": lambda x: x,
    "from signed": lambda x: x.astype(np.float64),
    "from unsigned": lambda x: unsigned(x).astype(np.float64),
    "clamp": lambda x, least, most: np.fmin(np.fmax(x, least), most),
    "clamp with NaN": lambda x, least, most: np.minimum(np.maximum(x, least), most),
}
SUMS = ("add", "sub", "fma", "fms", "fnma")  # in each, the last operand is a term of the sum


def formula(name: str, is_approximate: bool = False) -> Formula:
    """The one of that name in `FUNCTIONS`."""
    return Formula(name, FUNCTIONS[name], is_approximate)
