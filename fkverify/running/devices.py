"""Where a check runs: on a GPU, or in emulation."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from fkverify.emulation import as_on_a_gpu
from fkverify.errors import CannotVerify
from fkverify.records import architectures
from fkverify.records.results import EMULATED, emulated_arch, emulated_label
from fkverify.running import heap

TorchDevice = torch.device
_OBJECTS_BETWEEN_COLLECTIONS, _ELEMENTS_WORTH_COLLECTING = 20_000, 1 << 19


@dataclass(frozen=True)
class Device:
    torch: TorchDevice
    label: str

    @property
    def arch(self) -> str | None:
        """The architecture that is emulated, or None on a GPU."""
        return emulated_arch(self.label)

    @property
    def emulated(self) -> bool:
        return self.arch is not None

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes this the current device, or starts its emulation.

        With one CPU thread: cases are small, and beside other workers torch's threads mostly wait for each other.
        """
        threads, thresholds = torch.get_num_threads(), gc.get_threshold()
        torch.set_num_threads(1)
        if self.emulated:  # collecting takes a tenth of the time. On a GPU, garbage may hold scarce memory.
            gc.set_threshold(max(thresholds[0], _OBJECTS_BETWEEN_COLLECTIONS) if thresholds[0] else 0)
        try:
            with heap.reusing_memory(), as_on_a_gpu(self.arch) if self.emulated else torch.cuda.device(self.torch):
                yield
        finally:
            torch.set_num_threads(threads)
            gc.set_threshold(*thresholds)
            if not self.emulated and not self.lost():
                torch.cuda.empty_cache()  # other workers may share this GPU

    def synchronize(self) -> None:
        if not self.emulated:
            torch.cuda.synchronize(self.torch)

    def lost(self) -> bool:
        """Whether the GPU is lost.

        After an illegal access or a failed assertion, every later CUDA call in the process fails.
        """
        try:
            self.synchronize()
        except RuntimeError:
            return True
        return False


def free_garbage(elements: int) -> None:
    """After work on tensors of this size. torch's walks of nested arguments leave them in cycles, which are young."""
    if elements > _ELEMENTS_WORTH_COLLECTING:
        gc.collect(1)


def any_lost() -> bool:
    return torch.cuda.is_initialized() and load().lost()


def load(name: object = None, arch: str | None = None) -> Device:
    """`cuda`, `cuda:N`, or `cpu` (also called `emulated`). By default the current GPU, if there is one.

    `arch` is the GPU to emulate, so it makes `cpu` the default.
    """
    text = str(name or ("cuda" if torch.cuda.is_available() and not arch else "cpu")).lower()
    if text in ("cpu", EMULATED):
        emulated = architectures.load(arch or architectures.DEFAULT)
        return Device(torch.device("cpu"), emulated_label(emulated.name))
    if arch:
        raise CannotVerify(f"the architecture {arch} is emulated, which needs the device cpu and not {text}")
    kind, colon, number = text.partition(":")
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise CannotVerify(f"unknown device {text!r}; known: cuda, cuda:N, cpu")
    if int(number or 0) >= torch.cuda.device_count():
        raise CannotVerify(f"there is no {text}: torch sees {torch.cuda.device_count()} GPUs; cpu emulates one")
    index = int(number) if number else torch.cuda.current_device()
    return Device(torch.device("cuda", index), torch.cuda.get_device_name(index))
