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

from torch import Tensor

from fkverify.emulation.core.ptx_launch import Dim3, PtxLaunch
from fkverify.emulation.runtime import calls, memory
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import activity

MOST_DYNAMIC_SHARED = 8  # `cudaFuncAttributeMaxDynamicSharedMemorySize`
_REQUIRED_CLUSTER = (11, 12, 13)  # `cudaFuncAttributeRequiredClusterWidth`, `Height` and `Depth`
_COOPERATIVE, _CLUSTER, _PROGRAMMATIC = 2, 4, 6  # of `cudaLaunchAttributeID`
_CONFIGURATION = struct.Struct("6IqqqI")  # `cudaLaunchConfig_t`
_DRIVERS_CONFIGURATION = struct.Struct("7IqqI")  # `CUlaunchConfig`
_ATTRIBUTE = struct.Struct("I4x3I52x")  # `cudaLaunchAttribute`, as far as it is read
_PARAMETER = re.compile(r"\.param [^,]*?\.[bsuf](\d+)[^,\[]*(?:\[(\d+)\])?")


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
    """Without its parameters, template arguments and namespaces."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    name = (demangle(entry.encode(), None, None, None) or entry.encode()).decode()
    while (shorter := re.sub(r"<[^<>]*>|\([^()]*\)", "", name)) != name:
        name = shorter
    return re.split(r"\s|::", name.strip())[-1]


def _python_function_at(file: str, line: int) -> str:
    """With its class. Empty if the file cannot be read."""
    names, node = [], ast.parse("".join(linecache.getlines(file)))
    for each in ast.walk(node):
        if isinstance(each, ast.ClassDef | ast.FunctionDef):
            first = min(part.lineno for part in (each, *each.decorator_list))
            if first <= line <= (each.end_lineno or 0):
                names.append(each.name)
    return ".".join(names[-2:])


@dataclass(eq=False)
class LoadedKernel:
    ptx: str
    entry: str
    attributes: dict[int, int] = field(default_factory=dict)  # by `cudaFuncAttribute`

    @cached_property
    def _text(self) -> str:
        if not (found := re.search(rf"\.entry {re.escape(self.entry)}\(.*?^}}", self.ptx, re.S | re.M)):
            calls.fail(EmulationUnsupported(f"the program's PTX has no kernel {self.entry}"))
        return found[0]

    @cached_property
    def parameter_sizes(self) -> list[int]:
        return [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(self._text.partition(")")[0])]

    @cached_property
    def static_shared(self) -> int:
        declared = re.findall(r"^\s*\.shared [^;]*?\.[bsuf](\d+) ([\w$]+)(?:\[(\d+)\])?;", self.ptx, re.M)
        return sum(int(bits) // 8 * int(count or 1) for bits, name, count in declared if name in self._text)

    @cached_property
    def most_threads(self) -> int:
        bound = re.search(r"\.(?:max|req)ntid ([\d, ]+)", self._text)
        return math.prod(map(int, bound[1].split(","))) if bound else 1024

    @cached_property
    def name(self) -> str:
        """As its author wrote it."""
        if self.entry.startswith("_Z"):
            return demangled(self.entry)
        first = re.search(r"\.loc\s+(\d+) ([1-9]\d*)", self._text)
        file = first and re.search(rf'\.file\s+{first[1]} "(.*\.py)"', self.ptx)
        return (first and file and _python_function_at(file[1], int(first[2]))) or self.entry

    def launch(self, configuration: LaunchConfiguration, arguments: int) -> None:
        """`arguments` is the address of an array that has the address of each."""
        from fkverify.emulation.ptx import launcher

        addresses = (ctypes.c_void_p * len(self.parameter_sizes)).from_address(arguments)
        parameters = tuple(map(ctypes.string_at, addresses, self.parameter_sizes))
        x, y, z = (self.attributes.get(each, 0) for each in _REQUIRED_CLUSTER)
        launch = PtxLaunch(
            ptx=self.ptx,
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
modules: dict[int, str] = {}
kernels: dict[int, LoadedKernel] = {}
variables: dict[int, tuple[str, str]] = {}  # the module, and the name in it
_texts: dict[str, str] = {}


def load(ptx: str) -> int:
    """The handle may be read and written as a pointer, which nvcc's stubs do."""
    modules[handle := memory.host_bytes(8)] = _texts.setdefault(ptx, ptx)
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
