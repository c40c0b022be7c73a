"""One trial of the study, as a process: `python -m ... SAVED FOLDER KERNEL BUG TASK`."""

from __future__ import annotations

import functools
import importlib
import linecache
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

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


class LocatedVerdict(NamedTuple):
    verdict: running.Verdict
    names_the_line: bool = False  # whether a race or a deadlock names a statement that the planted bug blames
    settled: running.Verdict | None = None  # under the kernel's contract, if it has one: with nothing left to compile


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
            left_out = shutil.ignore_patterns(".git")
            shutil.copytree(folder / library, made / library, ignore=left_out, copy_function=_link_or_copy)
            (made / bug.file).unlink()
            (made / bug.file).write_text(edited, encoding="utf-8")
    return root


def _loaded(kernel: CudaKernel, folder: Path, root: Path) -> Callable[..., Any]:
    """Imports a kernel. `root` has the kernel's library, and `folder` the others."""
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


def _statements_named(message: str) -> Iterator[str]:
    """Each runs from its line to where its parentheses close."""
    for file, line in re.findall(r"(/[^:,()]+\.py):(\d+)", message):
        statement = ""
        for text in linecache.getlines(file)[int(line) - 1 :]:
            if (statement := statement + text).count("(") <= statement.count(")"):
                break
        yield statement


def _seconds_of_cpu() -> float:
    """With those of compilers and forks."""
    return sum(os.times()[:4])


def _under(
    contract: Contract, function: Callable[..., Any], kernel: CudaKernel, bug: SourceEdit | None
) -> LocatedVerdict:
    start, example = _seconds_of_cpu(), running.example_of(kernel)
    run = verify.compare(function, kernel.reference, example, contract=contract, profile="quick", arch=kernel.arch)
    print(run)
    found = [f"{each.kind} in {each.output}, {', '.join(each.needs) or 'the example'}" for each in run.findings]
    remark = "; ".join(found) or run.why_unverified() or ""
    verdict = running.Verdict(run.exit_code, remark, frozenset(found), _seconds_of_cpu() - start)
    messages = " ".join(each.message for each in run.findings if each.kind in ("race", "deadlock"))
    blamed = bug.blames if bug else ()
    return LocatedVerdict(verdict, any(part in named for named in _statements_named(messages) for part in blamed))


def _compared(function: Callable[..., Any], kernel: CudaKernel, bug: SourceEdit | None) -> LocatedVerdict:
    """Many of these are compiled anew for each size, so a bug must show at the example's."""
    found = _under(Contract(other_sizes=not bug), function, kernel, bug)
    if bug or not kernel.contract:
        return found
    return found._replace(settled=_under(kernel.contract, function, kernel, None).verdict)


def main(saved: str, folder: str, name: str, bug: str, task: str) -> None:
    """Saves a verdict for "compare", and else the example's results: emulated for "emulate", a GPU's for "gpu".

    "allclose" adds that check's word to the GPU's results.
    """
    kernel = KERNELS[name]
    planted = None if bug == "None" else kernel.bugs[int(bug)]
    root = _with_the_bug(Path(folder), planted) if planted else Path(folder)
    device = devices.load("cuda") if task in ("gpu", "allclose") else devices.load("cpu", kernel.arch)
    with device.active():
        function = _loaded(kernel, Path(folder), root)
    if task == "compare":
        torch.save(_compared(function, kernel, planted), saved)
        return
    with device.active():
        results = [result.cpu() for result in running.results_of(function, kernel, device.torch)]
    torch.save((running.passes_allclose(function, kernel), results) if task == "allclose" else results, saved)


if __name__ == "__main__":
    main(*sys.argv[1:])
