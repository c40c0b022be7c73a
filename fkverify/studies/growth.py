"""Do the verifier's time and memory grow linearly? Each job at a usual size and at ten times that, on the CPU."""

from __future__ import annotations

import ctypes
import gc
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import torch

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.checking.verify import check
from fkverify.declaring.choice import Extent
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import budgets, profiles, runs, text
from fkverify.reporting import gate, render
from fkverify.running import capturing, devices
from fkverify.studies import Show, chosen_ops

# Ten times the work costs 10 times as much if that is linear, and 100 times if quadratic. 10**1.2 leaves room for data
# that no longer fits a cache.
MOST_GROWTH = 10**1.2
_UNSEEN_MIB = 16.0  # about what the allocators reuse from earlier work, and so hide from a peak
_AXES_THAT_GROW = ("rows", "tokens", "columns", "classes", "hidden size")
Work = Callable[[], object]


@dataclass(frozen=True)
class Job:
    name: str
    axis: str
    usual: int
    prepare: Callable[[int, Path], Work]  # from a size and an empty folder


def _resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())[0]) / 1024


def cost(work: Work) -> tuple[float, float]:
    """CPU seconds, and the peak of resident memory above what was held before, in MiB."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held, start = _resident_mib("VmRSS"), time.process_time()
    work()
    return time.process_time() - start, _resident_mib("VmHWM") - held


def _case(name: str, axis: str, size: int, folder: Path, *, measure_only: bool = False) -> Work:
    """The work of one case. With `measure_only`, the work is the comparison with the reference, and no kernel runs."""
    op = ops.load(name)
    judge = Judge(op, targets.load(op, None), budgets.load("ours"), devices.load("cpu"))
    space = Space(op, judge.target.options, "bf16", profiles.load("ci"), seed=0)
    case = space.case(space.usual({**op.cases.large[0], axis: size}, Extent.LARGE))
    if not measure_only:
        return partial(judge, case)
    values = materialise(op, case)
    output = targets.load(op, "torch").function(*(values[argument] for argument in op.meaning.positional))
    return partial(judge.tally, case, values, {op.meaning.output_names[0]: output})


def _captured(calls: int, folder: Path) -> Work:
    with capturing.capture("swiglu", folder / "calls.safetensors", calls=calls) as record:
        for _ in range(calls):
            record(*torch.randn(2, 8, 1024, dtype=torch.bfloat16))
    return partial(check, "swiglu", inputs=folder / "calls.safetensors", device="cpu")


@cache
def _failing_run() -> runs.Run:
    return check("swiglu", "torch", profile="quick", device="cpu")


def _run_files(count: int, folder: Path) -> list[Path]:
    """One real run, under as many names of targets."""
    run, paths = _failing_run(), [folder / f"{number}.json" for number in range(count)]
    for path in paths:
        lists = {name: getattr(run, name) for name in ("checks", "rows", "findings", "not_covered")}
        renamed = {name: [replace(item, target=path.stem) for item in items] for name, items in lists.items()}
        replace(run, **renamed).save(path)  # type: ignore[arg-type]
    return paths


def _gated(count: int, folder: Path) -> Work:
    paths = _run_files(count, folder)
    return lambda: render.comment(gate.decide(gate.load(paths), gate.load(paths)), None)


def _reported(count: int, folder: Path) -> Work:
    return partial(render.write, _run_files(count, folder), folder / "report.html")


def jobs(op: str | None) -> Iterator[Job]:
    for name in chosen_ops(op):
        sizes = ops.load(name).cases.large[0]
        for axis in _AXES_THAT_GROW:
            if axis in sizes:
                yield Job(f"an emulated case of {name}", axis, usual=sizes[axis], prepare=partial(_case, name, axis))
    if op is None:
        comparison = partial(_case, "swiglu", "rows", measure_only=True)
        yield Job("the comparison with swiglu's reference", "rows", usual=512, prepare=comparison)
        yield Job("a check on a capture", "calls", usual=100, prepare=_captured)
        yield Job("the gate, with a baseline", "run files", usual=50, prepare=_gated)
        yield Job("an HTML report", "run files", usual=50, prepare=_reported)


def _measured(job: Job, size: int, warm_up: bool) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, devices.load("cpu").active():
        work = job.prepare(size, Path(folder))
        if warm_up:
            work()
        return cost(work)


def study(op: str | None, show: Show) -> bool:
    lines, worst = [], 0.0
    for job in jobs(op):
        seconds, mib = _measured(job, job.usual, warm_up=True)
        more_seconds, more_mib = _measured(job, 10 * job.usual, warm_up=False)
        worst = max(worst, more_seconds / seconds, more_mib / (mib + _UNSEEN_MIB))
        figures = f"{seconds:.2f}", f"{more_seconds:.2f}", f"{mib:.0f}", f"{more_mib:.0f}"
        lines.append([job.name, f"{job.axis}: {job.usual}", *figures])
    show(text.table(("job", "usual size", "CPU seconds", "at ten times", "peak MiB", "at ten times"), lines, left=2))
    return worst <= MOST_GROWTH
