"""torch's private means of watching ops and of walking nested arguments. If a release moves one, this import fails."""

import functools
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from fkverify.hooks.untraced import untraced

__all__ = [
    "TorchDispatchMode",
    "reads_a_number",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "true_device",
    "unwatched_numpy",
    "unwatched_tolist",
    "users_of_its_storage",
    "writes_in_place",
]


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """torch's own keeps Dynamo out of a mode by importing it, which takes longer than a quick comparison."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "__torch_dispatch__" in vars(cls):
            untraced(vars(cls)["__torch_dispatch__"])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


# A tensor's device, without the cost of the fake device's look at who asks.
true_device = vars(torch._C.TensorBase)["device"].__get__


def unwatched_tolist(tensor: torch.Tensor) -> Any:
    """`tolist` with all dispatch modes off. It reads its copy as host memory, wherever a mode would have put it."""
    with _disable_current_modes():
        return torch._C.TensorBase.tolist(tensor)


def unwatched_numpy(tensor: torch.Tensor, *, force: bool = False) -> Any:
    """`numpy` likewise, for a tensor that a mode has kept on the GPU."""
    with _disable_current_modes():
        return torch._C.TensorBase.numpy(tensor.cpu(), force=force)


def users_of_its_storage(tensor: torch.Tensor) -> int:
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


@functools.cache
def writes_in_place(op: Any) -> bool:
    return bool(op._schema.is_mutable)


def reads_a_number(op: Any) -> bool:
    """Whether it is the op behind `Tensor.item()`."""
    return op is torch.ops.aten._local_scalar_dense.default
