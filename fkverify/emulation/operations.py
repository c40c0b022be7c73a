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
from fkverify.emulation.formats import Array, bitcast, fma, held, round_to, stored, to_integer, unsigned
from fkverify.emulation.functions import Function
from fkverify.errors import EmulationUnsupported
from fkverify.ir.ttir import Operation, Type


def expand(x: Array, kind: Type) -> Array:
    """Gives every axis of the tensor its full length."""
    return x if x.shape[1:] == kind.shape else np.broadcast_to(x, (len(x), *kind.shape))


def _as_unsigned(function: Function) -> Function:
    return lambda a, b: function(unsigned(a), unsigned(b)).view(a.dtype)


def _multiply_high(a: Array, b: Array) -> Array:
    return ((a.astype(object) * b.astype(object)) >> (8 * a.itemsize)).astype(a.dtype)


_INTEGER: dict[str, Function] = {
    "arith.addi": lambda a, b: a ^ b if a.dtype == np.bool_ else a + b,
    "arith.subi": lambda a, b: a ^ b if a.dtype == np.bool_ else a - b,
    "arith.muli": np.multiply,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b,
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
    "tt.broadcast": lambda x: x,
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
    kind = op.types[-1] if op.types else Type("i1")
    text = op.keyword.removeprefix("dense<").removesuffix(">")
    if not re.fullmatch(r"[\w.+-]+", text):
        raise EmulationUnsupported(f"emulation lacks the constant{op.text}")
    if text.startswith("0x"):
        value = np.array([int(text, 16)], f"u{stored(kind.element).itemsize}").view(stored(kind.element))
    elif kind.element[0] == "i":
        value = np.array([text == "true" if kind.element == "i1" else int(text)])
    else:
        value = round_to(np.array([float(text)]), kind.element)
    value = value.astype(held(kind.element)).reshape((1,) * (len(kind.shape) + 1))
    return lambda: value


def _compare(op: Operation) -> Function:
    predicate = op.keyword
    if predicate in ("ord", "uno"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (predicate == "uno")
    compare = getattr(operator, predicate[-2:])
    if op.name == "arith.cmpi":
        return (lambda a, b: compare(unsigned(a), unsigned(b))) if predicate[0] == "u" else compare
    if predicate == "one":
        return lambda a, b: (a < b) | (a > b)
    return compare if predicate[0] == "o" else lambda a, b: compare(a, b) | np.isnan(a) | np.isnan(b)


def _select(condition: Array, a: Array, b: Array) -> Array:
    return np.where(condition.reshape(condition.shape + (1,) * (a.ndim - condition.ndim)), a, b)


def _inline_asm(op: Operation) -> Callable[..., list[Array]]:
    kinds = op.types[len(op.operands) :]
    if re.fullmatch(r"\s*(griddepcontrol|prefetch)\.[^;]*;\s*(//.*)?", op.string):  # hints, with a dummy result
        return lambda *args: [np.zeros((1,) * (len(kind.shape) + 1), held(kind.element)) for kind in kinds]
    if op.attribute("packed_element") != "1" or any(stored(kind.element).itemsize != 4 for kind in op.types):
        raise EmulationUnsupported(f"emulation runs inline PTX on single 32-bit values only: `{op.string.strip()}`")
    source = op.string
    return lambda *args: [
        value.view(held(kind.element))
        for value, kind in zip(inline_asm.run(source, len(kinds), list(args)), kinds, strict=True)
    ]


def _concatenate(*parts: Array, axis: int) -> Array:
    return np.concatenate(np.broadcast_arrays(*parts), axis)


def _histogram(op: Operation, x: Array, mask: Array | None = None) -> Array:
    hits = expand(x, op.types[0])[..., None] == np.arange(op.types[-1].shape[0])
    return (hits if mask is None else hits & mask[..., None]).sum(1, dtype=np.int32)


def build(op: Operation) -> Callable[..., Any]:
    """The function that computes `op` from its operands' values."""
    if op.name == "arith.constant":
        return _constant(op)
    if op.name in _INTEGER:
        return _INTEGER[op.name]
    if not op.types:
        raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
    source, result = op.types[0], op.types[-1]
    if op.name in _FLOAT:
        function = _FLOAT[op.name]
        if source.element == result.element == "f32":
            return function
        return lambda *args: round_to(function(*args), result.element)
    match op.name:
        case "arith.cmpi" | "arith.cmpf":
            return _compare(op)
        case "arith.select":
            return _select
        case "math.fma":
            return lambda a, b, c: fma(a, b, c, result.element)
        case "fused.sub":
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
            return lambda x: to_integer(x, np.dtype(f"u{stored(result.element).itemsize}")).view(held(result.element))
        case "arith.extsi":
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
            return lambda: np.zeros((1,) * (len(result.shape) + 1), held(result.element))
        case "tt.splat":
            return lambda x: x.reshape(-1, *[1] * len(result.shape))
        case "tt.expand_dims":
            return partial(np.expand_dims, axis=int(op.attribute("axis")) + 1)
        case "tt.reshape":
            return lambda x: expand(x, source).reshape(len(x), *result.shape)
        case "tt.trans":
            return lambda x: x.transpose(0, *(int(axis) + 1 for axis in op.attribute("order").split(",")))
        case "tt.join":
            return lambda a, b: _concatenate(a[..., None], b[..., None], axis=-1)
        case "tt.cat":
            return lambda a, b: _concatenate(expand(a, source), expand(b, source), axis=1)
        case "tt.split":
            return lambda x: [x[..., 0], x[..., -1]]
        case "tt.gather":
            return lambda x, at: np.take_along_axis(
                expand(x, source), expand(at, result), int(op.attribute("axis")) + 1
            )
        case "tt.histogram":
            return partial(_histogram, op)
        case "tt.dot":
            formats = source.element, result.element, op.attribute("inputPrecision", "ieee")
            return lambda a, b, c: tensor_core.dot(expand(a, source), expand(b, op.types[1]), c, *formats)
        case "tt.extern_elementwise":
            external = functions.libdevice(op.attribute("symbol"))
            return lambda *args: external(*args).astype(held(result.element), copy=False)
        case "tt.elementwise_inline_asm":
            return _inline_asm(op)
    raise EmulationUnsupported(f"emulation lacks the operation {op.name}")
