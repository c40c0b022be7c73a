"""Tensors with poisoned memory around them, so that a stray or missing store shows on any device."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from fkverify.hooks.following import unwatched
from fkverify.records.cases import FAR, HUGE, Recipe

POISONS = (0xFF, 0x7B)  # bytes: a NaN in every float dtype, and a huge finite number
_GUARD = 1 << 15  # bytes on each side: a block of 8192 fp32 elements that lacks its mask
_ALIGNMENT = 512  # bytes, as a GPU's allocator gives
_LARGEST_GUARDED = 1 << 30  # bytes; poisoning more would commit pages that the target may never touch


def bits(tensor: Tensor) -> Tensor:
    """The same memory as integers, so that NaNs compare equal."""
    return tensor.detach().view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def differing_bits(first: Tensor, second: Tensor) -> Tensor:
    """Where two results differ. All NaNs count as one."""
    return (bits(first) != bits(second)) & ~(first.isnan() & second.isnan())


def _pattern(poison: int, size: int) -> int:
    return int.from_bytes([poison] * size, signed=size > 1)


def is_poison(tensor: Tensor, poison: int) -> Tensor:
    return bits(tensor) == _pattern(poison, tensor.element_size())


class Arena:
    """One tensor between two guards. Its storage ends where it does, which lets emulation check each access."""

    def __init__(self, like: Recipe, dtype: torch.dtype, device: torch.device, poison: int, slack: int = 0) -> None:
        self._poison, self._sparse = poison, like.layout in (FAR, HUGE)
        self.filled: Any = slice(-1, None) if like.layout == HUGE else ...
        self._size = like.span * dtype.itemsize
        with unwatched():
            whole = _REAL["empty"](_ALIGNMENT + 2 * _GUARD + self._size + slack, dtype=torch.uint8, device=device)
            start = -whole.data_ptr() % _ALIGNMENT
            self._bytes = whole[start:]
            if not self._sparse:  # pages that are never touched cost no memory
                self._bytes.fill_(poison)
            empty = _REAL["empty"](0, dtype=dtype, device=device)
        storage = whole.untyped_storage()[start + _GUARD : start + _GUARD + self._size]
        self.tensor = empty.set_(storage, like.offset, like.shape, like.strides)

    def _distinct(self, tensor: Tensor) -> Tensor:
        """An expanded tensor cannot be written, but its first row can."""
        strides = self.tensor.stride()
        return tensor if all(strides) else tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]

    def write(self, values: Tensor) -> None:
        with unwatched():
            place, values = self._distinct(self.tensor.data[self.filled]), self._distinct(values[self.filled])
        place.copy_(values)

    def holds(self, values: Tensor) -> bool:
        return torch.equal(bits(self.tensor[self.filled]), bits(values[self.filled].to(self.tensor.dtype)))

    def spilled(self, gaps_too: bool) -> bool:
        """Whether anything outside the tensor was written. Looking at the gaps between its elements erases it."""
        if self._sparse:
            return False
        if gaps_too:
            self._distinct(bits(self.tensor.data)).fill_(_pattern(self._poison, self.tensor.element_size()))
            outside = self._bytes
        else:
            outside = torch.cat([self._bytes[:_GUARD], self._bytes[_GUARD + self._size :]])
        lowest, highest = torch.stack(outside.aminmax()).tolist()  # one wait for the device
        return not lowest == highest == self._poison


_REAL: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name) for name in ("empty", "empty_like", "empty_strided")
}
# The open blocks of `guarded_allocations`, the innermost last: each one's device, poison and arenas.
_watching: list[tuple[torch.device | None, int, list[Arena]]] = []


@functools.cache
def _guarded(allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(allocate)
    def wrapper(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        if (
            torch.compiler.is_compiling()
            or not _watching
            or type(tensor) is not Tensor
            or kwargs.get("out") is not None
        ):
            return tensor
        device, poison, arenas = _watching[-1]
        if device is None:
            tensor.data.zero_()
        usable = tensor.layout == torch.strided and not (tensor.requires_grad or tensor.is_complex())
        if tensor.device != device or not usable or not 0 < tensor.untyped_storage().nbytes() < _LARGEST_GUARDED:
            return tensor
        if tensor.dtype in (torch.uint8, torch.bool) or kwargs.get("pin_memory"):  # workspaces and flags
            return tensor
        like = Recipe(shape=list(tensor.shape), dtype="", values="", strides=list(tensor.stride()))
        arenas.append(Arena(like, tensor.dtype, device, poison))
        return arenas[-1].tensor.detach()

    return wrapper


_ALLOCATORS: Sequence[tuple[Any, str]] = [*((torch, name) for name in _REAL), (Tensor, "new_empty")]


@contextlib.contextmanager
def guarded_allocations(device: torch.device | None, poison: int) -> Iterator[list[Arena]]:
    """Within this block, what Python code gets from `torch.empty` and its kin is poisoned and guarded.

    A dispatch mode would see more, but `torch.compile` runs a function eagerly under one.
    """
    arenas: list[Arena] = []
    with contextlib.ExitStack() as stack:
        for owner, name in _ALLOCATORS:
            if not _watching:  # an outer block's wrappers serve this one too
                stack.enter_context(mock.patch.object(owner, name, _guarded(getattr(owner, name))))
        _watching.append((device, poison, arenas))
        stack.callback(_watching.pop)
        yield arenas


def zeroed_allocations() -> contextlib.AbstractContextManager[list[Arena]]:
    """Zeroes new tensors, for calls whose kernels do not run. An index that was never written is then in range."""
    return guarded_allocations(None, 0)
