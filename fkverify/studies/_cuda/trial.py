"""One trial of the study, as a process: `python -m ... SAVED FOLDER KERNEL BUG TASK`."""

from __future__ import annotations

import functools
import importlib
import os
import shutil
import sys
import time
from collections.abc import Callable
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

import torch

from fkverify.checking import verify
from fkverify.emulation.core import cache
from fkverify.emulation.runtime import compilers
from fkverify.errors import CannotVerify
from fkverify.records.contracts import Contract
from fkverify.records.files import sources
from fkverify.running import devices
from fkverify.studies._cuda import KERNELS
from fkverify.studies._cuda.entry import CudaKernel, SourceEdit
from fkverify.studies._outside import reading, running


def _link_or_copy(source: str, goal: str) -> None:
    try:
        os.link(source, goal)
    except OSError:  # it is on another disk
        shutil.copy2(source, goal)


def _with_the_bug(folder: Path, bug: SourceEdit) -> Path:
    """A folder with a copy of the library. It lasts, so that its builds are found again."""
    library = bug.file.partition("/")[0]
    if (edited := bug.applied(source := (folder / bug.file).read_text(encoding="utf-8"))) == source:
        raise CannotVerify(f"{bug.file} is not the version that the study knows: it lacks {bug.old!r}")
    if not (root := cache.folder("study", cache.digest(folder, bug.file, edited))).exists():
        with compilers.making(root) as made:
            left_out = shutil.ignore_patterns("__pycache__", ".git")
            shutil.copytree(folder / library, made / library, ignore=left_out, copy_function=_link_or_copy)
            (made / bug.file).unlink()
            (made / bug.file).write_text(edited, encoding="utf-8")
    return root


def _loaded(kernel: CudaKernel, folder: Path, root: Path) -> Callable[..., Any]:
    """`root` has the kernel's library, and `folder` the others."""
    sys.path[:0] = map(str, (root, folder))
    builds = cache.folder("study", "builds", cache.digest(root))
    os.environ.update(FLASHINFER_WORKSPACE_BASE=str(builds), FLASHINFER_USE_CUDA_NORM="1")
    os.environ.update(TORCH_EXTENSIONS_DIR=str(builds / "torch"))
    module, _, attribute = kernel.source.partition(":")
    if module.endswith(".py"):
        return kernel.adapt(sources.load(f"{root / module}:{attribute}"))
    if module.startswith("sglang."):  # the whole of it needs dozens of packages
        reading.load("sglang:__name__", root, None, builds)
        finder = sys.meta_path.pop(0)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), finder)  # behind the one that takes over its builds
    return kernel.adapt(functools.reduce(getattr, attribute.split("."), importlib.import_module(module)))


def _compared(function: Callable[..., Any], kernel: CudaKernel, has_a_bug: bool) -> running.Verdict:
    """Many of these are compiled anew for each size, so a bug must show at the example's."""
    start, contract = time.process_time(), Contract(other_sizes=not has_a_bug)
    example = running.example_of(kernel)
    run = verify.compare(function, kernel.reference, example, contract=contract, profile="quick", arch=kernel.arch)
    print(run)
    found = [f"{each.kind} in {each.output}, {', '.join(each.needs) or 'the example'}" for each in run.findings]
    remark = "; ".join(found) or run.why_unverified() or ""
    return running.Verdict(run.exit_code, remark, frozenset(found), time.process_time() - start)


def main(saved: str, folder: str, name: str, bug: str, task: str) -> None:
    """Saves a verdict for "compare", the example's results for "emulate", and for "gpu" `allclose`'s word with them."""
    kernel = KERNELS[name]
    root = Path(folder) if bug == "None" else _with_the_bug(Path(folder), kernel.bugs[int(bug)])
    device = devices.load("cuda") if task == "gpu" else devices.load("cpu", kernel.arch)
    with device.active():
        function = _loaded(kernel, Path(folder), root)
    if task == "compare":
        torch.save(_compared(function, kernel, has_a_bug=bug != "None"), saved)
        return
    with device.active():
        results = [result.cpu() for result in running.results_of(function, kernel, device.torch)]
    torch.save((running.passes_allclose(function, kernel), results) if task == "gpu" else results, saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
