"""A call from Python into a program's native host code, which calls the stand-in for CUDA's runtime in turn.

An exception cannot pass through that code. So the first one waits here until the call returns, and the device does
no more work meanwhile.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify, EmulationUnsupported, KernelFault, LaunchRefused
from fkverify.hooks import trees
from fkverify.hooks.architecture import Architecture


@dataclass
class NativeCall:
    tensors: dict[str, Tensor] = field(default_factory=dict)  # that it was given or has allocated
    error: BaseException | None = None
    refusal: LaunchRefused | None = None  # of a launch. As in CUDA, the program may fetch it and carry on
    is_refusal_fetched: bool = False
    is_in_cuda: bool = False  # whether it is waiting for the stand-in, whose torch ops are not the program's

    def add(self, name: str, tensor: Tensor) -> None:
        if not any(tensor is known for known in self.tensors.values()):
            self.tensors[f"{name} ({len(self.tensors)})" if name in self.tensors else name] = tensor


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[NativeCall] = []


_thread = _Thread()
_gpus: list[Architecture] = []
# Stands for native code that was entered by a way that is not watched.
_unwatched = [NativeCall()]


def is_emulating() -> bool:
    return bool(_gpus)


def gpu() -> Architecture:
    if not _gpus:
        raise EmulationUnsupported("this kernel was built for emulation: call it inside `with fkverify.emulate():`")
    if _gpus[-1].is_amd:
        fail(EmulationUnsupported(f"CUDA C++ and CuTe DSL need an NVIDIA GPU, and {_gpus[-1].name} is emulated"))
    return _gpus[-1]


def current() -> NativeCall:
    return (_thread.calls or _unwatched)[-1]


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """An error that leaves no way to verify counts even if the program catches it, as one that falls back does."""
    try:
        yield
    except EmulationUnsupported as error:
        fail(error)
    except CannotVerify as error:
        fail(EmulationUnsupported(str(error)))


def fail(error: KernelFault | EmulationUnsupported) -> NoReturn:
    """Raises it so that it counts even if the program catches it."""
    with launches.emulating(""):
        raise error from None


def lack(what: str) -> NoReturn:
    fail(EmulationUnsupported(f"emulation lacks {what}"))


@contextlib.contextmanager
def emulating(architecture: Architecture) -> Iterator[None]:
    _gpus.append(architecture)
    _unwatched.append(call := NativeCall())
    try:
        yield
    finally:
        _gpus.pop()
        _unwatched.pop()
    if error := call.error or call.refusal:
        raise error


@contextlib.contextmanager
def native(arguments: Mapping[str, Any]) -> Iterator[NativeCall]:
    """Surrounds one such call. The tensors in `arguments` get their names from its keys."""
    call = NativeCall(dict(current().tensors))
    for name, value in arguments.items():
        for path, leaf in trees.flattened(value)[0]:
            if isinstance(leaf, Tensor):
                call.add(name + path, leaf)
    _thread.calls.append(call)
    try:
        yield call
    except Exception:
        if not (call.error or call.refusal):  # otherwise it only follows from that
            raise
        call.is_refusal_fetched = False
    finally:
        _thread.calls.pop()
    if error := call.error or (None if call.is_refusal_fetched else call.refusal):
        raise error


def named(names: list[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """A call's arguments by name. `names` are those of the first parameters, as far as they are known."""
    return {names[at] if at < len(names) else f"argument {at}": value for at, value in enumerate(args)} | dict(kwargs)
