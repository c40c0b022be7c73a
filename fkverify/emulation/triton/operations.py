"""The operations that touch neither memory nor control flow.

A value is an array with one axis for the programs of a batch, then the tensor's own. An axis along which nothing
varies may have length 1.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic import special_functions
from fkverify.emulation.arithmetic.formats import (
    Array,
    Function,
    bitcast,
    expand,
    extremum,
    fma,
    held,
    is_float,
    multiply_high,
    round_to,
    stored,
    stored_unsigned,
    to_integer,
    unsigned,
)
from fkverify.emulation.ir.ttir import Operation, Type
from fkverify.emulation.triton import dots, elementwise, functions
from fkverify.emulation.triton.lowering import USUAL, Lowering
from fkverify.emulation.triton.passes import BY_CONSTANT
from fkverify.errors import EmulationUnsupported
from fkverify.records.architectures import HOPPER_MODEL, HardwareModel


def axis_of(op: Operation) -> int:
    """The operation's axis in a value, whose first is the programs'."""
    return int(op.attribute("axis")) + 1


def _uniform_shape(kind: Type) -> tuple[int, ...]:
    """The shape of a value that is the same for every program and element."""
    return (1,) * (len(kind.shape) + 1)


def _zeros(kind: Type) -> Array:
    return np.zeros(_uniform_shape(kind), held(kind.element))


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


# These move values and compute nothing, so they take any dtype.
MOVES = frozenset(
    {"arith.select", "tt.splat", "tt.unsplat", "tt.broadcast", "tt.expand_dims", "tt.reshape", "tt.trans"}
    | {"tt.join", "tt.split", "tt.cat", "tt.gather"}
)

# The operations that round nothing, and need nothing but their operands.
_EXACT: dict[str, Function] = {
    # One bit wraps as an exclusive or, where NumPy would saturate or refuse.
    "arith.addi": lambda a, b: a ^ b if a.dtype == np.bool_ else a + b,
    "arith.subi": lambda a, b: a ^ b if a.dtype == np.bool_ else a - b,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,  # toward zero
    "arith.ceildivsi": lambda a, b: -(-a // b),
    "arith.remsi": np.fmod,
    "arith.divui": _as_unsigned(np.floor_divide),
    "arith.remui": _as_unsigned(np.remainder),
    "arith.andi": np.bitwise_and,
    "arith.ori": np.bitwise_or,
    "arith.xori": np.bitwise_xor,
    "arith.shli": np.left_shift,
    "arith.shrsi": np.right_shift,
    "arith.shrui": _as_unsigned(np.right_shift),
    "arith.maxsi": np.maximum,
    "arith.minsi": np.minimum,
    "arith.maxui": _as_unsigned(np.maximum),
    "arith.minui": _as_unsigned(np.minimum),
    "tt.mulhiui": _as_unsigned(multiply_high),
    "math.absi": np.abs,
    "tt.ptr_to_int": lambda x: x,
    "tt.broadcast": lambda x: x,  # an axis of length 1 stands for any length
    "tt.unsplat": lambda x: x.reshape(len(x)),
}

# The result of each is then rounded to the operation's type.
_FLOAT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.negf": np.negative,
    "arith.maxnumf": partial(extremum, True, False),
    "arith.minnumf": partial(extremum, False, False),
    "arith.maximumf": partial(extremum, True, True),
    "arith.minimumf": partial(extremum, False, True),
    "arith.extf": lambda x: x,
    "arith.truncf": lambda x: x,
    "tt.precise_divf": np.divide,
    "math.absf": np.abs,
}


def _constant(op: Operation) -> Function:
    kind = op.types[-1] if op.types else Type("i1")  # `true` and `false` are written with no type
    text = op.keyword.removeprefix("dense<").removesuffix(">")
    if not re.fullmatch(r"[\w.+-]+", text):
        raise EmulationUnsupported(f"emulation lacks the constant{op.text}")
    if text.startswith("0x"):  # a float's bits, as for an infinity
        value = np.array([int(text, 16)], stored_unsigned(kind.element)).view(stored(kind.element))
    elif is_float(kind.element):
        value = round_to(np.array([float(text)]), kind.element)
    else:
        value = np.array([text == "true" if kind.element == "i1" else int(text)])
    value = value.astype(held(kind.element)).reshape(_uniform_shape(kind))
    return lambda: value


def _compare(op: Operation) -> Function:
    """A predicate is a letter and a relation, such as "slt".

    For integers the letter says signed or unsigned. For floats it says whether a NaN makes the result false
    (o, ordered) or true (u, unordered).
    """
    predicate = op.keyword
    if predicate in ("ord", "uno"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (predicate == "uno")
    compare = getattr(operator, predicate[-2:])
    if op.name == "arith.cmpi":
        return (lambda a, b: compare(unsigned(a), unsigned(b))) if predicate[0] == "u" else compare
    if predicate == "one":  # `!=` would be true of a NaN
        return lambda a, b: (a < b) | (a > b)
    return compare if predicate[0] == "o" else lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)


def _select(condition: Array, a: Array, b: Array) -> Array:
    """The condition may be one scalar for a whole tensor."""
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _to_integer(op: Operation, hardware: HardwareModel) -> Function:
    """A conversion from floats to integers.

    No instruction saturates to fewer than 16 bits, or on AMD 32. A narrower result is cut from that, and wraps.
    """
    result = op.types[-1].element
    size = max(stored(result).itemsize, 4 if hardware.is_amd else 2)
    converted = np.dtype(f"{'i' if op.name == 'arith.fptosi' else 'u'}{size}")
    if hardware.is_amd:
        return lambda x: to_integer(np.where(np.isnan(x), 0, x), converted).astype(held(result))
    return lambda x: to_integer(x, converted).astype(held(result), copy=False)


def _clamp(op: Operation, hardware: HardwareModel) -> Function:
    """`tl.clamp`.

    From sm_90 on, a symmetric one is one instruction on the size. It keeps the sign, and a GPU's NaN is positive.
    """
    keeps_nan, has_symmetric = op.attribute("propagateNan") == "all", hardware.name.startswith(("sm_9", "sm_1"))

    def clamp(x: Array, low: Array, high: Array) -> Array:
        if has_symmetric and not keeps_nan and (low == -high).all():
            return np.fmax(np.fmin(x, high), low)
        return extremum(False, keeps_nan, extremum(True, keeps_nan, x, low), high)

    return clamp


def _converted(op: Operation, hardware: HardwareModel, lowering: Lowering) -> Function:
    """A conversion to or from fp8, or toward zero.

    Where that is not one instruction, Triton has routines of its own.
    """
    result, mode = op.types[-1].element, "rz" if op.attribute("rounding", "rtne") == "rtz" else "rn"
    is_routine = (
        mode == "rz" or (op.types[0].element, result) == ("f8E5M2", "bf16") or not hardware.tensor_core.fp8_formats
    )
    if is_routine and not hardware.is_amd:
        return elementwise.compiled(op, hardware.name, lowering.fuses)
    return lambda x: round_to(x, result, mode)


def _concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(np.broadcast_arrays(*parts), axis)


def _histogram(op: Operation, x: Array, mask: Array | None = None) -> Array:
    hits = expand(x, op.types[0])[..., None] == np.arange(op.types[-1].shape[0])
    return (hits if mask is None else hits & mask[..., None]).sum(1, dtype=np.int32)


def build(op: Operation, hardware: HardwareModel = HOPPER_MODEL, lowering: Lowering = USUAL) -> Callable[..., Any]:
    """The function that computes `op` from its operands' values."""
    if op.name == "arith.constant":
        return _constant(op)
    if op.name in _EXACT:
        return _EXACT[op.name]
    if not op.types:
        raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
    source, result = op.types[0], op.types[-1]
    if op.name in functions.OPERATIONS:
        return functions.build(op, hardware, lowering.fuses)
    if op.name in _FLOAT:
        function = _FLOAT[op.name]
        if source.element == result.element == "f32":  # NumPy has rounded it
            return function
        return lambda *args: round_to(function(*args), result.element)
    match op.name:
        case "arith.cmpi" | "arith.cmpf":
            return _compare(op)
        case "arith.select":
            return _select
        case "math.fma":
            return lambda a, b, c: fma(a, b, c, result.element)
        case "fused.sub":  # this and the next two come from `passes`
            return lambda a, b, c: fma(a, b, -c, result.element)
        case "fused.negated":
            return lambda a, b, c: fma(-a, b, c, result.element)
        case "fused.quotient":
            signs = [np.float32(sign) for sign in op.attribute("signs").split()]
            divide = partial(special_functions.divide, by_constant=BY_CONSTANT in op.attributes)
            return lambda a, b, c: divide(a * signs[0], b, addend=c * signs[1])
        case "tt.clampf":
            return _clamp(op, hardware)
        case "tt.fp_to_fp":
            return _converted(op, hardware, lowering)
        case "arith.fptosi" | "arith.fptoui":
            return _to_integer(op, hardware)
        case "arith.sitofp":
            return lambda x: round_to(x, result.element)
        case "arith.uitofp":
            return lambda x: round_to(unsigned(x), result.element)
        case "arith.extsi":  # a signed bit that is set is -1
            return lambda x: -x.astype(held(result.element)) if x.dtype == np.bool_ else x.astype(held(result.element))
        case "arith.extui":
            return lambda x: unsigned(x).astype(held(result.element))
        case "arith.trunci":
            return lambda x: (x & 1 if result.element == "i1" else x).astype(held(result.element))
        case "tt.bitcast" | "arith.bitcast":
            return lambda x: bitcast(x, source.element, result.element)
        case "tt.addptr":
            size = stored(str(source.pointee)).itemsize
            return lambda pointer, offset: pointer + offset.astype(np.int64) * size
        case "tt.make_range":
            return lambda: np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)[None]
        case "ub.poison":
            return lambda: _zeros(result)
        case "tt.splat":
            return lambda x: x.reshape(-1, *[1] * len(result.shape))
        case "tt.expand_dims":
            return partial(np.expand_dims, axis=axis_of(op))
        case "tt.reshape":
            return lambda x: expand(x, source).reshape(len(x), *result.shape)
        case "tt.trans":
            return lambda x: x.transpose(0, *(int(axis) + 1 for axis in op.attribute("order").split(",")))
        case "tt.join":
            return lambda a, b: _concatenate(a[..., None], b[..., None], axis=-1)
        case "tt.cat":
            return lambda a, b: _concatenate(expand(a, source), expand(b, source), axis=1)
        case "tt.split":
            return lambda x: [x[..., 0], x[..., -1]]  # the last axis has length 2, or 1 if they are equal
        case "tt.gather":
            return lambda x, indices: np.take_along_axis(expand(x, source), expand(indices, result), axis_of(op))
        case "tt.histogram":
            return partial(_histogram, op)
        case "tt.dot":
            return dots.dot(op, hardware, lowering)
        case "tt.dot_scaled":
            return dots.dot_scaled(op, hardware, lowering)
        case "tt.elementwise_inline_asm":
            return elementwise.inline(op, hardware.name)
    raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
