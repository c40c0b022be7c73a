"""The memory of one launch. Every access is checked against the storage of the argument that its pointer came from."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import torch

from fkverify.emulation.formats import Array, held, stored, unsigned
from fkverify.errors import EmulationUnsupported, OutOfBounds

# Each argument gets its own range of made-up addresses, so an address, however wild, names the argument it came from.
# Real addresses, read from a table of pointers, fall below the first range.
_RANGE_BITS = 50

_ATOMICS: dict[str, Any] = {
    "add": np.add,
    "fadd": np.add,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: np.where(unsigned(old) > unsigned(new), old, new),
    "umin": lambda old, new: np.where(unsigned(old) < unsigned(new), old, new),
    "exch": lambda old, new: new,
}


class Memory:
    def __init__(self) -> None:
        self._arguments: list[tuple[str, torch.Tensor, Array]] = []

    def map(self, name: str, tensor: torch.Tensor) -> int:
        """Gives the tensor's first element an address."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        raw: Any = (ctypes.c_uint8 * size).from_address(storage.data_ptr()) if size else b""
        self._arguments.append((name, tensor, np.frombuffer(raw, np.uint8)))
        return (len(self._arguments) << _RANGE_BITS) + int(tensor.storage_offset()) * tensor.element_size()

    def _locate(self, addresses: Array, element: str, verb: str) -> list[tuple[Any, Array, Array]]:
        """Splits flat addresses by argument: which of them, the argument's elements, and the indices into those."""
        dtype, half = stored(element), 1 << (_RANGE_BITS - 1)
        low, high = int(addresses.min()), int(addresses.max())
        number = (low + half) >> _RANGE_BITS
        if number != (high + half) >> _RANGE_BITS:
            numbers = (addresses + half) >> _RANGE_BITS
            groups = [numbers == each for each in np.unique(numbers)]
            return [(group, *self._locate(addresses[group], element, verb)[0][1:]) for group in groups]
        if number == 0 and low > 0:
            raise EmulationUnsupported("emulation cannot follow a pointer that is not derived from a tensor argument")
        if not 1 <= number <= len(self._arguments):
            raise OutOfBounds(f"{verb} at address {low:#x}, which belongs to no argument")
        name, tensor, raw = self._arguments[number - 1]
        base = number << _RANGE_BITS
        if low < base or high + dtype.itemsize > base + raw.size:
            index = ((low if low < base else high) - base) // tensor.element_size() - tensor.storage_offset()
            raise OutOfBounds(f"{verb} at offset {index} of `{name}`, a tensor of shape {list(tensor.shape)}")
        if int(np.bitwise_or.reduce(addresses)) % dtype.itemsize:
            raise OutOfBounds(f"misaligned {verb} of {element} in `{name}`")
        elements = raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        return [(slice(None), elements, (addresses - base) >> (dtype.itemsize.bit_length() - 1))]

    def _gather(self, addresses: Array, element: str) -> Array:
        values = np.empty(addresses.shape, held(element))
        for which, elements, indices in self._locate(addresses, element, "load"):
            values[which] = elements.take(indices)
        return values

    def load(self, element: str, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        if mask is None or mask.all():
            return self._gather(pointers.ravel(), element).reshape(pointers.shape)
        pointers, mask, other = np.broadcast_arrays(
            pointers, mask, np.zeros(1, held(element)) if other is None else other
        )
        values = other.copy()
        if mask.any():
            values[mask] = self._gather(pointers[mask], element)
        return values

    def store(self, element: str, pointers: Array, values: Array, mask: Array | None = None) -> None:
        if mask is None or mask.all():
            pointers, values = (each.ravel() for each in np.broadcast_arrays(pointers, values))
        else:
            pointers, values, mask = np.broadcast_arrays(pointers, values, mask)
            pointers, values = pointers[mask], values[mask]
        for which, elements, indices in self._locate(pointers, element, "store") if pointers.size else ():
            elements[indices] = values[which].astype(elements.dtype, copy=False)

    def atomic(self, kind: str, element: str, pointers: Array, values: Array, condition: Array) -> Array:
        """Returns the old values. `condition` is the mask, or for "cas" the values to compare with."""
        old = np.zeros(pointers.shape, held(element))
        waiting = np.arange(pointers.size) if kind == "cas" else np.flatnonzero(condition)
        while waiting.size:  # lanes that share an address take turns
            turn = waiting[np.unique(pointers.flat[waiting], return_index=True)[1]]
            before = old.flat[turn] = self._gather(pointers.flat[turn], element)
            if kind == "cas":
                after = np.where(before == condition.flat[turn], values.flat[turn], before)
            else:
                after = _ATOMICS[kind](before, values.flat[turn])
            self.store(element, pointers.flat[turn], after)
            waiting = np.setdiff1d(waiting, turn, assume_unique=True)
        return old
