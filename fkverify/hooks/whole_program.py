"""The parts of a GPU program that emulation leaves out: its benchmarks, and calls that only a real GPU can serve."""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any
from unittest import mock

import torch
import triton.testing
from triton._C.libtriton import amd, nvidia

from fkverify.errors import EmulationUnsupported
from fkverify.hooks import importing
from fkverify.hooks.fake_device import streams
from fkverify.hooks.tensors import is_a_targets

# Where work for a GPU starts that emulation cannot do: module, function, and its name for users.
_NEEDING_A_GPU = (("triton.profiler", "start", "the Proton profiler"),)


def _replacing(module: Any, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    *owners, attribute = name.split(".")
    return mock.patch.object(functools.reduce(getattr, owners, module), attribute, value)


@contextlib.contextmanager
def with_tritons_blas(stand_in: type) -> Iterator[None]:
    with mock.patch.object(nvidia.cublas, "CublasLt", stand_in), mock.patch.object(amd.hipblas, "HipblasLt", stand_in):
        yield


def _is_the_programs(frame: FrameType) -> bool:
    return is_a_targets(frame.f_globals) and not frame.f_globals["__name__"].startswith("cutlass.")


@contextlib.contextmanager
def without_benchmarks(skipped: Callable[[], None]) -> Iterator[None]:
    """A `perf_report` does not run. `do_bench` calls its function once, and its time is NaN."""

    def run_once(fn: Callable[[], Any], *args: Any, quantiles: Sequence[float] = (), **kwargs: Any) -> Any:
        fn()
        skipped()
        return [math.nan] * len(quantiles) if quantiles and len(quantiles) > 1 else math.nan

    with (
        mock.patch.multiple(triton.testing, do_bench=run_once, do_bench_cudagraph=run_once),
        mock.patch.object(triton.testing.Mark, "run", lambda *args, **kwargs: skipped()),
    ):
        yield


def _programs_call() -> tuple[list[FrameType], str]:
    """The frames below the program's innermost one, the outermost first, and that one's line."""
    below: list[FrameType] = []
    for frame, line in traceback.walk_stack(sys._getframe(1)):
        if _is_the_programs(frame):
            return below, f"{frame.f_code.co_filename}:{line}"
        below.insert(0, frame)
    return below, "in torch"


@contextlib.contextmanager
def noting_what_needs_a_gpu(note: Callable[[Exception], None]) -> Iterator[None]:
    """Refuses the calls that need a real GPU.

    Such a call raises `EmulationUnsupported` with the program's line, and is noted even if that is caught.
    """

    def refuse(what: str) -> None:
        note(error := EmulationUnsupported(f"emulation lacks {what} ({_programs_call()[1]})"))
        raise error

    def refusing(what: str) -> Callable[..., None]:
        return lambda *args, **kwargs: refuse(what)

    def start_cuda(real: Callable[[], None] = torch.cuda._lazy_init) -> None:
        callees = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame in _programs_call()[0]]
        if any(name.startswith("torch._inductor.") for name in callees):  # it asks, and expects torch's own error
            return real()
        called = next((name for name in callees if name.startswith("torch.")), None)
        return refuse(f"`{called}` on CUDA" if called else "this call into CUDA")

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(streams.Graph, "__init__", refusing("CUDA graphs")))
        for module, name, what in _NEEDING_A_GPU:
            patch = functools.partial(_replacing, name=name, value=refusing(what))
            stack.enter_context(importing.once_imported(module, patch))
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.object(torch.cuda, "_lazy_init", start_cuda))
        yield
