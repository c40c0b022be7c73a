"""Where in the source an operation was written, and what kind of loss its rounding is."""

from __future__ import annotations

import sys
import traceback
from dataclasses import dataclass, replace
from types import FrameType

from fkverify.emulation.core.formulas import SUMS
from fkverify.emulation.core.sites import Site, SourceLine
from fkverify.hooks import compile_errors
from fkverify.records.dtypes import FORMATS, Format

NARROWING_CAST, NARROW_ACCUMULATOR, NARROW_ARITHMETIC = "narrowing cast", "narrow accumulator", "narrow arithmetic"
TF32, TENSOR_CORE, APPROXIMATE = "TF32", "tensor core's sum", "approximate instruction"
ROUNDING, CANCELLATION, UNDERFLOW = "rounding", "cancellation", "underflow"
# There is no cheap way to round these better. If one is magnified, the subtraction that does so is the line to change.
AT_FULL_PRECISION = (ROUNDING, APPROXIMATE, TENSOR_CORE)

_VERBS = {"sub": "subtract", "mul": "multiply", "div": "divide", "rcp": "reciprocal", "fmod": "remainder"}
_VERBS |= dict.fromkeys(("fma", "fms", "fnma"), "multiply-add")
_VERBS |= dict.fromkeys(("from signed", "from unsigned"), "cast")
_OURS = tuple(
    f"fkverify.{name}." for name in ("emulation", "hooks", "analysis", "running", "declaring.comparing", "checking")
)
_NOT_THE_TARGETS = ("torch.", "triton.", "contextlib.", *_OURS)


IN_TORCH = SourceLine("(PyTorch)", 0)


@dataclass(frozen=True)
class Origin:
    """An operation in the source, to which its roundings are charged."""

    places: tuple[SourceLine, ...]  # the innermost call first
    operation: str
    kind: str
    format: Format  # of the result


def _dot(site: Site) -> tuple[str, str]:
    operands = site.operand_format
    operation = f"dot of {operands.name} into {site.format.name}"
    if site.format.bits < 32 or operands.bits <= 8:  # a tensor core keeps few bits of its sums in fp8
        return operation, NARROW_ACCUMULATOR
    if operands.name == "fp32" and site.precision != "ieee":
        return f"dot in {site.precision}", TF32 if site.precision == "tf32" else TENSOR_CORE
    return operation, ROUNDING if operands.bits >= 32 else TENSOR_CORE


def _verb(site: Site, name: str) -> str:
    if site.is_atomic:
        return "atomic add"
    if site.is_in_reduction and name == "add":
        return "sum"
    return site.instruction or _VERBS.get(name, name)


def _operation_and_kind(site: Site) -> tuple[str, str]:
    if site.formula is None:
        return "operations on bits", ROUNDING
    name, format, is_narrow = site.formula.name, site.format, site.format.bits < 32
    at_full_precision = APPROXIMATE if site.formula.is_approximate else ROUNDING
    if name == "dot":
        return _dot(site)
    if site.precision == "tf32":
        return site.instruction or f"{site.operand_format.name} to tf32", TF32
    if name == "ptx":
        return site.instruction, at_full_precision
    if (verb := _verb(site, name)) == "cast":
        kind = NARROW_ACCUMULATOR if is_narrow and site.is_carried else NARROWING_CAST
        return f"{site.operand_format.name} to {format.name}", kind
    if not is_narrow:
        return f"{verb} in {format.name}", at_full_precision
    accumulates = name in SUMS and (site.is_atomic or site.is_in_reduction or site.is_carried)
    return f"{verb} in {format.name}", NARROW_ACCUMULATOR if accumulates else NARROW_ARITHMETIC


def of_site(site: Site) -> Origin:
    return Origin(site.lines or (SourceLine(f"(kernel {site.kernel})", 0),), *_operation_and_kind(site), site.format)


def of_rounding_by_bits(site: Site) -> Origin:
    return replace(of_site(site), operation="rounding by operations on bits", kind=NARROWING_CAST)


def _is_the_targets(frame: FrameType) -> bool:
    return not f"{frame.f_globals.get('__name__', 'torch')}.".startswith(_NOT_THE_TARGETS)


def calling_places(root: FrameType | None) -> tuple[SourceLine, ...]:
    """The target's lines on Python's stack, from the innermost out to the frame `root`."""
    places, frame = [], sys._getframe(1)
    while frame is not root and frame.f_back:
        if _is_the_targets(frame):
            places.append(SourceLine(frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(places)


def raised_at(error: BaseException) -> SourceLine | None:
    """The innermost line of the target's that an error came through: of its kernel, if that did not compile."""
    if line := compile_errors.line_of(error):
        return SourceLine(*line)
    frames = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_the_targets(frame)]
    return SourceLine(frames[-1][0].f_code.co_filename, frames[-1][1]) if frames else None


def of_argument(places: tuple[SourceLine, ...], value: float, format: Format) -> Origin:
    return Origin(
        places or (SourceLine("(launch)", 0),), f"the argument {value:.9g} to {format.name}", ROUNDING, format
    )


def of_torch_op(
    name: str, places: tuple[SourceLine, ...], source: Format | None, format: Format, backward: str
) -> Origin:
    """The origin of a torch op.

    `source` is the format of its last float argument, and `backward` the autograd node that runs it, if any.
    """
    if name in ("_to_copy", "copy_") and source:
        operation, kind = f"{source.name} to {format.name}", NARROWING_CAST
    else:
        narrow = NARROW_ACCUMULATOR if name in ("add_", "addmm_", "index_add_", "scatter_add_") else NARROW_ARITHMETIC
        operation = f"torch's {name.strip('_')} in {format.name}"
        kind = narrow if format.bits < FORMATS["fp32"].bits else ROUNDING
    return Origin(places or (IN_TORCH,), f"{operation}, in {backward}" if backward else operation, kind, format)
