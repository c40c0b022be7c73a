"""Turns a caught launch into a run of the machine."""

from __future__ import annotations

import contextlib
import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fkverify.emulation import mode as modes
from fkverify.emulation.admission import Admission
from fkverify.emulation.lowering import Lowerings
from fkverify.emulation.machine import Machine
from fkverify.emulation.memory import Memory
from fkverify.errors import DeviceAssertion, EmulationUnsupported, LaunchRefused, OutOfBounds, one_line
from fkverify.hooks import architecture
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.launches import Launch, Specialised
from fkverify.hooks.resources import Compiled
from fkverify.ir import ttir
from fkverify.records.architectures import HardwareModel

_machines: dict[tuple[Any, ...], Machine] = {}  # by mode, GPU and kernel
_admissions: dict[tuple[Any, ...], Admission] = {}  # by GPU and kernel
_lowerings: dict[tuple[Any, ...], Lowerings] = {}  # likewise
_faults: list[Callable[[Exception], None]] = []  # of each open `noting_faults` block
_observers: list[Callable[[Specialised, Memory], None]] = []
_rehearsers: list[Callable[[Specialised, Callable[[], None]], None]] = []
launches = 0  # in this process


def _descriptor_fields(descriptor: Any) -> list[Any]:
    """What follows its base address, once Triton has turned a tensor descriptor into plain arguments."""
    extents = [*descriptor.shape, *descriptor.strides]
    options = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):  # not in every version of Triton
        options.append(descriptor.round_f32_to_tf32)
    return [*extents, *options, *extents]


def _machine_arguments(kernel: Specialised, memory: Memory) -> Iterator[Any]:
    """The scalars and addresses that the launch's arguments become."""
    for name, kind, value in kernel.runtime_arguments():
        if kind.startswith("tensordesc"):
            yield memory.map(name, value.base)
            yield from _descriptor_fields(value)
        elif kind.startswith("*") and not isinstance(value, int):
            tensor = getattr(value, "base", value)  # `triton.reinterpret` wraps its tensor
            if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
                raise EmulationUnsupported(f"emulation needs CPU tensors, and `{name}` is not one")
            yield memory.map(name, tensor)
        else:
            yield value


@contextlib.contextmanager
def observed(observe: Callable[[Specialised, Memory], None]) -> Iterator[None]:
    """Calls `observe` just before each kernel runs."""
    _observers.append(observe)
    try:
        yield
    finally:
        _observers.pop()


@contextlib.contextmanager
def rehearsed(rehearse: Callable[[Specialised, Callable[[], None]], None]) -> Iterator[None]:
    """Calls `rehearse` before each launch, with a function that runs it unobserved. It must put the tensors back."""
    _rehearsers.append(rehearse)
    try:
        yield
    finally:
        _rehearsers.pop()


@contextlib.contextmanager
def noting_faults(note: Callable[[Exception], None]) -> Iterator[None]:
    """Calls `note` with each error that a running kernel raises in this block, and not in one inside it."""
    _faults.append(note)
    try:
        yield
    finally:
        _faults.pop()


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
def _emulating(name: str) -> Iterator[None]:
    """An error of the emulator's own says nothing of the kernel."""
    try:
        try:
            yield
        except (OutOfBounds, DeviceAssertion, EmulationUnsupported):
            raise
        except Exception as error:
            raise EmulationUnsupported(f"emulation failed on the kernel {name}: {one_line(error)}") from error
    except Exception as fault:
        if _faults:
            _faults[-1](fault)
        raise


def _grid(launch: Launch, kernel: Specialised, hardware: HardwareModel) -> tuple[int, int, int]:
    sizes = [int(size) for size in (launch.grid(kernel.arguments) if callable(launch.grid) else launch.grid)]
    x, y, z = [*sizes, 1, 1][:3]
    limits = hardware.grid_limits
    if not all(0 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise LaunchRefused(f"the grid {sizes} of {launch.kernel.__name__} is outside CUDA's limits, {limits}")
    return x, y, z


def _prepared(kernel: Specialised, gpu: Architecture, hardware: HardwareModel) -> tuple[Machine, Admission]:
    mode, name, code = modes.current(), kernel.kernel.__name__, (gpu.name, kernel.key())
    if (mode.name, code) not in _machines:
        text = kernel.ttir()  # an error in the kernel's source is the kernel's
        with _emulating(name):
            machine, module = mode.machine(text, hardware, kernel.options.enable_fp_fusion), ttir.parse(text)
        if code not in _admissions:
            _admissions[code], _lowerings[code] = Admission(kernel, module, gpu), Lowerings(text, module)
        _machines[mode.name, code] = machine
    _machines[mode.name, code].lowering = _lowerings[code].of(kernel)
    return _machines[mode.name, code], _admissions[code]


def _execute(
    kernel: Specialised,
    machine: Machine,
    grid: tuple[int, int, int],
    order: np.random.Generator,
    observers: list[Callable[[Specialised, Memory], None]],
) -> None:
    name, mode = kernel.kernel.__name__, modes.current()
    with _emulating(name):
        memory = mode.memory()
        values = list(_machine_arguments(kernel, memory))
        kinds = machine.module.parameter_types
        if len(values) != len(kinds):
            raise EmulationUnsupported(f"emulation cannot pass the arguments of {name}")
        with np.errstate(all="ignore"):
            arguments = [mode.scalar(value, kind.element) for value, kind in zip(values, kinds, strict=True)]
        for observe in observers:
            observe(kernel, memory)
        machine.launch(grid, arguments, memory, order)


def run(launch: Launch, order: np.random.Generator, gpu: Architecture = architecture.DEFAULT) -> Compiled:
    """`order` shuffles the programs of a kernel that uses atomics."""
    global launches
    if gpu.hardware is None:
        raise EmulationUnsupported(f"emulation has no model of {gpu.name}")
    kernel, hardware = launch.specialise(gpu.target), gpu.hardware
    if launch.warmup:
        return Compiled(launch, kernel)
    launches += 1
    machine, admission = _prepared(kernel, gpu, hardware)
    try:
        grid = _grid(launch, kernel, hardware)
        admission.require(kernel, programs=math.prod(grid))
    except LaunchRefused as refusal:
        code = kernel.kernel.fn.__code__
        refusal.add_note(f"(kernel {code.co_name}, {code.co_filename}:{code.co_firstlineno})")
        raise
    for rehearse in _rehearsers:
        rehearse(kernel, lambda: _execute(kernel, _prepared(kernel, gpu, hardware)[0], grid, copy.deepcopy(order), []))
    _execute(kernel, machine, grid, order, _observers)
    return Compiled(launch, kernel)
