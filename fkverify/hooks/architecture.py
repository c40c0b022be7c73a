"""Makes `torch.cuda` describe a GPU that is not there, to a target's code alone."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

from fkverify.hooks import caches
from fkverify.hooks.tensors import FAKE_DEVICE
from fkverify.records import architectures

_TOLD_THE_TRUTH = ("torch", "triton", "fkverify")
# An H100's, for every architecture: bytes, bytes, and kHz with the bus's width in bits.
_TOTAL_MEMORY = 80 << 30
_L2_CACHE = 50 << 20
_CLOCKS = {"sm_clock_rate": 1_980_000, "mem_clock_rate": 2_619_000, "mem_bus_width": 5120}
HIP_VERSION = "6.4.0"  # a release of ROCm that supports gfx942


class Architecture(architectures.GpuSpec):
    """An entry of `records.architectures`, as Triton and `torch.cuda` would describe it."""

    @property
    def target(self) -> GPUTarget:
        if self.is_amd:
            return GPUTarget("hip", self.name, self.warp_size)
        return GPUTarget("cuda", int(self.name.removeprefix("sm_")), self.warp_size)

    def properties(self) -> SimpleNamespace:
        major, minor = self.capability
        return SimpleNamespace(
            name=self.gpu,
            major=major,
            minor=minor,
            gcnArchName=self.name if self.is_amd else self.gpu,
            multi_processor_count=self.multiprocessors,
            shared_memory_per_block_optin=self.shared_kib << 10,
            shared_memory_per_block=(64 if self.is_amd else 48) << 10,
            shared_memory_per_multiprocessor=(self.shared_kib + (0 if self.is_amd else 1)) << 10,  # CUDA keeps 1 KiB
            max_threads_per_block=1024,
            max_threads_per_multi_processor=1536 if self.name in ("sm_89", "sm_120") else 2048,
            regs_per_multiprocessor=1 << 16,
            L2_cache_size=_L2_CACHE,
            warp_size=self.warp_size,
            total_memory=_TOTAL_MEMORY,
            is_integrated=0,
            is_multi_gpu_board=0,
        )

    def triton_properties(self) -> dict[str, Any]:
        """The device's properties, under the names that Triton's driver gives them."""
        properties = self.properties()
        return {
            **_CLOCKS,
            "arch": self.target.arch,
            "max_shared_mem": properties.shared_memory_per_block_optin,
            "max_num_regs": properties.regs_per_multiprocessor,
            "max_threads_per_sm": properties.max_threads_per_multi_processor,
            "multiprocessor_count": self.multiprocessors,
            "warpSize": self.warp_size,
        }


ARCHITECTURES = {name: Architecture(**vars(record)) for name, record in architectures.ARCHITECTURES.items()}
DEFAULT = ARCHITECTURES[architectures.DEFAULT]


def of_target(target: GPUTarget) -> Architecture:
    return next(gpu for gpu in ARCHITECTURES.values() if gpu.target == target)


def load(name: str) -> Architecture:
    return ARCHITECTURES[architectures.load(name).name]


def answers(architecture: Architecture) -> dict[str, Any]:
    """What `torch.cuda` would say of this GPU, by the name of the function."""
    return {
        "current_device": 0,
        "get_device_capability": architecture.capability,
        "get_device_name": architecture.gpu,
        "get_device_properties": architecture.properties(),
    }


def _package(module: str) -> str:
    return module.partition(".")[0]


def _is_told_the_truth(caller: FrameType, target_packages: tuple[str, ...]) -> bool:
    module = caller.f_globals.get("__name__", "")
    return _package(module) in _TOLD_THE_TRUTH and not module.startswith(target_packages)


@contextlib.contextmanager
def where_missing(architecture: Architecture, target_packages: tuple[str, ...] = ()) -> Iterator[None]:
    """Answers the questions that would raise for a CPU tensor, and lets `torch.cuda.device` take one.

    torch, Triton and the verifier get the error as usual, but for the `target_packages` inside them.
    """
    real_init = torch.cuda.device.__init__

    def init(self: Any, device: Any) -> None:
        on_cpu = device is FAKE_DEVICE or str(device) == "cpu" or not torch.cuda.is_available()
        real_init(self, -1 if on_cpu else device)  # with -1, it switches to no device

    def with_fallback(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        @functools.wraps(real)
        def ask(*args: Any, **kwargs: Any) -> Any:
            try:
                return real(*args, **kwargs)
            except (AssertionError, RuntimeError, ValueError):
                if _is_told_the_truth(sys._getframe(1), target_packages):
                    raise
                return answer

        return ask

    fake_answers = {**answers(architecture), "synchronize": None, "set_device": None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda.device, "__init__", init))
        for name, answer in fake_answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, with_fallback(getattr(torch.cuda, name), answer)))
        yield


def _unimport(new_modules: set[str], askers: set[str]) -> None:
    """Forgets the new modules that asked for the GPU while being imported, and the rest of their packages.

    A package with native code stays: loading that twice can abort the process.
    """

    def packages(modules: Iterable[str]) -> set[str]:
        return set(map(_package, modules))

    def is_native(module: str) -> bool:
        file = vars(sys.modules[module] or sys).get("__file__")  # not `getattr`, which would wake a lazy module
        return str(file).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))

    native_packages = packages(filter(is_native, new_modules))
    asking_packages = packages(askers & new_modules) - caches.NOT_TARGETS
    for module in new_modules:
        if (module in askers or _package(module) in asking_packages) and _package(module) not in native_packages:
            del sys.modules[module]


def _being_imported(frame: FrameType | None) -> Iterator[str]:
    """The modules whose top-level code is on the stack."""
    while frame:
        if frame.f_code.co_name == "<module>":
            yield frame.f_globals.get("__name__", "")
        frame = frame.f_back


class _FakeVersions:
    """`torch.version`, whose `hip` is how libraries tell AMD from NVIDIA."""

    def __init__(self, real: Any, architecture: Architecture, target_packages: tuple[str, ...]) -> None:
        self._real = real
        self._hip = HIP_VERSION if architecture.is_amd else None
        self._target_packages = target_packages

    def __getattr__(self, name: str) -> Any:
        if name == "hip" and (
            torch.compiler.is_dynamo_compiling() or not _is_told_the_truth(sys._getframe(1), self._target_packages)
        ):
            return self._hip
        return getattr(self._real, name)


@contextlib.contextmanager
def faking(architecture: Architecture, target_packages: tuple[str, ...] = ()) -> Iterator[None]:
    """Answers every question, even on a machine with another GPU. `target_packages` are as in `where_missing`.

    What other libraries keep of the answers does not outlast the block: their `functools` caches are put back, and a
    package that asked while it was being imported is imported afresh next time.
    """
    askers: set[str] = set()

    def answering(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # looking at frames would break the graph
                return answer
            caller = sys._getframe(1)
            if _is_told_the_truth(caller, target_packages):
                return real(*args, **kwargs)
            askers.update(_being_imported(caller))
            return answer

        return ask

    modules_before = set(sys.modules)
    fake_answers = {**answers(architecture), "is_available": True, "device_count": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(where_missing(architecture, target_packages))
        for name, answer in fake_answers.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, answering(getattr(torch.cuda, name), answer)))
        stack.enter_context(
            mock.patch.object(torch, "version", _FakeVersions(torch.version, architecture, target_packages))
        )
        cached = caches.CachedAnswers()
        stack.callback(cached.restore)
        cached.hide()
        try:
            yield
        finally:
            _unimport(set(sys.modules) - modules_before, askers)
