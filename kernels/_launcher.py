"""Launches a Triton kernel again without Triton's search for its compiled form, which takes longer than a small call.

Triton compiles for each tensor's dtype and alignment, and for some properties of every other argument. The key here
has the former, and the other arguments whole. So launches with one key are sure to need the same code.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import triton
from torch import Tensor
from triton.compiler import CompiledKernel
from triton.language import constexpr
from triton.tools.tensor_descriptor import TensorDescriptor

_ALIGNMENT = 16  # bytes: all that Triton asks of an address
_MOST_KEYS = 4096  # each new size adds one, so a server would gather them for ever
_SETTINGS = triton.knobs.runtime

Complete = Callable[[list[Any]], Sequence[Any]]  # all of a launch's arguments, from its tensors


class BoundedCache(dict[tuple[Any, ...], Any]):
    """What was worked out for earlier calls."""

    cache_clear = dict.clear

    def keep(self, key: tuple[Any, ...], value: Any) -> Any:
        if len(self) >= _MOST_KEYS:
            self.clear()
        self[key] = value
        return value


_compiled = BoundedCache()


def with_addresses(arguments: tuple[Any, ...], key: list[Any]) -> tuple[Any, ...]:
    """The arguments with each tensor as its address.

    Also adds the arguments to `key`, in forms that hash without running Python code.
    """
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


def _first_launch(
    kernel: Any, grid: tuple[int, ...], device: int, options: dict[str, Any], arguments: Sequence[Any]
) -> Callable[[Sequence[Any]], None] | None:
    """Launches through Triton. What it returns repeats that, with other addresses in place of the tensors."""
    compiled = kernel.run(*arguments, grid=grid, warmup=False, **options)
    if not isinstance(compiled, CompiledKernel):  # in emulation
        return None
    start, current_stream = partial(compiled.run, *grid), triton.runtime.driver.active.get_current_stream
    function, metadata = compiled.function, compiled.packed_metadata

    def again(passed: Sequence[Any], _loaded: Any = compiled) -> None:
        start(current_stream(device), function, metadata, None, None, None, *passed)  # with no hooks

    return again


def run(kernel: Any, grid: tuple[int, ...], device: int, options: dict[str, Any], arguments: tuple[Any, ...]) -> None:
    """Launches a kernel. `grid` has three sizes."""
    # With `run` in the key, a tool that replaces it sees the launches too.
    parts = [kernel.fn, type(kernel).run, device, grid, *options.items()]
    passed, key = with_addresses(arguments, parts), tuple(parts)
    if (again := _compiled.get(key)) and not _is_profiled():
        again(passed)
    else:
        _compiled.keep(key, _first_launch(kernel, grid, device, options, arguments))


def with_prepared_ends(
    kernel: Any, grid: tuple[int, ...], device: int, options: dict[str, Any], last: tuple[Any, ...]
) -> Callable[..., None]:
    """`run` for a launch whose `last` arguments never change, and whose `first` are descriptors or None that never
    change their kind. Only those between them are looked at."""
    known, kind = BoundedCache(), type(kernel)

    def launch(first: tuple[Any, ...], between: tuple[Any, ...]) -> None:
        parts = [kind.run]
        passed, key = with_addresses(between, parts), tuple(parts)
        if (again := known.get(key)) and not _is_profiled():
            again(first + passed + last)
        else:
            known.keep(key, _first_launch(kernel, grid, device, options, first + between + last))

    return launch


def prepared(
    kernel: Any, grid: tuple[int, ...], device: int, options: dict[str, Any], complete: Complete
) -> Callable[..., None]:
    """`run` for a launch of which only the tensors change, so that no other argument is looked at."""
    known: dict[tuple[Any, ...], Any] = {}
    kind = type(kernel)

    def launch(*tensors: Tensor | None) -> None:
        addresses: list[int | None] = []
        key = [kind.run]
        for tensor in tensors:
            if tensor is None:
                addresses.append(None)
                key.append(None)
            else:
                addresses.append(address := tensor.data_ptr())
                key.append((tensor.dtype,) if address % _ALIGNMENT else tensor.dtype)
        if (again := known.get(tuple(key))) and not _is_profiled():
            again(complete(addresses))
        else:
            known[tuple(key)] = _first_launch(kernel, grid, device, options, complete(list(tensors)))

    return launch
