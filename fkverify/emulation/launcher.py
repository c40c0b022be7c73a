"""Turns a caught launch into a run of the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fkverify.emulation import mode as modes
from fkverify.emulation.machine import Machine
from fkverify.emulation.memory import Memory
from fkverify.errors import DeviceAssertion, EmulationUnsupported, LaunchRefused, OutOfBounds, one_line
from fkverify.hooks import architecture
from fkverify.hooks.launches import Launch, Specialised
from fkverify.records.architectures import HardwareModel

_machines: dict[tuple[Any, ...], Machine] = {}  # by mode, GPU and kernel
_faults: list[list[Exception]] = []  # of each open `unswallowed` block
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
def unswallowed() -> Iterator[None]:
    """Raises the block's first fault at its end, even if the code inside caught it or raised something else.

    A GPU raises nothing for a stray access, so a fallback behind `except` would never run there.
    """
    _faults.append(faults := list[Exception]())
    try:
        yield
    except Exception:
        if not faults:
            raise
    finally:
        _faults.pop()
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
            _faults[-1].append(fault)
        raise


def _grid(launch: Launch, kernel: Specialised, hardware: HardwareModel) -> tuple[int, int, int]:
    sizes = [int(size) for size in (launch.grid(kernel.arguments) if callable(launch.grid) else launch.grid)]
    x, y, z = [*sizes, 1, 1][:3]
    limits = hardware.grid_limits
    if not all(0 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise LaunchRefused(f"the grid {sizes} of {launch.kernel.__name__} is outside CUDA's limits, {limits}")
    return x, y, z


def run(launch: Launch, order: np.random.Generator, gpu: architecture.Architecture = architecture.DEFAULT) -> None:
    """`order` shuffles the programs of a kernel that uses atomics."""
    global launches
    launches += 1
    if gpu.hardware is None:
        raise EmulationUnsupported(f"emulation has no model of {gpu.name}")
    kernel, name = launch.specialise(gpu.target), launch.kernel.__name__
    mode = modes.current()
    key = mode.name, gpu.name, kernel.key()
    if key not in _machines:
        text = kernel.ttir()  # an error in the kernel's source is the kernel's
        with _emulating(name):
            _machines[key] = mode.machine(text, gpu.hardware, kernel.options.enable_fp_fusion)
    machine, memory = _machines[key], mode.memory()
    grid = _grid(launch, kernel, gpu.hardware)

    with _emulating(name):
        values = list(_machine_arguments(kernel, memory))
        kinds = machine.module.parameter_types
        if len(values) != len(kinds):
            raise EmulationUnsupported(f"emulation cannot pass the arguments of {name}")
        with np.errstate(all="ignore"):
            arguments = [mode.scalar(value, kind.element) for value, kind in zip(values, kinds, strict=True)]
        machine.launch(grid, arguments, memory, order)
