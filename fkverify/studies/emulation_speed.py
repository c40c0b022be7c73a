"""How fast is emulation? Three kernels on one core, beside Triton's interpreter, which rounds unlike a GPU.

The same kernels also run on the PTX machine, with its checks of memory and races, as each generation's tensor core.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys

from fkverify.emulation import emulate
from fkverify.emulation.triton import as_ptx
from fkverify.hooks import architecture
from fkverify.hooks.launches import Launch, intercept
from fkverify.records import text
from fkverify.studies import Show, _speed_kernels

CLAIMED_RATIO = 5
_AS_PTX = {"sm_80": "mma", "sm_90": "wgmma", "sm_100": "tcgen05"}


def _interpreted_seconds() -> dict[str, float]:
    """Triton chooses its interpreter when a kernel is defined, so that takes a process of its own."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", _speed_kernels.__name__]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def _seconds_as_ptx(arch: str) -> dict[str, float]:
    gpu = architecture.load(arch)

    def run(launch: Launch) -> None:
        x, y, z = (*launch.grid, 1, 1)[:3]
        as_ptx.run(launch.specialise(gpu.target), (x, y, z), gpu)

    with emulate(arch), intercept(run, gpu.target):
        return _speed_kernels.seconds()


def study(show: Show) -> bool:
    interpreted = _interpreted_seconds()
    with emulate():
        emulated = _speed_kernels.seconds()
    columns = {"Triton's interpreter": interpreted, "tile emulator": emulated}
    columns |= {f"PTX, {unit}": _seconds_as_ptx(arch) for arch, unit in _AS_PTX.items()}
    lines = [[name, *(f"{1000 * seconds[name]:.0f}" for seconds in columns.values())] for name in emulated]
    show(text.table(("fp16, ms of CPU time", *columns), lines, left=1))
    return all(interpreted[name] >= CLAIMED_RATIO * emulated[name] for name in emulated)
