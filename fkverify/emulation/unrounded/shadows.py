"""Beside each storage of floats lies a wider one, its shadow. The storage itself keeps values of its own dtype."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Array
from fkverify.hooks.following import unwatched
from fkverify.records.dtypes import FORMATS, Format, short_name

_MOST_ELEMENTS = 1 << 27  # of one storage: its shadow then takes a GiB or two
Index = Array | slice


@cache
def float_format(dtype: torch.dtype) -> Format | None:
    """A dtype's format, or None for integers and for floats that are packed into bytes."""
    format = FORMATS.get(short_name(dtype))
    return format if format and format.is_float else None


def indices_of(tensor: torch.Tensor) -> Index:
    """Where its elements lie in its storage, in row-major order."""
    start = int(tensor.storage_offset())
    if tensor.is_contiguous():
        return slice(start, start + tensor.numel())
    indices = np.array(start)
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        indices = indices[..., None] + np.arange(size) * stride
    return indices.ravel()


class Shadow:
    """The wide values of one storage, read as one format. Each counts while the storage keeps the bits set with it."""

    def __init__(self, storage: torch.UntypedStorage, format: Format, owner: Shadows) -> None:
        self.format, self.place = format, (storage.data_ptr(), storage.nbytes())
        self._wide, self._lose, self._take_for_floats = owner.wide, owner.lose, owner.take_for_floats
        size = format.bits // 8
        count = storage.nbytes() // size
        buffer: Any = (ctypes.c_uint8 * (count * size)).from_address(storage.data_ptr()) if count else bytearray()
        self.bits = np.frombuffer(buffer, f"u{size}")  # the storage itself
        self.has_other_writers = False  # whether it was seen to be written as another type
        self._is_kept = count <= _MOST_ELEMENTS
        if self._is_kept:
            self._bits_when_set, self._values = self.bits.copy(), self._widened(self.bits)
        else:
            self._lose(f"a storage of {count} elements, which is too large to hold again")

    def _widened(self, bits: Array) -> Array:
        with np.errstate(invalid="ignore"):
            return bits.view(self.format.torch_name).astype(np.float64).astype(self._wide, copy=False)

    def read(self, at: Index) -> Array:
        bits = self.bits[at]
        if not self._is_kept:
            return self._widened(bits)
        is_stale = bits != self._bits_when_set[at]
        if not is_stale.any():
            return self._values[at].copy() if isinstance(at, slice) else self._values[at]
        if not self.has_other_writers:
            self._lose("memory that was written by neither a kernel nor a torch op")
        values = self._values[at].copy()
        values[is_stale] = self._take_for_floats(self._widened(bits[is_stale]), self.format, values[is_stale])
        return values

    def write(self, at: Index, values: Array | None = None) -> None:
        """Sets values, after the storage itself has been written. With no `values`, those in the storage are exact."""
        if self._is_kept:
            self._bits_when_set[at] = bits = self.bits[at]
            self._values[at] = self._widened(bits) if values is None else values

    def write_integers(self, at: Array) -> None:
        """Updates the shadow after a kernel has stored integers of the same width in the storage."""
        self.write(at, self._take_for_floats(self._widened(self.bits[at]), self.format, None))

    def differs(self) -> bool:
        """Whether it holds anything that the storage does not."""
        if not self._is_kept:
            return False
        is_current = (self.bits == self._bits_when_set) & ~np.isnan(self._values)
        return bool((is_current & (self._values != self._widened(self.bits))).any())


class Shadows:
    """The shadows of all storages that a run has touched.

    `wide` is their NumPy dtype. `lose` and `take_for_floats` are those of the `WideMode`.
    """

    def __init__(
        self, wide: Any, lose: Callable[[str], None], take_for_floats: Callable[[Array, Format, Array | None], Array]
    ) -> None:
        self.wide, self.lose, self.take_for_floats = wide, lose, take_for_floats
        self._by_storage: weakref.WeakKeyDictionary[Any, dict[str, Shadow]] = weakref.WeakKeyDictionary()

    def of(self, storage: torch.UntypedStorage, format: Format) -> Shadow:
        """A storage's shadow. A storage that is seen for the first time is taken to be exact."""
        shadows = self._by_storage.setdefault(storage, {})
        shadow = shadows.get(format.name)
        if shadow is None or shadow.place != (storage.data_ptr(), storage.nbytes()):
            shadow = shadows[format.name] = Shadow(storage, format, self)
        return shadow

    def formats_of(self, storage: torch.UntypedStorage) -> list[Format]:
        """The formats of floats in which it has been seen."""
        return [shadow.format for shadow in self._by_storage.get(storage, {}).values()]

    def note_write(self, storage: torch.UntypedStorage, format: Format | None) -> None:
        for shadow in self._by_storage.get(storage, {}).values():
            shadow.has_other_writers |= shadow.format != format

    def note_bits_read(self, storage: torch.UntypedStorage) -> None:
        """Notes that it is read as integers. They are the bits of the rounded values.

        In fp32 that costs no more than its constants do.
        """
        for shadow in self._by_storage.get(storage, {}).values():
            is_narrow = shadow.format.bits < 32 and shadow.place == (storage.data_ptr(), storage.nbytes())
            if is_narrow and shadow.differs():
                self.lose(f"computed {shadow.format.name} values that are read from memory as integers")

    def watch(self, tensor: torch.Tensor) -> None:
        """Gives a tensor its shadow now, so that a write that passes the shadow by will show."""
        if format := float_format(tensor.dtype):
            self.of(tensor.untyped_storage(), format)

    def read(self, tensor: torch.Tensor) -> Array:
        shadow = self.of(tensor.untyped_storage(), FORMATS[short_name(tensor.dtype)])
        if tensor.is_contiguous():
            return shadow.read(indices_of(tensor)).reshape(tuple(tensor.shape))
        # A transposed weight is read in the order of its memory, with no index for each element.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        with unwatched():
            in_order = tensor.detach().permute(order)
        return shadow.read(indices_of(in_order)).reshape(tuple(in_order.shape)).transpose(np.argsort(order))

    def write(self, tensor: torch.Tensor, values: Array | None = None, rounded: Array | None = None) -> None:
        """Sets its wide values. With `rounded`, the tensor itself is given those bits first."""
        storage, format, at = tensor.untyped_storage(), FORMATS[short_name(tensor.dtype)], indices_of(tensor)
        shadow = self.of(storage, format)
        if rounded is not None:
            shadow.bits[at] = rounded.ravel()
        shadow.write(at, None if values is None else values.ravel())
        self.note_write(storage, format)
