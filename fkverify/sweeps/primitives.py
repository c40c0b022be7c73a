"""The one-argument functions that budgets rest on, each with its documented bound."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import mpmath
import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _math
from fkverify.kernels.cross_entropy._formulas import capped
from fkverify.kernels.swiglu._triton import sigmoid_parts
from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, TANH, U

TWINS: dict[str, Callable[[mpmath.mpf], mpmath.mpf]] = {
    **{name: getattr(mpmath, name) for name in ("exp", "expm1", "log", "log1p", "log10", "sqrt", "sin", "cos", "tan")},
    **{name: getattr(mpmath, name) for name in ("sinh", "cosh", "tanh", "asin", "acos", "atan", "erf", "erfc")},
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "sigmoid": mpmath.sigmoid,
    "silu": lambda x: x * mpmath.sigmoid(x),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "softplus": lambda x: mpmath.log1p(mpmath.exp(x)),
}
_NOT_IN_TORCH: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * torch.sigmoid(x),
    "gelu": lambda x: x * torch.special.erfc(-x * 0.5**0.5) / 2,  # 1 + erf cancels
    "softplus": lambda x: torch.logaddexp(x, torch.zeros_like(x)),
}
# Their limit there is 0, and their formula gives -inf * 0, as in PyTorch. Either will do.
ZERO_OR_NAN_AT_MINUS_INFINITY = ("silu", "gelu")


def in_float64(name: str) -> Callable[[Tensor], Tensor]:
    return _NOT_IN_TORCH.get(name) or getattr(torch, name)


@triton.jit
def unary(inputs: tl.tensor, outputs: tl.tensor, NAME: tl.constexpr, PTX: tl.constexpr) -> None:
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    x = tl.load(inputs + at)
    if NAME == "tl.exp":
        y = tl.exp(x)
    elif NAME == "exp2-log2e":
        y = tl.exp2(x * 1.4426950408889634)
    elif NAME == "tl.sigmoid":
        y = tl.sigmoid(x)
    elif NAME == "ours.exp":
        near = tl.clamp(x, -200.0, 200.0, propagate_nan=tl.PropagateNan.ALL)
        n = _math.even_exponent(near)
        y = _math.times_even_power(_math.exp_over_power(near, n), n)
    elif NAME == "ours.sigmoid":
        mantissa, exponent, _ = sigmoid_parts(x)
        y = _math.times_power(mantissa, exponent)
    elif NAME == "ours.tanh":
        y = capped(x, (1.0, 1.0))[0]
    else:
        y = tl.inline_asm_elementwise(PTX, "=f,f", [x], tl.float32, True, 1)
    tl.store(outputs + at, y)


def _run(name: str, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    unary[(len(x) // 1024,)](x, out, name, f"{name}.f32 $0, $1;", enable_fp_fusion=False)
    return out


@dataclass(frozen=True)
class Primitive:
    function: Callable[[Tensor], Tensor]
    reference: str
    bound: str = ""  # in words
    allowed: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # the error, of (x, |exact|, ulp(exact))
    flushes: bool = False  # whether a subnormal input or result may be taken for 0


def _relative(name: str, reference: str, roundings: float, flushes: bool = False) -> Primitive:
    """A subnormal result has the same relative error, and is then rounded."""
    return Primitive(
        partial(_run, name),
        reference,
        f"{roundings:g} u",
        lambda x, size, ulp: roundings * U * size + 2.0**-150,
        flushes,
    )


def _with_argument(name: str, reference: str, roundings: float, flushes: bool) -> Primitive:
    def allowed(x: Tensor, size: Tensor, ulp: Tensor) -> Tensor:
        return (roundings + EXP_ARGUMENT * x.abs().clamp_max(200)) * U * size + 2.0**-150

    return Primitive(partial(_run, name), reference, f"({roundings:g} + {EXP_ARGUMENT} |x|) u", allowed, flushes)


def _lg2_allowed(x: Tensor, size: Tensor, ulp: Tensor) -> Tensor:
    return (2.5 * ulp).clamp_min(2.0**-22)


# The hardware's bounds are those that the references count, or PTX's documented ones, which are from the
# correctly rounded result and so half a ULP more from the exact one. Ours are derived in `kernels`.
PRIMITIVES = {
    "ex2.approx.ftz": _relative("ex2.approx.ftz", "exp2", EXP, flushes=True),
    "ex2.approx": Primitive(partial(_run, "ex2.approx"), "exp2", "2.5 ULP", lambda x, size, ulp: 2.5 * ulp),
    "tl.exp": _with_argument("tl.exp", "exp", 2 * EXP, flushes=False),  # it squares to reach a subnormal result
    "exp2-log2e": _with_argument("exp2-log2e", "exp", EXP, flushes=True),
    "lg2.approx": Primitive(partial(_run, "lg2.approx"), "log2", "2**-22, or 2.5 ULP", _lg2_allowed),
    "rcp.approx": Primitive(partial(_run, "rcp.approx"), "reciprocal", "1.5 ULP", lambda x, size, ulp: 1.5 * ulp),
    "tl.sigmoid": _with_argument("tl.sigmoid", "sigmoid", EXP + 1 + DIVISION, flushes=True),
    "tanh.approx": _relative("tanh.approx", "tanh", TANH),
    "ours.exp": _relative("ours.exp", "exp", 3.2),
    "ours.sigmoid": _relative("ours.sigmoid", "sigmoid", 6.3),
    "ours.tanh": _relative("ours.tanh", "tanh", 4),
}
