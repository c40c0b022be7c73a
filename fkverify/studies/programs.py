"""How many of a folder's GPU programs run unmodified in emulation, and what stops the others."""

from __future__ import annotations

import contextlib
import functools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from fkverify.checking.programs import executing
from fkverify.errors import CannotVerify, LaunchRefused
from fkverify.hooks.compiler import CompilationError
from fkverify.studies import _capped
from fkverify.studies._capped import CappedResult, Ending, Limits

_LIMITS = Limits(cpu_seconds=90, more_bytes=8 << 30)
_CLAIM = 0.95  # of those that this Triton compiles
_MISSING_FROM_TRITON = re.compile(r"(ImportError|ModuleNotFoundError|AttributeError): .*'triton\b")


def _run(path: Path) -> CappedResult:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):  # for the files that it writes
        report = executing.run(str(path))
    if result := _capped.of_faults(report):
        return result
    if not report.failure:
        return (
            CappedResult(Ending.PASSED) if report.kernels else CappedResult(Ending.NO_KERNEL, "it launched no kernel")
        )
    if isinstance(report.error, CompilationError) or _MISSING_FROM_TRITON.search(report.failure):
        return CappedResult(Ending.OTHER_TRITON, report.failure)
    return CappedResult(Ending.REFUSED if isinstance(report.error, LaunchRefused) else Ending.FAILED, report.failure)


def study(folder: str | None, show: Callable[[str], None]) -> bool:
    paths = sorted(Path(folder).resolve().glob("*.py")) if folder else []
    if not paths:
        raise CannotVerify(f"this study needs a folder that has Python programs, and was given {folder or 'none'}")
    _capped.warm_up()
    results = []
    for path in paths:
        results.append(result := _capped.run(functools.partial(_run, path), _LIMITS))
        show(f"{path.name:<44} {result.seconds:5.1f} s  {result.reason or 'ran to its end'}")
    counts = _capped.tally(results, show)
    served = sum(counts[ending] for ending in (Ending.PASSED, Ending.FAULT, Ending.REFUSED))
    compiling = len(paths) - counts[Ending.OTHER_TRITON] - counts[Ending.NO_KERNEL]
    show(f"{served} of the {compiling} with a kernel that this Triton compiles ran to their end or to a fault")
    return compiling > 0 and served >= _CLAIM * compiling
