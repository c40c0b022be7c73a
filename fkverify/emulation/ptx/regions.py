"""The memory of a launch, as Python sees it: the arrays behind the engine's `Region`s."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import tables
from fkverify.emulation.ptx.engine.state import BEFORE_LAUNCH, FORBIDDEN, ROOM, AccessRecord, Pool, Region, ShadowCell

COARSEST = 4  # as `Region.shift`: no thread's access is of more than 16 bytes, but for Blackwell's 32
_CELL_WORDS = ctypes.sizeof(ShadowCell) // 4
_VAST, _SPARSENESS = 1 << 26, 64  # bytes of a storage, and how many times those of its elements
_LARGEST_TABLE = 1 << 20  # bytes: a larger tensor is not searched for pointers
_LEAST_ADDRESS, _END_OF_ADDRESSES = 1 << 16, 1 << 47
_zeros = partial(np.zeros, dtype=np.uint8)


class GrowingPool:
    """The array behind a `Pool`. Pages that are never reached cost nothing."""

    def __init__(self, record: Pool, item: Any = AccessRecord) -> None:
        self.record, self._item = record, item
        self._items = np.zeros(0, np.uint8)
        self._resize(8 * ROOM)
        record.count = 1

    def _resize(self, capacity: int) -> None:
        # `np.zeros` may get memory that the heap has kept, and would then clear every page of it.
        pages = mmap.mmap(-1, capacity * ctypes.sizeof(self._item), mmap.MAP_PRIVATE)
        used, self._items = self._items, np.frombuffer(pages, np.uint8)
        self._items[: len(used)] = used
        self.record.items, self.record.capacity = self._items.ctypes.data, capacity

    def __getitem__(self, number: int) -> Any:
        return self._item.from_address(self.record.items + number * ctypes.sizeof(self._item))

    def make_room(self) -> None:
        if self.record.capacity - self.record.count < ROOM:
            self._resize(2 * self.record.capacity)


class Bytes:
    """A region with its arrays. `describe` puts an offset into words."""

    def __init__(self, record: Region, data: Array, describe: Callable[[int], str], key: object) -> None:
        self.record, self.data, self.describe = record, data, describe
        self.key = key  # in `Experience.shifts`
        self.tags: Array | None = None
        self.cells: Array | None = None
        record.data, record.size = data.ctypes.data, len(data)

    def set_tags(self, tags: Array | None) -> None:
        self.tags, self.record.tags = tags, 0 if tags is None else tags.ctypes.data

    def watch(self, shift: int | None, zeros: Callable[[int], Array] = _zeros) -> None:
        """Gives each 2**shift bytes a cell for their accesses. With None it has no cells, and is not checked."""
        count = 0 if shift is None else -(-len(self.data) >> shift)
        self.cells = (
            None if shift is None else zeros((count + 1) * 4 * _CELL_WORDS).view(np.int32).reshape(-1, _CELL_WORDS)
        )
        self.record.cells, self.record.shift = 0 if self.cells is None else self.cells.ctypes.data, shift or 0

    def forbid(self, start: int, stop: int) -> None:
        """The whole cells between these offsets."""
        if self.cells is not None:
            self.cells[-(-start >> self.record.shift) : stop >> self.record.shift, 0] = FORBIDDEN

    def mark_written(self, is_written: Array) -> None:
        """`is_written` has a flag for each byte. The others hold nothing until the kernel writes them."""
        assert self.cells is not None
        size = 1 << self.record.shift
        while not np.array_equal(is_written[::size].repeat(size)[: len(is_written)], is_written):
            size //= 2
        self.refine(size)
        self.cells[: -(-len(is_written) // size), 0] = BEFORE_LAUNCH * is_written[::size]
        self.record.starts_written = False

    def refine(self, size: int) -> None:
        """Gives it a cell for every `size` bytes."""
        assert self.cells is not None
        self.cells = self.cells.repeat((1 << self.record.shift) // size, 0)
        self.record.cells, self.record.shift = self.cells.ctypes.data, size.bit_length() - 1


class TensorBytes(Bytes):
    """A tensor's whole storage."""

    def __init__(self, name: str, tensor: Tensor, number: int) -> None:
        span = tables.storage_range(tensor)
        data = np.ctypeslib.as_array((ctypes.c_uint8 * len(span)).from_address(span.start))
        super().__init__(Region(start=span.start, is_global=True), data, self._describe, number)
        self.name, self.tensor = name, tensor
        self.views = [tensor]  # all that the launch has of this storage
        self.first_store: int | None = None  # the step that first wrote to it
        self._before: list[tuple[Array, Array]] = []  # parts of it, and their bytes before the launch wrote to it

    @property
    def is_sparse(self) -> bool:
        """Whether it is vast for its strides alone, as in a case about offsets. Its races are not looked for."""
        return len(self.data) > _VAST and _SPARSENESS * sum(each.nbytes for each in self.views) < len(self.data)

    def _elements_of(self, view: Tensor) -> Array:
        size = view.element_size()
        strides = [size * stride for stride in view.stride()]
        return np.ndarray(view.shape, f"V{size}", self.data, size * view.storage_offset(), strides)

    def keep_for_a_restart(self) -> None:
        parts = map(self._elements_of, self.views) if self.is_sparse else [self.data]
        self._before = self._before or [(part, part.copy()) for part in parts]

    def restore(self) -> None:
        for part, before in self._before:
            part[...] = before

    def _describe(self, offset: int) -> str:
        tensor = self.tensor
        strides = "" if tensor.is_contiguous() else f" and strides {tensor.stride()}"
        index = offset // tensor.element_size() - tensor.storage_offset()
        return f"offset {index} of `{self.name}`, a tensor of shape {list(tensor.shape)}{strides}"


