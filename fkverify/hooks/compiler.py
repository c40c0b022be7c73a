"""Names from inside Triton that the rest of the verifier needs. If a release moves one, this import fails."""

from typing import Any

import triton
from triton.compiler.errors import CompilationError, CompileTimeAssertionFailure
from triton.runtime import KernelInterface

__all__ = ["CompilationError", "CompileTimeAssertionFailure", "KernelInterface", "cuobjdump", "current_target"]


def cuobjdump() -> str:
    """The path of the copy that Triton ships."""
    return str(triton.knobs.nvidia.cuobjdump.path)


def current_target() -> Any:
    return triton.runtime.driver.active.get_current_target()
