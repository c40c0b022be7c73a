"""Small kernels on which emulation is compared with a GPU, bit for bit."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from fkverify.studies._trials import collectives, elementwise, ptx_registers, ptx_units, random_kernels
from fkverify.studies._trials.ptx_trial import PtxTrial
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
PTX_GROUPS: dict[str, Callable[[], Iterator[PtxTrial]]] = {
    "ptx-instructions": ptx_registers.instructions,
    "ptx-warps": ptx_units.warps,
    "ptx-matrices": ptx_units.matrices,
    "ptx-wgmma": ptx_units.warp_groups,
    "ptx-tma": ptx_units.tensor_copies,
    "ptx-random": ptx_registers.random_kernels,
}
