"""Tells a target that declines an input from one that crashes on it."""

from __future__ import annotations

import dis
import re
import traceback

_REFUSING = (ValueError, TypeError, AssertionError, RuntimeError)


def _last_frame(error: BaseException) -> traceback.FrameSummary:
    return traceback.extract_tb(error.__traceback__)[-1]


def is_deliberate(error: BaseException) -> bool:
    """Raised by a `raise` or `assert` statement, and not by some operation that failed."""
    if isinstance(error, NotImplementedError):
        return True
    trace = error.__traceback__
    if not isinstance(error, _REFUSING) or trace is None:
        return False
    while trace.tb_next:
        trace = trace.tb_next
    if dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS":
        return True
    return trace.tb_frame.f_code.co_filename.endswith((".cc", ".h", "<unknown>"))  # a compiled launcher's own checks


def reason(error: BaseException) -> str:
    return f"{type(error).__name__}: {(str(error).strip() or _last_frame(error).line or '').splitlines()[0][:300]}"


def is_about_the_device(error: BaseException) -> bool:
    """Such as `assert x.is_cuda`, or a call into `torch.cuda`, under emulation."""
    return bool(re.search(r"cuda|gpu|nvidia", f"{error} {_last_frame(error).line}", re.IGNORECASE))
