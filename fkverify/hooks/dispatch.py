"""torch's private means of watching ops and of walking nested arguments. If a release moves one, this import fails."""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only", "writes_in_place"]


def writes_in_place(op: Any) -> bool:
    return bool(op._schema.is_mutable)
