"""The one-argument functions that budgets rest on, each with its documented bound."""

from collections.abc import Callable
from dataclasses import dataclass

import mpmath
import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, TANH, U
from fkverify.targets import ours_primitives

_BLOCK = tl.constexpr(1024)  # a sweep's inputs come in whole blocks of this size, so the kernel needs no mask
_SUBNORMAL_ROUNDING = 2.0**-150  # half of fp32's smallest step
_LARGEST_EXP_ARGUMENT = 200  # beyond it either way, the result is 0 or infinite in fp32

# The functions that a sweep can compare with, in mpmath. Each confirms the worst case of its float64 version.
IN_MPMATH: dict[str, Callable[[mpmath.mpf], mpmath.mpf]] = {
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
    offsets = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    x = tl.load(inputs + offsets)
    if NAME == "tl.exp":
        y = tl.exp(x)
    elif NAME == "exp2-log2e":
        y = tl.exp2(x * 1.4426950408889634)
    elif NAME == "tl.sigmoid":
        y = tl.sigmoid(x)
    else:
        y = tl.inline_asm_elementwise(PTX, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)
    tl.store(outputs + offsets, y)


def _launcher(name: str) -> Callable[[Tensor], Tensor]:
    """A function that launches one of Triton's functions, or the PTX instruction of that name."""

    def launch(x: Tensor) -> Tensor:
        out = torch.empty_like(x)
        unary[(len(x) // _BLOCK.value,)](x, out, name, f"{name}.f32 $0, $1;", enable_fp_fusion=False)
        return out

    return launch


@dataclass(frozen=True)
class Primitive:
    """A function of one fp32 tensor, with what it computes and its bound."""

    function: Callable[[Tensor], Tensor]
    reference: str  # a key of IN_MPMATH
    bound: str = ""  # in words
    allowed: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None  # the error, of (x, |exact|, ulp(exact))
    flushes: bool = False  # whether a subnormal input or result may be taken for 0


def within_ulps(function: Callable[[Tensor], Tensor], reference: str, ulps: float) -> Primitive:
    return Primitive(function, reference, bound=f"{ulps:g} ULP", allowed=lambda x, size, ulp: ulps * ulp)


def _relative(
    function: Callable[[Tensor], Tensor], reference: str, roundings: float, flushes: bool = False
) -> Primitive:
    """A primitive with a relative bound. A subnormal result has the same relative error, and is then rounded."""

    def allowed(x: Tensor, size: Tensor, ulp: Tensor) -> Tensor:
        return roundings * U * size + _SUBNORMAL_ROUNDING

    return Primitive(function, reference, bound=f"{roundings:g} u", allowed=allowed, flushes=flushes)


def _rounding_its_argument(name: str, reference: str, roundings: float, flushes: bool) -> Primitive:
    """An exponential that first rounds `x * log2(e)`, and so has an error that grows with `x`."""

    def allowed(x: Tensor, size: Tensor, ulp: Tensor) -> Tensor:
        return (roundings + EXP_ARGUMENT * x.abs().clamp_max(_LARGEST_EXP_ARGUMENT)) * U * size + _SUBNORMAL_ROUNDING

    bound = f"({roundings:g} + {EXP_ARGUMENT} |x|) u"
    return Primitive(_launcher(name), reference, bound=bound, allowed=allowed, flushes=flushes)


def _lg2_allowed(x: Tensor, size: Tensor, ulp: Tensor) -> Tensor:
    """The error that `lg2.approx` may have.

    Near 1, where the logarithm is near 0, the bound is on the absolute error.
    """
    return (2.5 * ulp).clamp_min(2.0**-22)


# The hardware's bounds are those that the references count, or PTX's documented ones, which are from the
# correctly rounded result and so half a ULP more from the exact one.
PRIMITIVES = {
    "ex2.approx.ftz": _relative(_launcher("ex2.approx.ftz"), "exp2", roundings=EXP, flushes=True),
    "ex2.approx": within_ulps(_launcher("ex2.approx"), "exp2", ulps=2.5),
    # It squares to reach a subnormal result, which doubles the error.
    "tl.exp": _rounding_its_argument("tl.exp", "exp", roundings=2 * EXP, flushes=False),
    "exp2-log2e": _rounding_its_argument("exp2-log2e", "exp", roundings=EXP, flushes=True),
    "lg2.approx": Primitive(_launcher("lg2.approx"), "log2", bound="2**-22, or 2.5 ULP", allowed=_lg2_allowed),
    "rcp.approx": within_ulps(_launcher("rcp.approx"), "reciprocal", ulps=1.5),
    # 1 / (1 + exp(-x)): an exponential, a sum and a division.
    "tl.sigmoid": _rounding_its_argument("tl.sigmoid", "sigmoid", roundings=EXP + 1 + DIVISION, flushes=True),
    "tanh.approx": _relative(_launcher("tanh.approx"), "tanh", roundings=TANH),
    **{
        name: _relative(ours.function, ours.reference, roundings=ours.roundings)
        for name, ours in ours_primitives.PRIMITIVES.items()
    },
}
