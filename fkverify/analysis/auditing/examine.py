"""Compiles one kernel with its floats typed fp32 and typed fp64, and says what differs."""

from __future__ import annotations

import linecache
from dataclasses import dataclass, field

from fkverify.emulation.ir import dataflow, ttir
from fkverify.emulation.ir.assembly import Assembly, short_path, users_line
from fkverify.emulation.ir.offsets import narrow_offsets
from fkverify.hooks.compiler import CompilationError
from fkverify.hooks.dots import chosen_precisions_made_exact
from fkverify.hooks.launches import Specialised

_LONGEST_REASON = 200  # characters of a compiler's message, which may quote a whole type


@dataclass(frozen=True)
class AuditFault:
    """A line that widens a kernel to fp64, or that cuts it to TF32 unasked."""

    kind: str  # "fp64" or "tf32"
    argument: str  # the float that is to blame, if one is
    where: str  # file:line, and that line's text
    what: str
    fix: str


@dataclass
class Examined:
    """What the audit found in one compiled variant of a kernel."""

    kernel: str
    plain: Assembly  # with its floats typed fp32
    widened: Assembly | None = None  # with them typed fp64, if that adds fp64 arithmetic
    faults: list[AuditFault] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _uncast(argument: str, where: str, what: str) -> AuditFault:
    fix = f"write `{argument} = tl.cast({argument}, tl.float32)` before its first use"
    return AuditFault(kind="fp64", argument=argument, where=where, what=what, fix=fix)


def _located(frames: dataflow.Frames) -> str:
    """The user's file and line among the frames, and that line's text."""
    where = users_line(frames)
    texts = [linecache.getline(path, line).strip() for path, line in frames if f"{short_path(path)}:{line}" == where]
    return f"{where}: {texts[0]}" if texts and texts[0] else where


def _compile_error(kernel: Specialised, error: BaseException) -> tuple[str, str]:
    """The line at which a kernel fails to compile, and why. Triton counts lines from the `def`."""
    code, cause = kernel.kernel.fn.__code__, error
    lines = linecache.getlines(code.co_filename)
    from_first_decorator = range(code.co_firstlineno - 1, len(lines))
    start = next((index for index in from_first_decorator if lines[index].lstrip().startswith("def ")), 0)
    line = start + getattr(error.node, "lineno", 1) if isinstance(error, CompilationError) else start + 1
    while cause.__cause__:
        cause = cause.__cause__
    why = getattr(cause, "error_message", None) or str(cause)
    return _located([(code.co_filename, line)]), why.strip().partition("\n")[0][:_LONGEST_REASON]


def _culprits(kernel: Specialised, floats: list[str], error: Exception) -> list[AuditFault]:
    """The arguments that break the kernel on their own, or else all of them together."""
    errors = {}
    for name in floats:
        try:
            kernel.retyped({name: "fp64"}).ttir()
        except Exception as own:
            errors[name] = own
    faults = []
    for name, its_error in (errors or dict.fromkeys(floats, error)).items():
        where, why = _compile_error(kernel, its_error)
        faults.append(_uncast(name, where, f"stops it compiling ({why})"))
    return faults


def _unasked_tf32(kernel: Specialised, module: ttir.Module) -> list[AuditFault]:
    """The TF32 products that the author did not ask for: a default, or a sum that Triton made a product."""
    if not dataflow.tf32_products(module):
        return []
    with chosen_precisions_made_exact():
        unasked = dataflow.tf32_products(ttir.parse(kernel.fresh_ttir()))
    fix = 'give tl.dot input_precision="ieee", or "tf32" if that is meant'
    what = "multiplies fp32 operands in TF32, which keeps 10 of their 23 bits"
    lines = dict.fromkeys(map(_located, unasked))
    return [AuditFault(kind="tf32", argument="", where=where, what=what, fix=fix) for where in lines]


def _whose_fp64(module: ttir.Module) -> str:
    frames = dataflow.first_wide_data(module) or dataflow.first_written_fp64(module)
    if frames is None:
        return "its f64 instructions are the math library's, as in the range reduction of sin and cos"
    return f"it has fp64 of its own, in eager mode too, from {users_line(frames)}"


def is_clear(kernel: Specialised, floats: list[str]) -> bool:
    """Whether its IR alone shows that `launched` would find no fault and no narrow offset. Nothing is assembled."""
    try:
        module = ttir.parse(kernel.retyped(dict.fromkeys(floats, "fp64")).ttir())
    except Exception:  # `launched` says why
        return False
    return not (dataflow.computes_in_fp64(module) or dataflow.tf32_products(module) or narrow_offsets(module))


def launched(kernel: Specialised, floats: list[str]) -> Examined:
    """Examines a kernel that somebody wrote. `floats` are the arguments to try as fp64."""
    kernel = kernel.retyped(dict.fromkeys(floats, "fp32"))
    compiled = kernel.compile()
    module = ttir.parse(compiled.asm["ttir"])
    result = Examined(kernel=kernel.kernel.__name__, plain=Assembly.of(compiled), faults=_unasked_tf32(kernel, module))
    if lines := dict.fromkeys(map(users_line, narrow_offsets(module))):
        result.notes.append(f"it multiplies offsets in 32 bits, which wrap past 2**31 elements, at {', '.join(lines)}")
    if result.plain.f64_arithmetic:
        result.notes.append(_whose_fp64(module))
    if not floats:
        return result

    wide = kernel.retyped(dict.fromkeys(floats, "fp64"))
    try:
        wide_module = ttir.parse(wide.ttir())
        if not dataflow.computes_in_fp64(wide_module):
            return result
        widened = Assembly.of(wide.compile())
    except Exception as error:
        result.faults += _culprits(kernel, floats, error)
        return result
    if widened.f64_arithmetic > result.plain.f64_arithmetic:
        names = [name for name, kind, _ in wide.runtime_arguments() if kind == "fp64"]
        sites = {name: frames for name, frames in dataflow.widening_sites(wide_module, names).items() if name in floats}
        result.widened = widened
        result.faults += [_uncast(name, _located(frames), "widens it") for name, frames in sites.items()]
        if not sites:
            result.notes.append("typed fp64, its float arguments are combined in fp64 before they meet any data")
    return result


def generated(kernel: Specialised, eager_has_fp64: bool) -> Examined:
    """Examines a kernel that Inductor wrote."""
    compiled = kernel.compile()
    result = Examined(kernel=kernel.kernel.__name__, plain=Assembly.of(compiled))
    frames = dataflow.first_wide_data(ttir.parse(compiled.asm["ttir"]))
    if frames is not None and result.plain.f64_arithmetic:
        if eager_has_fp64:
            result.notes.append("it has fp64, and so has the function in eager mode")
        else:
            fix = "pass the scalar as an fp32 tensor, or compile with dynamic=False"
            what = "computes in fp64, and eager mode does not"
            result.faults.append(AuditFault(kind="fp64", argument="", where=_located(frames), what=what, fix=fix))
    return result
