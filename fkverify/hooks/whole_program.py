"""The parts of a GPU program that emulation leaves out: its benchmarks, and calls that only a real GPU can serve."""

from __future__ import annotations

import contextlib
import math
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
import triton.testing

from fkverify.errors import EmulationUnsupported
from fkverify.hooks.posing import streams
from fkverify.hooks.tensors import is_a_targets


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


@contextlib.contextmanager
def noting_what_needs_a_gpu(note: Callable[[Exception], None]) -> Iterator[None]:
    """Such a call raises `EmulationUnsupported` with the program's line, and is noted even if that is caught."""

    def refusing(what: str) -> Callable[..., None]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            frames = traceback.walk_stack(sys._getframe(1))
            lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if is_a_targets(frame.f_globals))
            note(error := EmulationUnsupported(f"emulation lacks {what} ({next(lines, 'in torch')})"))
            raise error

        return refuse

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(streams.Graph, "__init__", refusing("CUDA graphs")))
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.object(torch.cuda, "_lazy_init", refusing("this call into CUDA")))
        yield
