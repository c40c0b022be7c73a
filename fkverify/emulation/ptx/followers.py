"""What a run follows in its tags, as Python sees it: at a launch's start and end, and in the units' arithmetic."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.formulas import FUNCTIONS
from fkverify.emulation.core.sites import Site
from fkverify.emulation.ptx.elements import Elements, dtype_of
from fkverify.emulation.ptx.engine.state import MachineState
from fkverify.emulation.ptx.opcodes import FLOATS
from fkverify.emulation.ptx.program import Program
from fkverify.emulation.ptx.regions import TensorBytes
from fkverify.emulation.ptx.registers import tags
from fkverify.emulation.unrounded import RoundingsOff
from fkverify.emulation.unrounded.shadows import float_format
from fkverify.emulation.unrounded.wide_mode import WideMode, is_magic

OnAGpu = Callable[..., Array]  # of the operands' values
_BY_FORMAT = {FLOATS[kind].format: kind for kind in ("f32", "bf16", "f16", "e4m3", "e5m2")}
# By mode and storage: the bytes and the tags of a workspace, in which kernels keep floats that torch knows nothing of.
_workspaces: weakref.WeakKeyDictionary[WideMode, weakref.WeakKeyDictionary[Any, tuple[Array, Array]]]
_workspaces = weakref.WeakKeyDictionary()


class Follower:
    """What a launch carries beside its values.

    This one follows nothing. Only it and `TaintFollower` have races checked.
    """

    tagging: tags.Untagged = tags.Untagged()
    is_checked = True

    @property
    def has_tags(self) -> bool:
        return type(self.tagging) is not tags.Untagged

    def begin(self, machine: MachineState, program: Program) -> None:
        pass

    def end(self) -> None:
        pass

    def tags_of(self, memory: TensorBytes) -> Array | None:
        """The tags of a storage's bytes. With none, a taint that is stored there has reached a result."""
        return None

    def keep(self, memory: TensorBytes, new_tags: Array) -> None:
        """Takes the tags of a storage that the launch has written."""

    def of_constants(self, values: Array) -> Array | None:
        """The tags of the bytes of fp32 constants."""
        return None

    def compute(self, pc: int, formula: str, operands: Sequence[Elements], on_a_gpu: OnAGpu, kind: str) -> Elements:
        """Computes a unit's result, with its tags.

        `formula` is "dot" or an elementwise one. `on_a_gpu` gives values that `kind` holds, or that round to it.
        """
        return Elements.of(kind, on_a_gpu(*(operand.values() for operand in operands)))


class Unchecked(Follower):
    is_checked = False


class AddressesOnly(Unchecked):
    """For a run whose results mean nothing. It spares the tensor cores' products of floats."""

    def compute(self, pc: int, formula: str, operands: Sequence[Elements], on_a_gpu: OnAGpu, kind: str) -> Elements:
        if formula == "dot" and operands[2].type == kind and kind in FLOATS:
            return operands[2]
        return super().compute(pc, formula, operands, on_a_gpu, kind)


class TaintFollower(Follower):
    tagging = tags.TaintTags()

    def compute(self, pc: int, formula: str, operands: Sequence[Elements], on_a_gpu: OnAGpu, kind: str) -> Elements:
        result = super().compute(pc, formula, operands, on_a_gpu, kind)
        origins = [np.zeros((1, 1), np.uint32) if each.tags is None else each.tags.max(-1) for each in operands]
        if formula == "dot":
            origins[:2] = origins[0].max(1, keepdims=True), origins[1].max(0, keepdims=True)
        return result._replace(
            tags=np.max(np.broadcast_arrays(*origins, result.data[..., 0] * np.uint32(0)), 0)[..., None].repeat(
                result.data.shape[-1], -1
            )
        )


