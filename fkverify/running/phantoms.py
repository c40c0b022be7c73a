"""Tensors of any size that take no memory, so that a program's own host code can run at a vast size.

A phantom has real addresses, in pages that are only given memory once they are touched. It reads as zeros. A torch op
on one is skipped, and only the shapes of its results are worked out. Small tensors stay real, as indices must.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fkverify.errors import one_line
from fkverify.hooks import following, shape_rules
from fkverify.hooks.dispatch import tree_leaves, tree_map_only

_MOST_FLOATS, _MOST_INTEGERS = 1 << 16, 1 << 22  # elements of a real tensor. Integers may be indices
_MOST_BYTES = 1 << 44  # of one phantom: an eighth of a process's addresses
MOST_OPS = 4000  # a host that loops over a vast size would never end
_META = torch.device("meta")


class Halted(BaseException):
    """The program cannot go on with phantoms. It is no `Exception`, so that the program cannot catch it."""


def _is_vast(tensor: Tensor) -> bool:
    return tensor.numel() > (_MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS)


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _zeros_like(meta: Tensor) -> Tensor:
    """Zeros like a meta tensor: on the CPU, with the same strides."""
    size = meta.untyped_storage().nbytes()
    if size > _MOST_BYTES:
        raise Halted(f"it makes a tensor of shape {list(meta.shape)}, which no GPU holds")
    if _is_vast(meta):
        with os.fdopen(os.memfd_create("phantom"), "r+b") as file:
            file.truncate(size)
            storage = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=torch.uint8).untyped_storage()
    else:
        storage = torch.zeros(size, dtype=torch.uint8).untyped_storage()
    return torch.empty(0, dtype=meta.dtype).set_(storage, meta.storage_offset(), meta.shape, meta.stride())


def _with_the_highest_indices(name: str, args: tuple[Any, ...], result: Any) -> Any:
    """Random indices are made to reach the far end of what they index, in the first program and in the last."""
    if name == "randint" and result.numel():
        high = [bound for bound in args if isinstance(bound, int)][-1]
        result.view(-1)[[0, -1]] = high - 1
    elif name == "randperm":
        count = min(len(result), _MOST_INTEGERS)
        result[:count] = len(result) - 1 - torch.arange(count)
    return result


class Skipping:
    """Handles each torch op of a block."""

    def __init__(self) -> None:
        self.allow(MOST_OPS)

    def allow(self, ops: int) -> None:
        """Sets how many it handles from now on."""
        self._count, self._most = 0, ops

    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if following.is_custom(op) or op.is_view or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        self._count += 1
        if self._count > self._most:
            raise Halted(f"its host code takes over {self._most} steps")
        name = following.name_of(op)
        if name in ("_unsafe_view", "record_stream", "is_pinned") or kwargs.get("device") == _META:
            return op(*args, **kwargs)
        return _with_the_highest_indices(name, args, self._result(op, args, kwargs))

    def _result(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        if any(tensor.is_meta for tensor in given):
            return op(*args, **kwargs)
        has_a_phantom = any(map(_is_vast, given))
        meta_args, meta_kwargs = tree_map_only(Tensor, _on_meta, (args, kwargs))
        if "device" in kwargs or not given:
            meta_kwargs["device"] = _META
        try:
            shapes = op(*meta_args, **meta_kwargs)
        except Exception as error:  # it depends on the values, or its arguments are wrong
            if has_a_phantom:
                raise Halted(f"torch's `{following.name_of(op)}` cannot be skipped: {one_line(error)}") from None
            return op(*args, **kwargs)
        if not (has_a_phantom or any(isinstance(leaf, Tensor) and _is_vast(leaf) for leaf in tree_leaves(shapes))):
            return op(*args, **kwargs)
        metas = [leaf for leaf in tree_leaves((meta_args, meta_kwargs)) if isinstance(leaf, Tensor)]
        in_place = {id(meta): tensor for meta, tensor in zip(metas, given, strict=True)}
        return tree_map_only(
            Tensor, lambda meta: in_place[id(meta)] if id(meta) in in_place else _zeros_like(meta), shapes
        )


@contextlib.contextmanager
def when_vast() -> Iterator[Skipping]:
    """A block in which each large tensor that torch makes is a phantom. It is for a fork."""
    if "torch._dynamo" not in sys.modules:
        shape_rules.do_without_dynamo()
    with following.following(skipping := Skipping(), lose=lambda what, *tensors: None):
        yield skipping
