"""CuTe DSL in emulation. Its own compiler makes the PTX and the host code, and that calls the stand-in for CUDA."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from torch import Tensor

from fkverify.emulation.core import cache
from fkverify.emulation.runtime import api, calls, compilers, ffi, memory, modules, native
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import cute_compiler, cute_functions, importing, quack_cache
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.untraced import untraced

_EMPTY_KERNEL = modules.LoadedKernel(modules.LoadedPtx(".visible .entry empty()\n{\nret;\n}\n"), "empty")


class _Cute:
    """What the hooks into the DSL ask of emulation."""

    def target(self) -> str:
        native.load()  # all that compiles or loads host code asks this first
        return calls.gpu().compile_target

    def symbol_for(self, symbol: str) -> str:
        name = api.plain_name(symbol)
        return native.PREFIX + name if name in api.FUNCTIONS else calls.lack(f"`{name}`")

    def cached(self, key: tuple[Any, ...], make: Callable[[], str]) -> str:
        if not (path := cache.folder("cute", f"{cache.digest(*key)}.mlir")).exists():
            with compilers.making(path) as made:
                made.write_text(make())
        return path.read_text()

    def capsule(self, tensor: Any, is_ffi: bool) -> Any:
        return ffi.as_cuda_producer(tensor, may_require_grad=is_ffi)

    def ffi_function(self, function: Any, names: list[str]) -> Any:
        return ffi.emulated(function, names)

    @untraced
    def call(self, run: Callable[..., Any], names: list[str], is_ffi: bool, args: Any, kwargs: Any) -> Any:
        given = calls.named(names, args, kwargs)
        with calls.native({name: cute_compiler.source_of(value) for name, value in given.items()}):
            return ffi.call(run, names, args, kwargs) if is_ffi else run(*args, **kwargs)

    def refuse(self) -> NoReturn:
        calls.fail(
            EmulationUnsupported(
                "this CuTe DSL function was compiled for a real GPU, and cannot be compiled again for emulation; "
                "compile it when it is first called, or against fake tensors after `import fkverify`"
            )
        )


@untraced
def _noting_address(real: Callable[[Tensor], int], tensor: Tensor) -> int:
    memory.exported(tensor, address := real(tensor))
    return address


@contextlib.contextmanager
def emulated(gpu: Architecture, cutlass: ModuleType) -> Iterator[None]:
    modules.kernels[id(_EMPTY_KERNEL)] = _EMPTY_KERNEL
    without_a_probe = functools.partial(cute_compiler.without_a_probe_kernel, id(_EMPTY_KERNEL))
    quacks_cache = functools.partial(quack_cache.kept_in, cache.folder("quack", gpu.name))
    with contextlib.ExitStack() as stack:
        if not cute_functions.emulations:
            stack.enter_context(cute_compiler.for_emulation(_Cute(), cutlass))
            stack.enter_context(importing.once_imported("cutlass.utils.hardware_info", without_a_probe))
            stack.enter_context(importing.wrapped(Tensor, "data_ptr", _noting_address))
        stack.enter_context(importing.once_imported(quack_cache.MODULE, quacks_cache))
        cute_functions.emulations.append(_Cute())
        stack.callback(cute_functions.emulations.pop)
        yield
