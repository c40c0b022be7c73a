"""Runs GPU kernels on CPU tensors, with a GPU's rounding.

A kernel's own compiler reads it, and only the arithmetic is ours. `triton/` executes Triton's IR a tile at a time, and
`ptx/` executes the PTX of any other language.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache, partial

import numpy as np

from fkverify.emulation import runtime
from fkverify.emulation.triton import launcher, probe
from fkverify.errors import EmulationUnsupported
from fkverify.hooks import architecture, fake_device, tensors
from fkverify.hooks.launches import intercept

_orders: list[np.random.Generator] = []  # of programs, for each open block of emulation


@contextlib.contextmanager
def _launching_on(gpu: architecture.Architecture) -> Iterator[None]:
    _orders.append(order := np.random.default_rng(0))
    try:
        with intercept(partial(launcher.run, order=order, gpu=gpu), gpu.target, warmups=True):
            yield
    finally:
        _orders.pop()


def seed_order(seed: int) -> None:
    """Seeds the order in which programs are shuffled, so that it does not depend on what ran before."""
    for order in _orders[-1:]:
        order.bit_generator.state = np.random.PCG64(seed).state


@cache
def _probe_once() -> None:
    with _launching_on(architecture.load("sm_90")):  # the probe knows an H100's answers
        probe.require_faithful()


@contextlib.contextmanager
def emulate(arch: str | None = None) -> Iterator[None]:
    """Within this block, kernels that are launched on CPU tensors run in emulation, in every thread.

    `arch` is the GPU whose arithmetic it follows, sm_90 by default. To the code that launches them,
    CPU tensors say that they are on `cuda:0`.
    """
    if os.environ.get("TRITON_INTERPRET", "0") not in ("0", ""):
        raise EmulationUnsupported("TRITON_INTERPRET is set, and Triton's interpreter rounds unlike a GPU: unset it")
    gpu = architecture.load(arch) if arch else architecture.DEFAULT
    with _launching_on(gpu), architecture.where_missing(gpu), tensors.on_a_gpu(), runtime.standing_in(gpu):
        _probe_once()
        yield


@contextlib.contextmanager
def as_on_a_gpu(arch: str | None = None, placement: fake_device.Placement | None = None) -> Iterator[None]:
    """`emulate`, for code that names "cuda" itself or asks torch about its GPU."""
    with emulate(arch), fake_device.as_gpu(architecture.load(arch) if arch else architecture.DEFAULT, placement):
        yield
