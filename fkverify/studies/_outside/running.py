"""Judges the kernels, each in a fresh fork of a process that has imported torch, on all cores."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fkverify.checking import verify
from fkverify.comparing.arguments import returned_tensors
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks.dispatch import tree_leaves, tree_map_only
from fkverify.records.runs import Run
from fkverify.running import devices
from fkverify.studies._outside import reading
from fkverify.studies._outside.entry import Entry, Planted, Tolerance

Result = TypeVar("Result")
# `torch.testing.assert_close`'s own, for a kernel whose library states none.
_DEFAULTS = {torch.bfloat16: Tolerance(1e-5, 1.6e-2), torch.float16: Tolerance(1e-5, 1e-3)}
_DEFAULT = Tolerance(1e-5, 1.3e-6)
_jobs: Sequence[Callable[[], Any]] = ()  # a fork finds them here, so they need not be picklable


def folder_of(given: str | None) -> Path:
    if not given or not (Path(given) / "tutorials").is_dir():
        raise CannotVerify(f"this study needs the folder that docs/evidence.md describes, not {given or 'none'}")
    return Path(given).resolve()


def _job(number: int) -> Any:
    torch.set_num_threads(1)
    return _jobs[number]()


def in_forks(jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    global _jobs
    _jobs = jobs
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        yield from pool.imap(_job, range(len(jobs)))


@contextlib.contextmanager
def loaded(entry: Entry, folder: Path, planted: Planted | None = None) -> Iterator[Callable[..., Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        with devices.load().active():
            kernel = reading.load(entry.source, folder, planted, Path(scratch))
        yield kernel


def example_of(entry: Entry, seed: int = 0) -> tuple[Any, ...]:
    torch.manual_seed(seed)
    return entry.example()


def _results(function: Callable[..., Any], entry: Entry, device: torch.device) -> list[Tensor]:
    """What it returns, or else its arguments after the call; and the gradients."""
    given = example_of(entry)
    args = tree_map_only(Tensor, lambda x: x.detach().to(device).requires_grad_(x.requires_grad), given)
    tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    outputs = list(returned_tensors(function(*args, **entry.kwargs)).values()) or tensors
    results = [output.detach().clone() for output in outputs]
    if leaves := [tensor for tensor in tensors if tensor.requires_grad]:
        torch.manual_seed(1)
        upstream = [torch.randn(output.shape).bfloat16().to(device, output.dtype) for output in outputs]
        results += torch.autograd.grad(outputs, leaves, upstream)
    return results


def passes_allclose(kernel: Callable[..., Any], entry: Entry) -> bool:
    """On the example, against the reference as it is written."""
    with (where := devices.load()).active(), contextlib.suppress(Exception):
        pairs = zip(_results(kernel, entry, where.torch), _results(entry.reference, entry, where.torch), strict=True)
        return all((entry.tolerance or _DEFAULTS.get(got.dtype, _DEFAULT)).admits(got, right) for got, right in pairs)
    return False


class Verdict(NamedTuple):
    exit_code: int
    remark: str  # the worst finding, or why it is not verified
    kinds: frozenset[str]
    seconds: float  # of CPU
    has_logic: bool  # whether the logic test could follow it


def compared(kernel: Callable[..., Any], entry: Entry, seed: int = 0, **options: Any) -> tuple[Verdict, Run]:
    start = time.process_time()
    try:
        run = verify.compare(kernel, entry.reference, example_of(entry, seed), entry.kwargs, seed=seed, **options)
    except CannotVerify as error:
        return Verdict(2, one_line(error), frozenset(), time.process_time() - start, False), Run()
    worst = [f"{found.kind} in {found.output}, {', '.join(found.needs) or 'the example'}" for found in run.findings]
    verdict = Verdict(
        exit_code=run.exit_code,
        remark=worst[0] if worst else run.why_unverified() or "",
        kinds=frozenset(found.kind for found in run.findings),
        seconds=time.process_time() - start,
        has_logic=all(gap.what != "the logic test" for gap in run.not_covered),
    )
    return verdict, run
