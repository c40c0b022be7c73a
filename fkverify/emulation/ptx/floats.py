"""PTX's arithmetic on floats."""

from __future__ import annotations

import operator
from collections.abc import Callable
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic import special_functions
from fkverify.emulation.arithmetic.formats import (
    DIRECTED,
    Array,
    Function,
    directed,
    flush,
    fma,
    round_to,
    smallest_normal,
    to_odd,
)
from fkverify.emulation.ptx.kinds import Instruction

_ROUNDED: dict[str, Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
# Of a rounded result and its operands, as fractions: something with the sign of what the rounding lost.
_LOSSES: dict[str, Callable[..., Any]] = {
    "add": lambda r, a, b: a + b - r,
    "sub": lambda r, a, b: a - b - r,
    "mul": lambda r, a, b: a * b - r,
    "fma": lambda r, a, b, c: a * b + c - r,
    "div": lambda r, a, b: b and a / b - r,
    "rcp": lambda r, a: a and 1 / a - r,
    "sqrt": lambda r, a: a - r * r,
}
_TESTS: dict[str, Function] = {"finite": np.isfinite, "infinite": np.isinf, "notanumber": np.isnan}
_ORDERED = ("eq", "ne", "lt", "le", "gt", "ge")
_MODIFIERS = {"rn", *DIRECTED, "ftz", "sat", "relu", "approx", "full", "NaN", "xorsign", "abs"}


def comparison(relation: str) -> Function:
    """An ordered relation is false of a NaN, and one that ends in "u" true."""
    if relation in ("nan", "num"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (relation == "nan")
    if relation not in _ORDERED:
        opposite = comparison({"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt"}[relation])
        return lambda a, b: ~opposite(a, b)
    return (lambda a, b: (a < b) | (a > b)) if relation == "ne" else getattr(operator, relation)


def extremum(is_largest: bool, keeps_nan: bool, a: Array, b: Array) -> Array:
    """-0 is less than 0, which NumPy leaves to the processor."""
    result = ((np.fmin, np.minimum), (np.fmax, np.maximum))[is_largest][keeps_nan](a, b)
    if result.all():
        return result
    return np.where((a == 0) & (b == 0), a + b if is_largest else -(-a - b), result)


def saturated(x: Array) -> Array:
    return np.where(x > 0, np.minimum(x, 1), 0).astype(x.dtype)


def rectified(x: Array) -> Array:
    return np.where(x <= 0, 0, x).astype(x.dtype)


def _lost_by_fp64(name: str, nearest: Array, *args: Array) -> Array:
    """Slow, and needed only where fp64 is rounded in a given direction."""

    def sign(result: float, *operands: float) -> int:
        if np.isnan(result) or not np.isfinite(operands).all():
            return 0
        if np.isinf(result):
            return -int(np.sign(result)) if operands[-1] or name == "fma" else 0  # or else it divided by 0
        loss = _LOSSES[name](*map(Fraction, (result, *operands)))
        return int(loss > 0) - int(loss < 0)

    return np.asarray(np.frompyfunc(sign, len(args) + 1, 1)(nearest, *args), np.int8)


def _in_direction(name: str, element: str, mode: str, *args: Array) -> Array:
    if mode == "rm" and name in ("add", "sub", "fma"):  # so that an exact 0 is negative
        negated = [-args[0], args[1], -args[2]] if name == "fma" else [-x for x in args]
        return -_in_direction(name, element, "rp", *negated)
    if element == "f64":
        nearest = fma(args[0], args[1], args[2], element) if name == "fma" else _ROUNDED[name](*args)
        return directed(nearest, _lost_by_fp64(name, nearest, *args), mode)
    a, *others = (x.astype(np.float64) for x in args)
    if name in ("add", "sub", "fma"):
        exact = to_odd(a * others[0] if name == "fma" else a, -others[-1] if name == "sub" else others[-1])
    else:
        exact = _ROUNDED[name](a, *others)
    return round_to(exact, element, mode)


def _narrow_approximation(name: str, element: str, x: Array) -> Array:
    """The unit truncates, but overflows to infinity."""
    result = special_functions.flushing(name, x)
    return round_to(np.where(result >= 2.0**16, np.inf, result) if element == "f16" else result, element, "rz")


def _approximate(name: str, modifiers: set[str], element: str) -> Function | None:
    if name == "div":
        if "full" in modifiers:
            return special_functions.divide
        return special_functions.divide_quickly
    if element == "f64":
        if "ftz" not in modifiers:
            return special_functions.rsqrt_in_fp64 if name == "rsqrt" else None
        return partial(special_functions.of_upper_half, name)
    if name not in special_functions.NAMES:
        return None
    if element != "f32":
        return partial(_narrow_approximation, name, element)
    return partial(special_functions.flushing if "ftz" in modifiers else special_functions.approximate, name)


def _function(name: str, modifiers: set[str], element: str) -> Function | None:
    if modifiers & {"approx", "full"}:
        return _approximate(name, modifiers, element)
    if name in _LOSSES and (mode := next(iter(modifiers & set(DIRECTED)), None)):
        return partial(_in_direction, name, element, mode)
    if name in ("min", "max"):
        choose = partial(extremum, name == "max", "NaN" in modifiers)
        if "xorsign" in modifiers:
            return lambda a, b: choose(np.abs(a), np.abs(b)) * np.copysign(1, a) * np.copysign(1, b)
        return lambda a, b, *more: choose(choose(a, b), *more) if more else choose(a, b)
    if name == "fma":
        return partial(fma, element=element)
    if name in _ROUNDED:
        return lambda *args: round_to(_ROUNDED[name](*args), element)
    of_signs: dict[str, Function] = {"neg": np.negative, "abs": np.abs, "copysign": lambda a, b: np.copysign(b, a)}
    return of_signs.get(name)


def flushing(function: Function, element: str, result_too: bool = True) -> Function:
    least = np.finfo(np.float64).smallest_normal if element == "f64" else np.float32(smallest_normal(element))

    def run(*args: Array) -> Array:
        result = function(*(flush(x, least) if x.dtype.kind == "f" else x for x in args))
        return flush(result, least) if result_too else result

    return run


def instruction(name: str, modifiers: set[str], kind: str) -> Instruction | None:
    name, element = "fma" if name == "mad" else name, kind.removesuffix("x2")
    if (name, modifiers, kind) == ("fma", {"rn", "ftz"}, "f32"):  # most of libdevice
        return Instruction(partial(fma, flushes=True), kind, (kind,))
    if name == "testp" and len(modifiers) == 1 and (test := _TESTS.get(min(modifiers))):
        return Instruction(test, "pred", (kind,))
    if not modifiers <= _MODIFIERS or (plain := _function(name, modifiers, element)) is None:
        return None
    function = flushing(plain, element) if "ftz" in modifiers else plain
    if modifiers & {"sat", "relu"}:
        limit = saturated if "sat" in modifiers else rectified
        return Instruction(lambda *args: limit(function(*args)), kind, (kind,))
    return Instruction(function, kind, (kind,))
