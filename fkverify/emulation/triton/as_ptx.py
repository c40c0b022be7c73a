"""Triton on the PTX machine: Gluon always, and other kernels for a check of their threads.

The tile emulator runs a program as one thread, so it cannot see a missing `tl.debug_barrier`. The compiler orders its
own use of shared memory. So a Triton kernel can race only through its tensors, and only where it reads what it
writes, has more stores than results, or may start before the last launch has ended. Only such a kernel is compiled and
run again.
"""

from __future__ import annotations

import contextlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import stored
from fkverify.emulation.core import launches
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.ptx_launch import CompilerHabits, Dim3, PtxLaunch
from fkverify.emulation.ir.ttir import Module
from fkverify.emulation.ptx import launcher, symbols, tensor_maps
from fkverify.emulation.ptx.execution import execute
from fkverify.emulation.ptx.launch_run import LaunchJob
from fkverify.emulation.triton import arguments
from fkverify.errors import Deadlock, EmulationUnsupported, KernelFault, LaunchRefused, Race
from fkverify.hooks import activity, triton_ptx
from fkverify.hooks.following import unwatched
from fkverify.hooks.launches import Specialised
from fkverify.records.architectures import GpuSpec

_CHECKED_LAUNCHES = 2  # of each variant of a kernel, in one `checking_threads` block
_CHECKED_VARIANTS = 4  # of each kernel, likewise: each costs a whole compilation
_CHECKED_BLOCKS = 3  # at each end of a grid
_FLOATS = {"fp16": "f16", "bf16": "bf16", "fp32": "f32", "f32": "f32", "fp64": "f64"}
_DRIVERS_TYPES = {8: 10, 9: 8, 10: 9}  # where they differ from PTX's numbers, which Triton has
_TF32 = 11


class Rerun(NamedTuple):
    """A launch that both machines have run. The tensors are by the names of its parameters."""

    job: LaunchJob
    before: dict[str, Tensor]
    by_tiles: dict[str, Tensor]
    by_ptx: dict[str, Tensor]


class _ThreadChecks(NamedTuple):
    launches: defaultdict[Any, Counter[Any]]  # by kernel and variant
    compare: Callable[[Rerun], None] | None
    goes_on: bool


_checking: list[_ThreadChecks] = []


@contextlib.contextmanager
def checking_threads(compare: Callable[[Rerun], None] | None = None, goes_on: bool = False) -> Iterator[None]:
    """In this block, the first launches of a kernel that could race are also run as PTX, on copies of their tensors.

    With `compare`, those of every kernel are, and it is given each. The two machines are tested against each other so.
    With `goes_on`, a race is noted and not raised, and the program goes on with the tile emulator's results.
    """
    compare = compare or (_checking[-1].compare if _checking else None)
    _checking.append(_ThreadChecks(defaultdict(Counter), compare, goes_on))
    try:
        yield
    finally:
        _checking.pop()


def _tensor_map(descriptor: Any, address: int, known: dict[str, Any]) -> bytes:
    sizes, size = list(descriptor.shape)[::-1], known["elem_size"]
    sizes[0] *= 1 + known["fp4_padded"]
    kind = _DRIVERS_TYPES.get(known["elem_type"], known["elem_type"])
    return tensor_maps.encode(
        address=address,
        data_type=_TF32 if getattr(descriptor, "round_f32_to_tf32", False) else kind,
        sizes=sizes,
        strides=[stride * size for stride in descriptor.strides[-2::-1]],
        box=known["block_size"][::-1],
        element_strides=[1] * len(sizes),
        swizzle=known["swizzle"],
        oob_fill=descriptor.padding == "nan",
    )


def _values(kernel: Specialised, metadata: Any, tensors: dict[str, Tensor]) -> Iterator[bytes | int]:
    descriptors = iter(getattr(metadata, "tensordesc_meta", None) or ())
    for name, kind, value in kernel.runtime_arguments():
        if kind.startswith("tensordesc") and (known := next(descriptors, None)):
            yield from (_tensor_map(value, tensors[name].data_ptr(), known), *value.shape, *value.strides)
        elif kind.startswith("tensordesc"):
            yield from (tensors[name].data_ptr(), *arguments.descriptor_fields(value))
        elif kind in _FLOATS:
            yield np.array(value).astype(stored(_FLOATS[kind])).tobytes()
        else:
            yield tensors[name].data_ptr() if name in tensors else int(value)


def _tensors(kernel: Specialised) -> dict[str, Tensor]:
    given = ((name, value) for name, kind, value in kernel.runtime_arguments() if kind.startswith(("*", "tensordesc")))
    return {name: arguments.tensor_of(name, value) for name, value in given if not isinstance(value, int)}


