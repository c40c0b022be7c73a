"""Evaluates a `triton.jit` formula in a CuTe DSL kernel, so that both backends share one derivation.

A thread holds one element of each of the formula's tensors, as a `Scalar`; an axis that is reduced lies across a
warp's lanes. Only what our formulas use is here, and anything else raises while the kernel is compiled.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from functools import cache, partial
from types import FunctionType, SimpleNamespace
from typing import Any

import cutlass
import triton.language as tl
from cutlass import Float32, Int32, Uint32, cute
from triton.runtime import KernelInterface

from fkverify.kernels._cute_math import ptx

WARP = 32
_TYPES = {tl.float32: Float32, tl.int32: Int32, tl.uint32: Uint32}


def _raw(value: Any, kind: Any = Float32) -> Any:
    return value.value if isinstance(value, Scalar) else kind(value)


def _kind(*operands: Any) -> Any:
    return next((type(operand.value) for operand in operands if isinstance(operand, Scalar)), Float32)


def _instruction(name: str, *operands: Any) -> Scalar:
    text = f"{name}.f32 {', '.join(f'${index}' for index in range(len(operands) + 1))};"
    return Scalar(ptx(text, "f", *map(_raw, operands)))


def _binary(on_integers: Callable[[Any, Any], Any], on_floats: str = "") -> Callable[[Any, Any], Scalar]:
    """An operation that rounds is spelled out in PTX, where the compiler cannot fuse it with another."""

    def apply(a: Any, b: Any) -> Scalar:
        kind = _kind(a, b)
        if kind is Float32 and on_floats:
            return _instruction(on_floats, a, b)
        return Scalar(on_integers(_raw(a, kind), _raw(b, kind)))

    return apply


def _unsigned(division: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Scalar]:
    """For integers that are not negative, on which Triton, Python and the DSL's releases agree."""
    return _binary(lambda a, b: Int32(division(Uint32(a), Uint32(b))))


class Scalar:
    """One of the DSL's numbers, with the operators of a Triton tensor."""

    def __init__(self, value: Any) -> None:
        self.value = value

    __add__, __sub__ = _binary(operator.add, "add.rn"), _binary(operator.sub, "sub.rn")
    __and__, __or__, __lshift__, __rshift__ = map(
        _binary, (operator.and_, operator.or_, operator.lshift, operator.rshift)
    )
    __floordiv__, __mod__ = _unsigned(operator.floordiv), _unsigned(operator.mod)
    __lt__, __le__, __gt__ = map(_binary, (operator.lt, operator.le, operator.gt))
    __eq__ = _binary(operator.eq)  # type: ignore[assignment]

    def __mul__(self, other: Any) -> Scalar:
        return self if isinstance(other, float) and other == 1 else _binary(operator.mul, "mul.rn")(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Any) -> Scalar:
        return Scalar.__sub__(other, self)

    def __neg__(self) -> Scalar:
        return _instruction("neg", self) if self.dtype == tl.float32 else 0 - self

    def __getitem__(self, broadcast: object) -> Scalar:
        return self

    def __bool__(self) -> bool:
        raise TypeError("a formula cannot branch on a value in CuTe DSL: use tl.where")

    @property
    def dtype(self) -> Any:
        return next(name for name, kind in _TYPES.items() if isinstance(self.value, kind))

    def to(self, dtype: Any, bitcast: bool = False) -> Scalar:
        return Scalar(self.value.bitcast(_TYPES[dtype]) if bitcast else self.value.to(_TYPES[dtype]))

    # With these two, the DSL can carry it through a loop or a branch.
    def __extract_mlir_values__(self) -> list[Any]:
        return [self.value.ir_value()]

    def __new_from_mlir_values__(self, values: list[Any]) -> Scalar:
        return Scalar(type(self.value)(values[0]))


def where(condition: Any, yes: Any, no: Any) -> Any:
    if isinstance(condition, bool):
        return yes if condition else no
    kind = _kind(yes, no)
    return Scalar(kind(cutlass.select_(_raw(condition, cutlass.Boolean), _raw(yes, kind), _raw(no, kind))))


def maximum(a: Any, b: Any, propagate_nan: Any = None) -> Scalar:
    return _binary(cutlass.max, "max.NaN" if propagate_nan == tl.PropagateNan.ALL else "max")(a, b)


minimum, fma, divide = _binary(cutlass.min, "min"), partial(_instruction, "fma.rn"), partial(_instruction, "div.rn")
absolute = partial(_instruction, "abs")


def ceil_div(a: Scalar, b: Any) -> Scalar:
    return (a + (b - 1)) // b


def across_lanes(combine: Callable[[Any, Any], Scalar], x: Scalar, lanes: int = WARP) -> Scalar:
    """Every one of `lanes` neighbours gets the same bits."""
    for step in range(lanes.bit_length() - 1):
        x = combine(x, Scalar(cute.arch.shuffle_sync_bfly(x.value, 1 << step)))
    return x


def _inline_asm(text: str, constraints: str, operands: list[Any], *_: Any) -> Scalar:
    result_kind = constraints[1]  # the letter after "="
    return Scalar(ptx(text, result_kind, *map(_raw, operands)))


_LANGUAGE = SimpleNamespace(
    **{name: getattr(tl, name) for name in ("float16", "float32", "int32", "uint32", "PropagateNan")},
    where=where,
    maximum=maximum,
    minimum=minimum,
    clamp=lambda x, low, high: minimum(maximum(x, low), high),
    cdiv=ceil_div,
    fma=fma,
    div_rn=divide,
    abs=absolute,
    exp2=partial(_instruction, "ex2.approx.ftz"),
    log=lambda x: Scalar(cute.math.log(x.value)),
    max=lambda x, axis: across_lanes(maximum, x),
    sum=lambda x, axis: across_lanes(operator.add, x) if isinstance(x, Scalar) else WARP * x,  # a constant in each lane
    inline_asm_elementwise=_inline_asm,
)
_LIBRARIES = {
    "tl": _LANGUAGE,
    "libdevice": SimpleNamespace(log1p=lambda x: Scalar(cute.math.log1p(x.value))),
    "is_hip": lambda: False,
}


@cache
def translated(module: Any) -> SimpleNamespace:
    """A module's constants and `triton.jit` functions, as plain Python on `Scalar`s."""
    names: dict[str, Any] = dict(_LIBRARIES)
    for name, value in vars(module).items():
        if isinstance(value, tl.constexpr):
            names[name] = value.value
        elif isinstance(value, type) and issubclass(value, tuple):  # a record
            names[name] = value
        elif isinstance(value, KernelInterface) and name not in names:
            function = value.fn
            if function.__module__ == module.__name__:
                names[name] = FunctionType(function.__code__, names, name, function.__defaults__)
            else:
                names[name] = getattr(translated(sys.modules[function.__module__]), function.__name__)
    return SimpleNamespace(**names)
