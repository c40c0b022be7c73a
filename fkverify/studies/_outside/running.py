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
from fkverify.declaring.arguments import returned_tensors
from fkverify.hooks.dispatch import tree_leaves, tree_map_only
from fkverify.records.contracts import Contract
from fkverify.running import devices
from fkverify.studies._choosing import folder_and_kernels
from fkverify.studies._outside import ENTRIES, reading
from fkverify.studies._outside.entry import OutsideKernel, OwnTolerance, Planted

Result = TypeVar("Result")
# `torch.testing.assert_close`'s own, for a kernel whose library states none.
_DEFAULTS = {torch.bfloat16: OwnTolerance(1e-5, 1.6e-2), torch.float16: OwnTolerance(1e-5, 1e-3)}
_DEFAULT = OwnTolerance(1e-5, 1.3e-6)
_jobs: Sequence[Callable[[], Any]] = ()  # a fork finds them here, so they need not be picklable


def chosen(subject: str | None) -> tuple[Path, list[OutsideKernel]]:
    return folder_and_kernels(subject, ENTRIES, "tutorials", "docs/evidence.md")


def _job(number: int) -> Any:
    torch.set_num_threads(1)
    return _jobs[number]()


def in_forks(jobs: Sequence[Callable[[], Result]]) -> Iterator[Result]:
    global _jobs
    _jobs = jobs
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0)), maxtasksperchild=1) as pool:
        yield from pool.imap(_job, range(len(jobs)))


@contextlib.contextmanager
def loaded(entry: OutsideKernel, folder: Path, planted: Planted | None = None) -> Iterator[Callable[..., Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        with devices.load().active():
            kernel = reading.load(entry.source, folder, planted, Path(scratch))
        yield kernel


def example_of(entry: OutsideKernel, seed: int = 0) -> tuple[Any, ...]:
    torch.manual_seed(seed)
    return entry.example()


def results_of(function: Callable[..., Any], entry: OutsideKernel, device: torch.device) -> list[Tensor]:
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


def passes_allclose(kernel: Callable[..., Any], entry: OutsideKernel) -> bool:
    """Whether the kernel passes `allclose` on the example, against the reference as it is written."""
    with (where := devices.load()).active(), contextlib.suppress(Exception):
        pairs = zip(
            results_of(kernel, entry, where.torch), results_of(entry.reference, entry, where.torch), strict=True
        )
        return all((entry.tolerance or _DEFAULTS.get(got.dtype, _DEFAULT)).admits(got, right) for got, right in pairs)
    return False


class Verdict(NamedTuple):
    exit_code: int
    remark: str  # the findings, or why it is not verified
    findings: frozenset[str] = frozenset()
    seconds: float = 0.0  # of CPU

    def adds_to(self, other: Verdict) -> bool:
        return bool(self.findings - other.findings)


def compared(kernel: Callable[..., Any], entry: OutsideKernel, contract: Contract | None = None) -> Verdict:
    start = time.process_time()
    run = verify.compare(kernel, entry.reference, example_of(entry), entry.kwargs, contract=contract, profile="quick")
    found = [f"{each.kind} in {each.output}, {', '.join(each.needs) or 'the example'}" for each in run.findings]
    remark = "; ".join(found) or run.why_unverified() or ""
    return Verdict(run.exit_code, remark, frozenset(found), time.process_time() - start)
