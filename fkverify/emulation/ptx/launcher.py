"""The way into the PTX machine: refuses what a GPU would refuse, and runs the rest."""

from __future__ import annotations

import contextlib
import gc
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.core import launches
from fkverify.emulation.core import mode as modes
from fkverify.emulation.core.chosen_blocks import ChosenBlocks
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.ptx_launch import NO_HABITS, CompilerHabits, Dim3, PtxLaunch
from fkverify.emulation.core.wraps import WrapSearch
from fkverify.emulation.ptx import symbols, wrapping
from fkverify.emulation.ptx.execution import execute
from fkverify.emulation.ptx.followers import AddressesOnly, Follower, UnroundedFollower
from fkverify.emulation.ptx.launch_run import LaunchJob
from fkverify.emulation.ptx.program import Program
from fkverify.emulation.ptx.regions import Reachable
from fkverify.emulation.ptx.specials import LaunchShape
from fkverify.emulation.ptx.taping import TapeFollower
from fkverify.emulation.unrounded import RoundingsOff
from fkverify.emulation.unrounded.wide_mode import WideMode
from fkverify.errors import EmulationUnsupported, LaunchRefused
from fkverify.hooks import last_launch
from fkverify.hooks.following import unwatched
from fkverify.records.architectures import GpuSpec, HardwareModel

_MOST_THREADS, _BLOCK_LIMITS = 1024, (1024, 1024, 64)
_WITHOUT_OPTING_IN = 48 << 10  # bytes of shared memory
_LARGEST_CLUSTER = 16
_RESERVED_SHARED = 1 << 10  # by the driver, for each block
_order = np.random.default_rng(0)


