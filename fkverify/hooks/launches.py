"""Catches Triton launches, and runs Triton's compiler on them with no GPU."""

from __future__ import annotations

import contextlib
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel, make_backend
from triton.runtime import jit
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager

from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.hooks import architecture, autotuning, descriptors, names, pointers, tensors
from fkverify.hooks.untraced import untraced

HOPPER = architecture.ARCHITECTURES["sm_90"].target
_REAL_RUN = jit.JITFunction.run
_REAL_TUNED_RUN = Autotuner.run


def _probe() -> None:
    needed = [
        (jit, "create_function_from_signature"),
        (jit.JITFunction, "_pack_args"),
        (Autotuner, "prune_configs"),
        (ASTSource, "make_ir"),
        (triton.runtime.driver, "_active"),
    ]
    for owner, name in needed:
        if not hasattr(owner, name):
            raise CannotVerify(f"Triton {triton.__version__} is not supported: it has no {name}")


# Triton's front end reads global settings, and Python 3.11's `ast.parse` is not safe in threads. A kernel's
# `cache_key` parses it too.
FRONT_END = threading.RLock()


def _surroundings(kernel: Any, constants: dict[tuple[int, ...], Any]) -> tuple[Any, ...]:
    """What shapes the IR and is not in Triton's cache key.

    The IR names source files, so a copy that was compiled in another folder would point every finding there.
    """
    files = map(names.files_of, names.triton_functions([kernel, *constants.values()]))
    return (*files, triton.knobs.language.fp32_default, triton.knobs.compilation.disable_line_info)


def cached(name: str, make: Callable[[], str], *identity: object) -> str:
    """A text that is kept in Triton's own cache. Triton's key would hash the whole compiler first."""
    cache = get_cache_manager(hashlib.sha256(repr((triton.__version__, *identity)).encode()).hexdigest())
    if stored := cache.get_file(name):
        return Path(stored).read_text()
    cache.put(text := make(), name, binary=False)
    return text


class Source(ASTSource):
    def hash(self) -> str:
        with FRONT_END:
            identity = super().hash(), _surroundings(self.fn, self.constants)
        return hashlib.sha256(repr(identity).encode()).hexdigest()

    def make_ir(self, *args: Any) -> Any:
        with FRONT_END:
            return super().make_ir(*args)


@cache
def backend_of(target: GPUTarget) -> Any:
    return make_backend(target)


@cache
def _binder(kernel: Any, identity: int, target: GPUTarget) -> Any:
    return jit.create_function_from_signature(kernel.signature, kernel.params, backend_of(target))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield pointers.holder_of(value)


def _on_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in _leaves((args, tuple(kwargs.values()))))


@dataclass
class Launch:
    """One call of `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    warmup: bool = False  # it is to be compiled, and not to run

    def specialise(self, target: GPUTarget = HOPPER) -> Specialised:
        """Types the arguments as Triton's own launcher would for this target."""
        if self.args and isinstance(self.args[0], Specialised):  # it is compiled already, or Inductor has typed it
            return self.args[0]
        kwargs = {**self.kwargs, "debug": self.kwargs.get("debug", self.kernel.debug) or triton.knobs.runtime.debug}
        bound, types, extra = _binder(self.kernel, id(self.kernel), target)(*self.args, **kwargs)
        options, signature, constants, hints = self.kernel._pack_args(backend_of(target), kwargs, bound, types, extra)
        return Specialised(self.kernel, target, dict(bound), options, signature, constants, hints)


