"""The state of one run of a launch: its memory, its resident clusters, and who waits for a unit."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import specials, workspace
from fkverify.emulation.ptx.engine.state import WORD, BlockRecord, Is, Warp
from fkverify.emulation.ptx.followers import Follower, TaintFollower
from fkverify.emulation.ptx.program import Program
from fkverify.emulation.ptx.regions import COARSEST, Bytes, Reachable, TensorBytes
from fkverify.emulation.ptx.specials import LaunchShape
from fkverify.emulation.ptx.steps import Special
from fkverify.emulation.ptx.storage import ClusterStorage
from fkverify.hooks.last_launch import LastLaunch
from fkverify.records.architectures import HardwareModel

MOST_STEPS = 1 << 30  # of all the warps of one cluster: about ten seconds
_KEPT_STORAGES = 8
_idle_storages: dict[tuple[object, ...], ClusterStorage] = {}  # the most recently used last


@dataclass(kw_only=True)
class LaunchJob:
    """A launch as the machine takes it."""

    program: Program
    name: str
    geometry: LaunchShape
    constant_bank: bytes
    reachable: Reachable
    hardware: HardwareModel
    follower: Follower
    most_resident: int = 1  # clusters that the GPU holds at once
    clusters: Array | None = None  # those to run, in order; by default all
    is_reversed: bool = False  # whether the warps take their turns from the last
    most_steps: int = field(default_factory=lambda: MOST_STEPS)
    most_unit_calls: float = math.inf  # of a run: the instructions that Python does
    earlier: LastLaunch = field(default_factory=LastLaunch)  # that may still be running
    written_bytes: Callable[[Tensor], Array | None] | None = None  # see `Memory.written_bytes`
    memories: dict[int, Bytes] = field(default_factory=dict)  # of all its runs, by the address of each one's record


class LaunchRun:
    """One run of a launch, from its start."""

    def __init__(self, job: LaunchJob, follower: Follower) -> None:
        self.job, self.follower, self.workspace = job, follower, workspace.of_this_process()
        self.program, self.name, self.geometry, self.reachable = job.program, job.name, job.geometry, job.reachable
        self.machine, self.request, self.earlier_name = self.workspace.machine, self.workspace.request, job.earlier.name
        self.residents: list[ClusterStorage] = []
        self.hints: dict[str, None] = {}  # that may explain a race
        self.last_waits: dict[tuple[int, str], int] = {}  # their steps, by warp and instruction
        self.printed: list[str] = []
        self.awaited: dict[tuple[int, int], Callable[[], str]] = {}  # by warp and step, for those that a unit blocks
        self.blocked: dict[int, tuple[Warp, int]] = {}  # by warp: it, and those lanes
        self.times_out, self.next_agent = False, -3
        self.storages: dict[int, ClusterStorage] = {}  # by the record's address
        self.idle_rounds = self.timeouts = self.changes = 0
        self.workspace.begin_run()
        self._describe()
        follower.begin(self.machine, self.program)
        self._map_tensors()
        self.admit()

    def _describe(self) -> None:
        m, job, program, geometry = self.machine, self.job, self.program, self.geometry
        m.steps, m.tells_of_ends = program.records(self.follower.tagging), program.has_units
        m.warps_in_block, m.blocks_in_cluster, m.threads = geometry.warps, math.prod(geometry.cluster), geometry.threads
        m.cluster_shape[:], m.clusters[:], m.frame_size = geometry.cluster, geometry.clusters, program.layout.frame_size
        m.cluster_count = math.prod(geometry.clusters) if job.clusters is None else len(job.clusters)
        m.order, m.is_reversed = 0 if job.clusters is None else job.clusters.ctypes.data, job.is_reversed
        places = {each.initial: WORD * each.place for each in program.constants if isinstance(each.initial, Special)}
        self._index_words = np.array([places.get(Special(name), -1) for name in specials.INDICES], np.int32)
        m.index_words, m.kept_words, m.variable_words = (
            self._index_words.ctypes.data,
            program.kept_words,
            program.variable_words,
        )
        m.is_checked, m.has_tags = self.follower.is_checked, self.follower.has_tags
        m.trusts_no_compiler = program.habits.authors_barriers is not None
        m.is_tainting = isinstance(self.follower, TaintFollower)
        self.constants = Bytes(
            m.constants, np.frombuffer(job.constant_bank, np.uint8), "byte {} of constant memory".format, ""
        )
        self.add_memory(self.constants)
        m.last_tensor = ctypes.addressof(m.constants)  # which has no tensor's address

    def add_memory(self, memory: Bytes) -> None:
        self.job.memories[ctypes.addressof(memory.record)] = memory

    def memory_at(self, address: int) -> Bytes:
        return self.job.memories.get(address) or self.constants

    def block_of(self, warp: Warp) -> BlockRecord:
        return BlockRecord.from_address(warp.block)

    def block_index(self, number: int) -> str:
        """A block's index, as its kernel sees it."""
        shape = self.geometry.cluster
        serial, rank = divmod(number, math.prod(shape))
        pairs = zip(
            np.unravel_index(serial, self.geometry.clusters, "F"), np.unravel_index(rank, shape, "F"), strict=True
        )
        index = [int(cluster * size + within) for (cluster, within), size in zip(pairs, shape, strict=True)]
        return str(index[0]) if self.geometry.grid[1:] == (1, 1) else str(tuple(index))

    def watch(self, tensor: TensorBytes) -> None:
        if self.follower.is_checked and not tensor.is_sparse:
            tensor.watch(self.program.experience.shifts.get(tensor.key, COARSEST), self.workspace.zeros)

    def _map_tensors(self) -> None:
        m, tensors = self.machine, self.reachable.tensors
        for tensor in tensors[m.tensor_count :]:
            record = tensor.record
            record.pool, record.is_writable, record.was_read = ctypes.addressof(m.pool), False, False
            writes = self.job.earlier.writes(tensor.tensor) if self.follower.is_checked else None
            record.earlier_use = 0 if writes is None else Is.WRITE if writes else 1
            record.starts_written = True
            tensor.watch(None)
            asks = self.job.written_bytes if self.follower.is_checked and not tensor.is_sparse else None
            is_written = asks(tensor.tensor) if asks else None
            if tensor.key in self.program.experience.written or is_written is not None:
                self.watch(tensor)
            if is_written is not None:
                tensor.mark_written(is_written)
            tensor.set_tags(self.follower.tags_of(tensor))
            self.add_memory(tensor)
        self._tensors = np.array([ctypes.addressof(tensor.record) for tensor in tensors], np.int64)
        m.tensors, m.tensor_count = self._tensors.ctypes.data, len(tensors)

    def find_tensor(self, address: int) -> TensorBytes | None:
        if (tensor := self.reachable.search(address)) and len(self.reachable.tensors) > self.machine.tensor_count:
            self._map_tensors()
        return tensor

    def _storage_key(self) -> tuple[object, ...]:
        return self.program, self.geometry, self.follower.has_tags, self.follower.is_checked

    def admit(self) -> None:
        """Makes room for one more cluster."""
        storage = _idle_storages.pop(self._storage_key(), None) or ClusterStorage(
            self.program, self.geometry, self.follower
        )
        storage.prepare(self.job.constant_bank, self.follower)
        self.residents.append(storage)
        self.storages[ctypes.addressof(storage.record)] = storage
        for memory in (storage.local, *storage.shared):
            self.add_memory(memory)
        self._resident_records = np.array(list(self.storages), np.int64)
        m = self.machine
        m.residents, m.resident_count, m.current = (
            self._resident_records.ctypes.data,
            len(self.residents),
            len(self.residents) - 1,
        )

    def close(self) -> None:
        _idle_storages[self._storage_key()] = self.residents[0]
        if len(_idle_storages) > _KEPT_STORAGES:
            del _idle_storages[next(iter(_idle_storages))]

    def wake(self, warps: list[int] | None = None) -> None:
        """The lanes that a unit has blocked try again."""
        for number in list(self.blocked) if warps is None else warps:
            if waiting := self.blocked.pop(number, None):
                waiting[0].blocked &= ~waiting[1]

    def uses(self) -> list[tuple[Tensor, bool]]:
        """The tensors that it has touched, and whether it has written each."""
        touched = (each for each in self.reachable.tensors if each.record.is_writable or each.record.was_read)
        return [(each.tensor, bool(each.record.is_writable)) for each in touched]
