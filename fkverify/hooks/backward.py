"""Calls the backward functions that an author wrote, without autograd's engine, which a fork on a GPU cannot use."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction


def nodes_behind(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Each node of their graph once."""
    waiting, seen = [each.grad_fn for each in outputs if each.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions if following]
            yield node


@torch.no_grad()
def _call(node: Any) -> None:
    # Not ones: a kernel that scales by the upstream gradient may be skipped for 1.
    gradients = [torch.full(each.shape, 2, dtype=each.dtype) for each in node._input_metadata]
    (node.apply if isinstance(node, BackwardCFunction) else node)(*gradients)


def written_by_hand(outputs: Iterable[Tensor]) -> list[Callable[[], None]]:
    """A call of each hand-written backward pass behind the outputs, on gradients of the right shapes."""
    nodes = nodes_behind(outputs)
    return [partial(_call, node) for node in nodes if isinstance(node, BackwardCFunction) or "CppNode" in node.name()]
