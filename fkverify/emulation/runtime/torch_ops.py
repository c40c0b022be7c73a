"""Serves the ops that a CUDA extension registers with TORCH_LIBRARY to CPU tensors, while a GPU is emulated."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from fkverify.emulation.runtime import allocations, api, calls, memory
from fkverify.emulation.runtime.extensions import CudaLibrary
from fkverify.hooks import extension_ops

_prefixes = [""]
_numbers = itertools.count(1)
_served: list[tuple[CudaLibrary, frozenset[str]]] = []
_registrations: list[contextlib.ExitStack] = []


@api.provides("fkverifyNamespace", "q", returns_itself=True)
def _namespace(name: int) -> int:
    """What the headers for emulation ask when a library registers ops."""
    text = (_prefixes[-1] + api.text_at(name)).encode()
    return int(ctypes.memmove(memory.host_bytes(len(text) + 1), text, len(text)))


@dataclass(frozen=True)
class ExtensionBuild:
    module: Any
    prefix: str  # of its ops' namespaces
    ops: frozenset[str]  # without that


def loaded(load: Callable[[], Any], is_the_first: bool) -> ExtensionBuild:
    """An op can be defined only once, so an extension's later builds put theirs in namespaces of their own."""
    _prefixes.append(prefix := "" if is_the_first else f"fkverify_{next(_numbers)}_")
    try:
        module, ops = extension_ops.registered_by(load)
    finally:
        _prefixes.pop()
    return ExtensionBuild(module, prefix, frozenset(op.removeprefix(prefix) for op in ops))


def _register(library: CudaLibrary, ops: frozenset[str]) -> None:
    def call(op: str, own: Callable[..., Any], names: list[str], *args: Any, **kwargs: Any) -> Any:
        prefix = library.build().prefix
        kernel = extension_ops.cuda_kernel(prefix + op) if prefix else own
        with allocations.in_native_call(calls.named(names, args, kwargs)):
            return kernel(*args, **kwargs)

    for op in sorted(ops):
        serve = functools.partial(call, op, extension_ops.cuda_kernel(op), extension_ops.parameter_names(op))
        _registrations[0].enter_context(extension_ops.served_on_the_cpu(op, serve))


def serve(library: CudaLibrary) -> None:
    if (ops := library.first.ops) and not any(ops == known for _, known in _served):
        _served.append((library, ops))
        if _registrations:
            _register(library, ops)


@contextlib.contextmanager
def emulated() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        _registrations.append(stack)
        stack.callback(_registrations.pop)
        for library, ops in _served if len(_registrations) == 1 else ():
            _register(library, ops)
        yield
