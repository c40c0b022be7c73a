"""Calls a function, forward and backward, to see which kernels it would run. None of them does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fkverify.hooks import inductor, tensors
from fkverify.hooks.architecture import Architecture, faking
from fkverify.hooks.dispatch import TorchDispatchMode, tree_leaves, tree_map_only
from fkverify.hooks.launches import Launch, Specialised, intercept
from fkverify.running.arena import zeroed_allocations
from fkverify.running.dry_run import Invocation
from fkverify.targets import ours_audited


@dataclass
class EagerTrace:
    """What a function does without `torch.compile`."""

    kernels: dict[tuple[Any, ...], Specialised] = field(default_factory=dict)
    launches: int = 0
    ops: set[Any] = field(default_factory=set)  # torch's, each with the dtypes of its tensors
    opaque: set[str] = field(default_factory=set)  # the names of custom ops that launched no Triton kernel

    @property
    def has_fp64(self) -> bool:
        return any(torch.float64 in dtypes for _, *dtypes in self.ops)


class _OpRecorder(TorchDispatchMode):
    def __init__(self, seen: EagerTrace) -> None:
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        launches_before = self.seen.launches
        result = op(*args, **(kwargs or {}))
        dtypes = [leaf.dtype for leaf in tree_leaves((args, result)) if isinstance(leaf, Tensor)]
        self.seen.ops.add((op, *dtypes))
        is_custom = op.namespace not in ("aten", "prims", "profiler")
        if is_custom and dtypes and self.seen.launches == launches_before:
            self.seen.opaque.add(str(op))
        return result


@contextlib.contextmanager
def as_if_on(architecture: Architecture, on_gpu: bool = False) -> Iterator[None]:
    """A block in which Triton and `torch.cuda` both describe this architecture, for loading a target.

    If the inputs are `on_gpu`, CPU tensors do not claim to be there too: the target may have one to move there.
    """
    inductor.prepare()
    with (
        faking(architecture, ours_audited.PACKAGES),
        intercept(lambda launch: None, architecture.target, everything=True),
        contextlib.nullcontext() if on_gpu else tensors.on_a_gpu(),
        ours_audited.held_back(),
    ):
        yield


def eager(function: Callable[..., Any], invocations: list[Invocation], architecture: Architecture) -> EagerTrace:
    seen = EagerTrace()

    def record(launch: Launch) -> None:
        kernel = launch.specialise(architecture.target)
        seen.kernels.setdefault(kernel.key(), kernel)
        seen.launches += 1

    with intercept(record, architecture.target, everything=True), torch.compiler.set_stance("force_eager"):
        for invocation in invocations:
            with zeroed_allocations(), _OpRecorder(seen):
                invocation(function)
    return seen


def compiled(function: Callable[..., Any], invocation: Invocation, dynamic: bool | None) -> list[inductor.Generated]:
    """The kernels that Inductor generates for a call. With `dynamic` None, only first sizes are symbolic."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if dynamic is None:
            tree_map_only(Tensor, inductor.vary_rows, (args, kwargs))
        return torch.compile(function, dynamic=dynamic)(*args, **kwargs)

    with inductor.collecting(invocation.on_gpu) as found:
        invocation(call)
    return found
