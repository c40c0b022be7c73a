"""Launches a Triton kernel again without Triton's search for its compiled form, which takes longer than a small call.

Triton compiles for each tensor's dtype and alignment, and for some properties of every other argument. The key here
has the former, and the other arguments whole. So launches with one key are sure to need the same code.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

_ALIGNMENT = 16  # bytes: all that Triton asks of an address
_MOST_KEYS = 4096  # each new size adds one, so a server would gather them for ever
_compiled: dict[tuple[Any, ...], Any] = {}


def key_of(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    key: list[Any] = []
    for argument in arguments:
        kind = type(argument)
        if kind is int or argument is None:
            key.append(argument)
        elif kind is tuple:
            key.append(key_of(argument))
        elif kind is TensorDescriptor:
            key.append((argument.base.dtype, *argument.block_shape))
        elif issubclass(kind, Tensor):
            key.append((argument.dtype, argument.data_ptr() % _ALIGNMENT == 0))
        else:  # with its type, as 1.0 and True equal 1
            key.append((kind, argument))
    return tuple(key)


def run(kernel: Any, grid: tuple[int, ...], device: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    # With `run` in the key, a tool that replaces it sees the launches too.
    key = kernel, type(kernel).run, device, key_of(arguments), *options.items()
    if (compiled := _compiled.get(key)) is not None:
        compiled[(*grid, 1, 1)](*arguments)
    elif (compiled := kernel.run(*arguments, grid=grid, warmup=False, **options)) is not None:
        if len(_compiled) >= _MOST_KEYS:
            _compiled.clear()
        _compiled[key] = compiled
