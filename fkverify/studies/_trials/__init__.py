"""Small kernels on which emulation is compared with a GPU, bit for bit."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fkverify.studies._trials import collectives, elementwise, random_kernels
from fkverify.studies._trials.trial import Trial

GROUPS: dict[str, Callable[[], Iterator[Trial]]] = {
    "operators": elementwise.operators,
    "casts": elementwise.casts,
    "atomics": elementwise.atomics,
    "libdevice": elementwise.libdevice,
    "ptx": elementwise.inline_ptx,
    "reductions": collectives.reductions,
    "scans": collectives.scans,
    "dots": collectives.dots,
    "scaled-dots": collectives.scaled_dots,
    "random": random_kernels.trials,
}
