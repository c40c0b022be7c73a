"""Which kernels a tensor's values come from, followed through launches in any language and through torch's ops."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.checking.programs import watching
from fkverify.checking.programs.library.events import KernelResult
from fkverify.checking.programs.report import KernelId
from fkverify.emulation.core import launches
from fkverify.emulation.core.memory import Memory
from fkverify.hooks import tensors
from fkverify.hooks.fake_device import dispatching

_OVERWRITING = ("copy_", "fill_", "zero_", "normal_", "uniform_", "random_", "bernoulli_", "exponential_")
_QUANTISED = (torch.int8, torch.uint8)


@dataclass(frozen=True)
class Lineage:
    kernels: frozenset[KernelId] = frozenset()
    # Kernels that were given a blank tensor and changed nothing in it. They may have meant to.
    idle_kernels: frozenset[KernelId] = frozenset()
    # Floats that were made before the test began, so with their roundings: each one's checksum and epsilon.
    older: frozenset[tuple[int, float]] = frozenset()
    is_quantised: bool = False  # whether the values have been through 8-bit integers
    results: frozenset[KernelResult] = frozenset()  # through which the values come from `kernels`

    @staticmethod
    def of_all(parts: Iterable[Lineage]) -> Lineage:
        whole = Lineage()
        for part in parts:
            whole = Lineage(
                whole.kernels | part.kernels,
                whole.idle_kernels | part.idle_kernels,
                whole.older | part.older,
                whole.is_quantised or part.is_quantised,
                whole.results | part.results,
            )
        return whole


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensors.storage_bytes(tensor))


def _is_plain(tensor: Tensor) -> bool:
    return bool(tensor.layout == torch.strided and not tensor.is_nested and tensor.is_cpu)


def _is_blank(tensor: Tensor) -> bool:
    """Whether it was allocated and never filled, or holds only zeros."""
    contents = np.frombuffer(tensors.storage_bytes(tensor), np.uint8)
    size, bits = tensors.notes(tensor).get("unwritten", (1, 0))
    return not contents.any() or bool((contents[: contents.size // size * size].view(f"u{size}") == bits).all())


class _Cell:
    """Holds a storage's lineage. A move between host and GPU copies the reference, even before a launch is settled."""

    def __init__(self, tracer: Tracer, lineage: Lineage) -> None:
        self.tracer, self.lineage = tracer, lineage


class Tracer:
    """Follows one run of one test. It also notes what that run reached."""

    def __init__(self) -> None:
        self.launched: dict[KernelId, Any] = {}  # in the order of their last launches, each with its Triton function
        self.launches = 0
        self.features: set[Hashable] = set()
        self.lines: set[tuple[str, int]] = set()
        self.results: set[KernelResult] = set()
        self._inputs: set[int] = set()  # the checksums of what kernels were given
        self._settle: Callable[[], None] | None = None  # finds out what the last launch wrote

    def _settled(self) -> None:
        settle, self._settle = self._settle, None
        if settle:
            settle()

    def _set(self, tensor: Tensor, lineage: Lineage) -> _Cell:
        tensors.notes(tensor)["lineage"] = cell = _Cell(self, lineage)
        return cell

    def of(self, tensor: Tensor) -> Lineage:
        self._settled()
        cell = tensors.notes(tensor).get("lineage")
        if cell is None or cell.tracer is not self:
            is_rounded = tensor.is_floating_point() and tensor.element_size() < 8 and _is_plain(tensor)
            older = {(_checksum(tensor), torch.finfo(tensor.dtype).eps)} if is_rounded and not _is_blank(tensor) else ()
            cell = self._set(tensor, Lineage(older=frozenset(older)))
        return cell.lineage

    def was_an_input(self, tensor: Tensor) -> bool:
        """Whether a kernel was given the same contents."""
        return _checksum(tensor) in self._inputs

    def _op(self, call: dispatching.OpCall) -> Callable[[Any], None] | None:
        if call.is_overridden or call.op.namespace != "aten" or (call.op.is_view and call.name != "lift_fresh"):
            return None  # what is done inside it comes here too
        written, given = call.written(), call.tensors
        if call.name.endswith("_like") or call.name.startswith(("new_", "lift_fresh")):
            given = []
        elif call.name in _OVERWRITING and given and given[0].nbytes >= given[0].untyped_storage().nbytes():
            given = given[1:]
        lineage = Lineage.of_all(map(self.of, given))

        def note(returned: Any) -> None:
            for result in (*written, *([returned] if call.name == "lift_fresh" else call.made(returned))):
                self._set(result, replace(lineage, is_quantised=True) if result.dtype in _QUANTISED else lineage)

        return note

    def _launch(self, kernel: launches.Kernel, memory: Memory) -> None:
        if watching.current().configuration:
            return
        identity, given = KernelId(kernel.name, kernel.source), list(kernel.tensors.values())
        before = [(name, x, _checksum(x), _is_blank(x), self._set(x, self.of(x))) for name, x in kernel.tensors.items()]
        self._inputs.update(checksum for _, _, checksum, _, _ in before)
        self.launched.pop(identity, None)
        self.launched[identity] = kernel.triton and kernel.triton.kernel
        self.launches += 1
        self.features.add((identity, kernel.triton.variant() if kernel.triton else str([x.dtype for x in given])))

        def settle() -> None:
            self.lines.update(memory.lines_run)
            # The tile emulator knows what was touched. So a store counts even if it left the same bits.
            uses = memory.uses()
            touched = {id(tensors.notes(tensor)) for tensor, _ in uses} or cells.keys()
            stored = {id(tensors.notes(tensor)): tensor for tensor, is_written in uses if is_written}
            read = Lineage.of_all(cell.lineage for storage, cell in cells.items() if storage in touched)
            written = replace(read, kernels=read.kernels | {identity})
            for name, tensor, checksum, was_blank, _ in before:
                cell = cells[storage := id(tensors.notes(tensor))]
                if storage in stored or _checksum(tensor) != checksum:
                    own = {KernelResult(identity, each) for each, x, *_ in before if id(tensors.notes(x)) == storage}
                    is_quantised = read.is_quantised or tensor.dtype in _QUANTISED
                    cell.lineage = replace(written, is_quantised=is_quantised, results=read.results | own)
                    self.results.add(KernelResult(identity, name))
                elif was_blank:
                    cell.lineage = replace(cell.lineage, idle_kernels=cell.lineage.idle_kernels | {identity})
            for storage in stored.keys() - cells.keys():  # through a table of pointers
                self._set(stored[storage], written)

        cells = {id(tensors.notes(tensor)): cell for _, tensor, _, _, cell in before}  # a storage may be given twice
        self._settle = settle

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with dispatching.listening(self._op), launches.observed(self._launch):
            try:
                yield
            finally:
                self._settled()
