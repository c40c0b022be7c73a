"""Runs each trial in a process of its own, since native code may end one in any way."""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fkverify.studies._choosing import folder_and_kernels
from fkverify.studies._cuda import KERNELS, trial
from fkverify.studies._cuda.entry import CudaKernel

_LONGEST = 3600  # seconds for a trial, with its builds
_IMPORTED_ONCE = [__name__, "torch._dynamo", "numba"]  # seconds of each trial; none of them starts CUDA


def chosen(subject: str | None) -> tuple[Path, list[CudaKernel]]:
    return folder_and_kernels(subject, KERNELS, "quack", "docs/cuda.md")


def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))))


def _forked(arguments: Sequence[str], log: Path, under: Sequence[str]) -> None:
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if under:
        os.execvp(under[0], [*under, sys.executable, "-m", trial.__name__, *arguments])
    trial.main(*arguments)


def tried(
    folder: Path, kernel: CudaKernel, bug: int | None, task: str, under: Sequence[str] = ()
) -> tuple[int, Any, str]:
    """The exit code of `trial.main`, what it gave or else its last words, and all that it printed."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(_IMPORTED_ONCE)
    with tempfile.TemporaryDirectory() as scratch:
        saved, log = Path(scratch, "saved.pt"), Path(scratch, "log")
        arguments = list(map(str, (saved, folder, kernel.name, bug, task)))
        (process := forks.Process(target=_forked, args=(arguments, log, under))).start()
        process.join(_LONGEST)
        if process.exitcode is None:
            process.kill()
            return 2, f"it took over {_LONGEST} s", ""
        printed = log.read_text(errors="replace")
        result = torch.load(saved, weights_only=False) if saved.exists() else printed.strip().rpartition("\n")[2]
        return process.exitcode, result, printed
