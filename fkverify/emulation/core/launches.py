"""Emulated launches in any language, and the ways to watch them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from fkverify.emulation.core.memory import Memory
from fkverify.errors import EmulationUnsupported, KernelFault, LaunchRefused, one_line

Watcher = TypeVar("Watcher")


@dataclass(frozen=True)
class Kernel:
    """A kernel as one launch runs it."""

    name: str
    source: str  # "file:line" of its definition
    tensors: Mapping[str, Tensor]  # that the launch is given, by the names of its parameters
    follows_pointers: bool = False  # whether it may reach other tensors, through addresses in memory
    triton: Any = None  # its `hooks.launches.Specialised`, if Triton compiles it


Observer = Callable[[Kernel, Memory], None]
Previewer = Callable[[Kernel, Callable[[], None]], None]

_observers: list[Observer] = []
_previewers: list[Previewer] = []
_fault_handlers: list[Callable[[Exception], None]] = []


@contextlib.contextmanager
def _listed(watchers: list[Watcher], watcher: Watcher) -> Iterator[None]:
    watchers.append(watcher)
    try:
        yield
    finally:
        watchers.pop()


def observed(observe: Observer) -> contextlib.AbstractContextManager[None]:
    """Calls `observe` just before each kernel runs."""
    return _listed(_observers, observe)


def previewed(preview: Previewer) -> contextlib.AbstractContextManager[None]:
    """Calls `preview` before each launch, with a function that runs it unobserved. It must put the tensors back."""
    return _listed(_previewers, preview)


def noting_faults(note: Callable[[Exception], None]) -> contextlib.AbstractContextManager[None]:
    """Calls `note` with each error that a running kernel raises in this block, and not in one inside it."""
    return _listed(_fault_handlers, note)


@contextlib.contextmanager
def unswallowed() -> Iterator[None]:
    """Raises the block's first fault at its end, even if the code inside caught it or raised something else.

    A GPU raises nothing for a stray access, so a fallback behind `except` would never run there.
    """
    faults: list[Exception] = []
    with noting_faults(faults.append):
        try:
            yield
        except Exception:
            if not faults:
                raise
    if faults:
        raise faults[0]


@contextlib.contextmanager
def emulating(name: str) -> Iterator[None]:
    """Surrounds a machine's work on the kernel `name`. An error of the machine's own says nothing of the kernel."""
    try:
        try:
            yield
        except (KernelFault, EmulationUnsupported, LaunchRefused):
            raise
        except Exception as error:
            raise EmulationUnsupported(f"emulation failed on the kernel {name}: {one_line(error)}") from error
    except (KernelFault, EmulationUnsupported) as fault:
        if _fault_handlers:
            _fault_handlers[-1](fault)
        raise


def perform(kernel: Kernel, execute: Callable[[Callable[[Memory], None], bool], None]) -> None:
    """Runs a launch for those who watch.

    `execute(observe, is_trial)` runs it once, and calls `observe` when its memory is mapped.
    """

    def observe(memory: Memory) -> None:
        for observer in _observers:
            observer(kernel, memory)

    for preview in _previewers:
        preview(kernel, partial(execute, lambda memory: None, True))
    execute(observe, False)