class WideFollower(Follower):
    """Keeps a mode's shadows and the tags in step."""

    is_checked = False

    def __init__(self, mode: WideMode) -> None:
        self.mode = mode
        self._workspaces = _workspaces.setdefault(mode, weakref.WeakKeyDictionary())

    def begin(self, machine: MachineState, program: Program) -> None:
        self.machine, self.program = machine, program

    def wide(self, elements: Elements) -> Array:
        raise NotImplementedError

    def tagged(self, elements: Elements, wide: Array) -> Elements:
        raise NotImplementedError

    def lasting(self, of_a_workspace: Array) -> Array:
        """The tags as a later launch may use them."""
        return of_a_workspace

    def _kind(self, tensor: Tensor) -> str | None:
        format = float_format(tensor.dtype)
        return _BY_FORMAT.get(format.name) if format else None

    def tags_of(self, memory: TensorBytes) -> Array:
        tensor, data = memory.tensor, memory.data
        storage, found = tensor.untyped_storage(), np.zeros(len(data), np.uint32)
        if (kind := self._kind(tensor)) and (format := float_format(tensor.dtype)):
            wide = self.mode.shadows.of(storage, format).read(slice(None))
            elements = Elements.from_bytes(kind, data[: wide.size * dtype_of(kind).itemsize], None)
            found[: elements.data.size] = np.ravel(self.tagged(elements, wide).tags)  # type: ignore[arg-type]
        elif (kept := self._workspaces.get(storage)) and len(kept[0]) == len(data):
            found = np.where(kept[0] == data, kept[1], found)
        return found

    def keep(self, memory: TensorBytes, new_tags: Array) -> None:
        tensor, data = memory.tensor, memory.data
        storage, format = tensor.untyped_storage(), float_format(tensor.dtype)
        if format and (kind := self._kind(tensor)):
            size = len(data) - len(data) % dtype_of(kind).itemsize
            wide = self.wide(Elements.from_bytes(kind, data[:size], new_tags[:size]))
            self.mode.shadows.of(storage, format).write(slice(None), wide)
            if memory.first_store is not None:
                lines = self.program.steps[memory.first_store].written.lines()
                self.mode.note_store(Site(kernel="", lines=lines, format=format, operand_format=format), wide)
        elif format:
            self.mode.shadows.of(storage, format).write(slice(None))
        else:
            self._workspaces[storage] = data.copy(), self.lasting(new_tags)
        self.mode.shadows.note_write(storage, format)


class UnroundedFollower(WideFollower):
    def __init__(self, mode: RoundingsOff) -> None:
        super().__init__(mode)
        self.tagging, self._is_nudged = tags.UnroundedTags(tuple(sorted(mode.kept_formats))), mode.nudge is not None

    def wide(self, elements: Elements) -> Array:
        stored = elements.values().astype(np.float64)
        if elements.tags is None or not tags.is_followed(elements.type):
            return stored
        if elements.type == "tf32":  # the tensor core's own cut is a rounding too
            stored = elements._replace(type="f32").values().astype(np.float64)
        parts = elements.tags[..., -2:]
        size = 4 * parts.shape[-1]  # NumPy is quick with one long axis, and slow with a short last one
        bits = (parts if parts.strides[-1] == 4 else parts.copy()).view(f"u{size}")[..., 0]
        return np.copysign((~bits).view(f"f{size}"), stored, out=stored, where=elements.is_intact())

    def tagged(self, elements: Elements, wide: Array) -> Elements:
        held = np.ascontiguousarray(wide, np.float32 if elements.data.shape[-1] == 1 else np.float64)
        parts = ~held[..., None].view(np.uint32)
        return elements.with_top_tags(parts[..., -1] * (held == held), parts[..., 0] | 1)

    def of_constants(self, values: Array) -> Array | None:
        if not self._is_nudged:
            return None
        wide = self.mode.constant(values, "fp32", str)
        is_nudged = (wide != values) & ~np.array([is_magic(value) for value in values.tolist()], np.bool_)
        return np.asarray(self.tagged(Elements.of("f32", values), wide).tags) * is_nudged[:, None]

    def compute(self, pc: int, formula: str, operands: Sequence[Elements], on_a_gpu: OnAGpu, kind: str) -> Elements:
        if not tags.is_followed(kind):
            return super().compute(pc, formula, operands, on_a_gpu, kind)
        wide = FUNCTIONS[formula](*map(self.wide, operands))
        return self.tagged(Elements.of(kind, wide.astype(np.float32)), wide)

    def end(self) -> None:
        if self.machine.lost_at >= 0:
            where = self.program.steps[self.machine.lost_at].written
            self.mode.lose(f"a 16-bit constant or a value made of bits at {where}, which may have been rounded")
