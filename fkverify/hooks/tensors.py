"""Makes CPU tensors say that they are on a GPU, to a target's code alone.

A wrapper that falls back to PyTorch on the CPU would otherwise pass with its kernel never seen.
"""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any
from unittest import mock

import torch

from fkverify.hooks.untraced import untraced

_TOLD_THE_TRUTH = frozenset({"torch", "triton", "fkverify", "safetensors"})
GPU = torch.device("cuda", 0)
_REAL: Any = torch._C.TensorBase


class _FakeDevice(str):
    """`cuda:0` to Python. torch reads a device from a string's characters, and those say "cpu"."""

    type, index = GPU.type, GPU.index  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FakeDevice) or other in (GPU, torch.device("cuda"))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        """Not the GPU's, so that a buffer cached for this device is never handed to a real one."""
        return id(_FakeDevice)

    def __str__(self) -> str:
        return str(GPU)

    def __repr__(self) -> str:
        return repr(GPU)


FAKE_DEVICE = _FakeDevice("cpu")


def is_a_targets(globals_: dict[str, Any]) -> bool:
    """Whether the code that has these globals is a target's. Code of no module, such as a guard, counts as torch's."""
    return str(globals_.get("__name__", "torch")).partition(".")[0] not in _TOLD_THE_TRUTH


class Location(Enum):
    HOST = auto()
    GPU = auto()


def notes(tensor: torch.Tensor) -> dict[str, Any]:
    """What the verifier has noted about a tensor. It is kept with the storage, so that views share it."""
    try:
        return vars(_REAL.untyped_storage(tensor))
    except RuntimeError:  # sparse tensors and functorch's have no storage
        return {}


def location_of(tensor: torch.Tensor) -> Location | None:
    """Where a whole program has put it. None if that is not known, as for a gradient."""
    return notes(tensor).get("place")


def is_on_the_host(tensor: torch.Tensor) -> bool:
    return location_of(tensor) is Location.HOST


def storage_bytes(tensor: torch.Tensor) -> memoryview:
    """The whole of a CPU tensor's storage, not a copy. It is valid while the tensor lives."""
    storage = _REAL.untyped_storage(tensor)
    buffer = (ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()) if storage.nbytes() else bytearray()
    return memoryview(buffer).cast("B")


@contextlib.contextmanager
def put_back(changed: Iterable[torch.Tensor]) -> Iterator[None]:
    """Puts these tensors' storages back at the block's end. Autograd is not told."""
    saved = [(tensor, bytes(storage_bytes(tensor))) for tensor in changed]
    try:
        yield
    finally:
        for tensor, contents in saved:
            storage_bytes(tensor)[:] = contents


def _faking(name: str, answer: Any, heeds_places: bool = False) -> property:
    real, is_cpu = getattr(_REAL, name).__get__, _REAL.is_cpu.__get__

    @untraced
    def ask(tensor: torch.Tensor) -> Any:
        is_fake = is_a_targets(sys._getframe(1).f_globals) and is_cpu(tensor)
        return answer if is_fake and not (heeds_places and is_on_the_host(tensor)) else real(tensor)

    return property(ask)


ANSWERS = {"device": FAKE_DEVICE, "is_cuda": True, "is_cpu": False}
_PATCHES = {name: _faking(name, answer) for name, answer in ANSWERS.items()}


@contextlib.contextmanager
def on_a_gpu() -> Iterator[None]:
    with mock.patch.multiple(torch.Tensor, **_PATCHES):  # type: ignore[call-overload]
        yield


_PROGRAMS_PATCHES = {name: _faking(name, answer, True) for name, answer in (ANSWERS | {"device": GPU}).items()}


def in_their_places() -> contextlib.AbstractContextManager[Any]:
    """Has tensors give their true `torch.device`, for a whole program, all of whose calls of torch are translated."""
    return mock.patch.multiple(torch.Tensor, **_PROGRAMS_PATCHES)  # type: ignore[call-overload]


def fake_device_of_torch() -> Any:
    return GPU if vars(torch.Tensor).get("device") is _PROGRAMS_PATCHES["device"] else FAKE_DEVICE
