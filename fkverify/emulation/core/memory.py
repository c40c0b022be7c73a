"""The memory of one launch. Every access is checked against the storage of the argument that its pointer came from."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fkverify.emulation.arithmetic.formats import Array, flush, held, stored, unsigned
from fkverify.emulation.core import tables
from fkverify.errors import OutOfBounds

# Each argument gets its own range of made-up addresses, so an address, however wild, names the argument it came from.
# Real addresses, read from a table of pointers, fall below the first range.
_RANGE_BITS = 50
_HALF_A_RANGE = 1 << (
    _RANGE_BITS - 1
)  # an argument starts in the middle of its range, so a negative offset names it too

_ATOMICS: dict[str, Any] = {
    "add": np.add,
    "fadd": np.add,
    "flushing fadd": lambda old, new: flush(flush(old) + flush(new)),
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "max": np.maximum,
    "min": np.minimum,
    "umax": lambda old, new: np.where(unsigned(old) > unsigned(new), old, new),
    "umin": lambda old, new: np.where(unsigned(old) < unsigned(new), old, new),
    "exch": lambda old, new: new,
}


class _MappedTensor(NamedTuple):
    name: str
    tensor: torch.Tensor
    bytes: Array  # the whole of its storage, not a copy


class _Access(NamedTuple):
    """The part of a load or store that falls in one argument."""

    lanes: Array | slice  # which of the addresses
    elements: Array  # the argument's storage, in the type of the access
    indices: Array  # into `elements`


def _range_number(address: Any) -> Any:
    """Counts the arguments from 1."""
    return (address + _HALF_A_RANGE) >> _RANGE_BITS


class Memory:
    def __init__(self) -> None:
        self._arguments: list[_MappedTensor] = []
        self._shifts: dict[range, int] = {}  # of the storages that real addresses have led to
        self._has_looked = False
        self.changes = 0  # counts the stores, and the atomic operations that changed something
        self._touched: dict[str, set[int]] = {"load": set(), "store": set()}  # the arguments' numbers
        self._ended: set[int] = set()  # those whose storage's last byte was touched
        # Is shown each read: the argument's name and tensor, the elements as stored, and `where`.
        self.on_load: Callable[[str, torch.Tensor, Array, Callable[[], str]], None] | None = None
        # The PTX machine asks this instead: which bytes of a tensor's storage hold a value, or None if all do.
        self.written_bytes: Callable[[torch.Tensor], Array | None] | None = None
        self.where: Callable[[], str] = str  # the line of the operation that is running; the machine sets it
        self.lines_run: set[tuple[str, int]] = set()  # files and lines, callers too; the machine adds to it
        self._recorded: dict[int, tuple[Array, Array]] | None = None  # by address: a storage, and its earlier bytes

    def map(self, name: str, tensor: torch.Tensor) -> int:
        """Gives the tensor's first element an address."""
        storage = tensor.untyped_storage()
        size = storage.nbytes()
        buffer: Any = (ctypes.c_uint8 * size).from_address(storage.data_ptr()) if size else b""
        self._arguments.append(_MappedTensor(name, tensor, np.frombuffer(buffer, np.uint8)))
        return (len(self._arguments) << _RANGE_BITS) + int(tensor.storage_offset()) * tensor.element_size()

    def resolved(self, addresses: Array) -> Array:
        """The addresses, with each real one of a living tensor replaced by a made-up one, as an argument's is."""
        is_real = (addresses > 0) & (addresses < _HALF_A_RANGE)
        if not is_real.any():
            return addresses
        addresses, waiting = addresses.copy(), np.unique(addresses[is_real])
        while waiting.size:
            span, shift = self._real_span(int(waiting[0]))
            addresses[(addresses >= span.start) & (addresses < span.stop)] += shift
            waiting = waiting[waiting >= span.stop]
        return addresses

    def _real_span(self, address: int) -> tuple[range, int]:
        """The real addresses of its storage, and what turns them into made-up ones."""
        for span, shift in self._shifts.items():
            if address in span:
                return span, shift
        if (tensor := tables.holder_of(address)) is None and not self._has_looked:
            self._has_looked = True
            tables.look_for_tensors()
            tensor = tables.holder_of(address)
        if tensor is None:  # an error only if it is used
            return range(address, address + 1), 0
        span = tables.storage_range(tensor)
        self._shifts[span] = self.map("a tensor in a table of pointers", tensor) - tensor.data_ptr()
        return span, self._shifts[span]

    def _locate(self, addresses: Array, element: str, verb: str) -> list[_Access]:
        """Splits flat addresses by argument, and checks them."""
        dtype = stored(element)
        low, high = int(addresses.min()), int(addresses.max())
        number = _range_number(low)
        if number != _range_number(high):
            numbers = _range_number(addresses)
            accesses = []
            for number in np.unique(numbers):
                lanes = numbers == number
                (access,) = self._locate(addresses[lanes], element, verb)
                accesses.append(_Access(lanes, access.elements, access.indices))
            return accesses
        if not 1 <= number <= len(self._arguments):
            raise OutOfBounds(f"{verb} at address {low:#x}, which belongs to no tensor")
        name, tensor, raw = self._arguments[number - 1]
        base = number << _RANGE_BITS
        if low < base or high + dtype.itemsize > base + raw.size:
            stray = low if low < base else high
            index = (stray - base) // tensor.element_size() - tensor.storage_offset()
            strides = "" if tensor.is_contiguous() else f" and strides {tensor.stride()}"
            raise OutOfBounds(f"{verb} at offset {index} of `{name}`, a tensor of shape {list(tensor.shape)}{strides}")
        if int(np.bitwise_or.reduce(addresses)) % dtype.itemsize:
            raise OutOfBounds(f"misaligned {verb} of {element} in `{name}`")
        elements = raw[: raw.size - raw.size % dtype.itemsize].view(dtype)
        indices = (addresses - base) >> (dtype.itemsize.bit_length() - 1)  # quicker than a division
        self._touched[verb].add(number)
        if high + dtype.itemsize == base + raw.size:
            self._ended.add(number)
        if verb == "store" and self._recorded is not None and raw.ctypes.data not in self._recorded:
            self._recorded[raw.ctypes.data] = raw, raw.copy()
        if self.on_load and verb == "load":
            self.on_load(name, tensor, elements.take(indices), self.where)
        return [_Access(slice(None), elements, indices)]

    def tensors(self) -> list[torch.Tensor]:
        return [argument.tensor for argument in self._arguments]

    def largest_storage(self) -> int:
        """The size of the largest argument's storage, in bytes."""
        return max((argument.bytes.size for argument in self._arguments), default=0)

    def start_recording(self) -> None:
        """Has each storage copied before its first store from now on."""
        self._recorded = {}

    def recorded_changes(self) -> dict[int, bytes]:
        """The contents of the storages that have changed since `start_recording`."""
        recorded = (self._recorded or {}).items()
        return {address: now.tobytes() for address, (now, before) in recorded if not np.array_equal(now, before)}

    def undo_recorded(self) -> None:
        for now, before in (self._recorded or {}).values():
            now[:] = before

    def was_updated_in_place(self) -> bool:
        """Whether any storage was both read and written."""
        read, written = (
            {self._arguments[number - 1].bytes.ctypes.data for number in numbers} for numbers in self._touched.values()
        )
        return not read.isdisjoint(written)

    def uses(self) -> list[tuple[torch.Tensor, bool]]:
        """The tensors that were touched, and whether each was written."""
        read, written = self._touched.values()
        return [(self._arguments[number - 1].tensor, number in written) for number in read | written]

    def ends_reached(self, storages: set[int]) -> dict[str, bool]:
        """For each argument that was written, or is in one of these storages: whether its last byte was touched."""
        return {
            argument.name: number in self._ended
            for number, argument in enumerate(self._arguments, 1)
            if number in self._touched["store"] or argument.bytes.ctypes.data in storages
        }

    def _gather(self, addresses: Array, element: str) -> Array:
        values = np.empty(addresses.shape, held(element))
        for lanes, elements, indices in self._locate(addresses, element, "load"):
            values[lanes] = elements.take(indices)
        return values

    def load(self, element: str, pointers: Array, mask: Array | None = None, other: Array | None = None) -> Array:
        if mask is None or mask.all():
            return self._gather(pointers.ravel(), element).reshape(pointers.shape)
        if other is None:
            other = np.zeros(1, held(element))
        pointers, mask, other = np.broadcast_arrays(pointers, mask, other)
        values = other.copy()
        if mask.any():
            values[mask] = self._gather(pointers[mask], element)
        return values

    def store(self, element: str, pointers: Array, values: Array, mask: Array | None = None) -> None:
        if mask is None or mask.all():
            pointers, values = map(np.ravel, np.broadcast_arrays(pointers, values))
        else:
            pointers, values, mask = np.broadcast_arrays(pointers, values, mask)
            pointers, values = pointers[mask], values[mask]
        if pointers.size:
            self.changes += 1
            for lanes, elements, indices in self._locate(pointers, element, "store"):
                elements[indices] = values[lanes].astype(elements.dtype, copy=False)

    def atomic(self, kind: str, element: str, pointers: Array, values: Array, condition: Array) -> Array:
        """Returns the old values. `condition` is the mask, or for "cas" the values to compare with."""
        old = np.zeros(pointers.shape, held(element))
        waiting = np.arange(pointers.size) if kind == "cas" else np.flatnonzero(condition)
        while waiting.size:  # lanes that share an address take turns
            _, first_at_each_address = np.unique(pointers.flat[waiting], return_index=True)
            turn = waiting[first_at_each_address]
            before = old.flat[turn] = self._gather(pointers.flat[turn], element)
            if kind == "cas":
                after = np.where(unsigned(before) == unsigned(condition.flat[turn]), values.flat[turn], before)
            else:
                after = _ATOMICS[kind](before, values.flat[turn])
            changes = self.changes
            self.store(element, pointers.flat[turn], after)
            self.changes = changes + (before.tobytes() != after.tobytes())
            waiting = np.setdiff1d(waiting, turn, assume_unique=True)
        return old
