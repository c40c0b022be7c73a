"""The PTX modules that a program has loaded, and launches of their kernels."""

from __future__ import annotations

import ast
import ctypes
import linecache
import math
import re
import struct
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from fkverify.emulation.core import launches
from fkverify.emulation.core.ptx_launch import Dim3, PtxLaunch
from fkverify.emulation.runtime import calls, memory
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import activity
from fkverify.hooks.architecture import Architecture

MOST_DYNAMIC_SHARED = 8  # `cudaFuncAttributeMaxDynamicSharedMemorySize`
_REQUIRED_CLUSTER = (11, 12, 13)  # `cudaFuncAttributeRequiredClusterWidth`, `Height` and `Depth`
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC = 2, 4, 6  # of `cudaLaunchAttributeID`
_CONFIGURATION = struct.Struct("6IqqqI")  # `cudaLaunchConfig_t`
_DRIVERS_CONFIGURATION = struct.Struct("7IqqI")  # `CUlaunchConfig`
_ATTRIBUTE = struct.Struct("I4x3I52x")  # `cudaLaunchAttribute`, as far as it is read


@dataclass(frozen=True)
class LaunchConfiguration:
    grid: Dim3
    block: Dim3
    shared: int
    cluster: Dim3 | None = None
    is_cooperative: bool = False
    is_programmatic: bool = False

    @classmethod
    def at(cls, address: int, is_the_drivers: bool = False) -> LaunchConfiguration:
        layout = _DRIVERS_CONFIGURATION if is_the_drivers else _CONFIGURATION
        gx, gy, gz, bx, by, bz, shared, _, listed, count = layout.unpack(ctypes.string_at(address, layout.size))
        entries = _ATTRIBUTE.iter_unpack(ctypes.string_at(listed, count * _ATTRIBUTE.size) if count else b"")
        given = {kind: (x, y, z) for kind, x, y, z in entries}
        is_cooperative, is_programmatic = (bool(given.get(kind, (0,))[0]) for kind in (_COOPERATIVE, _PROGRAMMATIC))
        return cls((gx, gy, gz), (bx, by, bz), shared, given.get(_CLUSTER), is_cooperative, is_programmatic)


def demangled(entry: str) -> str:
    """A kernel's name without its parameters, template arguments and namespaces."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    name = (demangle(entry.encode(), None, None, None) or entry.encode()).decode()
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", name)) != name:
        name = shorter
    return re.split(r"\s|::", name.strip())[-1]


def _python_function_at(file: str, line: int) -> str:
    """The name of the function at a line, with its class. Empty if the file cannot be read."""
    names, node = [], ast.parse("".join(linecache.getlines(file)))
    for each in ast.walk(node):
        if isinstance(each, ast.ClassDef | ast.FunctionDef):
            first = min(part.lineno for part in (each, *each.decorator_list))
            if first <= line <= (each.end_lineno or 0):
                names.append(each.name)
    return ".".join(names[-2:])


def _require_built_for(gpu: Architecture, ptx: str) -> None:
    number, is_specific = found.groups() if (found := re.search(r"\.target sm_(\d+)(a?)", ptx)) else ("0", "")
    own = int(gpu.name.removeprefix("sm_"))
    if int(number) > own or (is_specific and int(number) != own):
        calls.fail(
            EmulationUnsupported(
                f"the program has kept a kernel that was compiled for sm_{number}, and {gpu.name} is emulated now: "
                "emulate each GPU in a process of its own"
            )
        )


@dataclass(frozen=True)
class LoadedPtx:
    text: str
    contracts: bool = True  # whether the assembler may contract a product and a sum


@dataclass(eq=False)
class LoadedKernel:
    module: LoadedPtx
    entry: str
    attributes: dict[int, int] = field(default_factory=dict)  # by `cudaFuncAttribute`

    def _program(self) -> Any:
        from fkverify.emulation.ptx import launcher

        gpu = calls.gpu()
        _require_built_for(gpu, self.module.text)
        with launches.emulating(self.entry):
            return launcher.program_of(self.module.text, self.entry, gpu.hardware, self.module.contracts)

    @property
    def static_shared(self) -> int:
        return sum(size for _, _, size in self._program().layout.shared)

    @property
    def most_threads(self) -> int:
        directives = self._program().kernel.directives
        return math.prod(directives.get("maxntid") or directives.get("reqntid") or (1024,))

    @cached_property
    def name(self) -> str:
        """The kernel's name as its author wrote it."""
        if self.entry.startswith("_Z"):
            return demangled(self.entry)
        file, _, line = self._program().source.rpartition(":")
        is_cute = self.entry.startswith("kernel_cutlass") and line.isdecimal()
        return (is_cute and _python_function_at(file, int(line))) or self.entry

    def launch(self, configuration: LaunchConfiguration, arguments: int) -> None:
        """Launches the kernel on the PTX machine.

        `arguments` is the address of an array that has the address of each.
        """
        from fkverify.emulation.ptx import launcher

        sizes = [parameter.size for parameter in self._program().kernel.parameters]
        parameters = tuple(map(ctypes.string_at, (ctypes.c_void_p * len(sizes)).from_address(arguments), sizes))
        x, y, z = (self.attributes.get(each, 0) for each in _REQUIRED_CLUSTER)
        launch = PtxLaunch(
            ptx=self.module.text,
            contracts=self.module.contracts,
            entry=self.entry,
            name=self.name,
            grid=configuration.grid,
            block=configuration.block,
            parameters=parameters,
            tensors=memory.reachable(parameters),
            dynamic_shared=configuration.shared,
            most_dynamic_shared=self.attributes.get(MOST_DYNAMIC_SHARED),
            cluster=configuration.cluster or ((x, y, z) if x else None),
            is_cooperative=configuration.is_cooperative,
            is_programmatic=configuration.is_programmatic,
        )
        launcher.run(launch, calls.gpu())
        activity.report(activity.Activity(launches=1))


# Native code knows each of these by a handle: the address of the host's twin if there is one, or else an `id`.
modules: dict[int, LoadedPtx] = {}
kernels: dict[int, LoadedKernel] = {}
variables: dict[int, tuple[str, str]] = {}  # the module, and the name in it


def load(ptx: str, contracts: bool = True) -> int:
    """The handle may be read and written as a pointer, which nvcc's stubs do."""
    modules[handle := memory.host_bytes(8)] = LoadedPtx(ptx, contracts)
    return handle


def kernel(handle: int) -> LoadedKernel:
    return kernels.get(handle) or calls.lack("kernels that were not built for it, such as those of a cubin")


def variable(handle: int) -> Tensor:
    from fkverify.emulation.ptx import launcher

    if handle not in variables:
        calls.fail(EmulationUnsupported("the program asks CUDA for a symbol that is no variable of the device"))
    ptx, name = variables[handle]
    tensor = calls.current().tensors[name] = launcher.variable(ptx, name)
    return tensor
