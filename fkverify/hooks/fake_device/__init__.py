"""Makes torch act, to a target's code alone, as if the CPU were a GPU of some architecture."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from fkverify.hooks.architecture import Architecture
from fkverify.hooks.fake_device import autocast, compiling, cuda_only, dispatching, placement, queries, widening
from fkverify.hooks.fake_device.dispatching import as_on_cuda
from fkverify.hooks.fake_device.placement import Placement

__all__ = ["Placement", "as_gpu", "as_on_cuda"]


@contextlib.contextmanager
def as_gpu(gpu: Architecture, placing: Placement | None = None) -> Iterator[None]:
    """Enter it inside `emulate()`, which runs the kernels and has tensors say where they are."""
    is_nested = placement.is_faking()
    with (
        queries.answered_as(gpu),
        placement.on_the_cpu(placing or Placement()),
        contextlib.nullcontext() if is_nested else autocast.following_cuda(),
        contextlib.nullcontext() if is_nested else widening.with_out_dtype(),
        contextlib.nullcontext() if is_nested else cuda_only.served(),
        contextlib.nullcontext() if is_nested else dispatching.overrides_routed(),
        compiling.for_the_gpu(gpu),
    ):
        yield
