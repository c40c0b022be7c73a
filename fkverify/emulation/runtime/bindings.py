"""Leads Python's calls of CUDA, through `cuda.bindings`, to `api`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from fkverify.emulation.runtime import api, calls

# These need no GPU, or only make a structure.
_LEFT_REAL = re.compile(r"GetError(Name|String)$|^cuda[A-Z]\w*ChannelDesc$")
# A pointer to a result that is not among the first arguments, or an array, is passed otherwise in Python.
_OTHERWISE_IN_PYTHON = re.compile(
    r"Launch|TensorMap|Load|GetKernel$|GetFunction$|Attributes$|Symbol|Capturing|Entry|Name$"
)
_HANDLES = {"Stream": ("CUstream", "cudaStream_t"), "Event": ("CUevent", "cudaEvent_t")}
_stand_ins: dict[ModuleType, dict[str, Any]] = {}


def _word(value: Any) -> int:
    """A number, an enumeration, a handle, a structure or a buffer, as C would pass it."""
    if isinstance(value, np.ndarray):
        return int(value.ctypes.data)
    if value is None or hasattr(value, "__int__"):
        return 0 if value is None else int(value)
    return int(value.getPtr())


def _standing_in(module: ModuleType, name: str) -> Callable[..., tuple[Any, ...]]:
    is_runtime = name.startswith("cuda")
    status = module.cudaError_t if is_runtime else module.CUresult
    if name == "cuDeviceGetName":
        return lambda size, device: (status(api.SUCCESS), calls.gpu().gpu.encode()[: size - 1].ljust(size, b"\0"))
    function = None if _OTHERWISE_IN_PYTHON.search(name) else api.FUNCTIONS.get(api.plain_name(name))
    handle = next((getattr(module, types[is_runtime]) for word, types in _HANDLES.items() if word in name), int)

    def call(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
        if function is None:
            calls.lack(f"`{name}` of cuda.bindings")
        try:
            results = function.run(*map(_word, (*args, *kwargs.values())[: len(function.takes)]))
        except api.CudaError as error:
            return status(error.code), *[None] * len(function.gives)
        if function.returns_itself:
            return (status(results),)
        listed = zip(function.gives, results if len(function.gives) > 1 else [results], strict=False)
        return status(api.SUCCESS), *(handle(value) if format == "q" else value for format, value in listed)

    return call


@contextlib.contextmanager
def served(module: ModuleType) -> Iterator[None]:
    """Leads a module's functions to the stand-in. `module` is `cuda.bindings.driver` or `cuda.bindings.runtime`."""
    if module not in _stand_ins:
        functions = (name for name, value in vars(module).items() if callable(value) and not isinstance(value, type))
        names = [name for name in functions if re.match(r"cu(da)?[A-Z]", name) and not _LEFT_REAL.search(name)]
        _stand_ins[module] = {name: _standing_in(module, name) for name in names}
    before = {name: vars(module)[name] for name in _stand_ins[module]}
    vars(module).update(_stand_ins[module])
    try:
        yield
    finally:
        vars(module).update(before)
