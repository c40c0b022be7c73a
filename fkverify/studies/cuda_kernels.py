"""Is `compare` right about other people's CUDA C++ and CuTe DSL kernels with no GPU? Does it catch planted bugs?

With a GPU, the same kernels and bugs also meet `allclose` and compute-sanitizer, and the emulated bits meet the GPU's.
"""

from __future__ import annotations

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from fkverify.errors import CannotVerify, unknown
from fkverify.records import text
from fkverify.running.arena import bits
from fkverify.studies import Show
from fkverify.studies._cuda import KERNELS, trial
from fkverify.studies._cuda.entry import CudaKernel
from fkverify.studies._outside.running import Verdict

_RIGHT, _CAUGHT, _SAME_BITS = 0.9, 0.95, 0.999  # the shares that it claims
_WORDS = "verified", "failed", "not verified"
_LONGEST = 3600  # seconds for a trial, with its builds
_SANITIZER_OBJECTS = 86  # its exit code then


@dataclass
class CudaTrial:
    """One kernel, as it is or with one bug. What needs a GPU is None without one."""

    verdict: Verdict
    emulated: list[torch.Tensor] = field(default_factory=list)  # its results on the example
    on_the_gpu: list[torch.Tensor] = field(default_factory=list)
    gpu_failure: str = ""  # the last words of a process that gave no result there
    passes_allclose: bool | None = None
    passes_sanitizer: bool | None = None


def _in_a_process(*arguments: object, under: Sequence[str] = ()) -> tuple[int, Any]:
    """Its exit code, and what it saved or else its last words. Native code may end a process in any way."""
    with tempfile.TemporaryDirectory() as scratch:
        command = [*under, sys.executable, "-m", trial.__name__, (saved := Path(scratch, "saved.pt")), *arguments]
        try:
            done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=_LONGEST)
        except subprocess.TimeoutExpired:
            return 2, f"it took over {_LONGEST} s"
        last_words = done.stderr.strip().rpartition("\n")[2]
        return done.returncode, torch.load(saved, weights_only=False) if saved.exists() else last_words


def _tried(folder: Path, kernel: CudaKernel, bug: int | None) -> CudaTrial:
    run = partial(_in_a_process, folder, kernel.name, bug)
    emulated = run("emulated")[1]
    result = CudaTrial(Verdict(2, emulated)) if isinstance(emulated, str) else CudaTrial(*emulated)
    has_its_gpu = torch.cuda.is_available() and kernel.runs_on(torch.cuda.get_device_capability())
    if has_its_gpu and (bug is None or not kernel.bugs[bug].may_hang):
        real = run("gpu")[1]
        result.gpu_failure = real if isinstance(real, str) else ""
        result.passes_allclose, result.on_the_gpu = (False, []) if isinstance(real, str) else real
        if kernel.bugs and shutil.which("compute-sanitizer"):
            flags = ("compute-sanitizer", f"--error-exitcode={_SANITIZER_OBJECTS}", "--report-api-errors=no", "--tool")
            codes = (run("gpu", under=[*flags, tool])[0] for tool in ("memcheck", "racecheck"))
            result.passes_sanitizer = _SANITIZER_OBJECTS not in codes
    return result


def _chosen(subject: str | None) -> tuple[Path, list[CudaKernel]]:
    """`subject` is FOLDER, or FOLDER::WORD,WORD for the kernels that have one of the words in their names."""
    folder, _, words = (subject or "").partition("::")
    if not folder or not (Path(folder) / "quack").is_dir():
        raise CannotVerify(f"this study needs the folder that docs/cuda.md describes, not {folder or 'none'}")
    if not (kernels := [each for name, each in KERNELS.items() if any(word in name for word in words.split(","))]):
        raise CannotVerify(unknown("kernel", words, KERNELS))
    return Path(folder).resolve(), kernels


def _as_it_is(kernel: CudaKernel, verdict: Verdict) -> str:
    line = f"{kernel.name}: {_WORDS[verdict.exit_code]} in {verdict.seconds:.1f} s  {verdict.remark}"
    if verdict.exit_code != 1:
        return f"{line} (MISSED: {kernel.fault})" if kernel.fault and not verdict.exit_code else line
    return f"{line} (real: {kernel.fault})" if kernel.fault else f"{line} (FALSE ALARM)"


