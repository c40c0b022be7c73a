"""Finds the tensor behind a kernel's argument. Triton takes any object with `data_ptr()` and `dtype` for a pointer."""

from __future__ import annotations

import gc
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_MOST_STEPS = 4  # from the object to its dict, to a closure or a method, to its cell, to the tensor


def _tensors_near(value: Any) -> Iterator[Tensor]:
    level = [value]
    for _ in range(_MOST_STEPS + 1):
        yield from (each for each in level if isinstance(each, Tensor))
        level = [each for each in level if not isinstance(each, Tensor | type | ModuleType)]
        level = [each for each in gc.get_referents(*level) if not (isinstance(each, dict) and "__builtins__" in each)]


def _holds(tensor: Tensor, address: int) -> bool:
    storage = tensor.untyped_storage()
    return address == tensor.data_ptr() or 0 <= address - storage.data_ptr() < storage.nbytes()


def _is_a_pointer_object(value: Any) -> bool:
    return not isinstance(value, Tensor) and hasattr(value, "data_ptr") and hasattr(value, "dtype")


def holder_of(value: Any) -> Any:
    """The tensor that a descriptor or a pointer object refers to. Any other value is returned as it is."""
    if _is_a_pointer_object(value):
        address = value.data_ptr()
        return next((tensor for tensor in _tensors_near(value) if _holds(tensor, address)), value)
    base = getattr(value, "base", None)
    return base if isinstance(base, Tensor) else value


def as_tensor(value: Any) -> Any:
    """A pointer object as a tensor that starts at its address: its holder, or the rest of that one's storage."""
    if not _is_a_pointer_object(value) or not isinstance(holder := holder_of(value), Tensor):
        return value
    if value.data_ptr() == holder.data_ptr():
        return holder
    storage = holder.untyped_storage()
    offset = value.data_ptr() - storage.data_ptr()
    dtype = torch.uint8 if offset % holder.element_size() else holder.dtype
    with torch._C._DisableTorchDispatch():
        rest = (storage.nbytes() - offset) // dtype.itemsize
        return torch.empty(0, dtype=dtype, device=holder.device).set_(storage, offset // dtype.itemsize, (rest,), (1,))


def tensors_among(arguments: Mapping[str, Any]) -> dict[str, Tensor]:
    """The tensors among a launch's arguments, by name. A tuple's items are named `name[0]` and so on."""
    found: dict[str, Tensor] = {}
    for name, value in arguments.items():
        if isinstance(value, tuple | list):
            found |= tensors_among({f"{name}[{index}]": item for index, item in enumerate(value)})
        elif isinstance(tensor := holder_of(value), Tensor):
            found[name] = tensor
    return found
