"""A launch of a kernel in PTX, as plain data."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

Dim3 = tuple[int, int, int]


@dataclass(frozen=True, kw_only=True)
class CompilerHabits:
    """What a compiler that lays out the threads itself does, and its user is not to blame or to thank for."""

    # Lanes that hold one element all store it to shared memory. Their bits may differ, by a fused product.
    replicates_stores: bool = False
    owns_shared_memory: bool = False  # so races there are not looked for
    # Where it adds barriers: the lines, as (file, line), of those that the author asked for. Only these let a warp
    # read what another of its block has stored to a tensor.
    authors_barriers: frozenset[tuple[str, int]] | None = None


NO_HABITS = CompilerHabits()


@dataclass(frozen=True, kw_only=True)
class PtxLaunch:
    """Addresses in `parameters` are those of the tensors themselves, as `data_ptr()` gives them."""

    ptx: str  # the whole module
    entry: str
    grid: Dim3  # in blocks
    block: Dim3
    parameters: tuple[bytes, ...]
    # The tensors that the call was given or has allocated, by the name that a message should use. The kernel may touch
    # those that its parameters lead to. A living tensor that is not listed is found too, but slowly.
    tensors: Mapping[str, Tensor] = field(default_factory=dict)
    dynamic_shared: int = 0  # bytes
    most_dynamic_shared: int | None = None  # what `cudaFuncAttributeMaxDynamicSharedMemorySize` was set to
    cluster: Dim3 | None = None
    is_cooperative: bool = False
    is_programmatic: bool = False  # whether it may start before the launch ahead of it in its stream has ended
    contracts: bool = True  # whether ptxas may fuse a product and a sum, as it does without `--fmad=false`
    habits: CompilerHabits = NO_HABITS
    name: str = ""  # as its author wrote it, where `entry` is mangled
