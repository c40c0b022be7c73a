"""Arithmetic on floats of every width. The manual's sections 9.7.3 to 9.7.5."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial, reduce

from fkverify.emulation.ptx import table
from fkverify.emulation.ptx.opcodes import Opcode, bits_of, element_of, is_float
from fkverify.emulation.ptx.registers import approximations
from fkverify.emulation.ptx.registers.encoding import flushed
from fkverify.emulation.ptx.registers.lanes import Lanes, smaller, where
from fkverify.emulation.ptx.registers.semantics import Semantics

Function = Callable[..., Lanes]
DIRECTIONS = ("rn", "rz", "rm", "rp")

# Each instruction's mathematical function, and the name that `explain` knows it by.
_EXACT: dict[str, tuple[Function, str]] = {
    "add": (operator.add, "add"),
    "sub": (operator.sub, "sub"),
    "mul": (operator.mul, "mul"),
    "div": (operator.truediv, "div"),
    "fma": (lambda a, b, c: a.call("fma", b, c), "fma"),
    "mad": (lambda a, b, c: a.call("fma", b, c), "fma"),
    # What ptxas makes of a product and a difference.
    "fms": (lambda a, b, c: a.call("fma", b, -c), "fms"),
    "rcp": (lambda a: 1.0 / a, "rcp"),
    "sqrt": (lambda a: a.call("sqrt"), "sqrt"),
    "rsqrt": (lambda a: 1.0 / a.call("sqrt"), "rsqrt"),
    "ex2": (lambda a: a.each("exp2"), "exp2"),
    "lg2": (lambda a: a.each("log2"), "log2"),
    **{name: (partial(Lanes.each, function=name), name) for name in ("sin", "cos", "tanh")},
}
_ONLY_APPROXIMATE = ("rsqrt", "ex2", "lg2", "sin", "cos", "tanh")


def extremum(is_largest: bool, keeps_nan: bool, a: Lanes, b: Lanes) -> Lanes:
    """-0 is less than 0. Without `keeps_nan`, a NaN loses."""
    of_equals = (a.bitcast() & b.bitcast() if is_largest else a.bitcast() | b.bitcast()).bitcast()
    is_first = (a > b if is_largest else a < b) | (a if keeps_nan else b).is_nan()
    return where(a == b, of_equals, where(is_first, a, b))


def limited(op: Opcode, function: Function) -> Function:
    """The function, with the opcode's `.sat` or `.relu`."""
    if op.has("sat"):
        return lambda *args: where((x := function(*args)) > 0, smaller(x, 1.0), 0.0)
    if op.has("relu"):
        return lambda *args: where((x := function(*args)) <= 0, 0.0, x)
    return function


def flushing(function: Function, element: str) -> Function:
    """The function, with subnormal operands and results taken for 0."""
    return lambda *args: flushed(function(*(flushed(x, element) for x in args)), element)


def _to_odd(a: Lanes, b: Lanes) -> Lanes:
    """The sum of two doubles, or else the odd one of its neighbours. Narrowing that rounds only once."""
    total = a + b
    b_part = total - a
    loss = (a - (total - b_part)) + (b - b_part)
    toward_zero = total.bitcast() - ((loss < 0) ^ (total < 0)).resized(64)
    return where(abs(loss) > 0, (toward_zero | 1).bitcast(), total)


def _rounded_once(name: str, element: str, mode: str) -> Function:
    """An arithmetic function with one rounding.

    For a narrow type, it gives a value that rounds to that type as the exact one does.
    """
    function, formula = _EXACT[name]
    if bits_of(element) >= 32:
        return lambda *args: args[0].code.rounding(mode, function, *args)
    if formula in ("fma", "fms"):
        sign = -1.0 if name == "fms" else 1.0
        return lambda a, b, c: _to_odd(a.to_float("double") * b.to_float("double"), c.to_float("double") * sign)
    if (name, element) == ("mul", "bf16"):  # fp32 would round a subnormal product first
        return lambda a, b: a.to_float("double") * b.to_float("double")
    return function


def _semantics(op: Opcode, function: Function, exact: Function | None, formula: str, rounding: str = "rn") -> Semantics:
    result = op.types[0]
    if op.has("ftz"):
        function = flushing(function, element_of(result))
    # In mixed precision the last operand has the result's type.
    operands = (result,) if len(op.types) == 1 else (*[op.type] * (2 if op.name == "fma" else 1), result)
    exact = exact and limited(op, exact)
    return Semantics(limited(op, function), (result,), operands, exact=exact, formula=formula, rounding=rounding)


@table.computes(*_EXACT)
def _arithmetic(op: Opcode) -> Semantics | None:
    if not is_float(op.type):
        return None
    element, (exact, formula) = element_of(op.types[0]), _EXACT[op.name]
    if op.has("approx", "full") and op.name == "div":
        return _semantics(op, approximations.quotient(op, operator.mul), exact, formula)
    if op.has("approx", "full") and op.name in ("fma", "fms"):  # a quotient that ptxas has fused into a sum
        of_quotient = approximations.quotient(op, exact)
        return _semantics(op, of_quotient, lambda a, b, c: exact(a, 1.0 / b, c), f"{formula} of a quotient")
    if op.has("approx", "full"):
        return _semantics(op, approximations.of(op, element), exact, formula, "rz" if bits_of(element) < 32 else "rn")
    op.require(op.name not in _ONLY_APPROXIMATE)
    mode = op.which(*DIRECTIONS, default="rn")
    # A directed rounding is there for its bits, so it stays when the others are turned off.
    return _semantics(op, _rounded_once(op.name, element, mode), exact if mode == "rn" else None, formula)


@table.computes("min", "max")
def _extremum(op: Opcode) -> Semantics | None:
    if not is_float(op.type):
        return None
    keeps_nan, of_sizes, multiplies_signs = op.has("NaN"), op.has("abs"), op.has("xorsign")

    def choose(*args: Lanes) -> Lanes:
        chosen = reduce(partial(extremum, op.name == "max", keeps_nan), map(abs, args) if of_sizes else args)
        return (
            chosen.call("copysign", (args[0].bitcast() ^ args[1].bitcast()).bitcast()) if multiplies_signs else chosen
        )

    return _semantics(op, choose, choose, f"{op.name}imum" if keeps_nan else f"f{op.name}")


_OF_SIGNS: dict[str, tuple[Function, str]] = {
    "neg": (operator.neg, "neg"),
    "abs": (abs, "fabs"),
    "copysign": (lambda sign, size: size.call("copysign", sign), "copysign of the second"),
}


@table.computes(*_OF_SIGNS)
def _sign(op: Opcode) -> Semantics | None:
    function, formula = _OF_SIGNS[op.name]
    return _semantics(op, function, function, formula) if is_float(op.type) else None


@table.computes("testp")
def _test(op: Opcode) -> Semantics:
    least = 2.0**-126 if op.type == "f32" else 2.0**-1022
    tests: dict[str, Function] = {
        "finite": lambda a: abs(a) < math.inf,
        "infinite": lambda a: abs(a) == math.inf,
        "number": lambda a: ~a.is_nan(),
        "notanumber": Lanes.is_nan,
        "normal": lambda a: (a == 0) | (abs(a) >= least) & (abs(a) < math.inf),
        "subnormal": lambda a: (a != 0) & (abs(a) < least),
    }
    op.require(name := op.which(*tests))
    return Semantics(tests[name], ("pred",), (op.type,), exact=tests[name])
