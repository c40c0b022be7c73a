"""Turns a caught launch into a run of the machine."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from fkverify.emulation.core import launches
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.wraps import WrapSearch
from fkverify.emulation.ir import ttir
from fkverify.emulation.triton import as_ptx, passes, wrap_machine
from fkverify.emulation.triton.arguments import descriptor_fields, tensor_of
from fkverify.emulation.triton.launch_limits import LaunchLimits
from fkverify.emulation.triton.lowering import USUAL, Lowerings
from fkverify.emulation.triton.machine import Machine
from fkverify.emulation.triton.wide_machine import WideMachine
from fkverify.emulation.unrounded import RoundingsOff
from fkverify.emulation.unrounded.wide_mode import WideMode
from fkverify.errors import EmulationUnsupported, LaunchRefused
from fkverify.hooks import architecture, last_launch, triton_ptx
from fkverify.hooks.architecture import Architecture
from fkverify.hooks.compiled_kernels import Compiled
from fkverify.hooks.launches import Launch, Specialised
from fkverify.records.architectures import HardwareModel

_machines: dict[tuple[Any, ...], Machine] = {}  # by whether it is wide, GPU and kernel
_limits: dict[tuple[Any, ...], LaunchLimits] = {}  # by GPU and kernel
_lowerings: dict[tuple[Any, ...], Lowerings] = {}  # likewise


def _machine_arguments(kernel: Specialised, memory: Memory) -> Iterator[Any]:
    """The scalars and addresses that the launch's arguments become."""
    for name, kind, value in kernel.runtime_arguments():
        if kind.startswith("tensordesc"):
            yield memory.map(name, value.base)
            yield from descriptor_fields(value)
        elif kind.startswith("*") and not isinstance(value, int):
            yield memory.map(name, tensor_of(name, value))
        else:
            yield value


def _grid(launch: Launch, kernel: Specialised, hardware: HardwareModel) -> tuple[int, int, int]:
    sizes = [int(size) for size in (launch.grid(kernel.arguments) if callable(launch.grid) else launch.grid)]
    x, y, z = [*sizes, 1, 1][:3]
    limits = hardware.grid_limits
    if not all(0 <= size <= limit for size, limit in zip((x, y, z), limits, strict=True)):
        raise LaunchRefused(f"the grid {sizes} of {launch.kernel.__name__} is outside CUDA's limits, {limits}")
    return x, y, z


def _new_machine(text: str, hardware: HardwareModel, fuses: bool, is_wide: bool) -> Machine:
    """The machine for a kernel's IR. `fuses` is whether the compiler may contract a product and a sum."""
    if is_wide:
        return WideMachine(passes.parse(text, contract=fuses), hardware)
    return Machine(passes.parse(text, contract=fuses, hardware=hardware), hardware)


def _prepared(kernel: Specialised, gpu: Architecture, hardware: HardwareModel) -> tuple[Machine, LaunchLimits]:
    is_wide, name, code = isinstance(modes.current(), WideMode), kernel.kernel.__name__, (gpu.name, kernel.key())
    if (is_wide, code) not in _machines:
        text = kernel.ttir()  # an error in the kernel's source is the kernel's
        with launches.emulating(name):
            machine, module = _new_machine(text, hardware, kernel.options.enable_fp_fusion, is_wide), ttir.parse(text)
        if code not in _limits:
            _limits[code], _lowerings[code] = LaunchLimits(kernel, module, gpu), Lowerings(text, module)
        _machines[is_wide, code] = machine
    is_exact = isinstance(mode := modes.current(), RoundingsOff) and not mode.kept_formats  # no order of sums matters
    _machines[is_wide, code].lowering = USUAL if is_exact else _lowerings[code].of(kernel)
    return _machines[is_wide, code], _limits[code]


def _described(kernel: Specialised, machine: Machine) -> launches.Kernel:
    code = kernel.kernel.fn.__code__
    given = {name: getattr(value, "base", value) for name, _, value in kernel.runtime_arguments()}
    return launches.Kernel(
        name=kernel.kernel.__name__,
        source=f"{code.co_filename}:{code.co_firstlineno}",
        tensors={name: value for name, value in given.items() if isinstance(value, torch.Tensor)},
        follows_pointers=machine.follows_pointers,
        triton=kernel,
    )


def _execute(
    kernel: Specialised,
    machine: Machine,
    grid: tuple[int, int, int],
    order: np.random.Generator,
    observe: Callable[[Memory], None],
) -> Memory:
    name, mode = kernel.kernel.__name__, modes.current()
    with launches.emulating(name):
        memory = mode.memory()
        values = list(_machine_arguments(kernel, memory))
        kinds = machine.module.parameter_types
        if len(values) != len(kinds):
            raise EmulationUnsupported(f"emulation cannot pass the arguments of {name}")
        with np.errstate(all="ignore"):
            arguments = [mode.scalar(value, kind.element) for value, kind in zip(values, kinds, strict=True)]
        observe(memory)
        machine.launch(grid, arguments, memory, order)
    return memory


def _search_for_wraps(
    kernel: Specialised, grid: tuple[int, int, int], hardware: HardwareModel, order: np.random.Generator
) -> None:
    """Runs a vast launch for its wraps. It takes neither layouts nor limits, which would cost the compiler minutes."""
    machine = wrap_machine.of(kernel.ttir(), hardware)

    def execute(observe: Callable[[Memory], None], is_trial: bool) -> None:
        _execute(kernel, machine, grid, order, observe)

    launches.perform(_described(kernel, machine), execute)


def run(launch: Launch, order: np.random.Generator, gpu: Architecture = architecture.DEFAULT) -> Compiled:
    """`order` shuffles the programs of a kernel that uses atomics."""
    kernel, hardware = launch.specialise(gpu.target), gpu.hardware
    if launch.warmup:
        return Compiled(launch, kernel)
    if triton_ptx.is_gluon(kernel):
        as_ptx.run(kernel, _grid(launch, kernel, hardware), gpu)
        return Compiled(launch, kernel)
    if isinstance(modes.current(), WrapSearch):
        _search_for_wraps(kernel, _grid(launch, kernel, hardware), hardware, order)
        return Compiled(launch, kernel)
    machine, limits = _prepared(kernel, gpu, hardware)
    try:
        grid = _grid(launch, kernel, hardware)
        limits.require(kernel, programs=math.prod(grid))
    except LaunchRefused as refusal:
        code = kernel.kernel.fn.__code__
        refusal.add_note(f"(kernel {code.co_name}, {code.co_filename}:{code.co_firstlineno})")
        raise

    def execute(observe: Callable[[Memory], None], is_trial: bool) -> None:
        machine_now = _prepared(kernel, gpu, hardware)[0] if is_trial else machine  # a trial has a mode of its own
        if is_trial or isinstance(modes.current(), WideMode) or machine.follows_pointers:
            _execute(kernel, machine_now, grid, copy.deepcopy(order) if is_trial else order, observe)
            if not is_trial:
                last_launch.forget()
        else:
            check_threads = as_ptx.thread_check(kernel, grid, gpu, machine.module)
            check_threads(memory := _execute(kernel, machine, grid, order, observe))
            last_launch.note(kernel.kernel.__name__, memory.uses())

    launches.perform(_described(kernel, machine), execute)
    return Compiled(launch, kernel)