def _on_the_gpu(one: CudaTrial) -> str:
    checks = {"allclose": one.passes_allclose, "compute-sanitizer": one.passes_sanitizer}
    said = [f"{name} {'passes' if passes else 'fails'}" for name, passes in checks.items() if passes is not None]
    return f"  [{', '.join(filter(None, [*said, one.gpu_failure]))}]" if said else ""


def _counts(done: Sequence[tuple[CudaKernel, CudaTrial, list[CudaTrial]]]) -> dict[str, int]:
    """A bug is caught by what the kernel as it is does not show."""
    bugs = [(bug, honest, one) for kernel, honest, tried in done for bug, one in zip(kernel.bugs, tried, strict=True)]
    caught = [bug for bug, honest, one in bugs if one.verdict.adds_to(honest.verdict)]
    return {
        "kernels": len(done),
        "right": sum(honest.verdict.exit_code == bool(kernel.fault) for kernel, honest, _ in done),
        "bugs": len(bugs),
        "caught": len(caught),
        "races": sum(bug.is_a_race for bug, *_ in bugs),
        "races caught": sum(bug.is_a_race for bug in caught),
        "on the GPU": sum(one.passes_allclose is not None for *_, one in bugs),
        "allclose": sum(bool(honest.passes_allclose) and one.passes_allclose is False for _, honest, one in bugs),
        "sanitizer": sum(bool(honest.passes_sanitizer) and one.passes_sanitizer is False for _, honest, one in bugs),
    }


def _same_bits(trials: Sequence[tuple[CudaKernel, CudaTrial]], show: Show) -> float:
    """The share of the results of the examples."""
    same = total = 0
    for kernel, one in trials:
        if one.emulated and one.on_the_gpu and kernel.is_deterministic:
            pairs = zip(one.emulated, one.on_the_gpu, strict=True)
            equal = torch.cat([(bits(ours) == bits(theirs)).flatten() for ours, theirs in pairs])
            same, total = same + int(equal.sum()), total + len(equal)
            if not equal.all():
                show(f"{kernel.name}: {int((~equal).sum())} of {len(equal)} results differ from the GPU's")
    show(f"{same} of {total} results have the GPU's bits." if total else "No GPU's bits were compared.")
    return same / total if total else 1.0


def study(subject: str | None, show: Show) -> bool:
    folder, kernels = _chosen(subject)
    jobs = [(kernel, bug) for kernel in kernels for bug in (None, *range(len(kernel.bugs)))]
    done = []
    with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or len(os.sched_getaffinity(0)))) as pool:
        trials = pool.map(lambda job: _tried(folder, *job), jobs)
        for kernel in kernels:
            honest, tried = next(trials), [next(trials) for _ in kernel.bugs]
            done.append((kernel, honest, tried))
            show(_as_it_is(kernel, honest.verdict) + _on_the_gpu(honest))
            for bug, one in zip(kernel.bugs, tried, strict=True):
                outcome = "caught" if one.verdict.adds_to(honest.verdict) else "MISSED"
                show(f"    {bug.what}: {outcome}  {one.verdict.remark}{_on_the_gpu(one)}")

    groups = dict.fromkeys((kernel.library, kernel.language) for kernel in kernels)
    rows = {", ".join(group): [one for one in done if (one[0].library, one[0].language) == group] for group in groups}
    total = _counts(done)
    table = [[name, *map(str, _counts(part).values())] for name, part in (rows | {"all": done}).items()]
    show("\n" + text.table(("", *total), table, left=1) + "\n")
    show(f"The median comparison took {statistics.median(one[1].verdict.seconds for one in done):.1f} s of CPU.")
    share = _same_bits([(kernel, honest) for kernel, honest, _ in done], show)
    is_right = total["right"] >= _RIGHT * total["kernels"] and total["caught"] >= _CAUGHT * total["bugs"]
    return is_right and share >= _SAME_BITS
