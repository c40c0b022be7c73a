"""Turns a caught launch into a run of the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fkverify.emulation.formats import held, round_to
from fkverify.emulation.machine import Machine
from fkverify.emulation.memory import Memory
from fkverify.errors import DeviceAssertion, EmulationUnsupported, LaunchRefused, OutOfBounds, one_line
from fkverify.hooks.launches import Launch
from fkverify.ir import ttir

_GRID_LIMITS = (2**31 - 1, 65535, 65535)
_machines: dict[tuple[Any, ...], Machine] = {}
_faults: list[list[Exception]] = []  # of each open `unswallowed` block
launches = 0  # in this process


def _machine_arguments(name: str, kind: str, value: Any, memory: Memory) -> Iterator[Any]:
    """The scalars and addresses that one argument becomes."""
    if kind.startswith("tensordesc"):
        extents = [*value.shape, *value.strides]
        options = [value.padding == "nan", *([value.round_f32_to_tf32] if hasattr(value, "round_f32_to_tf32") else [])]
        yield from (memory.map(name, value.base), *extents, *options, *extents)
    elif kind.startswith("*") and not isinstance(value, int):
        tensor = getattr(value, "base", value)
        if not isinstance(tensor, torch.Tensor) or tensor.device.type != "cpu":
            raise EmulationUnsupported(f"emulation needs CPU tensors, and `{name}` is not one")
        yield memory.map(name, tensor)
    else:
        yield value


def _scalar(value: Any, element: str) -> np.ndarray[Any, Any]:
    if element[0] in "bf":
        return round_to(np.array([value], np.float64), element)
    return np.array([int(value) % 2**64], np.uint64).astype(held(element))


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
        for faults in _faults[-1:]:
            faults.append(fault)
        raise


def run(launch: Launch, order: np.random.Generator) -> None:
    global launches
    launches += 1
    kernel, name = launch.specialise(), launch.kernel.__name__
    key = kernel.key()
    if key not in _machines:
        text = kernel.ttir()  # an error in the kernel's source is the kernel's
        with _emulating(name):
            _machines[key] = Machine(ttir.parse(text, contract=kernel.options.enable_fp_fusion))
    machine, memory = _machines[key], Memory()

    sizes = [int(size) for size in (launch.grid(kernel.arguments) if callable(launch.grid) else launch.grid)]
    x, y, z = [*sizes, 1, 1][:3]
    if not all(0 <= size <= limit for size, limit in zip((x, y, z), _GRID_LIMITS, strict=True)):
        raise LaunchRefused(f"the grid {sizes} of {name} is outside CUDA's limits, {_GRID_LIMITS}")

    with _emulating(name):
        values = [value for each in kernel.runtime_arguments() for value in _machine_arguments(*each, memory)]
        kinds = machine.module.parameter_types
        if len(values) != len(kinds):
            raise EmulationUnsupported(f"emulation cannot pass the arguments of {name}")
        with np.errstate(all="ignore"):
            arguments = [_scalar(value, kind.element) for value, kind in zip(values, kinds, strict=True)]
        machine.launch((x, y, z), arguments, memory, order)
