"""The memory of one launch, with floats loaded from the shadows and stored to both."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Array, format_of, held, is_float, round_to
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.unrounded.shadows import Shadows
from fkverify.errors import EmulationUnsupported


class _MappedStorage(NamedTuple):
    start: int  # the address of the storage's first byte
    storage: torch.UntypedStorage


def _active(pointers: Array, mask: Array | None, *others: Array) -> list[Array]:
    """Pointers and their values, flat, without the lanes that are masked off."""
    if mask is None or mask.all():
        return [x.ravel() for x in np.broadcast_arrays(pointers, *others)]
    mask, *whole = np.broadcast_arrays(mask, pointers, *others)
    return [x[mask] for x in whole]


class ShadowedMemory(Memory):
    """Memory whose floats are wide. Every access is also made to the storage itself, which checks it."""

    def __init__(self, shadows: Shadows) -> None:
        super().__init__()
        self._shadows, self._mapped = shadows, list[_MappedStorage]()

    def map(self, name: str, tensor: torch.Tensor) -> int:
        address = super().map(name, tensor)
        start = address - int(tensor.storage_offset()) * tensor.element_size()
        bisect.insort(self._mapped, _MappedStorage(start, tensor.untyped_storage()), key=lambda mapped: mapped.start)
        return address

    def _by_storage(self, addresses: Array) -> Iterator[tuple[_MappedStorage, Any]]:
        """Each storage that flat addresses fall in, and which of them do."""
        if not addresses.size:
            return
        starts = [mapped.start for mapped in self._mapped]
        first, last = (bisect.bisect_right(starts, int(end)) - 1 for end in (addresses.min(), addresses.max()))
        if first < 0:
            raise EmulationUnsupported("with roundings off, a pointer must be derived from a tensor argument")
        if first == last:
            yield self._mapped[first], slice(None)
            return
        numbers = np.searchsorted(starts, addresses, side="right") - 1
        for number in np.unique(numbers):
            yield self._mapped[number], numbers == number

    def _note_integer_access(self, pointers: Array, mask: Array | None, reads: bool, writes: bool) -> None:
        for mapped, _ in self._by_storage(*_active(pointers, mask)):
            if reads:
                self._shadows.note_bits_read(mapped.storage)
            if writes:
                self._shadows.note_write(mapped.storage, None)

    def _follow_into_floats(self, width: int, pointers: Array, mask: Array | None) -> None:
        """Updates the floats' shadows after a store of integers, which are the bits of floats of the same width."""
        (addresses,) = _active(pointers, mask)
        for (start, storage), lanes in self._by_storage(addresses):
            for format in self._shadows.formats_of(storage):
                if format.bits == width:
                    self._shadows.of(storage, format).write_integers((addresses[lanes] - start) // (width // 8))

    def _gather_wide(self, addresses: Array, element: str) -> Array:
        format, values = format_of(element), np.empty(addresses.shape, self._shadows.wide)
        for (start, storage), lanes in self._by_storage(addresses):
            values[lanes] = self._shadows.of(storage, format).read((addresses[lanes] - start) // (format.bits // 8))
        return values

    def load(self, element: str, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        if not is_float(element):
            values = super().load(element, pointers, mask, other)
            self._note_integer_access(pointers, mask, reads=True, writes=False)
            return values
        super().load(element, pointers, mask)
        if mask is None or mask.all():
            return self._gather_wide(pointers.ravel(), element).reshape(pointers.shape)
        pointers, mask, other = np.broadcast_arrays(pointers, mask, np.zeros(1) if other is None else other)
        values = other.astype(self._shadows.wide, order="C")
        values[mask] = self._gather_wide(pointers[mask], element)
        return values

    def store(self, element: str, pointers: Array, values: Array, mask: Array | None = None) -> None:
        if not is_float(element):
            super().store(element, pointers, values, mask)
            self._note_integer_access(pointers, mask, reads=False, writes=True)
            self._follow_into_floats(format_of(element).bits, pointers, mask)
            return
        format, (addresses, values) = format_of(element), _active(pointers, mask, values)
        shadows = [(self._shadows.of(m.storage, format), m, lanes) for m, lanes in self._by_storage(addresses)]
        # By way of fp32, which is quicker. With roundings off, nothing rests on the last bit of what the storage holds.
        super().store(element, addresses, round_to(values.real.astype(held(element)), element))
        for shadow, (start, storage), lanes in shadows:
            shadow.write((addresses[lanes] - start) // (format.bits // 8), values[lanes])
            self._shadows.note_write(storage, format)

    def atomic(self, kind: str, element: str, pointers: Array, values: Array, condition: Array) -> Array:
        """An atomic operation on integers. Floats go through `update`."""
        old = super().atomic(kind, element, pointers, values, condition)
        self._note_integer_access(pointers, None if kind == "cas" else condition, reads=True, writes=True)
        return old

    def update(self, element: str, pointers: Array, mask: Array, new: Callable[[Array, Array], Array]) -> Array:
        """Replaces floats by `new(old, lanes)`, and returns the old ones. Lanes that share an address take turns."""
        old, waiting = np.zeros(pointers.shape, self._shadows.wide), np.flatnonzero(mask)
        while waiting.size:
            addresses, first_at_each = np.unique(pointers.flat[waiting], return_index=True)
            turn = waiting[first_at_each]
            before = old.flat[turn] = self.load(element, addresses)
            self.store(element, addresses, new(before, turn))
            waiting = np.delete(waiting, first_at_each)
        return old
