"""Runs each trial in a process of its own, since native code may end one in any way."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from fkverify.errors import CannotVerify, unknown
from fkverify.studies._cuda import KERNELS, trial
from fkverify.studies._cuda.entry import CudaKernel

_LONGEST = 3600  # seconds for a trial, with its builds


def chosen(subject: str | None) -> tuple[Path, list[CudaKernel]]:
    """`subject` is FOLDER, or FOLDER::WORD,WORD for the kernels that have one of the words in their names."""
    folder, _, words = (subject or "").partition("::")
    if not folder or not (Path(folder) / "quack").is_dir():
        raise CannotVerify(f"this study needs the folder that docs/cuda.md describes, not {folder or 'none'}")
    if not (kernels := [each for name, each in KERNELS.items() if any(word in name for word in words.split(","))]):
        raise CannotVerify(unknown("kernel", words, KERNELS))
    return Path(folder).resolve(), kernels


def pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0))))


def tried(folder: Path, kernel: CudaKernel, bug: int | None, task: str, under: Sequence[str] = ()) -> tuple[int, Any]:
    """The exit code of `trial.main`, and what it gave or else its last words."""
    with tempfile.TemporaryDirectory() as scratch:
        saved = Path(scratch, "saved.pt")
        command = [*under, sys.executable, "-m", trial.__name__, *map(str, (saved, folder, kernel.name, bug, task))]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_LONGEST)
        except subprocess.TimeoutExpired:
            return 2, f"it took over {_LONGEST} s"
        last_words = done.stderr.strip().rpartition("\n")[2]
        return done.returncode, torch.load(saved, weights_only=False) if saved.exists() else last_words
