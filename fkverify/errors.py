"""The errors that fkverify raises on purpose, and how it quotes others."""

import difflib
from collections.abc import Iterable
from typing import Any


class CannotVerify(Exception):
    """Nothing can be said about the kernel: bad usage, an unreadable file, a missing tool. Exit code 2."""


class EmulationUnsupported(CannotVerify):
    """The kernel, or this release of Triton, needs something that emulation cannot do faithfully."""


class Rejected(CannotVerify):
    """The reference does not take a case's sizes, or costs too much on them. Such a case is left out."""


class CannotSave(CannotVerify):
    """The work is done, and its file cannot be written. `run` is what was found."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class Unsupported(NotImplementedError):
    """A target raises this to decline an input. The case is then listed as not covered, and is no crash."""


class KernelFault(Exception):
    """An emulated kernel did what no right kernel does. `kind` is that of the finding."""

    kind = "crash"


class OutOfBounds(KernelFault):
    """An emulated kernel loaded or stored outside the tensors of its launch, or at a misaligned address."""

    kind = "out-of-bounds"


class UnwrittenRead(KernelFault):
    """A value that nothing wrote reached a result, an address or a branch."""

    kind = "unwritten"


class Race(KernelFault):
    """Two accesses touch the same bytes, one of them writes, and nothing orders them."""

    kind = "race"


class Deadlock(KernelFault):
    """Threads wait for something that cannot happen."""

    kind = "deadlock"


class FalseHint(KernelFault):
    """A kernel promised its compiler something that is not so, as with `tl.assume` or `tl.multiple_of`."""

    kind = "false-hint"


class DeviceAssertion(KernelFault, RuntimeError):
    """An assertion failed, or a trap was reached, in an emulated kernel."""


class LaunchRefused(RuntimeError):
    """An emulated launch is one that a GPU would not start, such as a grid past CUDA's limits."""


def unknown(what: str, name: str, known: Iterable[str]) -> str:
    """The message for a name that is not among the known ones."""
    known = sorted(known)
    close = difflib.get_close_matches(name, known, 1)
    return f"unknown {what} {name!r}; {f'did you mean {close[0]!r}? ' if close else ''}known: {', '.join(known)}"


def one_line(error: BaseException) -> str:
    """The first and last line of the innermost cause."""
    while cause := error.__cause__ or getattr(error, "inner_exception", None):
        error = cause
    lines = [line.strip() for line in str(error).splitlines() if line.strip() and "TORCHDYNAMO_VERBOSE" not in line]
    return f"{type(error).__name__}: {' ... '.join(dict.fromkeys(lines[:1] + lines[-1:]))[:300]}"
