"""Finds the line of a Triton kernel that did not compile. Triton's own error counts lines from the `def`."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError


def _with_its_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def line_of(error: BaseException) -> tuple[str, int] | None:
    """The file and line in the kernel itself, and not in a function that it calls. None for any other error."""
    for cause in _with_its_causes(error):
        if not isinstance(cause, CompilationError):
            continue
        for frame, _ in traceback.walk_tb(cause.__traceback__):
            if isinstance(generator := frame.f_locals.get("self"), CodeGenerator):
                return generator.file_name, generator.begin_line + getattr(cause.node, "lineno", 1)
    return None
