"""Reads a kernel's operations on floats out of Triton's IR: what each computes, and where it was written."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import triton

from fkverify.emulation.arithmetic.formats import Array, Function, format_of
from fkverify.emulation.core.formulas import FUNCTIONS, Formula, formula
from fkverify.emulation.core.sites import Site, SourceLine
from fkverify.emulation.ir.ttir import Module, Operation

_TRITON = f"{Path(triton.__file__).parent}/"
_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
_INLINE_ASSEMBLY = "tt.elementwise_inline_asm"
_OF_THE_IR = {
    **{f"arith.{name}f": name for name in ("add", "sub", "mul", "div", "neg", "maximum", "minimum")},
    **{f"math.{name}": name for name in FUNCTIONS},
    **dict.fromkeys(_CASTS, "cast"),
    **dict.fromkeys(("tt.atomic_rmw", "tt.atomic_cas"), "add"),  # the only atomic operation that rounds
    "tt.dot": "dot",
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
_CHOICES_OF_PTX: dict[str, Function] = {
    "setp.gt.f32": np.greater,
    "setp.ge.f32": np.greater_equal,
    "setp.lt.f32": np.less,
    "setp.le.f32": np.less_equal,
    "setp.eq.f32": np.equal,
    "selp.f32": lambda if_true, if_false, predicate: np.asarray(np.where(predicate, if_true, if_false)),
}
_ROUNDED_TO_TF32 = re.compile(r"cvt\.rna?(\.satfinite)?\.tf32\.f32")

# These have an integer for a result, which is that of the unrounded value.
PREDICATES: dict[str, Function] = {
    **dict.fromkeys(("isnanf", "isnand"), np.isnan),
    **dict.fromkeys(("isinff", "isinfd"), np.isinf),
    **dict.fromkeys(("finitef", "isfinited"), np.isfinite),
    **dict.fromkeys(("signbitf", "signbitd"), np.signbit),
}


def symbol_of(op: Operation) -> str:
    """The name of a libdevice function, without its vendor's marks."""
    symbol = re.sub(r"^__(nv|ocml|triton_hip)_", "", op.attribute("symbol", ""))
    return re.sub(r"_f(16|32|64)$", "", symbol)


def _libdevice(symbol: str) -> Formula | None:
    name = re.sub(r"^fast_|_r[nzdu]$", "", symbol)
    for stem in (name, name.removesuffix("f")):  # "erf" is in fp64, and "erff" in fp32
        if (stem := _OF_LIBDEVICE.get(stem, stem)) in FUNCTIONS:
            return formula(stem, is_approximate=symbol.startswith("fast_"))
    return None


def _ptx_function(opcode: str) -> Function | None:
    stem, *options = opcode.split(".")
    if _ROUNDED_TO_TF32.fullmatch(opcode) or opcode == "mov.b32":
        return FUNCTIONS["cast"]
    if choice := _CHOICES_OF_PTX.get(opcode.replace(".ftz", "")):
        return choice
    if stem not in _OF_PTX or options[-1:] not in (["f32"], ["f16"], ["bf16"]) or "sat" in options:
        return None
    return FUNCTIONS[{"max": "maximum", "min": "minimum"}[stem] if "NaN" in options else _OF_PTX[stem]]


def _ptx_literal(text: str) -> Array | None:
    if re.fullmatch(r"0[fFx][0-9a-fA-F]{8}", text):  # the bits of an fp32 value
        return np.array([int(text[2:], 16)], np.uint32).view(np.float32).astype(np.float64)
    return np.array([float(text)]) if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text) else None


