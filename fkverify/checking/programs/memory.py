"""A whole program's tensors: which are on the host, and which hold memory that was never written."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core import mode
from fkverify.emulation.unrounded.wide_mode import WideMode
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import tensors
from fkverify.hooks.fake_device.dispatching import OpCall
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
# The starts of the names of aten's ops that take tensors from both sides. A result lies where the first tensor does.
_MIXING = (
    *("copy", "index", "_index_put", "_unsafe_index", "set_", "resize_as", "is_", "_foreach", "_fused", "_assert"),
    *("_pack_padded", "_ctc_loss", "_amp", "_nested", "_sparse"),
)
_UNSIGNED = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and not torch.compiler.is_compiling()


class _NoSuchGpu(EmulationUnsupported, RuntimeError):
    """A program that needs a second GPU is not wrong. torch raises a RuntimeError."""


class Tracked(Placement):
    """A move between host and GPU copies, as it really would, so a kernel cannot overwrite the host's original."""

    no_such_gpu = _NoSuchGpu
    is_a_whole_program = True

    def made(self, tensor: Tensor, by: str, place: Location | None) -> Tensor:
        if not _is_plain(tensor) or tensor.layout != torch.strided:
            return tensor
        notes = tensors.notes(tensor)
        notes["place"] = place
        is_fresh = "empty" in by and "unwritten" not in notes  # a library's override of it has allocated already
        if is_fresh and isinstance(mode.current(), WideMode):  # a pattern of bits would pass for a kernel's packing
            tensor.data.zero_()
        elif is_fresh and tensor.dtype in _UNWRITTEN and 0 < tensor.nbytes <= _LARGEST:
            notes["unwritten"] = tensor.element_size(), _UNWRITTEN[tensor.dtype]
            tensor.data.view(_UNSIGNED[tensor.element_size()]).fill_(_UNWRITTEN[tensor.dtype])
        return tensor

    def moved(self, tensor: Tensor, result: Tensor, device: Any) -> Tensor:
        if not _is_plain(result):
            return result
        source, goal = tensors.location_of(tensor), Location.GPU if means_the_gpu(device) else Location.HOST
        # What torch's own code made, such as a gradient, may be on either side. If it needs a gradient, or is sent
        # to join another tensor, it is most likely on the GPU already; otherwise a copy is the harmless guess.
        if source is None and goal is Location.GPU and (tensor.requires_grad or device is tensors.GPU):
            return result
        if result is tensor and source is not goal:
            result = tensor.clone()
            tensors.notes(result).update(tensors.notes(tensor))
        tensors.notes(result)["place"] = goal
        return result


def follow_locations(call: OpCall) -> Callable[[Any], None] | None:
    """Refuses an op on tensors from both sides, as torch does, and notes where its results lie.

    Gradients are left out: a move is a plain copy here, so autograd does not know to move them back.
    """
    if call.is_backward or call.op.namespace != "aten" or not call.tensors:
        return None
    given = call.tensors[:1] if call.name.startswith(_MIXING) else call.tensors
    locations = {tensors.location_of(tensor) for tensor in given}
    if any(tensor.dim() for tensor in given):  # the host's scalars may join the GPU's tensors
        locations = {tensors.location_of(x) for x in given if x.dim() or not tensors.is_on_the_host(x)}
    elif locations != {Location.HOST}:
        locations.discard(Location.HOST)
    locations.discard(None)
    if len(locations) > 1 and call.is_direct:
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
        )
    if len(locations) != 1 or ("device" in call.kwargs and not call.is_direct):  # to torch's code, all is "cpu"
        return None

    def note(returned: Any) -> None:
        for result in call.made(returned):
            tensors.notes(result)["place"] = next(iter(locations))

    return note


def is_unwritten(tensor: Tensor, loaded: Array) -> bool:
    """Whether any of what a kernel loaded from the tensor is still as it was allocated."""
    size, bits = tensors.notes(tensor).get("unwritten", (0, 0))
    return loaded.itemsize == size and bool(np.any(loaded.view(f"u{size}") == bits))


def written_bytes(tensor: Tensor) -> Array | None:
    """For each byte of its storage, whether it has been written since it was allocated. None if all have."""
    size, bits = tensors.notes(tensor).get("unwritten", (0, 0))
    if not size:
        return None
    whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage()).numpy()
    is_written = whole.view(f"u{size}") != bits
    return None if is_written.all() else is_written.repeat(size)
