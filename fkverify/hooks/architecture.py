"""Makes `torch.cuda` describe a GPU that is not there, to every caller but torch itself."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib.machinery
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
from triton.backends.compiler import GPUTarget

from fkverify.errors import CannotVerify, unknown
from fkverify.hooks.tensors import POSED_DEVICE

_LEFT_ALONE = {"torch", "triton", "fkverify", "sympy", "numpy", "hypothesis", "_pytest", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Architecture:
    name: str
    gpu: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_kib: int

    @property
    def is_amd(self) -> bool:
        return self.name.startswith("gfx")

    @property
    def target(self) -> GPUTarget:
        return GPUTarget("hip", self.name, 64) if self.is_amd else GPUTarget("cuda", int(self.name[3:]), 32)

    def properties(self) -> SimpleNamespace:
        return SimpleNamespace(
            name=self.gpu,
            major=self.capability[0],
            minor=self.capability[1],
            gcnArchName=self.name if self.is_amd else self.gpu,
            multi_processor_count=self.multiprocessors,
            shared_memory_per_block_optin=self.shared_kib << 10,
            warp_size=self.target.warp_size,
            total_memory=80 << 30,
        )


ARCHITECTURES = {
    each.name: each
    for each in (
        Architecture("sm_80", "NVIDIA A100", (8, 0), 108, 163),
        Architecture("sm_90", "NVIDIA H100", (9, 0), 132, 227),
        Architecture("sm_100", "NVIDIA B200", (10, 0), 148, 227),
        Architecture("sm_103", "NVIDIA B300", (10, 3), 148, 227),
        Architecture("sm_120", "NVIDIA GeForce RTX 5090", (12, 0), 170, 99),
        Architecture("gfx942", "AMD Instinct MI300X", (9, 4), 304, 64),
    )
}


def load(name: str) -> Architecture:
    spelled = name.strip().lower().replace("sm_", "sm").replace("sm", "sm_").removesuffix("a")
    if spelled not in ARCHITECTURES:
        raise CannotVerify(unknown("architecture", name, ARCHITECTURES))
    return ARCHITECTURES[spelled]


def _answers(architecture: Architecture) -> dict[str, Any]:
    return {
        "current_device": 0,
        "get_device_capability": architecture.capability,
        "get_device_name": architecture.gpu,
        "get_device_properties": architecture.properties(),
    }


def _or_else(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
    def ask(*args: Any, **kwargs: Any) -> Any:
        try:
            return real(*args, **kwargs)
        except (AssertionError, RuntimeError, ValueError):
            if _is_torch(sys._getframe(1)):
                raise
            return answer

    return ask


def _is_torch(frame: FrameType) -> bool:
    """These get the truth. Our kernels are a target like any other."""
    module = frame.f_globals.get("__name__", "")
    return module.partition(".")[0] in ("torch", "triton", "fkverify") and not module.startswith("fkverify.kernels")


@contextlib.contextmanager
def where_missing(architecture: Architecture) -> Iterator[None]:
    """Answers the questions that would raise for a CPU tensor, and lets `torch.cuda.device` take one."""
    real_init = torch.cuda.device.__init__

    def init(self: Any, device: Any) -> None:
        on_cpu = device is POSED_DEVICE or str(device) == "cpu" or not torch.cuda.is_available()
        real_init(self, -1 if on_cpu else device)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(torch.cuda.device, "__init__", init))
        for name, answer in {**_answers(architecture), "synchronize": None, "set_device": None}.items():
            stack.enter_context(mock.patch.object(torch.cuda, name, _or_else(getattr(torch.cuda, name), answer)))
        yield


def _forget_cached_answers() -> None:
    for each in gc.get_objects():
        is_cache = type(each) is functools._lru_cache_wrapper
        module = str(getattr(each, "__module__", "")) if is_cache else ""
        if module == "fkverify.kernels._host" or (is_cache and module.partition(".")[0] not in _LEFT_ALONE):
            each.cache_clear()


def _unimport(new: set[str], importers: set[str]) -> None:
    """A package with native code stays: loading that twice can abort the process."""

    def packages(names: Iterable[str]) -> set[str]:
        return {name.partition(".")[0] for name in names}

    suffixes = tuple(importlib.machinery.EXTENSION_SUFFIXES)
    native = packages(name for name in new if str(vars(sys.modules[name] or sys).get("__file__")).endswith(suffixes))
    askers = packages(importers & new) - _LEFT_ALONE
    for name in new:
        if (name in importers or packages([name]) <= askers) and not packages([name]) <= native:
            del sys.modules[name]


@contextlib.contextmanager
def posing_as(architecture: Architecture) -> Iterator[None]:
    """Answers every question, even on a machine with another GPU.

    What others keep of the answers does not outlast the block: their `functools` caches are cleared, and a package
    that asked while it was being imported is imported afresh next time.
    """
    importers: set[str] = set()

    def posing(real: Callable[..., Any], answer: Any) -> Callable[..., Any]:
        def ask(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():  # looking at frames would break the graph
                return answer
            frame: FrameType | None = sys._getframe(1)
            if frame is None or _is_torch(frame):
                return real(*args, **kwargs)
            while frame:
                if frame.f_code.co_name == "<module>":
                    importers.add(frame.f_globals.get("__name__", ""))
                frame = frame.f_back
            return answer

        return ask

    before = set(sys.modules)
    answers = {**_answers(architecture), "is_available": True, "device_count": 1}
    with contextlib.ExitStack() as stack:
        stack.enter_context(where_missing(architecture))
        for name, answer in answers.items():
            real = getattr(torch.cuda, name)
            stack.enter_context(mock.patch.object(torch.cuda, name, posing(real, answer)))
        stack.enter_context(mock.patch.object(torch, "version", _Version(torch.version, architecture)))
        stack.callback(_forget_cached_answers)
        _forget_cached_answers()
        try:
            yield
        finally:
            _unimport(set(sys.modules) - before, importers)


class _Version:
    """`torch.version`, whose `hip` is how libraries tell AMD from NVIDIA."""

    def __init__(self, real: Any, architecture: Architecture) -> None:
        self._real, self._hip = real, "6.4.0" if architecture.is_amd else None

    def __getattr__(self, name: str) -> Any:
        if name == "hip" and (torch.compiler.is_dynamo_compiling() or not _is_torch(sys._getframe(1))):
            return self._hip
        return getattr(self._real, name)