def _ptx(op: Operation) -> Formula | None:
    """The formula of inline PTX that is arithmetic on single floats, with one result. It may have guards."""
    are_floats = all(kind.element.startswith(("f", "bf")) for kind in op.types)
    if op.attribute("packed_element") != "1" or len(op.results) != 1 or not are_floats:
        return None
    inputs = [f"${number + 1}" for number in range(len(op.operands))]
    known, literals, program = set(inputs), dict[str, Array](), []
    for statement in re.sub(r"//.*", "", op.string).split(";"):
        words = statement.strip("{} \t\n").replace(",", " ").split()
        if not words or words[0] == ".reg":
            continue
        guard = words.pop(0)[1:] if words[0].startswith("@") else ""
        if (function := _ptx_function(words[0])) is None or (guard and guard.lstrip("!") not in known):
            return None
        destination, *sources = words[1:]
        for source in set(sources) - known:
            if (literal := _ptx_literal(source)) is None:
                return None
            literals[source] = literal
        known.add(destination)
        program.append((guard, function, destination, sources))

    def run(*args: Array) -> Array:
        registers = literals | dict(zip(inputs, args, strict=True))
        for guard, function, destination, sources in program:
            result = function(*(registers[source] for source in sources))
            if guard:
                is_skipped = registers[guard.lstrip("!")] == guard.startswith("!")
                result = np.where(is_skipped, registers.get(destination, np.nan), result)
            registers[destination] = result
        return registers["$0"]

    return Formula("ptx", run, is_approximate=".approx" in op.string or ".full" in op.string)


def _formula_of(op: Operation) -> Formula | None:
    """An operation's formula, or None if it computes nothing that is known here."""
    match op.name:
        case "tt.extern_elementwise":
            return _libdevice(symbol_of(op))
        case "tt.elementwise_inline_asm":
            return _ptx(op)
        case "tt.clampf":
            name = "clamp with NaN" if op.attribute("propagateNan") == "all" else "clamp"
        case _:
            name = _OF_THE_IR.get(op.name, "")
    return formula(name, op.name in _APPROXIMATE_IN_THE_IR) if name else None


def _instruction(op: Operation) -> str:
    if op.name != _INLINE_ASSEMBLY:
        return symbol_of(op)
    opcodes = [word for word in op.string.split() if word.endswith(("f32", "f16")) and not word.startswith(".")]
    return " ".join(dict.fromkeys(opcodes))


def _precision(op: Operation) -> str:
    if op.name == _INLINE_ASSEMBLY and "tf32" in op.string:
        return "tf32"
    return op.attribute("inputPrecision", "ieee")


def _carried(module: Module) -> Iterator[Operation]:
    """The operations whose results go round a loop, if need be by way of casts."""
    loops = (op for op in module.operations() if op.name in ("scf.for", "scf.while"))
    for body in (block.operations for loop in loops for block in loop.regions[-1].values()):
        names = set(body[-1].operands) if body and body[-1].name == "scf.yield" else set()
        for op in reversed(body):
            if not names.isdisjoint(op.results):
                yield op
                names.update(op.operands if op.name in _CASTS else ())


def authors_lines(module: Module, *operations: Operation) -> tuple[SourceLine, ...]:
    """Where they were written. What Triton's own library does is charged to the line that calls it."""
    lines = (SourceLine(*line) for op in operations for line in module.source_lines(op))
    return tuple(dict.fromkeys(line for line in lines if not line.file.startswith(_TRITON)))


class SiteReader:
    """Makes the sites of one module's operations."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self._carried = {id(op) for op in _carried(module)}
        self._reductions = {  # by the id of each operation that combines for one
            id(inner): op
            for op in module.collectives()
            for block in op.regions[0].values()
            for inner in block.operations
        }

    def site(self, op: Operation) -> Site:
        reduction = self._reductions.get(id(op))
        callers = [reduction] if reduction else []  # a combining function has no caller in the IR
        return Site(
            kernel=self._module.kernel,
            lines=authors_lines(self._module, op, *callers),
            format=format_of(op.types[-1].element),
            operand_format=format_of(op.types[0].element),
            formula=_formula_of(op),
            instruction=_instruction(op),
            precision=_precision(op),
            is_carried=id(op) in self._carried,
            is_atomic=op.name.startswith("tt.atomic"),
            is_in_reduction=reduction is not None,
        )
