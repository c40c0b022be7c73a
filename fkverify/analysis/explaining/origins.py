"""Where in the source an operation was written, and what kind of loss its rounding is."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import triton

from fkverify.emulation.arithmetic.formats import format_of
from fkverify.emulation.ir.ttir import Module, Operation
from fkverify.emulation.triton.wide_machine import Site
from fkverify.emulation.unrounded.formulas import symbol_of
from fkverify.records.dtypes import FORMATS, Format

NARROWING_CAST, NARROW_ACCUMULATOR, NARROW_ARITHMETIC = "narrowing cast", "narrow accumulator", "narrow arithmetic"
TF32, TENSOR_CORE, APPROXIMATE = "TF32", "tensor core's sum", "approximate instruction"
ROUNDING, CANCELLATION, UNDERFLOW = "rounding", "cancellation", "underflow"
# There is no cheap way to round these better. If one is magnified, the subtraction that does so is the line to change.
AT_FULL_PRECISION = (ROUNDING, APPROXIMATE, TENSOR_CORE)

SUMS = ("add", "sub", "fma", "fms", "fnma")
_TRITON = f"{Path(triton.__file__).parent}/"
_VERBS = {"sub": "subtract", "mul": "multiply", "div": "divide", "rcp": "reciprocal", "fmod": "remainder"}
_VERBS |= dict.fromkeys(("fma", "fms", "fnma"), "multiply-add")
_VERBS |= dict.fromkeys(("from signed", "from unsigned"), "cast")
_CASTS = ("arith.extf", "arith.truncf", "tt.fp_to_fp")
_OURS = tuple(
    f"fkverify.{name}." for name in ("emulation", "hooks", "analysis", "running", "declaring.comparing", "checking")
)
_NOT_THE_TARGETS = ("torch.", "triton.", "contextlib.", *_OURS)


class Place(NamedTuple):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.line else self.file


IN_TORCH = Place("(PyTorch)", 0)


@dataclass(frozen=True)
class Origin:
    places: tuple[Place, ...]  # the innermost call first
    operation: str
    kind: str
    format: Format  # of the result


def _is_carried(op: Operation, module: Module) -> bool:
    """Whether its result goes round a loop, if need be by way of casts."""
    loops = (loop for loop in module.operations() if loop.name in ("scf.for", "scf.while"))
    bodies = (block.operations for loop in loops for block in loop.regions[-1].values())
    body = next((body for body in bodies if any(inner is op for inner in body)), [])
    names = set(op.results)  # another loop may use the same ones
    for other in body:
        if other.name in _CASTS and other.operands[0] in names:
            names.update(other.results)
    return bool(body and body[-1].name == "scf.yield" and names.intersection(body[-1].operands))


def _dot(site: Site, format: Format) -> tuple[str, str]:
    operands, precision = format_of(site.op.types[0].element), site.op.attribute("inputPrecision", "ieee")
    operation = f"dot of {operands.name} into {format.name}"
    if format.bits < 32:
        return operation, NARROW_ACCUMULATOR
    if operands.name == "fp32" and precision != "ieee":
        return f"dot in {precision}", TF32 if precision == "tf32" else TENSOR_CORE
    return operation, ROUNDING if operands.bits >= 32 else NARROW_ACCUMULATOR if operands.bits <= 8 else TENSOR_CORE


def _operation_and_kind(site: Site, format: Format) -> tuple[str, str]:
    assert site.formula
    name, op, is_narrow = site.formula.name, site.op, format.bits < 32
    if name.endswith("dot"):
        return _dot(site, format)
    if name == "ptx":
        opcodes = [word for word in op.string.split() if word.endswith(("f32", "f16")) and not word.startswith(".")]
        kind = TF32 if "tf32" in op.string else APPROXIMATE if site.formula.is_approximate else ROUNDING
        return " ".join(dict.fromkeys(opcodes)), kind
    verb = symbol_of(op) or _VERBS.get(name, name)
    if verb == "cast":
        is_accumulator = is_narrow and _is_carried(op, site.module)
        source = format_of(op.types[0].element).name
        return f"{source} to {format.name}", NARROW_ACCUMULATOR if is_accumulator else NARROWING_CAST
    is_atomic = op.name.startswith("tt.atomic")
    if is_atomic or (site.within and name == "add"):
        verb = "atomic add" if is_atomic else "sum"
    if not is_narrow:
        return f"{verb} in {format.name}", APPROXIMATE if site.formula.is_approximate else ROUNDING
    accumulates = name in SUMS and (is_atomic or site.within or _is_carried(op, site.module))
    return f"{verb} in {format.name}", NARROW_ACCUMULATOR if accumulates else NARROW_ARITHMETIC


def places_of(site: Site) -> tuple[Place, ...]:
    """What Triton's own library does is charged to the line that calls it."""
    operations = [site.op, site.within] if site.within else [site.op]  # a combining function has no caller in the IR
    lines = (line for op in operations for line in site.module.source_lines(op))
    written = dict.fromkeys(Place(file, line) for file, line in lines if not file.startswith(_TRITON))
    return tuple(written) or (Place(f"(kernel {site.module.kernel})", 0),)


def of_site(site: Site) -> Origin:
    format = format_of(site.element)
    if site.formula is None:
        return Origin(places_of(site), "operations on bits", ROUNDING, format)
    return Origin(places_of(site), *_operation_and_kind(site, format), format)


def calling_places(root: FrameType | None) -> tuple[Place, ...]:
    """The target's lines on Python's stack, from the innermost out to the frame `root`."""
    places, frame = [], sys._getframe(1)
    while frame is not root and frame.f_back:
        if not f"{frame.f_globals.get('__name__', 'torch')}.".startswith(_NOT_THE_TARGETS):
            places.append(Place(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(places)


def of_argument(places: tuple[Place, ...], value: float, format: Format) -> Origin:
    return Origin(places or (Place("(launch)", 0),), f"the argument {value:.9g} to {format.name}", ROUNDING, format)


def of_torch_op(name: str, places: tuple[Place, ...], source: Format | None, format: Format, backward: str) -> Origin:
    """`source` is the format of its last float argument, and `backward` the autograd node that runs it, if any."""
    if name in ("_to_copy", "copy_") and source:
        operation, kind = f"{source.name} to {format.name}", NARROWING_CAST
    else:
        narrow = NARROW_ACCUMULATOR if name in ("add_", "addmm_", "index_add_", "scatter_add_") else NARROW_ARITHMETIC
        operation = f"torch's {name.strip('_')} in {format.name}"
        kind = narrow if format.bits < FORMATS["fp32"].bits else ROUNDING
    return Origin(places or (IN_TORCH,), f"{operation}, in {backward}" if backward else operation, kind, format)
