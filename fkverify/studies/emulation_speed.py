"""How fast is emulation? Three kernels on one core, beside Triton's interpreter, which rounds unlike a GPU."""

from __future__ import annotations

import json
import os
import subprocess
import sys

from fkverify.emulation import emulate
from fkverify.records import text
from fkverify.studies import Show, _speed_kernels

CLAIMED_RATIO = 5


def _interpreted_seconds() -> dict[str, float]:
    """Triton chooses its interpreter when a kernel is defined, so that takes a process of its own."""
    environment = {**os.environ, "TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-m", _speed_kernels.__name__]
    return dict(json.loads(subprocess.check_output(command, env=environment)))


def study(show: Show) -> bool:
    interpreted = _interpreted_seconds()
    with emulate():
        emulated = _speed_kernels.seconds()
    ratios = {name: interpreted[name] / emulated[name] for name in emulated}
    lines = [
        [name, f"{1000 * interpreted[name]:.0f}", f"{1000 * emulated[name]:.1f}", f"{ratio:.1f}"]
        for name, ratio in ratios.items()
    ]
    show(text.table(("fp16, ms of CPU time", "Triton's interpreter", "emulation", "ratio"), lines, left=1))
    return min(ratios.values()) >= CLAIMED_RATIO
