"""What each operation on floats means when nothing is rounded: a function of float64 arrays."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, expand, unsigned
from fkverify.emulation.ir.ttir import Operation
from fkverify.emulation.triton.functions import MATHEMATICAL

Function = Callable[..., Array]


class Formula(NamedTuple):
    name: str  # one of `FUNCTIONS`, "dot" or "ptx"
    function: Function
    is_approximate: bool = False  # whether a GPU's instruction for it is worse than correctly rounded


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
    "cast": lambda x: x,
    "from signed": lambda x: x.astype(np.float64),
    "from unsigned": lambda x: unsigned(x).astype(np.float64),
    "clamp": lambda x, least, most: np.fmin(np.fmax(x, least), most),
    "clamp with NaN": lambda x, least, most: np.minimum(np.maximum(x, least), most),
}

_OF_THE_IR = {
    **{f"arith.{name}f": name for name in ("add", "sub", "mul", "div", "neg", "maximum", "minimum")},
    **{f"math.{name}": name for name in FUNCTIONS},
    **dict.fromkeys(("arith.extf", "arith.truncf", "tt.fp_to_fp"), "cast"),
    "arith.remf": "fmod",
    "arith.maxnumf": "fmax",
    "arith.minnumf": "fmin",
    "arith.sitofp": "from signed",
    "arith.uitofp": "from unsigned",
    "tt.precise_divf": "div",
    "tt.approx_divf": "div",
    "tt.precise_sqrt": "sqrt",
    "math.absf": "fabs",
    "fused.sub": "fms",
    "fused.negated": "fnma",
}
_APPROXIMATE_IN_THE_IR = ("arith.divf", "tt.approx_divf", "math.exp", "math.exp2", "math.sqrt", "math.rsqrt")
_OF_LIBDEVICE = {"fdivide": "div", "fdiv": "div", "fadd": "add", "fsub": "sub", "fmul": "mul"} | {
    f"f{name}": name for name in ("rcp", "sqrt", "rsqrt")
}
_OF_PTX = {
    name: name for name in ("add", "sub", "mul", "div", "fma", "neg", "rcp", "sqrt", "rsqrt", "tanh", "sin", "cos")
}
_OF_PTX |= {"ex2": "exp2", "lg2": "log2", "abs": "fabs", "max": "fmax", "min": "fmin", "mov": "cast"}
_ROUNDED_TO_TF32 = re.compile(r"cvt\.rna?(\.satfinite)?\.tf32\.f32")

# These have an integer for a result, which is that of the unrounded value.
PREDICATES: dict[str, Function] = {
    **dict.fromkeys(("isnanf", "isnand"), np.isnan),
    **dict.fromkeys(("isinff", "isinfd"), np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbitf", "signbitd"), np.signbit),
}


def symbol_of(op: Operation) -> str:
    """Of a libdevice function, without its vendor's marks."""
    symbol = re.sub(r"^__(nv|ocml|triton_hip)_", "", op.attribute("symbol", ""))
    return re.sub(r"_f(16|32|64)$", "", symbol)


def _libdevice(symbol: str) -> Formula | None:
    name = re.sub(r"^fast_|_r[nzdu]$", "", symbol)
    for stem in (name, name.removesuffix("f")):  # "erf" is in fp64, and "erff" in fp32
        if (stem := _OF_LIBDEVICE.get(stem, stem)) in FUNCTIONS:
            return Formula(stem, FUNCTIONS[stem], is_approximate=symbol.startswith("fast_"))
    return None


def _ptx_function(opcode: str) -> Function | None:
    stem, *options = opcode.split(".")
    if _ROUNDED_TO_TF32.fullmatch(opcode) or opcode == "mov.b32":
        return FUNCTIONS["cast"]
    if stem not in _OF_PTX or options[-1:] not in (["f32"], ["f16"], ["bf16"]) or "sat" in options:
        return None
    return FUNCTIONS[{"max": "maximum", "min": "minimum"}[stem] if "NaN" in options else _OF_PTX[stem]]


def _ptx_literal(text: str) -> Array | None:
    if re.fullmatch(r"0[fFx][0-9a-fA-F]{8}", text):  # the bits of an fp32 value
        return np.array([int(text[2:], 16)], np.uint32).view(np.float32).astype(np.float64)
    return np.array([float(text)]) if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text) else None


def _ptx(op: Operation) -> Formula | None:
    """Of straight-line arithmetic on single floats, with one result."""
    are_floats = all(kind.element.startswith(("f", "bf")) for kind in op.types)
    if op.attribute("packed_element") != "1" or len(op.results) != 1 or not are_floats:
        return None
    inputs = [f"${number + 1}" for number in range(len(op.operands))]
    known, literals, program = set(inputs), dict[str, Array](), []
    for statement in re.sub(r"//.*", "", op.string).split(";"):
        words = statement.strip("{} \t\n").replace(",", " ").split()
        if not words or words[0] == ".reg":
            continue
        if (function := _ptx_function(words[0])) is None:
            return None
        destination, *sources = words[1:]
        for source in set(sources) - known:
            if (literal := _ptx_literal(source)) is None:
                return None
            literals[source] = literal
        known.add(destination)
        program.append((function, destination, sources))

    def run(*args: Array) -> Array:
        registers = literals | dict(zip(inputs, args, strict=True))
        for function, destination, sources in program:
            registers[destination] = function(*(registers[source] for source in sources))
        return registers["$0"]

    return Formula("ptx", run, is_approximate=".approx" in op.string or ".full" in op.string)


def _dot(op: Operation, a: Array, b: Array, accumulator: Array) -> Any:
    return np.ascontiguousarray(expand(a, op.types[0])) @ np.ascontiguousarray(expand(b, op.types[1])) + accumulator


def of(op: Operation) -> Formula | None:
    """For an operation whose result is a float. None if it computes nothing, or nothing that is known here."""
    match op.name:
        case "tt.dot":
            return Formula("dot", partial(_dot, op))
        case "tt.extern_elementwise":
            return _libdevice(symbol_of(op))
        case "tt.elementwise_inline_asm":
            return _ptx(op)
        case "tt.clampf":
            name = "clamp with NaN" if op.attribute("propagateNan") == "all" else "clamp"
        case _:
            name = _OF_THE_IR.get(op.name, "")
    return Formula(name, FUNCTIONS[name], op.name in _APPROXIMATE_IN_THE_IR) if name else None
