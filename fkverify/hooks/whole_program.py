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

from fkverify.errors import EmulationUnsupported
from fkverify.hooks import importing
from fkverify.hooks.posing import streams
from fkverify.hooks.tensors import is_a_targets

# Where work for a GPU starts that does not go through Triton's IR: module, class, function, and its name for users.
_OTHER_COMPILERS = (
    ("cutlass.base_dsl.dsl", "BaseDSL", "_func", "CuTe DSL"),
    ("triton.experimental.gluon._runtime", "GluonJITFunction", "run", "Gluon"),
)


def _replacing(module: Any, owner: str, name: str, value: Any) -> contextlib.AbstractContextManager[Any]:
    return mock.patch.object(getattr(module, owner), name, value)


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


@contextlib.contextmanager
def noting_what_needs_a_gpu(note: Callable[[Exception], None]) -> Iterator[None]:
    """Such a call raises `EmulationUnsupported` with the program's line, and is noted even if that is caught."""

    def refusing(what: str) -> Callable[..., None]:
        def refuse(*args: Any, **kwargs: Any) -> None:
            frames = traceback.walk_stack(sys._getframe(1))
            lines = (f"{frame.f_code.co_filename}:{line}" for frame, line in frames if _is_the_programs(frame))
            note(error := EmulationUnsupported(f"emulation lacks {what} ({next(lines, 'in torch')})"))
            raise error

        return refuse

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(streams.Graph, "__init__", refusing("CUDA graphs")))
        for module, owner, name, what in _OTHER_COMPILERS:
            patch = functools.partial(_replacing, owner=owner, name=name, value=refusing(what))
            stack.enter_context(importing.once_imported(module, patch))
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch.object(torch.cuda, "_lazy_init", refusing("this call into CUDA")))
        yield
