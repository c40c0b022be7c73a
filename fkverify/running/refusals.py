"""Tells a target that declines an input from one that crashes on it.

`fkverify.Unsupported` and `NotImplementedError` say so themselves. For the rest, the guess is that a `raise` or an
`assert` statement is deliberate, unless it is part of the machinery that runs the kernel.
"""

from __future__ import annotations

import dis
import re
import traceback
from dataclasses import dataclass
from enum import Enum, auto
from types import TracebackType

from fkverify.errors import KernelFault, LaunchRefused, Unsupported
from fkverify.hooks.compiler import CompileTimeAssertionFailure

_REFUSING = (ValueError, TypeError, AssertionError, RuntimeError)
_KERNEL_FAULTS = (KernelFault, LaunchRefused)
_MACHINERY = re.compile(r"(torch|triton|numpy|fkverify)(\.|$)")
# Within those, the modules that check arguments on a target's behalf, or are targets. `torch` holds `torch._check`.
_CHECKS_ARGUMENTS = re.compile(r"torch$|triton\.tools\.|fkverify\.(kernels|targets)\.")
_CPU_BACK_END = re.compile(
    r"not implemented for|\bCPU\b|MKL|mkldnn|oneDNN|a primitive|Unsupported dtype|CppCompile|NVIDIA driver|with CUDA"
)
_NO_GPU = re.compile(r"cuda|gpu|nvidia", re.IGNORECASE)


class Cause(Enum):
    CRASH = auto()
    REFUSAL = auto()  # deliberate, but only a limit if the target takes some other dtype, size, layout or option
    UNSUPPORTED = auto()  # the target says so
    NO_GPU = auto()  # PyTorch cannot do on a CPU what it would on a GPU


@dataclass(frozen=True)
class Failure:
    """What an exception meant, as plain data."""

    cause: Cause
    reason: str
    mentions_a_gpu: bool = False
    # It came after a launch, so it may be the target's test of its own result, failing where the kernel is wrong.
    may_be_a_self_test: bool = False

    @property
    def declined(self) -> bool:
        return self.cause in (Cause.REFUSAL, Cause.UNSUPPORTED)


def _innermost(error: BaseException) -> TracebackType | None:
    trace = error.__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return trace


def _last_line(error: BaseException) -> str:
    return "".join(frame.line or "" for frame in traceback.extract_tb(_innermost(error)))


def _chain(error: BaseException) -> list[BaseException]:
    errors = [error]
    while (earlier := errors[-1].__cause__ or errors[-1].__context__) and earlier not in errors:
        errors.append(earlier)
    return errors


def _is_raised_on_purpose(error: BaseException) -> bool:
    if (trace := _innermost(error)) is None:
        return False
    code, module = trace.tb_frame.f_code, trace.tb_frame.f_globals.get("__name__", "")
    if code.co_filename.endswith((".cc", ".h", "<unknown>")):  # a compiled launcher's own checks
        return True
    is_statement = dis.opname[code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return is_statement and (not _MACHINERY.match(module) or bool(_CHECKS_ARGUMENTS.match(module)))


def _is_static_assertion(error: BaseException) -> bool:
    return any(isinstance(link, CompileTimeAssertionFailure) for link in _chain(error))


def is_deliberate(error: BaseException) -> bool:
    """A `raise`, an `assert` or a `tl.static_assert` of the target's, which does not merely pass on a fault."""
    chain = _chain(error)
    if any(isinstance(link, _KERNEL_FAULTS) for link in chain):
        return False
    if isinstance(error, Unsupported) or _is_static_assertion(error):
        return True
    # A table that lacks this size, or a library that is missing, is a fair reason to decline.
    reasons = [link for link in chain[1:] if not isinstance(link, LookupError | ImportError)]
    return all(isinstance(link, _REFUSING) and _is_raised_on_purpose(link) for link in (error, *reasons))


def reason(error: BaseException) -> str:
    lines = (str(error).strip() or _last_line(error)).splitlines()
    return f"{type(error).__name__}: {''.join(lines[:1])[:300]}"


def is_about_the_device(error: BaseException) -> bool:
    """Whether an error is about the device, as that of `assert x.is_cuda` is under emulation."""
    return not isinstance(error, _KERNEL_FAULTS) and bool(_NO_GPU.search(f"{error} {_last_line(error)}"))


def classify(error: BaseException, emulated: bool, after_a_launch: bool = False) -> Failure:
    if is_deliberate(error):
        cause = Cause.UNSUPPORTED if isinstance(error, NotImplementedError) else Cause.REFUSAL
    elif emulated and not isinstance(error, _KERNEL_FAULTS) and _CPU_BACK_END.search(repr(error)):
        cause = Cause.NO_GPU
    else:
        cause = Cause.CRASH
    return Failure(
        cause,
        reason(error),
        mentions_a_gpu=emulated and is_about_the_device(error),
        may_be_a_self_test=after_a_launch and cause is Cause.REFUSAL and not _is_static_assertion(error),
    )
