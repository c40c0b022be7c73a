"""A whole program's tensors: which are on the host, and which hold memory that was never written."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import tensors
from fkverify.hooks.fake_device.placement import Placement, means_the_gpu
from fkverify.hooks.tensors import Location

_LARGEST = 1 << 30  # bytes: a larger buffer is left unfilled, since pages that are never touched cost nothing
# What fresh memory is filled with: a NaN that no arithmetic makes, or an integer far from any index, count or sum.
# Every value of a narrower integer is likely, so those are not watched.
_UNWRITTEN = {
    **dict.fromkeys((torch.float8_e4m3fn, torch.float8_e5m2), 0xFF),
    **dict.fromkeys((torch.float16, torch.bfloat16), 0xFFF5),
    torch.float32: 0xFFF5_FFF5,
    torch.float64: 0xFFFD_FFF5_FFF5_FFF5,
    torch.int32: 0x8BAD_F00D,
    torch.int64: 0x8BAD_F00D_8BAD_F00D,
}
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not torch.compiler.is_compiling()


class _NoSuchGpu(EmulationUnsupported, RuntimeError):
    """A program that needs a second GPU is not wrong. torch raises a RuntimeError."""


class Tracked(Placement):
    """A move between host and GPU copies, as it really would, so a kernel cannot overwrite the host's original."""

    no_such_gpu = _NoSuchGpu

    def made(self, tensor: Tensor, by: str, place: Location | None) -> Tensor:
        if not _is_plain(tensor) or tensor.layout != torch.strided:
            return tensor
        notes = tensors.notes(tensor)
        notes["place"] = place
        if "empty" in by and tensor.dtype in _UNWRITTEN and 0 < tensor.nbytes <= _LARGEST:
            notes["unwritten"] = tensor.element_size(), _UNWRITTEN[tensor.dtype]
            tensor.data.view(_UNSIGNED[tensor.element_size()]).fill_(_UNWRITTEN[tensor.dtype])
        return tensor

    def moved(self, tensor: Tensor, result: Tensor, device: Any) -> Tensor:
        if not _is_plain(result):
            return result
        source, goal = tensors.location_of(tensor), Location.GPU if means_the_gpu(device) else Location.HOST
        # An op's result may be on either side. If it needs a gradient, or is sent to join another tensor, it is
        # most likely on the GPU already; otherwise a copy is the harmless guess.
        if source is None and goal is Location.GPU and (tensor.requires_grad or device is tensors.GPU):
            return result
        if result is tensor and source is not goal:
            result = tensor.clone()
            tensors.notes(result).update(tensors.notes(tensor))
        tensors.notes(result)["place"] = goal
        return result


def is_unwritten(tensor: Tensor, loaded: Array) -> bool:
    """Whether any of what a kernel loaded from the tensor is still as it was allocated."""
    size, bits = tensors.notes(tensor).get("unwritten", (0, 0))
    return loaded.itemsize == size and bool(np.any(loaded.view(f"u{size}") == bits))
