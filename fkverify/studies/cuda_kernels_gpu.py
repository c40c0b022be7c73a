"""The kernels of `cuda-kernels` on a GPU: has emulation its bits, and which bugs do the usual checks catch there?"""

from __future__ import annotations

import shutil
from collections import Counter
from concurrent.futures import as_completed
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from fkverify.errors import CannotVerify
from fkverify.running.arena import bits
from fkverify.studies import Show
from fkverify.studies._cuda import KERNELS, processes
from fkverify.studies._cuda.entry import CudaKernel

_SAME_BITS = 0.999  # the share that it claims
_OBJECTS = 86  # compute-sanitizer's exit code, where it finds something
_SANITIZER = ("compute-sanitizer", f"--error-exitcode={_OBJECTS}", "--report-api-errors=no", "--tool")
_UNCACHED = "env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1"  # so that it knows where each tensor ends


@cache
def _on_the_gpu(folder: Path, name: str, bug: int | None, tool: str = "") -> tuple[int, Any, str]:
    if tool:
        return processes.tried(folder, KERNELS[name], bug, "gpu", [*_UNCACHED, *_SANITIZER, tool])
    return processes.tried(folder, KERNELS[name], bug, "allclose")


def _bits(folder: Path, kernel: CudaKernel) -> tuple[str, Counter[str]]:
    real, emulated = _on_the_gpu(folder, kernel.name, None)[1], processes.tried(folder, kernel, None, "emulate")[1]
    if failures := [each for each in (real, emulated) if isinstance(each, str)]:
        return f"{kernel.name}: not compared: {failures[0]}", Counter(["kernels not compared"])
    same = torch.cat([(bits(a) == bits(b)).flatten() for a, b in zip(real[1], emulated, strict=True)])
    counts = Counter({"kernels compared": 1, "results": len(same), "results with the GPU's bits": int(same.sum())})
    return f"{kernel.name}: {int(same.sum())} of {len(same)} results have the GPU's bits", counts


def _usual_checks(folder: Path, kernel: CudaKernel, number: int) -> tuple[str, Counter[str]]:
    """A check catches a bug only if it passes the kernel without it."""
    bug, run = kernel.bugs[number], partial(_on_the_gpu, folder, kernel.name)

    def passes_allclose(planted: int | None) -> bool:
        result = run(planted)[1]
        return not isinstance(result, str) and result[0]

    def passes_sanitizer(planted: int | None) -> bool:
        return run(planted, "racecheck" if bug.is_a_race else "memcheck")[0] != _OBJECTS

    outcomes = {
        name: "misses" if passes(number) else "catches" if passes(None) else "fails with and without"
        for name, passes in {"allclose": passes_allclose, "compute-sanitizer": passes_sanitizer}.items()
    }
    kind = "bugs in pipelines" if bug.blames else "other races" if bug.is_a_race else "other bugs"
    counts = Counter([kind, *(f"{kind} that {name} catches" for name in outcomes if outcomes[name] == "catches")])
    return f"{kernel.name}, {bug.what}: {'; '.join(f'{name} {said} it' for name, said in outcomes.items())}", counts


def study(subject: str | None, show: Show) -> bool:
    if not (torch.cuda.is_available() and shutil.which(_SANITIZER[0])):
        raise CannotVerify("this study needs a GPU, and compute-sanitizer on the PATH")
    folder, kernels = processes.chosen(subject)
    kernels, total = (
        [kernel for kernel in kernels if kernel.runs_on(torch.cuda.get_device_capability())],
        Counter[str](),
    )
    with processes.pool() as pool:
        jobs = []
        for kernel in kernels:
            jobs += [pool.submit(_bits, folder, kernel)] if kernel.is_deterministic else []
            safe = (number for number, bug in enumerate(kernel.bugs) if not bug.may_hang)
            jobs += [pool.submit(_usual_checks, folder, kernel, number) for number in safe]
        for job in as_completed(jobs):
            line, counts = job.result()
            total += counts
            show(line)
    show("\n" + "\n".join(f"{count:>9} {what}" for what, count in sorted(total.items())))
    is_whole = total["results"] and not total["kernels not compared"]
    return bool(is_whole) and total["results with the GPU's bits"] >= _SAME_BITS * total["results"]
