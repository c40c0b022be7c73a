"""Hands every torch op of a block to one function: those inside custom ops and backward passes too."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.utils._pytree import tree_flatten, tree_unflatten

from fkverify.hooks.dispatch import TorchDispatchMode
from fkverify.hooks.fake_device import cuda_only
from fkverify.hooks.tensors import is_a_targets

__all__ = ["following", "is_custom", "last_node", "name_of", "running_node", "tree_flatten", "tree_unflatten"]
__all__ += ["unwatched", "without_out", "written_arguments"]

Handler = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

_CPU, _CUDA = map(torch._C.DispatchKeySet, (torch._C.DispatchKey.CPU, torch._C.DispatchKey.CUDA))
_UPDATE_STATISTICS = ("native_batch_norm", "batch_norm_update_stats")  # though their schemas do not say so
_WAYS_OUT = ("numpy", "__array__", "tolist", "__dlpack__")  # by which values leave torch with no op


def unwatched() -> contextlib.AbstractContextManager[Any]:
    """Torch ops inside it reach no handler."""
    return torch._C._DisableTorchDispatch()


def name_of(op: Any) -> str:
    """An op's name, such as "add_", whatever the overload."""
    return str(op._schema.name).partition("::")[2]


def is_custom(op: Any) -> bool:
    return bool(op.namespace not in ("aten", "prim", "prims"))


def written_arguments(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    updates_statistics = name_of(op) in _UPDATE_STATISTICS
    if not (op._schema.is_mutable or updates_statistics):
        return []
    given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | kwargs
    written = [given.get(each.name) for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    if updates_statistics and given.get("training", True):
        written += [given.get("running_mean"), given.get("running_var")]
    return [leaf for leaf in tree_flatten(written)[0] if isinstance(leaf, torch.Tensor)]


def without_out(op: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The op and its keywords, in the form that returns what `out=` would be given. Autograd takes only that."""
    outs = {argument.name for argument in op._schema.arguments if argument.is_out}
    return op.overloadpacket if outs else op, {name: value for name, value in kwargs.items() if name not in outs}


def running_node() -> tuple[str, int] | None:
    """While autograd runs a node: its name and its number."""
    node = torch._C._current_autograd_node()
    return (node.name(), node._sequence_nr()) if node else None


def last_node() -> int:
    """The number of the last node. Autograd numbers an op's node just before the op runs."""
    return int(torch.autograd._get_sequence_nr()) - 1


@functools.cache
def _is_composite(op: Any) -> bool:
    """Whether an op is made of others. Autograd takes these apart, so they arrive whole only where it is off."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return bool(torch._C._dispatch_has_kernel(op.name()) and has("CompositeImplicitAutograd") and not has("CPU"))


class _FollowingMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, handle: Handler, lose: Callable[[str], None]) -> None:
        super().__init__()
        self._handle, self._lose = handle, lose

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Dynamo then compiles as usual, and the mode sees what the compiled code runs."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(op, torch._ops.OpOverload) or any(kind is not torch.Tensor for kind in types):
            self._lose(f"{op}, which is no plain op on plain tensors")
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if is_custom(op) and op.namespace != "profiler":
            return self._handle(_Opened(op, self), args, kwargs)
        return self._handle(op, args, kwargs)


class _Opened:
    """A custom op whose own torch ops are followed."""

    def __init__(self, op: Any, mode: _FollowingMode) -> None:
        self._op, self._mode, self.namespace = op, mode, op.namespace

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._mode:
            return self._op.redispatch(_CUDA if cuda_only.is_served(self._op) else _CPU, *args, **kwargs)


def _noting_way_out(name: str, lose: Callable[..., None]) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    def leave(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_floating_point() and is_a_targets(sys._getframe(1).f_globals):
            lose(f"values that leave torch through `{name}`", tensor)
        return method(tensor, *args, **kwargs)

    return leave


@contextlib.contextmanager
def following(handle: Handler, lose: Callable[..., None]) -> Iterator[None]:
    """`handle(op, args, kwargs)` runs each op. `lose(what, *tensors)` is told of what is computed past it."""

    with contextlib.ExitStack() as stack:
        for name in _WAYS_OUT:
            stack.enter_context(mock.patch.object(torch.Tensor, name, _noting_way_out(name, lose)))
        stack.enter_context(_FollowingMode(handle, lose))
        yield
