"""The engine's own record and working memory, of which a process has one."""

from __future__ import annotations

import ctypes
import threading
from functools import cache, partial

import numpy as np

from fkverify.emulation.arithmetic import special_functions
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import engine
from fkverify.emulation.ptx.engine.state import (
    BEFORE_LAUNCH,
    CACHE_ENTRIES,
    MOST_ORIGINS,
    MOST_PRODUCT_DOUBLES,
    NOBODY,
    ROOM,
    SUSPECT_ENTRIES,
    Conflict,
    MachineState,
    Node,
)
from fkverify.emulation.ptx.regions import GrowingPool

MOST_PLACES = ROOM // 4  # of one access by a unit
_FIRST_SUSPECTS = 1 << 10
_SPARE_BYTES = 64 << 20


class Workspace:
    def __init__(self) -> None:
        self.machine = m = MachineState(engine=engine.address())
        self.request = partial(engine.load(), ctypes.addressof(m))
        self.lock = threading.RLock()
        self.nodes, self.pool = GrowingPool(m.nodes, Node), GrowingPool(m.pool)
        self.pool[BEFORE_LAUNCH].agent = self.pool[BEFORE_LAUNCH].warp = NOBODY
        self.regions, self.offsets = np.zeros((2, MOST_PLACES), np.int64)
        self.marks, self._cache = np.zeros(MOST_PLACES, np.uint32), np.zeros(2 * CACHE_ENTRIES, np.int64)
        self.origins, self._scratch = (Conflict * MOST_ORIGINS)(), np.zeros(1 << 13, np.int64)
        self._tables = np.array([special_functions.table(name).ctypes.data for name in special_functions.NAMES])
        m.regions, m.offsets, m.marks = (each.ctypes.data for each in (self.regions, self.offsets, self.marks))
        m.cache, m.tables, m.scratch = (each.ctypes.data for each in (self._cache, self._tables, self._scratch))
        m.origins, m.suspect_count, m.scratch = ctypes.addressof(self.origins), 1, m.scratch + -m.scratch % 64
        self._for_products = np.zeros(MOST_PRODUCT_DOUBLES + 8)
        self.for_products = self._for_products.ctypes.data + -self._for_products.ctypes.data % 64
        self._spare, self._lent = np.zeros(_SPARE_BYTES, np.uint8), 0
        self.make_room()

    def make_room(self) -> None:
        self.nodes.make_room()
        self.pool.make_room()
        self._stack = np.zeros(4 * self.machine.nodes.capacity, np.uint32)  # a search visits a node twice at most
        self.machine.stack = self._stack.ctypes.data

    def zeros(self, size: int) -> Array:
        """Bytes for this run alone. Clearing the same ones again is several times quicker than getting fresh pages."""
        start, self._lent = self._lent, self._lent + size + -size % 64
        if self._lent > len(self._spare):
            return np.zeros(size, np.uint8)
        self._spare[start : start + size] = 0
        return self._spare[start : start + size]

    def begin_launch(self) -> None:
        m = self.machine
        if m.suspect_count:
            self._suspects = np.zeros(2 * SUSPECT_ENTRIES, np.int64)
        m.suspects, m.suspect_count, m.most_suspects, m.origin_count = self._suspects.ctypes.data, 0, _FIRST_SUSPECTS, 1

    def begin_run(self) -> None:
        """A launch may be run several times, and keeps its suspects."""
        m = self.machine
        if m.visit:
            self._cache[:] = 0
        m.nodes.count, m.pool.count = 1, BEFORE_LAUNCH + 1
        m.visit = m.next_cluster = m.current = m.resident_count = m.needs_taints = m.log_count = 0
        m.changes = m.spins = m.is_polling = m.executed = m.pause_at = m.tensor_count = 0
        m.lost_at, self._lent = -1, 0


@cache
def of_this_process() -> Workspace:
    return Workspace()
