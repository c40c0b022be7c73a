"""torch's dispatcher, as emulation needs it for the ops and the tensors of an extension in C++."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from fkverify.hooks import importing
from fkverify.hooks.dispatch import TorchDispatchMode
from fkverify.hooks.untraced import untraced

_COMPOSITE = "CompositeImplicitAutograd"
_CUDA = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
_KEYS_FOR_CUDA = ("CUDA", "CompositeExplicitAutograd", _COMPOSITE)


def _ops_for_cuda() -> set[str]:
    return {op for key in _KEYS_FOR_CUDA for op in torch._C._dispatch_get_registrations_for_dispatch_key(key)}


def registered_by(load: Callable[[], Any]) -> tuple[Any, set[str]]:
    """What `load` returns, and the ops that it gives a kernel for CUDA, such as "mylib::add.out"."""
    before = _ops_for_cuda()
    loaded = load()
    return loaded, _ops_for_cuda() - before


def cuda_kernel(op: str) -> Callable[..., Any]:
    """An op's present kernel for CUDA, which stays the same if another is registered over it."""
    return functools.partial(torch.library.get_kernel(op, "CUDA").call_boxed, _CUDA)


def parameter_names(op: str) -> list[str]:
    name, _, overload = op.partition(".")
    return [argument.name for argument in torch._C._get_schema(name, overload).arguments]


@contextlib.contextmanager
def served_on_the_cpu(op: str, serve: Callable[..., Any]) -> Iterator[None]:
    """Registers `serve` for an op. It takes the place of a kernel for the CPU, if the op has one."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op)
    keys = [key for key in ("CPU", _COMPOSITE) if has(key) and not has("CUDA")] or ["CPU"]

    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return serve(*args, **kwargs)

    with torch.library._scoped_library(op.partition("::")[0], "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            library.impl(op, kernel, keys[0], allow_override=True)
        yield


class _ReplacingResults(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, replace: Callable[[str, Any], Any]) -> None:
        super().__init__()
        self._replace = replace

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._replace(op.__name__.partition(".")[0], op(*args, **(kwargs or {})))


def replacing_results(replace: Callable[[str, Any], Any]) -> contextlib.AbstractContextManager[Any]:
    """Within the block each op returns `replace(its name, its result)`."""
    return _ReplacingResults(replace)


def has_a_backward_pass(library: Path) -> bool:
    """Whether it has a `torch::autograd::Function`."""
    return b"5torch8autograd7CppNode" in library.read_bytes()


def around_backward_passes(wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[None]:
    return importing.wrapped(torch.autograd, "_engine_run_backward", wrapper)
