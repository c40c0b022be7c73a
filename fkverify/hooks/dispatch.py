"""torch's private means of watching ops and of walking nested arguments. If a release moves one, this import fails."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["TorchDispatchMode", "tree_leaves", "tree_map", "tree_map_only", "unwatched_tolist", "writes_in_place"]


def unwatched_tolist(tensor: torch.Tensor) -> Any:
    """`tolist` with all dispatch modes off. It reads its copy as host memory, wherever a mode would have put it."""
    with _disable_current_modes():
        return torch._C.TensorBase.tolist(tensor)


def writes_in_place(op: Any) -> bool:
    return bool(op._schema.is_mutable)
