"""Refuses the launches that a GPU, or Triton on its behalf, would refuse."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch

from fkverify.emulation.ir.ttir import Module, Type
from fkverify.errors import LaunchRefused
from fkverify.hooks import descriptors, resources, tensors
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.launches import Specialised

_MOST_THREADS = 1024  # in one program, on every architecture
_TENSOR_MEMORY_COLUMNS = 512  # on sm_100
_WIDEST = 8  # bytes in an element
_is_taken_to_fit = ContextVar("is_taken_to_fit", default=False)


@contextlib.contextmanager
def taken_to_fit() -> Iterator[None]:
    """In this block no launch is refused for its shared or tensor memory, which only the compiler could tell."""
    token = _is_taken_to_fit.set(True)
    try:
        yield
    finally:
        _is_taken_to_fit.reset(token)


def _bytes(element: str, kind: Type) -> int:
    bits = re.match(r"[a-z]+(\d+)", element)
    return math.prod(kind.shape) * (-(-int(bits[1]) // 8) if bits else _WIDEST)


def shared_memory_bound(module: Module, stages: int) -> int:
    """A generous estimate from the IR, which spares most kernels the compiler.

    Each load is buffered for every stage of a pipeline and once more. A product's factors are staged twice, and its
    accumulator once. Any other use is scratch space for one tensor at a time.
    """
    stages = max([stages, *(int(op.attribute("tt.num_stages", "0")) for op in module.operations())])
    total = module.largest_tensor() * _WIDEST
    for op in module.operations():
        if op.name == "tt.load":
            total += (stages + 1) * _bytes(str(op.types[0].pointee), op.types[0])
        elif op.name.startswith("tt.dot"):
            *factors, accumulator = (_bytes(kind.element, kind) for kind in op.types)
            total += 2 * sum(factors) + accumulator
    return total


def _excesses(needs: resources.Needs, gpu: Architecture) -> Iterator[resources.TooLarge]:
    if needs.shared_bytes > gpu.shared_kib << 10:
        yield resources.TooLarge(needs.shared_bytes, gpu.shared_kib << 10, "shared memory")
    if needs.tensor_memory_columns > _TENSOR_MEMORY_COLUMNS:
        yield resources.TooLarge(needs.tensor_memory_columns, _TENSOR_MEMORY_COLUMNS, "tensor memory")


def _require_aligned(name: str, descriptor: Any) -> None:
    """Triton checks a descriptor when the host makes it, but its fields may be set afterwards."""
    base, strides = descriptor.base, list(descriptor.strides)
    if base.data_ptr() % descriptors.ALIGNMENT:
        raise LaunchRefused(f"{descriptors.MISALIGNED_BASE}, and that of `{name}` is not")
    if any(stride * base.dtype.itemsize % descriptors.ALIGNMENT for stride in strides[:-1]):
        raise LaunchRefused(f"{descriptors.MISALIGNED_STRIDE}, and `{name}` has {strides} of {base.dtype}")


class OnTheHost(LaunchRefused, ValueError):
    """A launch that Triton's host code refuses, with a ValueError."""


class LaunchLimits:
    """The limits on launches for one kernel with its constants, on one GPU."""

    def __init__(self, kernel: Specialised, module: Module, gpu: Architecture) -> None:
        self._gpu = gpu
        self._descriptors_made = sum(op.string == descriptors.MISALIGNED_BASE for op in module.operations())
        self._is_small = shared_memory_bound(module, kernel.options.num_stages) <= gpu.shared_kib << 10
        self._fits_if_aligned: bool | None = None

    def _excess(self, kernel: Specialised) -> resources.TooLarge | None:
        """Only aligned loads are pipelined, so what fits with them is taken to fit at any alignment."""
        if self._is_small or _is_taken_to_fit.get():
            return None
        if self._fits_if_aligned is None:
            self._fits_if_aligned = not any(_excesses(resources.needs(resources.aligned(kernel)), self._gpu))
        return None if self._fits_if_aligned else next(_excesses(resources.needs(kernel), self._gpu), None)

    def require(self, kernel: Specialised, programs: int) -> None:
        """Raises if a GPU would refuse the launch. `kernel` has the arguments of one launch."""
        if (threads := kernel.options.num_warps * self._gpu.warp_size) > _MOST_THREADS:
            raise resources.TooLarge(threads, _MOST_THREADS, "threads")
        if excess := self._excess(kernel):
            raise excess
        for name, kind, value in kernel.runtime_arguments():
            if kind.startswith("tensordesc") and descriptors.has_copy_engine(kernel.target):
                _require_aligned(name, value)
            elif isinstance(value, torch.Tensor) and tensors.is_on_the_host(value) and value.numel():
                raise OnTheHost(f"Pointer argument `{name}` cannot be accessed from Triton (cpu tensor?)")
        if self._descriptors_made:
            resources.allocate_descriptors(self._descriptors_made * programs)
