"""Maps a small kernel over arrays, with a thread for each element and no checks."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.ptx import launcher
from fkverify.emulation.ptx.engine.state import LANES, Region
from fkverify.emulation.ptx.execution import execute
from fkverify.emulation.ptx.followers import Unchecked
from fkverify.emulation.ptx.launch_run import LaunchJob
from fkverify.emulation.ptx.regions import Bytes, Reachable
from fkverify.emulation.ptx.specials import LaunchShape
from fkverify.records.architectures import HOPPER_MODEL

INDEX = f".reg .b32 index; mad.lo.u32 index, %ctaid.x, {LANES}, %laneid;"  # declares it: the thread's element


class Mapped:
    """The kernel takes a pointer to each result, and then to each operand."""

    def __init__(self, ptx: str, entry: str, results: Sequence[np.dtype[Any]], contracts: bool) -> None:
        self._program, self._results = launcher.program_of(ptx, entry, HOPPER_MODEL, contracts), results
        variables = self._program.module.variables
        self._tables = Reachable(variables)
        self._tables.add_pointed_at(np.array([each.data_ptr() for each in variables.values()], np.uint64).tobytes())

    def __call__(self, count: int, operands: Sequence[Array]) -> list[Array]:
        warps = -(-count // LANES)
        dtypes = [*self._results, *(x.dtype for x in operands)]
        ends = np.cumsum([0, *(warps * LANES * dtype.itemsize for dtype in dtypes)]).tolist()
        whole = np.zeros(ends[-1], np.uint8)
        arrays = [whole[start:].view(dtype)[:count] for start, dtype in zip(ends, dtypes, strict=False)]
        for goal, operand in zip(arrays[len(self._results) :], operands, strict=True):
            goal[:] = operand
        bank = (ctypes.c_int64 * (self._program.layout.constant_size // 8))(*(x.ctypes.data for x in arrays))
        reachable = Reachable({})
        memory: Any = Bytes(Region(start=whole.ctypes.data, is_global=True), whole, str, None)  # of no tensor
        reachable.tensors = [memory, *self._tables.tensors]
        job = LaunchJob(
            program=self._program,
            name="of one operation",
            geometry=LaunchShape(
                (1 << 26, 1, 1), (LANES, 1, 1), (1, 1, 1), 0, 1
            ),  # always the same, to keep its storage
            constant_bank=bytes(bank),
            reachable=reachable,
            hardware=HOPPER_MODEL,
            follower=Unchecked(),
            clusters=np.arange(warps),
        )
        if count:
            execute(job)
        return arrays[: len(self._results)]
