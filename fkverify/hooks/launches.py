"""Catches Triton launches, and runs Triton's compiler on them with no GPU."""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime import jit
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager

from fkverify.errors import CannotVerify

HOPPER = GPUTarget("cuda", 90, 32)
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


@cache
def _backend(target: GPUTarget) -> Any:
    return make_backend(target)


@cache
def _binder(kernel: Any, identity: int, target: GPUTarget) -> Any:
    return jit.create_function_from_signature(kernel.signature, kernel.params, _backend(target))


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple | list):
        for item in value:
            yield from _leaves(item)
    else:
        yield getattr(value, "base", value)  # a tensor descriptor or `triton.reinterpret` stands for its tensor


def _on_gpu(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(leaf, torch.Tensor) and leaf.is_cuda for leaf in _leaves((args, tuple(kwargs.values()))))


@dataclass
class Launch:
    """One call of `kernel[grid](*args, **kwargs)`."""

    kernel: Any
    grid: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def specialise(self, target: GPUTarget = HOPPER) -> Specialised:
        """Types the arguments as Triton's own launcher would for this target."""
        kwargs = {**self.kwargs, "debug": self.kwargs.get("debug", self.kernel.debug) or triton.knobs.runtime.debug}
        bound, types, extra = _binder(self.kernel, id(self.kernel), target)(*self.args, **kwargs)
        options, signature, constants, hints = self.kernel._pack_args(_backend(target), kwargs, bound, types, extra)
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

    def key(self) -> tuple[Any, ...]:
        """Equal for launches that run the same code, alignment hints apart."""
        constants = [getattr(value, "cache_key", None) or repr(value) for value in self.constants.values()]
        return (self.kernel.fn.__code__, self.kernel.cache_key, repr(self.signature), *constants, repr(self.options))

    def ttir(self) -> str:
        """Triton's first intermediate form: typed and inlined, with no layouts yet. Kept in Triton's own cache."""
        code, *rest = self.key()
        identity = repr((triton.__version__, self.target, code.co_filename, *rest))
        cache = get_cache_manager(hashlib.sha256(identity.encode()).hexdigest())
        if stored := cache.get_file("emulated.ttir"):
            return Path(stored).read_text()
        text = self._front_end()
        cache.put(text, "emulated.ttir", binary=False)
        return text

    def _front_end(self) -> str:
        backend, context = _backend(self.target), ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        builders = backend.get_codegen_implementation(self.options), backend.get_module_map()
        module = ASTSource(self.kernel, self.signature, self.constants).make_ir(
            self.target, self.options, *builders, context
        )
        # For compute capability 8.0 this stage also turns tensor descriptors into plain pointers.
        return str(backend.make_ttir(module, {}, self.options, 80))

    def compile(self) -> Any:
        source = ASTSource(self.kernel, self.signature, self.constants, self.hints)
        return triton.compile(source, target=self.target, options=self.options.__dict__)


class _AbsentGpu:
    """Answers for Triton's driver, so that a kernel's architecture checks see `target`."""

    def __init__(self, target: GPUTarget) -> None:
        self.target = target

    def get_current_target(self) -> GPUTarget:
        return self.target

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: object = None) -> int:
        return 0

    def __getattr__(self, name: str) -> Any:
        raise CannotVerify(f"the kernel's wrapper asks Triton's driver for `{name}`, which needs a GPU")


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
    handle: Callable[[Launch], None], target: GPUTarget = HOPPER, every_config: bool = False
) -> Iterator[None]:
    """Hands each launch on CPU tensors to `handle`. Launches on GPU tensors run as usual.

    An autotuned kernel is launched with its first configuration, or once with each.
    """
    _probe()

    def run(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        if _on_gpu(args, kwargs):
            with _active_driver(None):
                return _REAL_RUN(kernel, *args, grid=grid, warmup=warmup, **kwargs)
        for hook in kernel.pre_run_hooks:
            hook(*args, **kwargs)
        if not warmup:
            handle(Launch(kernel, grid, args, kwargs))
        return None

    def run_tuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if _on_gpu(args, kwargs):
            with _active_driver(None):
                return _REAL_TUNED_RUN(tuner, *args, **kwargs)
        tuner.nargs = dict(zip(tuner.arg_names, args, strict=False))
        configs = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
        for config in configs if every_config else configs[:1]:
            tuner.best_config = config
            if config.pre_hook is not None:
                config.pre_hook({**tuner.nargs, **kwargs, **config.all_kwargs()})
            tuner.fn.run(*args, **kwargs, **config.all_kwargs())
        tuner.nargs = None
        return None

    with (
        mock.patch.object(jit.JITFunction, "run", run),
        mock.patch.object(Autotuner, "run", run_tuned),
        _active_driver(_AbsentGpu(target)),
    ):
        yield