@dataclass
class Specialised:
    """A launch's kernel with the types, constants and options that Triton would compile it for."""

    kernel: Any
    target: GPUTarget
    arguments: dict[str, Any]
    options: Any
    signature: dict[str, Any]
    constants: dict[tuple[int, ...], Any]
    hints: dict[tuple[int, ...], Any]

    def variant(self) -> tuple[str, ...]:
        """The kernel's types and constants."""
        constants = [getattr(value, "cache_key", None) or repr(value) for value in self.constants.values()]
        return (repr(self.signature), *constants)

    def key(self) -> tuple[Any, ...]:
        """Equal for launches that run the same code, alignment hints apart."""
        with FRONT_END:
            code = self.kernel.cache_key, *_surroundings(self.kernel, self.constants)
            return (*code, *self.variant(), repr(self.options))

    def ttir(self) -> str:
        """Triton's first intermediate form: typed and inlined, with no layouts yet. Kept in Triton's own cache."""
        return cached("emulated.ttir", self.fresh_ttir, self.target, self.key(), descriptors.MISALIGNED_BASE)

    def fresh_ttir(self) -> str:
        backend, context = backend_of(self.target), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        builders = backend.get_codegen_implementation(self.options), backend.get_module_map()
        source = Source(self.kernel, self.signature, self.constants)
        with FRONT_END, descriptors.asserted(self.target):
            module = source.make_ir(self.target, self.options, *builders, context)
        # For compute capability 8.0 this stage also turns tensor descriptors into plain pointers.
        capability = [80] if self.target.backend == "cuda" else []
        return str(backend.make_ttir(module, {}, self.options, *capability))

    def runtime_arguments(self) -> list[tuple[str, str, Any]]:
        """(name, type, value) of each argument that is no constant. A tuple's items are named `name[0]` and so on."""

        def flatten(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
            if isinstance(kind, tuple):
                for index, item in enumerate(kind):
                    yield from flatten(f"{name}[{index}]", item, value and value[index])
            elif kind.startswith("*"):
                yield name, kind, pointers.as_tensor(value)
            elif kind != "constexpr":
                yield name, kind, value

        return [each for name, kind in self.signature.items() for each in flatten(name, kind, self.arguments.get(name))]

    def retyped(self, types: dict[str, str]) -> Specialised:
        """The kernel with other types for the arguments that `runtime_arguments` names so."""

        def retype(name: str, kind: Any) -> Any:
            if not isinstance(kind, tuple):
                return types.get(name, kind)
            items = [retype(f"{name}[{index}]", item) for index, item in enumerate(kind)]
            return type(kind)(*items) if hasattr(kind, "_fields") else tuple(items)

        return replace(self, signature={name: retype(name, kind) for name, kind in self.signature.items()})

    def compile(self, as_launched: bool = False) -> Any:
        """Compiles the kernel. With `as_launched`, the result is cached where Triton's own launch will look for it."""
        source = (ASTSource if as_launched else Source)(self.kernel, self.signature, self.constants, self.hints)
        return triton.compile(source, target=self.target, options=self.options.__dict__)

    def run_compiled(self, x: int, y: int, z: int, *rest: Any) -> None:
        """A compiled kernel's `run`. As on a GPU, it keeps the constants that it was compiled with.

        After the grid come a stream, a handle, two kinds of metadata and two hooks, and then every argument.
        """
        names, args = self.kernel.arg_names, rest[6:]
        if len(args) != len(names):
            raise TypeError(
                f"function takes exactly {len(names)} kernel arguments, constants included ({len(args)} given)"
            )
        if _on_gpu(args, {}) or triton.runtime.driver.active.get_current_target() != self.target:  # kept too long
            options = {name: getattr(self.options, name) for name in ("num_warps", "num_stages", "enable_fp_fusion")}
            self.kernel.run(*args, grid=(x, y, z), warmup=False, **options)
        else:
            self.kernel.run(replace(self, arguments=dict(zip(names, args, strict=True))), grid=(x, y, z), warmup=False)

    def prepare_launch(self) -> None:
        """Needs a GPU's driver. Triton 3.6 also builds a C module for each signature."""
        with _active_driver(_AbsentGpu(self.target)):  # a kernel may ask for its target, and a fork cannot ask CUDA
            compiled = self.compile(as_launched=True)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


class _AbsentGpu:
    """Answers for Triton's driver, so that a kernel's architecture checks see `target`."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> Any:
        return (
            tensors.fake_device_of_torch() if tensors.is_a_targets(sys._getframe(1).f_globals) else torch.device("cpu")
        )

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def set_current_device(self, device: object) -> None: ...

    def get_device_capability(self, device: object = None) -> tuple[int, int]:
        return architecture.of_target(self.target).capability

    @property
    def utils(self) -> _AbsentGpu:
        return self

    def get_device_properties(self, device: object = None) -> dict[str, Any]:
        return architecture.of_target(self.target).triton_properties()

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_benchmarker(self) -> Any:
        return triton.testing.do_bench

    def get_empty_cache_for_benchmark(self) -> torch.Tensor:
        return torch.empty(0)

    def clear_cache(self, cache: torch.Tensor) -> None: ...

    def __getattr__(self, name: str) -> Any:
        raise CannotVerify(f"the kernel's wrapper asks Triton's driver for `{name}`, which needs a GPU")


def _load_without_a_gpu(compiled: Any, real: Callable[[Any], None] = CompiledKernel._init_handles) -> None:
    """Loads a kernel that `triton.compile` gave a library, so that it launches in emulation."""
    if compiled.module is not None or not isinstance(triton.runtime.driver.active, _AbsentGpu):
        return real(compiled)
    source, target = compiled.src, compiled.metadata.target
    if not isinstance(source, ASTSource):
        raise EmulationUnsupported(
            f"emulation needs the source of {compiled.name}, which was compiled from a file of IR"
        )
    options = backend_of(target).parse_options({**compiled.metadata._asdict(), "extern_libs": None})
    signature = {name: source.signature.get(name, "constexpr") for name in source.fn.arg_names}
    compiled._run = Specialised(source.fn, target, {}, options, signature, source.constants, source.attrs).run_compiled
    return None


@contextlib.contextmanager
def _active_driver(driver: object) -> Iterator[None]:
    config = triton.runtime.driver
    previous, config._active = config._active, driver
    try:
        yield
    finally:
        config._active = previous


@contextlib.contextmanager
def intercept(
    handle: Callable[[Launch], Any], target: GPUTarget = HOPPER, everything: bool = False, warmups: bool = False
) -> Iterator[None]:
    """Hands each launch on CPU tensors to `handle`. Launches on GPU tensors run as usual.

    An autotuned kernel is launched with the configuration that `autotuning` chooses. With `everything` it is launched
    once with each, and launches on GPU tensors go to `handle` too. With `warmups`, so do calls of `kernel.warmup`.
    """
    _probe()

    @untraced
    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if _on_gpu(args, kwargs) and not everything:
            with _active_driver(None):
                return _REAL_RUN(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        for hook in () if args and isinstance(args[0], Specialised) else kernel.pre_run_hooks:
            hook(*args, **kwargs)
        return handle(Launch(kernel, grid, args, kwargs, warmup)) if warmups or not warmup else None

    @untraced
    def run_tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if _on_gpu(args, kwargs) and not everything:
            with _active_driver(None):
                return _REAL_TUNED_RUN(tuner, *args, **kwargs)
        return (autotuning.run_every if everything else autotuning.run_chosen)(tuner, *args, **kwargs)

    with (
        mock.patch.object(jit.JITFunction, "run", run),
        mock.patch.object(Autotuner, "run", run_tuned),
        mock.patch.object(CompiledKernel, "_init_handles", _load_without_a_gpu),
        autotuning.with_subclasses(lambda args, kwargs: _on_gpu(args, kwargs) and not everything),
        _active_driver(_AbsentGpu(target)),
    ):
        yield
