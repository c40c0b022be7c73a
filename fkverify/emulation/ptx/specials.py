"""The special registers, such as `%tid.x`. The manual's chapter 10."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fkverify.emulation.core.ptx_launch import Dim3
from fkverify.emulation.ptx.engine.state import LANES

# These differ from one cluster to the next, so the engine fills them.
INDICES = tuple(f"%{name}.{axis}" for name in ("ctaid", "clusterid") for axis in "xyz")
_LANE = np.arange(LANES)


class LaunchShape(NamedTuple):
    grid: Dim3  # in blocks
    block: Dim3
    cluster: Dim3
    dynamic_shared: int
    multiprocessors: int
    workspace: int = 0  # the address that the driver gives a cooperative launch

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def warps(self) -> int:
        return -(-self.threads // LANES)

    @property
    def clusters(self) -> tuple[int, ...]:
        return tuple(blocks // each for blocks, each in zip(self.grid, self.cluster, strict=True))


def _along(number: Any, shape: Dim3, axis: int) -> Any:
    return number // math.prod(shape[:axis]) % shape[axis]


# Of the launch, the block's rank in its cluster and the warp's in its block, which may be arrays.
_VALUES: dict[str, Callable[..., Any]] = {
    "%laneid": lambda g, rank, warp: _LANE,
    "%warpid": lambda g, rank, warp: warp,
    "%nwarpid": lambda g, rank, warp: 64,
    "%nsmid": lambda g, rank, warp: g.multiprocessors,
    "%lanemask_eq": lambda g, rank, warp: 1 << _LANE,
    "%lanemask_lt": lambda g, rank, warp: (1 << _LANE) - 1,
    "%lanemask_le": lambda g, rank, warp: (2 << _LANE) - 1,
    "%lanemask_ge": lambda g, rank, warp: -(1 << _LANE) & 0xFFFF_FFFF,
    "%lanemask_gt": lambda g, rank, warp: -(2 << _LANE) & 0xFFFF_FFFF,
    "%cluster_ctarank": lambda g, rank, warp: rank,
    "%cluster_nctarank": lambda g, rank, warp: math.prod(g.cluster),
    "%is_explicit_cluster": lambda g, rank, warp: math.prod(g.cluster) > 1,
    "%dynamic_smem_size": lambda g, rank, warp: g.dynamic_shared,
    "%envreg1": lambda g, rank, warp: g.workspace >> 32,
    "%envreg2": lambda g, rank, warp: g.workspace & 0xFFFF_FFFF,
    **dict.fromkeys(("%gridid", "%smid", "%envreg0", "%envreg3"), lambda g, rank, warp: 0),
}
_BY_AXIS: dict[str, Callable[..., Any]] = {
    "%tid": lambda g, rank, warp, axis: _along(LANES * warp + _LANE, g.block, axis),
    "%ntid": lambda g, rank, warp, axis: g.block[axis],
    "%nctaid": lambda g, rank, warp, axis: g.grid[axis],
    "%nclusterid": lambda g, rank, warp, axis: g.clusters[axis],
    "%cluster_ctaid": lambda g, rank, warp, axis: _along(rank, g.cluster, axis),
    "%cluster_nctaid": lambda g, rank, warp, axis: g.cluster[axis],
}


def is_known(name: str) -> bool:
    stem, _, axis = name.partition(".")
    return name in _VALUES or name in INDICES or (stem in _BY_AXIS and axis in ("x", "y", "z"))


def value(name: str, geometry: LaunchShape, rank: Any, warp: Any) -> Any:
    stem, _, axis = name.partition(".")
    if name in INDICES:
        return 0
    return _BY_AXIS[stem](geometry, rank, warp, "xyz".index(axis)) if axis else _VALUES[name](geometry, rank, warp)
