"""Finds the tensor behind an address that `data_ptr()` gave, as in a table of pointers."""

from __future__ import annotations

import contextlib
import gc
import weakref

import torch

_known: list[weakref.ref[torch.Tensor]] = []


def storage_range(tensor: torch.Tensor) -> range:
    with contextlib.suppress(RuntimeError):  # it is sparse, or has no memory
        if not tensor.is_meta:
            storage = tensor.untyped_storage()
            return range(storage.data_ptr(), storage.data_ptr() + storage.nbytes())
    return range(0)


def look_for_tensors() -> None:
    """Lists the living tensors. It is slow, since only the garbage collector knows them."""
    _known[:] = [weakref.ref(item) for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]


def holder_of(address: int) -> torch.Tensor | None:
    """The tensor that holds an address, among those found at the last look."""
    living = (tensor for reference in _known if (tensor := reference()) is not None)
    return next((tensor for tensor in living if address in storage_range(tensor)), None)
