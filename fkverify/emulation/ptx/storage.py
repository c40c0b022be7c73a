"""The registers and the memory of one cluster of blocks. It serves one cluster after another."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import specials
from fkverify.emulation.ptx.assembling import FIRST_SHARED, MemoryMap
from fkverify.emulation.ptx.engine.state import LANES, RANK_BITS, BlockRecord, Cluster, Warp
from fkverify.emulation.ptx.followers import Follower
from fkverify.emulation.ptx.program import Program
from fkverify.emulation.ptx.regions import COARSEST, Bytes, GrowingPool
from fkverify.emulation.ptx.specials import LaunchShape
from fkverify.emulation.ptx.steps import ParameterField, SharedSymbol, Special

_CACHE_LINE = 64
_GARBAGE = 0xFF  # in memory that nothing has written: a NaN of any format


def _aligned_zeros(*shape: int) -> Array:
    count = math.prod(shape)
    whole = np.zeros(count + _CACHE_LINE // 4, np.uint32)
    return whole[-whole.ctypes.data % _CACHE_LINE // 4 :][:count].reshape(shape)


def _in_shared(layout: MemoryMap, dynamic_size: int, offset: int) -> str:
    variables = [*layout.shared, *[("dynamic", layout.dynamic_shared, dynamic_size)] * bool(dynamic_size)]
    offset -= (offset >> RANK_BITS - 1 & 1) << RANK_BITS  # below 0, it has lost its sign to the rank
    if not variables:
        return f"byte {offset} of shared memory, of which the launch has none"
    name, start, size = min(variables, key=lambda each: max(each[1] - offset, offset - each[1] - each[2] + 1))
    what = "dynamic shared memory" if name == "dynamic" else f"the shared variable `{unmangled(name)}`"
    return f"byte {offset - start} of {what}, which has {size}"


def unmangled(name: str) -> str:
    """The last name in a variable's symbol: `_ZZ4normPfE7partial` gives `partial`."""
    for start in range(len(name) if name.startswith("_Z") else 0):
        digits = len(name[start:]) - len(name[start:].lstrip("0123456789"))
        if (
            digits
            and name[start - 1] == "E"
            and len(name) - start - digits - int(name[start : start + digits]) in (0, 2)
        ):
            return name[start + digits :][: int(name[start : start + digits])]
    return name


class ClusterStorage:
    def __init__(self, program: Program, geometry: LaunchShape, follower: Follower) -> None:
        self._program, self._follower, self.geometry = program, follower, geometry
        ranks, each = math.prod(geometry.cluster), geometry.warps
        self.record, self.blocks, self.warps = Cluster(), (BlockRecord * ranks)(), (Warp * (ranks * each))()
        self.record.blocks, self.record.warps = ctypes.addressof(self.blocks), ctypes.addressof(self.warps)
        self.pool = GrowingPool(self.record.pool)
        self.registers = _aligned_zeros(ranks * each, program.words, LANES)
        self.tags = _aligned_zeros(ranks * each, program.words, 4, LANES) if follower.has_tags else None
        self.owners = np.zeros((ranks * each, program.words, 2), np.int32) if program.has_owners else None
        self.units: dict[Any, Any] = {}  # the state that `units` keep of the cluster `serial`
        self.serial = -1
        frames = program.layout.frame_size * LANES
        self.local = self.memory(
            self.record.local, frames * len(self.warps), lambda offset: "its local memory", "local"
        )
        self.shared = [self._shared(block, rank) for rank, block in enumerate(self.blocks)]
        for number, warp in enumerate(self.warps):
            warp.registers = self.registers[number].ctypes.data
            warp.tags = 0 if self.tags is None else self.tags[number].ctypes.data
            warp.owners = 0 if self.owners is None else self.owners[number].ctypes.data
            warp.block, warp.cluster = ctypes.addressof(self.blocks[number // each]), ctypes.addressof(self.record)
            warp.index, warp.local_start = number % each, number * frames
        self._fill_constants()

    def memory(
        self, record: Any, size: int, describe: Callable[[int], str], key: str, coarsest: int = COARSEST
    ) -> Bytes:
        """New memory that only this cluster can reach."""
        memory = Bytes(record, np.full(size, _GARBAGE, np.uint8), describe, key)
        record.is_writable, record.pool = True, ctypes.addressof(self.record.pool)
        is_checked = self._follower.is_checked and not self._program.habits.owns_shared_memory
        memory.watch(self._program.experience.shifts.get(key, coarsest) if is_checked else None)
        memory.set_tags(np.zeros(size, np.uint32) if self._follower.has_tags else None)
        return memory

    def _shared(self, block: BlockRecord, rank: int) -> Bytes:
        layout, dynamic = self._program.layout, self.geometry.dynamic_shared
        block.rank, block.warps = rank, ctypes.addressof(self.warps[rank * self.geometry.warps])
        memory = self.memory(
            block.shared, layout.dynamic_shared + dynamic, partial(_in_shared, layout, dynamic), "shared"
        )
        block.shared.start = rank << RANK_BITS
        ends = [0, *(start + size for _, start, size in layout.shared)]
        for end, start in zip(ends, [*(start for _, start, _ in layout.shared), layout.dynamic_shared], strict=True):
            memory.forbid(end, max(start, FIRST_SHARED))
        return memory

    def _set(self, register: Any, value: Any) -> None:
        for _, at in register.words:
            self.registers[:, register.place + at] = value >> 32 * at & 0xFFFF_FFFF

    def _fill_constants(self) -> None:
        rank, warp = np.divmod(np.arange(len(self.warps))[:, None], self.geometry.warps)
        self._fields = [each for each in self._program.constants if isinstance(each.initial, ParameterField)]
        for register in self._program.constants:
            match register.initial:
                case Special(name):
                    self._set(register, np.asarray(specials.value(name, self.geometry, rank, warp), np.int64))
                case SharedSymbol(offset):
                    self._set(register, (rank << RANK_BITS) + offset)
                case ParameterField():
                    pass
                case tuple(lanes):
                    self._set(register, np.array(lanes))
                case number:
                    self._set(register, number)

    def prepare(self, constant_bank: bytes, follower: Follower) -> None:
        """Resets the storage for a launch."""
        self.record.living, self.serial, self._follower = 0, -1, follower
        for register in self._fields:
            offset, size = register.initial
            self._set(register, int.from_bytes(constant_bank[offset : offset + size], "little"))
        if self.tags is not None:
            places = [each.place for each in self._program.constants if each.is_float]
            of_constants = follower.of_constants(self.registers[0, places, 0].view(np.float32))
            self.tags[:, places] = 0 if of_constants is None else of_constants[:, :, None]
