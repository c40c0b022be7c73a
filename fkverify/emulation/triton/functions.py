"""The elementwise operations whose arithmetic is each vendor's own: division, functions and libraries of them.

On NVIDIA, the common ones are written out, and the rest run as the PTX that the installed Triton makes of them. On
AMD each function is correctly rounded, which leaves out the error of the approximate ones.
"""

from __future__ import annotations

import math
import re
from functools import partial

import numpy as np

from fkverify.emulation.arithmetic import special_functions
from fkverify.emulation.arithmetic.formats import Array, Function, flush, fma, held, round_to
from fkverify.emulation.core.formulas import MATHEMATICAL
from fkverify.emulation.ir.ttir import Operation
from fkverify.emulation.triton import elementwise
from fkverify.emulation.triton.passes import BY_CONSTANT
from fkverify.errors import EmulationUnsupported
from fkverify.records.architectures import HardwareModel

OPERATIONS = frozenset(
    {"arith.divf", "arith.remf", "tt.approx_divf", "tt.precise_sqrt", "tt.extern_elementwise"}
    | {f"math.{name}" for name in ("exp", "exp2", "log", "log2", "sin", "cos", "sqrt", "rsqrt", "erf", "floor", "ceil")}
)
_LOG2_E = np.float32(math.log2(math.e))


# In fp32. A test holds each to the PTX that Triton makes of it.
WRITTEN_OUT: dict[str, Function] = {
    "arith.divf": special_functions.divide,
    "math.exp": lambda x: special_functions.approximate("ex2", x * _LOG2_E),
    "math.exp2": partial(special_functions.flushing, "ex2"),
    "math.sqrt": partial(special_functions.flushing, "sqrt"),
    "math.rsqrt": partial(special_functions.flushing, "rsqrt"),
    "math.floor": lambda x: np.floor(flush(x)),
    "math.ceil": lambda x: np.ceil(flush(x)),
}


def _remainder(a: float, b: float) -> float:
    return math.remainder(a, b) if b and math.isfinite(a) else math.nan


# These have one right answer, and libdevice's loops for them part the threads at every turn.
_EXACT_IN_FP64: dict[str, Function] = {"__nv_fmod": np.fmod, "__nv_remainder": np.vectorize(_remainder, [float])}


def rounded(name: str, *args: Array) -> Array:
    """A mathematical function, rounded to the first argument's dtype. Going through fp64 hides the host's SIMD."""
    return MATHEMATICAL[name](*(arg.astype(np.float64) for arg in args)).astype(args[0].dtype)


def flushed(name: str, *args: Array) -> Array:
    return flush(rounded(name, *map(flush, args)))


_AMD_IN_FP32: dict[str, Function] = {
    **{name: partial(flushed, name) for name in ("exp2", "sqrt", "rsqrt")},
    "exp": lambda x: rounded("exp2", x * _LOG2_E),
    "fast_expf": lambda x: flushed("exp2", x * _LOG2_E),
    "fast_tanhf": partial(rounded, "tanh"),
    **dict.fromkeys(("fast_fdividef", "approx_divf"), lambda a, b: a * flushed("rcp", b)),
}
_AMD: dict[str, Function] = {
    **{name: partial(rounded, name) for name in MATHEMATICAL},
    **{name: getattr(np, name) for name in ("isnan", "isinf", "isfinite", "signbit", "nextafter")},
    "divf": np.divide,
    "remf": np.fmod,
    "precise_sqrt": np.sqrt,
    "iabs": np.abs,
    "pown": partial(rounded, "pow"),
    "llrint": np.rint,
    "fma": lambda a, b, c: fma(a, b, c, f"f{8 * a.itemsize}"),
}


def _on_amd(op: Operation) -> Function:
    symbol, element = op.attribute("symbol", op.name), op.types[-1].element
    name = re.sub(r"^(__ocml_|__triton_hip_|\w+\.)|_f(16|32|64)$", "", symbol)
    is_approximate = element == "f32" and not symbol.startswith("__ocml_")
    if (function := (_AMD_IN_FP32 if is_approximate else {}).get(name) or _AMD.get(name)) is None:
        raise EmulationUnsupported(f"emulation lacks AMD's function {symbol}")
    if element[0] == "i":
        return lambda *args: function(*args).astype(held(element))
    return lambda *args: round_to(function(*args), element)


def build(op: Operation, hardware: HardwareModel, fuses: bool) -> Function:
    """The function that computes one of `OPERATIONS`."""
    if hardware.is_amd:
        return _on_amd(op)
    if BY_CONSTANT in op.attributes and op.types[-1].element == "f32":
        return partial(special_functions.divide, by_constant=True)
    if op.name in WRITTEN_OUT and op.types[-1].element == "f32":
        return WRITTEN_OUT[op.name]
    if op.attribute("symbol", "") in _EXACT_IN_FP64:
        return _EXACT_IN_FP64[op.attribute("symbol")]
    if not (symbol := op.attribute("symbol", "__nv_")).startswith("__nv_"):
        raise EmulationUnsupported(f"emulation lacks the external function {symbol}")
    return elementwise.compiled(op, hardware.name, fuses)
