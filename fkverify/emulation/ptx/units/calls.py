"""What an instruction in Python can reach: its warp's registers, checked memory, and the order of events."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import events, faults
from fkverify.emulation.ptx.elements import Elements
from fkverify.emulation.ptx.engine.state import (
    LANES,
    RANK_BITS,
    UNITS,
    WINDOW_BITS,
    Is,
    Request,
    StateSpace,
    Stop,
    Unit,
    Warp,
)
from fkverify.emulation.ptx.launch_run import LaunchRun
from fkverify.emulation.ptx.regions import Bytes
from fkverify.emulation.ptx.steps import MachineStep
from fkverify.emulation.ptx.storage import ClusterStorage
from fkverify.errors import EmulationUnsupported, OutOfBounds

State = TypeVar("State")
_WARP_SIZE = ctypes.sizeof(Warp)
_WARP_GROUP, _WRITE, _CHECK = int(Is.WARP_GROUP), int(Is.WRITE), int(Request.CHECK)  # enums are slow to combine
IN_BLOCK = (1 << RANK_BITS) - 1


def lanes_of(mask: int) -> Iterator[int]:
    while mask:
        yield (mask & -mask).bit_length() - 1
        mask &= mask - 1


def _rows(array: Array, size: int) -> Array:
    """The array as items of `size` elements, which NumPy moves quickly."""
    return array[: len(array) - len(array) % size].view(f"V{size * array.itemsize}")


class UnitCall:
    """One step, by some lanes of one warp. Operands are counted as the row gave them to `Assembler.unit`."""

    def __init__(self, run: LaunchRun, step: MachineStep) -> None:
        m = self.machine = run.machine
        self.run, self.step, self.pc, self.mask, self.warp = run, step, m.pc, m.mask, Warp.from_address(m.warp)
        self.storage = storage = run.storages[self.warp.cluster]
        self.index = (m.warp - storage.record.warps) // _WARP_SIZE  # of the warp, in its cluster
        self.rank, self.lane = self.index // m.warps_in_block, (m.mask & -m.mask).bit_length() - 1
        if storage.serial != storage.record.serial:
            storage.units, storage.serial = {}, storage.record.serial

    def state(self, kind: Callable[[], State], *key: object) -> State:
        """Something that a unit keeps for as long as the cluster runs."""
        units = self.storage.units
        if (kind, *key) not in units:
            units[kind, *key] = kind()
        return units[kind, *key]  # type: ignore[no-any-return]

    @staticmethod
    def cluster_ended(run: LaunchRun, storage: ClusterStorage) -> None:
        for state in storage.units.values() if storage.serial == storage.record.serial else ():
            getattr(state, "at_the_end", lambda run: None)(run)
        storage.units = {}

    def ending(self) -> str:
        return faults.ending(self.run, self.pc)

    def lacks(self, what: str) -> EmulationUnsupported:
        return EmulationUnsupported(f"emulation lacks {what} {self.ending()}")

    # Registers.

    def get(self, operand: int, lane: int | None = None, piece: int = 0) -> int:
        """An operand's value, by default the first lane's. A taint in it has reached an address."""
        register, lane = self.step.values[operand].pieces[piece], self.lane if lane is None else lane
        registers, place, words = self.storage.registers, register.place, -(-register.bits // 32)
        if self.machine.is_tainting and (origin := self.storage.tags[self.index, place : place + words, :, lane].max()):  # type: ignore[index]
            raise faults.tainted(self.run, origin, "an address")
        if words == 1:
            return registers.item(self.index, place, lane)  # type: ignore[no-any-return]
        return int.from_bytes(registers[self.index, place : place + words, lane].tobytes(), "little")

    def put(self, operand: int, value: int, mask: int | None = None, piece: int = 0) -> None:
        register, mask = self.step.values[operand].pieces[piece], self.mask if mask is None else mask
        lanes: Any = slice(None) if mask == (1 << LANES) - 1 else list(lanes_of(mask))
        for _, at in register.words:
            self.storage.registers[self.index, register.place + at, lanes] = value >> 32 * at & 0xFFFF_FFFF
            if self.storage.tags is not None:
                self.storage.tags[self.index, register.place + at, :, lanes] = 0

    def by_value(self, *operands: int) -> dict[tuple[int, ...], int]:
        """The masks of the lanes that have the same values of these operands."""
        if self.mask & self.mask - 1:
            rows = self.storage.registers[self.index].take(self.places(*operands), 0).tolist()
            if self.machine.is_tainting or any(row.count(row[0]) < LANES for row in rows):
                masks: dict[tuple[int, ...], int] = {}
                for lane in lanes_of(self.mask):
                    values = tuple(self.get(each, lane) for each in operands)
                    masks[values] = masks.get(values, 0) | 1 << lane
                return masks
        return {tuple(map(self.get, operands)): self.mask}

    def places(self, *operands: int) -> Array:
        """Of their words, among the warp's."""
        if (known := self.step.kept) is None:
            known = self.step.kept = {}
        if operands not in known:
            words = (word for each in operands for word in self.step.values[each].words)
            known[operands] = np.array([register.place + at for register, at in words])
        return known[operands]  # type: ignore[no-any-return]

    def _warps(self) -> slice:
        first = self.index - self.warp.index % 4
        return slice(first, first + 4) if self.step.flags & _WARP_GROUP else slice(self.index, self.index + 1)

    def words(self, operand: int) -> tuple[Array, Array | None]:
        """An operand's bytes and their tags, by warp, word, lane and byte. Of a whole group, if the step is one's."""
        places, warps, tags = self.places(operand), self._warps(), self.storage.tags
        data = self.storage.registers[warps].take(places, 1)[..., None].view(np.uint8)
        return data, tags if tags is None else tags[warps].take(places, 1).swapaxes(-1, -2)

    def set_words(self, operand: int, data: Array, tags: Array | None) -> None:
        places, warps = self.places(operand), self._warps()
        self.storage.registers[warps, places] = np.ascontiguousarray(data).view(np.uint32)[..., 0]
        if self.storage.tags is not None:
            self.storage.tags[warps, places] = 0 if tags is None else tags.swapaxes(-1, -2)

    def own(self, operand: int, group: int) -> None:
        """Nothing may read its registers until the warps have waited for that group."""
        assert self.storage.owners is not None
        owners = self.storage.owners.view(np.int64)[self._warps(), :, 0]
        owners[:, self.places(operand)] = self.pc << 32 | group

    def files(self) -> tuple[Array, Array | None]:
        """The registers and the tags of its warp or its group, flat."""
        warps, tags = self._warps(), self.storage.tags
        return self.storage.registers[warps].reshape(-1), tags if tags is None else tags[warps].reshape(-1)

    def group(self) -> list[Warp]:
        return self.storage.warps[self._warps()]

    def block(self, mask: int, awaited: Callable[[], str]) -> None:
        """Blocks these lanes, which will run the step again when they are woken."""
        warp, run = self.warp, self.run
        for lane in lanes_of(mask):
            warp.pcs[lane] = self.pc
        run.awaited[warp.number, self.pc] = awaited
        warp.blocked |= mask
        run.blocked[warp.number] = warp, mask | run.blocked.get(warp.number, (warp, 0))[1]

    # The order of events.

    def agent(self, unit: Unit) -> int:
        return UNITS * int(self.warp.number) + unit

    def as_a_thread(self) -> tuple[int, int, int]:
        """An access that the warp makes itself, as `check` takes it."""
        return self.agent(Unit.THREADS), 0, self.warp.epoch

    def new_agent(self) -> int:
        """A new agent, for an operation that is done in no order with any other."""
        self.run.next_agent -= 1
        return self.run.next_agent

    def done(self, agent: int) -> int:
        """The node of the end of all that an agent has been given so far."""
        return self.run.request(Request.NODE, agent, self.warp.known)

    def join(self, left: int, right: int) -> int:
        return self.run.request(Request.JOIN, left, right)

    def release(self) -> int:
        return self.run.request(Request.RELEASE, 0, 0)

    def acquire(self, node: int, warp: Warp | None = None) -> None:
        if warp is None:
            self.run.request(Request.ACQUIRE, node, 0)
        else:
            warp.known = self.join(warp.known, node)

    def follows(self, node: int, maker: int) -> bool:
        """Whether this warp is known to come after a node.

        `maker` is the number of the warp that released it, or -1.
        """
        self.machine.known, self.machine.viewer = self.warp.known, UNITS * self.warp.number
        return maker == self.warp.number or bool(self.run.request(Request.REACHES, node, 0))

    # Memory.

    def shared(self, address: int, is_cluster_wide: bool = True) -> tuple[int, int]:
        """The rank and the offset of a shared address, generic or not."""
        rank = (address & 0xFFFF_FFFF) >> RANK_BITS if is_cluster_wide else self.rank
        if rank >= len(self.storage.shared) or address >> WINDOW_BITS not in (0, StateSpace.CLUSTER):
            raise OutOfBounds(f"{address:#x} is not an address in the cluster's shared memory {self.ending()}")
        return rank, address & IN_BLOCK

    def find(self, address: int, lane: int | None = None) -> tuple[Bytes, int]:
        """The region of a generic address, and the offset in it."""
        window, within = divmod(address, 1 << WINDOW_BITS)
        if window == StateSpace.CLUSTER:
            rank, offset = self.shared(address)
            return self.storage.shared[rank], offset
        if window == StateSpace.LOCAL:
            return self.storage.local, self.warp.local_start + (
                self.lane if lane is None else lane
            ) * self.machine.frame_size + within
        if window == StateSpace.CONSTANT:
            return self.run.constants, within
        if (tensor := self.run.find_tensor(address)) is None:
            raise faults.stray(self.run, Stop.UNMAPPED, address, 0)
        return tensor, address - tensor.record.start

    def check(
        self, memory: Bytes, offsets: Array, size: int, agent: int, flags: int, epoch: int = 0, warp: Warp | None = None
    ) -> Array:
        """Records an access to pieces of `size` bytes. Gives each one's taint, if it is a read.

        For a write, `workspace.marks` must say which change. `epoch` must grow whenever the agent is `done`.
        """
        m, space, count, warp = self.machine, self.run.workspace, len(offsets), warp or self.warp
        access, region = m.access, ctypes.addressof(memory.record)
        access.agent, access.warp, access.pc, access.flags = agent, warp.number, self.pc, flags
        access.time, access.epoch, m.known, m.viewer = m.nodes.count, epoch, warp.known, UNITS * warp.number
        m.region, space.offsets[:count], own, m.warp = region, offsets, m.warp, ctypes.addressof(warp)
        while count and (event := self.run.request(_CHECK, count, size)):
            events.handle(self.run, event)
        m.warp = own
        return space.marks[:count]

    def read(self, memory: Bytes, offsets: Array, size: int, *access: Any) -> tuple[Array, Array | None]:
        """Rows of `size` bytes, and their tags. Offsets are multiples of that. `access` is as `check` takes it."""
        origins = self.check(memory, offsets, size, *access)
        return self.peek(memory, offsets, size, origins)

    def peek(self, memory: Bytes, offsets: Array, size: int, origins: Array) -> tuple[Array, Array | None]:
        """The second half of `read`."""
        rows = offsets // size
        data = _rows(memory.data, size).take(rows).view(np.uint8).reshape(-1, size)
        if not self.machine.has_tags:
            return data, None
        tags = (
            np.zeros(data.shape, np.uint32)
            if memory.tags is None
            else _rows(memory.tags, size).take(rows).view(np.uint32)
        )
        return data, np.maximum(tags.reshape(data.shape), origins[:, None] * np.uint32(self.machine.is_tainting))

    def write(self, memory: Bytes, offsets: Array, data: Array, tags: Array | None, *access: Any) -> None:
        size, data = data.shape[1], np.ascontiguousarray(data)
        rows, goal, new = offsets // size, _rows(memory.data, size), _rows(data.ravel(), size)
        self.run.workspace.marks[: len(rows)] = goal.take(rows, mode="clip") != new if len(goal) else 1
        self.check(memory, offsets, size, access[0], access[1] | _WRITE, *access[2:])
        goal[rows] = new
        self.machine.changes += 1
        if memory.tags is not None:
            _rows(memory.tags, size)[rows] = _rows(
                np.ravel(np.zeros(data.shape, np.uint32) if tags is None else tags), size
            )
        elif tags is not None and tags.any():
            row = int(tags.max(1).argmax())
            raise faults.tainted(self.run, int(tags[row].max()), memory.describe(int(offsets[row])))

    def elements(self, operand: int, kind: str) -> Elements:
        """An operand's elements, by warp, lane, and the element's number in the lane."""
        data, tags = self.words(operand)
        shape = len(data), LANES, -1
        return Elements.from_bytes(
            kind, data.swapaxes(1, 2).reshape(shape), tags if tags is None else tags.swapaxes(1, 2).reshape(shape)
        )

    def set_elements(self, operand: int, elements: Elements) -> None:
        _, data, tags = elements.changed(lambda x: x.reshape(len(x), LANES, -1, 4).swapaxes(1, 2))
        self.set_words(operand, data, tags)


def each_lane(function: Callable[[UnitCall], None], call: UnitCall) -> None:
    """Runs an instruction that each thread issues by itself."""
    for lane in lanes_of(call.mask):
        call.lane = lane
        function(call)