def _addresses_in(data: bytes | Array) -> list[int]:
    words = np.frombuffer(data, np.uint64, len(data) // 8)
    return words[(words >= _LEAST_ADDRESS) & (words < _END_OF_ADDRESSES)].tolist()  # type: ignore[no-any-return]


class Reachable:
    """The tensors that a kernel may touch: those that its parameters point into, and those that these point into.

    So an access that strays into some other tensor of the program is still a stray one.
    """

    def __init__(self, named: Mapping[str, Tensor]) -> None:
        self._named = [(tables.storage_range(tensor), name, tensor) for name, tensor in named.items()]
        self.tensors: list[TensorBytes] = []
        self._has_looked = False
        self._unknown: list[int] = []  # parameters that may be addresses, of no tensor that was named

    def holder_of(self, address: int) -> TensorBytes | None:
        return next((each for each in self.tensors if 0 <= address - each.record.start < len(each.data)), None)

    def _add(self, name: str, tensor: Tensor) -> None:
        if not len(span := tables.storage_range(tensor)):
            return
        if holder := self.holder_of(span.start):
            holder.views += [tensor] * all(tensor is not each for each in holder.views)
        else:
            self.tensors.append(TensorBytes(name, tensor, len(self.tensors)))

    def add_pointed_at(self, data: bytes | Array) -> None:
        for address in _addresses_in(data):
            found = [(name, tensor) for span, name, tensor in self._named if span.start <= address <= span.stop]
            found.sort(key=lambda each: each[1].data_ptr() != address)
            for name, tensor in found:
                self._add(name, tensor)
            if not found:
                self._unknown.append(address)

    def _tables(self) -> Iterator[Array]:
        for each in list(self.tensors):
            if len(each.data) <= _LARGEST_TABLE and not each.tensor.is_floating_point():
                yield each.data

    def search(self, address: int) -> TensorBytes | None:
        """Looks further, for an address that is in none of the tensors so far."""
        count = -1
        while len(self.tensors) > count and not self.holder_of(address):
            count = len(self.tensors)
            for table in self._tables():
                self.add_pointed_at(table)
            if self._unknown and not self.holder_of(address):
                if tables.holder_of(address) is None and not self._has_looked:
                    tables.look_for_tensors()
                    self._has_looked = True
                tensor = tables.holder_of(address)
                if tensor is not None and any(each in tables.storage_range(tensor) for each in self._unknown):
                    self._add("a tensor that it was given the address of", tensor)
        return self.holder_of(address)

    def nearest(self, address: int) -> TensorBytes | None:
        def distance(each: TensorBytes) -> int:
            return int(max(each.record.start - address, address - each.record.start - len(each.data)))

        return min(self.tensors, key=distance, default=None)

    def restore(self) -> None:
        for each in self.tensors:
            each.restore()