def variable(ptx: str, name: str) -> Tensor:
    """The bytes of a module's `__device__` or `__constant__` variable."""
    return symbols.load(ptx).variable(name)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """A large kernel is a million objects that all stay. Looking for garbage among them would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def program_of(
    ptx: str, entry: str, hardware: HardwareModel, contracts: bool, habits: CompilerHabits = NO_HABITS
) -> Program:
    module = symbols.load(ptx)
    if entry not in module.parsed.functions:
        raise EmulationUnsupported(f"the PTX has no kernel `{entry}`")
    if (key := (entry, hardware.name, contracts, habits)) not in module.programs:
        module.programs[key] = Program(module, entry, hardware, contracts, habits)
    return module.programs[key]  # type: ignore[no-any-return]


def _dim3(sizes: tuple[int, ...]) -> Dim3:
    x, y, z = (*sizes, 1, 1, 1)[:3]
    return x, y, z


def _shared_bytes(program: Program, dynamic: int) -> int:
    return sum(size for _, _, size in program.layout.shared) + dynamic


def _most_resident(program: Program, geometry: LaunchShape, gpu: GpuSpec) -> int:
    """The most clusters that can be resident at once. Registers are left out, so a GPU may hold fewer."""
    threads, blocks = (2048, 32) if gpu.capability[0] < 12 and gpu.capability != (8, 9) else (1536, 24)
    by_shared = ((gpu.shared_kib << 10) + _RESERVED_SHARED) // (
        _shared_bytes(program, geometry.dynamic_shared) + _RESERVED_SHARED
    )
    return gpu.multiprocessors * min(blocks, threads // (32 * geometry.warps), by_shared) // math.prod(geometry.cluster)


def _refusal(launch: PtxLaunch, program: Program, geometry: LaunchShape, gpu: GpuSpec) -> str | None:
    directives, (grid, block, cluster, *_) = program.kernel.directives, geometry
    shared = _shared_bytes(program, launch.dynamic_shared)
    if not all(0 < size <= limit for size, limit in zip(grid, gpu.hardware.grid_limits, strict=True)):
        return f"the grid {grid} is outside CUDA's limits, 1 to {gpu.hardware.grid_limits}"
    if (
        not all(0 < size <= limit for size, limit in zip(block, _BLOCK_LIMITS, strict=True))
        or geometry.threads > _MOST_THREADS
    ):
        return f"the block {block} is outside CUDA's limits, 1 to {_MOST_THREADS} threads"
    if geometry.threads > math.prod(directives.get("maxntid", (_MOST_THREADS,))):
        return f"the block {block} has more threads than the kernel's launch bounds, {directives['maxntid']}"
    if block != _dim3(directives.get("reqntid", block)):
        return f"the block {block} is not the one that the kernel requires, {directives['reqntid']}"
    if shared > gpu.shared_kib << 10:
        return f"it asks for {shared} bytes of shared memory, and {gpu.name} has {gpu.shared_kib << 10}"
    if shared > _WITHOUT_OPTING_IN and launch.dynamic_shared > (launch.most_dynamic_shared or 0):
        return f"it asks for {shared} bytes of shared memory, without a large enough `MaxDynamicSharedMemorySize`"
    if math.prod(cluster) > (_LARGEST_CLUSTER if gpu.capability >= (9, 0) else 1) or min(cluster) < 1:
        return f"{gpu.name} has no cluster of {cluster} blocks"
    if any(blocks % each for blocks, each in zip(grid, cluster, strict=True)):
        return f"the grid {grid} is not made of whole clusters of {cluster}"
    if launch.is_cooperative and math.prod(geometry.clusters) > _most_resident(program, geometry, gpu):
        return f"the {math.prod(grid)} blocks of a cooperative launch do not fit on {gpu.name} at once"
    return None


def _constant_bank(program: Program, parameters: tuple[bytes, ...]) -> bytes:
    layout = program.layout
    if [len(each) for each in parameters] != [size for _, _, size in layout.parameters]:
        raise EmulationUnsupported(f"emulation cannot pass the arguments of {program.kernel.name}")
    bank = bytearray(layout.constant_size + -layout.constant_size % 8)
    for (_, offset, size), value in zip(layout.parameters, parameters, strict=True):
        bank[offset : offset + size] = value
    for name, offset in layout.constants.items():
        value = program.module.variable(name).numpy().tobytes()
        bank[offset : offset + len(value)] = value
    return bytes(bank)


def _follower() -> Follower:
    mode = modes.current()
    if isinstance(mode, RoundingsOff):
        return UnroundedFollower(mode)
    if isinstance(mode, WideMode):
        return TapeFollower(mode)
    return AddressesOnly() if isinstance(mode, WrapSearch) else Follower()


@cache
def _grid_workspace() -> Tensor:
    """Where the blocks of a cooperative launch count their arrivals."""
    return torch.zeros(64, dtype=torch.uint8, device="cpu")


def _job(launch: PtxLaunch, program: Program, geometry: LaunchShape, gpu: GpuSpec) -> LaunchJob:
    variables = {
        **program.module.variables,
        **({"the grid's barrier": _grid_workspace()} if geometry.workspace else {}),
    }
    job = LaunchJob(
        program=program,
        name=launch.name or launch.entry,
        geometry=geometry,
        constant_bank=_constant_bank(program, launch.parameters),
        reachable=Reachable({**launch.tensors, **variables}),
        hardware=gpu.hardware,
        follower=_follower(),
        most_resident=_most_resident(program, geometry, gpu),
    )
    job.reachable.add_pointed_at(job.constant_bank)
    job.reachable.add_pointed_at(np.array([each.data_ptr() for each in variables.values()], np.uint64).tobytes())
    if geometry.workspace:
        _grid_workspace().numpy()[:] = 0
    if launch.is_programmatic:
        job.earlier = last_launch.get()
    return job


def _shuffle(job: LaunchJob, order: np.random.Generator) -> None:
    """Atomic operations come in no fixed order. But a block that waits needs the earlier ones to have begun."""
    if job.program.has_atomics:
        job.is_reversed = bool(order.integers(2))
        if not job.program.may_wait:
            job.clusters = order.permutation(math.prod(job.geometry.clusters))


def prepare(launch: PtxLaunch, gpu: GpuSpec) -> LaunchJob:
    """Raises `LaunchRefused` as a GPU would."""
    if gpu.is_amd:
        raise EmulationUnsupported(f"emulation cannot run PTX for {gpu.name}")
    program = program_of(launch.ptx, launch.entry, gpu.hardware, launch.contracts, launch.habits)
    cluster = _dim3(program.kernel.directives.get("reqnctapercluster") or launch.cluster or ())
    workspace = _grid_workspace().data_ptr() if launch.is_cooperative else 0
    geometry = LaunchShape(
        _dim3(launch.grid), _dim3(launch.block), cluster, launch.dynamic_shared, gpu.multiprocessors, workspace
    )
    if refusal := _refusal(launch, program, geometry, gpu):
        raise LaunchRefused(f"{refusal} (kernel {launch.name or launch.entry}, {program.source})")
    return _job(launch, program, geometry, gpu)


def _run_chosen(job: LaunchJob, mode: ChosenBlocks) -> None:
    if job.program.has_atomics and job.program.may_wait:
        raise EmulationUnsupported("its blocks may wait for each other")
    tensors = [each.tensor for each in job.reachable.tensors]
    grid, has_atomics = _dim3(job.geometry.clusters), job.program.has_atomics
    mode.launch(grid, tensors, lambda clusters: execute(replace(job, clusters=clusters)), has_atomics)


def run(launch: PtxLaunch, gpu: GpuSpec) -> None:
    """Runs a launch to its end, for those who watch launches."""
    name = launch.name or launch.entry
    with launches.emulating(name), unwatched():
        job = prepare(launch, gpu)
        if not isinstance(modes.current(), WrapSearch):
            _shuffle(job, _order)

    def run_once(observe: Callable[[Memory], None], is_trial: bool) -> None:
        with launches.emulating(name), unwatched():
            observe(memory := Memory())
            now = prepare(launch, gpu) if is_trial else job  # a trial has a mode of its own
            now.written_bytes = memory.written_bytes
            if isinstance(mode := modes.current(), WrapSearch):
                return wrapping.search(now, mode, reads_its_grid="%nctaid" in launch.ptx)
            if isinstance(mode, ChosenBlocks):
                return _run_chosen(now, mode)
            ended = execute(now)
        if not is_trial:
            last_launch.note(name, ended.uses())
            memory.lines_run |= job.program.lines_run(ended.follower.tagging)
            sys.stdout.write("".join(ended.printed))
        return None

    tensors = {each.name: each.tensor for each in job.reachable.tensors}
    launches.perform(launches.Kernel(name, job.program.source, tensors), run_once)
