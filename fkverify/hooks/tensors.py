"""Makes CPU tensors say that they are on a GPU, to a target's code alone.

A wrapper that falls back to PyTorch on the CPU would otherwise pass with its kernel never seen.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

_TOLD_THE_TRUTH = frozenset({"torch", "triton", "fkverify", "safetensors"})
_GPU = torch.device("cuda", 0)
_REAL: Any = torch._C.TensorBase


class _PosedDevice(str):
    """`cuda:0` to Python. torch reads a device from a string's characters, and those say "cpu"."""

    type, index = _GPU.type, _GPU.index  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PosedDevice) or other in (_GPU, torch.device("cuda"))

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        """Not the GPU's, so that a buffer cached for this device is never handed to a real one."""
        return id(_PosedDevice)

    def __str__(self) -> str:
        return str(_GPU)

    def __repr__(self) -> str:
        return repr(_GPU)


POSED_DEVICE = _PosedDevice("cpu")


def is_a_targets(globals_: dict[str, Any]) -> bool:
    """Of the code that has these globals. Code of no module is taken for torch's: its guards and graphs are such."""
    return str(globals_.get("__name__", "torch")).partition(".")[0] not in _TOLD_THE_TRUTH


def mark(tensor: torch.Tensor, place: str) -> None:
    """Notes that a program has the tensor's memory on the "host" or on the "gpu"."""
    with contextlib.suppress(RuntimeError):  # sparse tensors and functorch's have no storage
        _REAL.untyped_storage(tensor).fkverify_place = place


def place_of(tensor: torch.Tensor) -> str | None:
    """None for a tensor that was not marked, such as the result of an op."""
    try:
        return getattr(_REAL.untyped_storage(tensor), "fkverify_place", None)
    except RuntimeError:
        return None


def is_on_the_host(tensor: torch.Tensor) -> bool:
    return place_of(tensor) == "host"


def _posing(name: str, answer: Any) -> property:
    real, is_cpu = getattr(_REAL, name).__get__, _REAL.is_cpu.__get__

    def ask(tensor: torch.Tensor) -> Any:
        return answer if is_a_targets(sys._getframe(1).f_globals) and is_cpu(tensor) else real(tensor)

    return property(ask)


ANSWERS = {"device": POSED_DEVICE, "is_cuda": True, "is_cpu": False}
_PATCHES = {name: _posing(name, answer) for name, answer in ANSWERS.items()}


@contextlib.contextmanager
def on_a_gpu() -> Iterator[None]:
    with mock.patch.multiple(torch.Tensor, **_PATCHES):  # type: ignore[call-overload]
        yield
