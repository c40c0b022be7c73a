"""Kernels in Python that a library registers for CUDA in place of an op's own, as FlagGems does for aten's."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from fkverify.hooks.untraced import untraced

_KEYS = torch._C.DispatchKey
_TORCH = str(Path(torch.__file__).parent)
_functions: dict[str, Callable[..., Any]] = {}  # by registration, of those that were made on the fake GPU


@functools.cache
def _registration(op: Any, key: str) -> str:
    """An override's name, as `torch.library` lists it."""
    return f"{op.name().replace('::', '/')}/{key}"


def is_in_python(op: Any, key: str = "CUDA") -> bool:
    return _registration(op, key) in torch.library._impls


@functools.cache
def is_composite(op: Any) -> bool:
    """Whether the CPU has it as other ops. Autograd takes these apart, so a mode gets one only where that is off."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(torch._C._dispatch_has_kernel(op.name()) and has("CompositeImplicitAutograd") and not has("CPU"))


def _is_torchs_own(op: Any) -> bool:
    """torch overrides a few ops itself, and falls back from there on its native kernel, which needs a GPU."""
    (file,) = re.findall(r"(?m)^CUDA: registered at (.*?):\d+ ::", torch._C._dispatch_dump(op.name()))
    return file.startswith(f"{_TORCH}/") and file != torch.library.__file__


def is_overridden(op: Any) -> bool:
    """Whether a GPU would run a library's kernel, where the CPU has another. For the rest, see `cuda_only`."""
    has_another = op.namespace == "aten" or op.has_kernel_for_dispatch_key(_KEYS.CPU)
    return is_in_python(op) and has_another and not _is_torchs_own(op)


def function_of(op: Any) -> Callable[..., Any] | None:
    """The library's kernel, if it was registered on the fake GPU."""
    return _functions.get(_registration(op, "CUDA"))


def _op_of(registration: str) -> Any:
    namespace, name, _ = registration.split("/")
    packet, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)


@contextlib.contextmanager
def routed(goes_to_the_gpu: Callable[..., bool], call_override: Callable[..., Any]) -> Iterator[None]:
    """Serves the overrides that a dispatch mode cannot, since the CPU's autograd has dealt with the op before it.

    Those are overrides of composite ops, and kernels for "AutogradCUDA". Both callbacks take an op, its `args` and
    its `kwargs`.
    """
    register, ops = torch.library.Library.impl, set[Any]()

    def route(registration: str) -> None:
        op = _op_of(registration) if registration.endswith(("/CUDA", "/AutogradCUDA")) else None
        if op is None or op in ops or op.namespace != "aten":
            return
        if not is_composite(op) and not is_in_python(op, "AutogradCUDA"):
            return
        usual = torch.library.get_kernel(op, "AutogradCPU")

        @untraced
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            if is_in_python(op, "AutogradCUDA") and goes_to_the_gpu(op, args, kwargs):
                return op._op_dk(_KEYS.AutogradCUDA, *args, **kwargs)
            if is_composite(op) and is_overridden(op) and goes_to_the_gpu(op, args, kwargs):
                return call_override(op, args, kwargs)
            return usual.call_boxed(keys, *args, **kwargs)

        ops.add(op)
        register(routes, op, kernel, "AutogradCPU", with_keyset=True, allow_override=True)

    def noting(library: Any, op_name: Any, fn: Callable[..., Any], dispatch_key: str = "", **options: Any) -> None:
        register(library, op_name, fn, dispatch_key, **options)
        name = op_name if isinstance(op_name, str) else op_name.name()
        registration = f"{library.ns}/{name.rpartition('::')[2]}/{dispatch_key or library.dispatch_key}"
        if registration.endswith("/CUDA") and not options.get("with_keyset"):
            _functions[registration] = fn
        route(registration)

    with (
        torch.library._scoped_library("aten", "IMPL") as routes,
        mock.patch.object(torch.library.Library, "impl", noting),
    ):
        for registration in [each for each in torch.library._impls if each.endswith("CUDA")]:
            route(registration)
        try:
            yield
        finally:
            _functions.clear()