def _launch(kernel: Specialised, grid: Dim3, tensors: dict[str, Tensor]) -> PtxLaunch:
    text, metadata = triton_ptx.compiled(kernel)
    function, blocks = symbols.load(text).parsed.functions[metadata.name], metadata.num_ctas
    with unwatched():
        scratch = torch.empty(
            metadata.global_scratch_size * blocks * math.prod(grid) + 128, dtype=torch.uint8, device="cpu"
        )
    values = [*_values(kernel, metadata, tensors), scratch.data_ptr() + -scratch.data_ptr() % 128, 0]
    sized = zip(values, (parameter.size for parameter in function.parameters), strict=False)
    return PtxLaunch(
        ptx=text,
        entry=metadata.name,
        grid=(grid[0] * blocks, grid[1], grid[2]),
        block=(math.prod(function.directives["reqntid"]), 1, 1),
        parameters=tuple(x if isinstance(x, bytes) else (x % 256**size).to_bytes(size, "little") for x, size in sized),
        tensors=tensors | ({"Triton's scratch memory": scratch} if metadata.global_scratch_size else {}),
        dynamic_shared=metadata.shared,
        most_dynamic_shared=metadata.shared,
        cluster=(blocks, 1, 1),
        is_cooperative=metadata.launch_cooperative_grid,
        is_programmatic=metadata.launch_pdl,
        contracts=metadata.enable_fp_fusion,
        habits=CompilerHabits(replicates_stores=True),
        name=kernel.kernel.__name__,
    )


def run(kernel: Specialised, grid: Dim3, gpu: GpuSpec) -> None:
    if math.prod(grid):
        launcher.run(_launch(kernel, grid, _tensors(kernel)), gpu)


def _copied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Those that share a storage still do."""
    with unwatched():
        storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors.values()}
        copies = {address: storage.clone() for address, storage in storages.items()}
        return {
            name: torch.empty(0, dtype=x.dtype, device="cpu").set_(
                copies[x.untyped_storage().data_ptr()], x.storage_offset(), x.shape, x.stride()
            )
            for name, x in tensors.items()
        }


def _may_race(module: Module, memory: Memory) -> bool:
    stores = sum(op.name == "tt.store" for op in module.operations())
    return memory.was_updated_in_place() or stores > sum(is_written for _, is_written in memory.uses())


def _authors_barriers(module: Module) -> frozenset[tuple[str, int]]:
    """An atomic operation brings its own, and inline assembly may."""
    ordering = (op for op in module.operations() if "barrier" in op.name or "atomic" in op.name or "asm" in op.name)
    return frozenset(line for op in ordering for line in list(module.source_lines(op))[:1])


def _check(launch: PtxLaunch, gpu: GpuSpec, tensors: dict[str, Tensor]) -> LaunchJob | None:
    """The launch has copies of `tensors`. Any other fault than a race or a deadlock is the tile emulator's to find."""
    with contextlib.suppress(*[Race] * _checking[-1].goes_on), launches.emulating(launch.name), unwatched():
        try:
            job = launcher.prepare(launch, gpu)
            if not job.program.may_wait and (count := math.prod(job.geometry.clusters)) > 2 * _CHECKED_BLOCKS:
                job.clusters = np.r_[:_CHECKED_BLOCKS, count - _CHECKED_BLOCKS : count]
            job.earlier = job.earlier.on_copies((tensor, launch.tensors[name]) for name, tensor in tensors.items())
            execute(job)
        except (Race, Deadlock):
            raise
        except (KernelFault, EmulationUnsupported, LaunchRefused) as error:
            activity.report(activity.Activity(unchecked_threads={launch.name: str(error)}))
            return None
        return job
    return None


def _is_due(kernel: Specialised) -> bool:
    variants, key = _checking[-1].launches[kernel.kernel.fn], kernel.key()
    if variants[key] >= _CHECKED_LAUNCHES or (key not in variants and len(variants) >= _CHECKED_VARIANTS):
        return False
    variants[key] += 1
    return True


def thread_check(kernel: Specialised, grid: Dim3, gpu: GpuSpec, module: Module) -> Callable[[Memory], None]:
    """Call it before the launch, and its result with the launch's memory after it."""
    if not (_checking and not gpu.is_amd and all(grid) and _is_due(kernel)):
        return lambda memory: None
    tensors, compare = _tensors(kernel), _checking[-1].compare
    copies = _copied(tensors)

    def check(memory: Memory) -> None:
        if compare or kernel.options.launch_pdl or _may_race(module, memory):
            before = _copied(copies) if compare else {}
            launch, barriers = _launch(kernel, grid, copies), _authors_barriers(module)
            habits = replace(launch.habits, owns_shared_memory=not compare, authors_barriers=barriers)
            launch = replace(launch, habits=habits)
            if (job := _check(launch, gpu, tensors)) and compare:
                with unwatched():
                    compare(Rerun(job, before, tensors, copies))

    return check
