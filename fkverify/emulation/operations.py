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

from fkverify.emulation import functions, inline_asm, tensor_core
from fkverify.emulation.formats import (
    Array,
    bitcast,
    fma,
    format_of,
    held,
    is_float,
    round_to,
    stored,
    stored_unsigned,
    to_integer,
    unsigned,
)
from fkverify.emulation.functions import Function
from fkverify.errors import EmulationUnsupported
from fkverify.ir.ttir import Operation, Type
from fkverify.records.architectures import HOPPER_MODEL, HardwareModel


def expand(x: Array, kind: Type) -> Array:
    """Gives every axis of the tensor its full length."""
    return x if x.shape[1:] == kind.shape else np.broadcast_to(x, (len(x), *kind.shape))


def axis_of(op: Operation) -> int:
    """The operation's axis in a value, whose first is the programs'."""
    return int(op.attribute("axis")) + 1


def _uniform_shape(kind: Type) -> tuple[int, ...]:
    """Of a value that is the same for every program and element."""
    return (1,) * (len(kind.shape) + 1)


def _zeros(kind: Type) -> Array:
    return np.zeros(_uniform_shape(kind), held(kind.element))


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _multiply_high(a: Array, b: Array) -> Array:
    """The upper half of the product, by way of Python's integers, which do not wrap."""
    return ((a.astype(object) * b.astype(object)) >> (8 * a.itemsize)).astype(a.dtype)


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
    "tt.mulhiui": _as_unsigned(_multiply_high),
    "math.absi": np.abs,
    "tt.int_to_ptr": lambda x: x,
    "tt.ptr_to_int": lambda x: x,
    "tt.broadcast": lambda x: x,  # an axis of length 1 stands for any length
    "tt.unsplat": lambda x: x.reshape(len(x)),
}

# The result of each is then rounded to the operation's type.
_FLOAT: dict[str, Function] = {
    "arith.addf": np.add,
    "arith.subf": np.subtract,
    "arith.mulf": np.multiply,
    "arith.divf": functions.divide,
    "arith.remf": np.fmod,
    "arith.negf": np.negative,
    "arith.maxnumf": np.fmax,
    "arith.minnumf": np.fmin,
    "arith.maximumf": np.maximum,
    "arith.minimumf": np.minimum,
    "arith.extf": lambda x: x,
    "arith.truncf": lambda x: x,
    "arith.sitofp": lambda x: x.astype(np.float64),
    "arith.uitofp": lambda x: unsigned(x).astype(np.float64),
    "tt.precise_divf": np.divide,
    "tt.precise_sqrt": np.sqrt,
    "math.absf": np.abs,
    "math.floor": np.floor,
    "math.ceil": np.ceil,
    "math.exp": functions.exp,
    **{f"math.{name}": partial(functions.flushed, name) for name in ("exp2", "sqrt", "rsqrt")},
    **{f"math.{name}": partial(functions.rounded, name) for name in ("log", "log2", "sin", "cos", "erf", "tanh")},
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


def _inline_asm(op: Operation) -> Callable[..., list[Array]]:
    source, result_types = op.string, op.types[len(op.operands) :]
    if re.fullmatch(r"\s*(griddepcontrol|prefetch)\.[^;]*;\s*(//.*)?", source):  # hints, with a dummy result
        return lambda *args: [_zeros(kind) for kind in result_types]
    if op.attribute("packed_element") != "1" or any(format_of(kind.element).bits != 32 for kind in op.types):
        raise EmulationUnsupported(f"emulation runs inline PTX on single 32-bit values only: `{source.strip()}`")

    def run(*args: Array) -> list[Array]:
        registers = inline_asm.run(source, outputs=len(result_types), inputs=list(args))
        return [bits.view(held(kind.element)) for bits, kind in zip(registers, result_types, strict=True)]

    return run


def _dot(op: Operation, hardware: HardwareModel) -> Function:
    a_type, b_type, result_type = op.types[0], op.types[1], op.types[-1]
    precision = op.attribute("inputPrecision", "ieee")
    return lambda a, b, accumulator: tensor_core.dot(
        expand(a, a_type),
        expand(b, b_type),
        accumulator,
        element=a_type.element,
        result=result_type.element,
        precision=precision,
        core=hardware.tensor_core,
    )


def _concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(np.broadcast_arrays(*parts), axis)


def _histogram(op: Operation, x: Array, mask: Array | None = None) -> Array:
    hits = expand(x, op.types[0])[..., None] == np.arange(op.types[-1].shape[0])
    return (hits if mask is None else hits & mask[..., None]).sum(1, dtype=np.int32)


def build(op: Operation, hardware: HardwareModel = HOPPER_MODEL) -> Callable[..., Any]:
    """The function that computes `op` from its operands' values."""
    if op.name == "arith.constant":
        return _constant(op)
    if op.name in _EXACT:
        return _EXACT[op.name]
    if not op.types:
        raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
    source, result = op.types[0], op.types[-1]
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
        case "fused.sub":  # this and the next come from `passes`
            return lambda a, b, c: fma(a, b, -c, result.element)
        case "fused.negated":
            return lambda a, b, c: fma(-a, b, c, result.element)
        case "tt.clampf":
            low, high = (np.maximum, np.minimum) if op.attribute("propagateNan") == "all" else (np.fmax, np.fmin)
            return lambda x, least, most: high(low(x, least), most)
        case "tt.fp_to_fp":
            toward_zero = op.attribute("rounding", "rtne") == "rtz"
            return lambda x: round_to(x, result.element, toward_zero=toward_zero)
        case "arith.fptosi":
            return lambda x: to_integer(x, stored(result.element))
        case "arith.fptoui":
            return lambda x: to_integer(x, stored_unsigned(result.element)).view(held(result.element))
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
            return _dot(op, hardware)
        case "tt.extern_elementwise":
            external = functions.libdevice(op.attribute("symbol"))
            return lambda *args: external(*args).astype(held(result.element), copy=False)
        case "tt.elementwise_inline_asm":
            return _inline_asm(op)
    raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
