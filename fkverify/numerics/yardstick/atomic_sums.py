"""Sums at indices, which a GPU makes by atomic additions: in no fixed order, and each rounded to the total's dtype."""

from __future__ import annotations

from typing import Any

from fkverify.hooks.dispatch import TorchDispatchMode
from fkverify.numerics.yardstick.wide import name_of

ATOMIC_SUMS = frozenset({"index_add", "scatter_add"})


class AtomicSumWatch(TorchDispatchMode):
    """Sees whether code makes such a sum in 16 bits, or widens its total first."""

    def __init__(self) -> None:
        super().__init__()
        self.saw_16_bits = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_16_bits |= name_of(op) in ATOMIC_SUMS and args[0].is_floating_point() and args[0].element_size() == 2
        return op(*args, **(kwargs or {}))
