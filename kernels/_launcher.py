"""Launches a Triton kernel again without Triton's search for its compiled form, which takes longer than a small call.

Triton compiles for each tensor's dtype and alignment, and for some properties of every other argument. The key here
has the former, and the other arguments whole. So launches with one key are sure to need the same code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

_ALIGNMENT = 16  # bytes: all that Triton asks of an address
_MOST_KEYS = 4096  # each new size adds one, so a server would gather them for ever
_SETTINGS = triton.knobs.runtime

Complete = Callable[..., tuple[Any, ...]]  # all of a launch's arguments, from those that change


class Memory(dict[tuple[Any, ...], Any]):
    """What was worked out for earlier calls."""

    cache_clear = dict.clear

    def keep(self, key: tuple[Any, ...], value: Any) -> Any:
        if len(self) >= _MOST_KEYS:
            self.clear()
        self[key] = value
        return value


_compiled = Memory()


def with_addresses(arguments: tuple[Any, ...], key: list[Any]) -> tuple[Any, ...]:
    """Also adds the arguments to `key`, in forms that hash without running Python code."""
    passed = []
    for argument in arguments:
        kind = type(argument)
        if kind is int or argument is None:
            key.append(argument)
        elif issubclass(kind, Tensor):
            dtype, argument = argument.dtype, argument.data_ptr()
            key.append((dtype, argument % _ALIGNMENT == 0))
        elif kind is tuple:
            key.append((tuple, len(argument)))
            argument = with_addresses(argument, key)
        elif kind is constexpr:
            key.append((kind, type(argument.value), argument.value))
        elif kind is triton.JITFunction:
            key.append(argument.fn)
        elif kind is TensorDescriptor:
            key.append((argument.base.dtype, *argument.block_shape))
        else:  # with its type, as 1.0 and True equal 1
            key.append((kind, argument))
        passed.append(argument)
    return tuple(passed)


def _is_profiled() -> bool:
    """A profiler adds itself to Triton's chain of hooks, or takes the chain's place."""
    hook = _SETTINGS.launch_enter_hook
    return bool(getattr(hook, "calls", hook))


def run(
    kernel: Any,
    grid: tuple[int, ...],
    device: int,
    options: dict[str, Any],
    complete: Complete | None,
    *arguments: Any,
) -> None:
    """`grid` has three sizes. `complete` stands in the key for the arguments that it adds, so none is looked at."""
    # With `run` in the key, a tool that replaces it sees the launches too.
    parts = [kernel.fn, type(kernel).run, device, complete, *options.items()]
    passed, key = with_addresses(arguments, parts), tuple(parts)
    if (known := _compiled.get(key)) is not None and not _is_profiled():
        compiled, current_stream = known
        no_hooks, passed = (None, None, None), complete(*passed) if complete else passed
        compiled.run(*grid, current_stream(device), compiled.function, compiled.packed_metadata, *no_hooks, *passed)
        return
    compiled = kernel.run(*(complete(*arguments) if complete else arguments), grid=grid, warmup=False, **options)
    if isinstance(compiled, CompiledKernel):  # in emulation it is not
        _compiled.keep(key, (compiled, triton.runtime.driver.active.get_current_stream))
