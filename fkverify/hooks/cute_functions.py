"""Keeps one build of each compiled CuTe DSL function for a real GPU, and one for each emulated GPU.

A program keeps what `cute.compile` gave it, and may call that both on a GPU and in emulation. So each result
remembers how it was compiled, and a call goes to the build that suits it.
"""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

from fkverify.hooks import importing

COMPILER = "cutlass.base_dsl.compiler"
_EXECUTORS = "cutlass.base_dsl.jit_executor"
_FFI_FUNCTIONS = "cutlass.cutlass_dsl.tvm_ffi_provider"


class CuteEmulation(Protocol):
    def target(self) -> str:
        """The architecture, as the DSL names it."""

    def call(self, run: Callable[..., Any], names: list[str], is_ffi: bool, args: Any, kwargs: Any) -> Any:
        """Calls a build for that target. `names` are its parameters'."""

    def refuse(self) -> Any:
        """Raises, for a function that has no such build, and cannot be given one."""


@dataclass
class _Builds:
    compile_again: Callable[[], Any] | None = None
    by_target: dict[str | None, Any] = field(default_factory=dict)  # None is a real GPU


emulations: list[CuteEmulation] = []
real_launch_watchers: list[Callable[[], None]] = []


def _target() -> str | None:
    return emulations[-1].target() if emulations else None


def mark(compiled: Any) -> Any:
    """Notes what a function that is being made is built for."""
    compiled.fkverify_target = _target()
    return compiled


def _holds_gpu_memory(value: Any) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(map(_holds_gpu_memory, value.values() if isinstance(value, dict) else value))
    is_tensor = type(value).__name__ in ("Tensor", "Parameter", "_Tensor")
    return is_tensor and "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def remembering(real: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Stands for `cute.compile`. Outside a verification it keeps no argument that would hold a GPU's memory."""
    compiled = real(*args, **kwargs)
    is_kept = emulations or real_launch_watchers or not _holds_gpu_memory((args, kwargs))
    if is_kept and isinstance(compiled, sys.modules[_EXECUTORS].JitCompiledFunction):
        compiled.fkverify_builds = _Builds(functools.partial(real, *args, **kwargs))
    if emulations and "torch" in sys.modules and sys.modules["torch"].cuda.is_available():
        _from_now_on.enter_context(dispatching(sys.modules["cutlass"]))  # it may be called on that GPU later
    return compiled


def _suiting(function: Any) -> Any:
    if getattr(function, "fkverify_target", None) == (target := _target()):
        return function
    builds = getattr(function, "fkverify_builds", _Builds())
    if builds.compile_again is None:
        return emulations[-1].refuse() if emulations else function
    if target not in builds.by_target:
        builds.by_target[target] = builds.compile_again()
    return builds.by_target[target]


def parameter_names(function: Any) -> list[str]:
    arguments = getattr(getattr(function, "jit_module", None) or function, "execution_args", None)
    return list(arguments.signature.parameters) if arguments else []


def _calling(is_ffi: bool, real: Callable[..., Any], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    run = functools.partial(real, function := _suiting(function))
    if emulations:
        return emulations[-1].call(run, parameter_names(function), is_ffi, args, kwargs)
    result = run(*args, **kwargs)
    for watcher in real_launch_watchers[-1:]:
        watcher()
    return result


def _running(real: Callable[..., Any], executor: Any, arguments: Any) -> Any:
    """Every call without TVM-FFI ends here. A real GPU must never be given the CPU's addresses."""
    return real(_suiting(executor), arguments)


def _moving(real: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    return mark(real(_suiting(function), *args, **kwargs))


def _ffi_patches(module: ModuleType) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    for kind in (module.TVMFFIJitCompiledFunction, module.TVMFFIJitCompiledFunctionWithKwargs):
        stack.enter_context(importing.wrapped(kind, "__call__", functools.partial(_calling, True)))
    return stack


_patches, _from_now_on = contextlib.ExitStack(), contextlib.ExitStack()
atexit.register(_from_now_on.close)  # while this module still has its names
_users: list[None] = []


@contextlib.contextmanager
def dispatching(cutlass: ModuleType) -> Iterator[None]:
    """Sends each call to the build that suits it. Such blocks may end in any order."""
    if not _users:
        executors, dialect = sys.modules[_EXECUTORS], sys.modules["cutlass.cutlass_dsl.cuda_jit_executor"]
        for patch in (
            importing.wrapped(executors.JitCompiledFunction, "__call__", functools.partial(_calling, False)),
            importing.wrapped(executors.JitExecutor, "__call__", functools.partial(_calling, False)),
            importing.wrapped(executors.JitExecutor, "run_compiled_program", _running),
            importing.wrapped(dialect.CudaDialectJitCompiledFunction, "to", _moving),
            importing.once_imported(_FFI_FUNCTIONS, _ffi_patches),
        ):
            _patches.enter_context(patch)
    _users.append(None)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _patches.close()
