"""`fkverify bench`. Each module of `suites` yields workloads; all contenders of one run in one process, in turn."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fkverify.errors import CannotVerify, unknown
from fkverify.records import text
from fkverify.records.files import disk
from fkverify.running.storing import environment
from fkverify.studies.benchmarks import suites, timing
from fkverify.studies.benchmarks.workload import Workload

FORMAT = 1
SUITES = tuple(module.name for module in pkgutil.iter_modules(suites.__path__))


@dataclass
class Measurement:
    op: str
    label: str
    dtype: str
    series: str
    size: int
    floor_us: float
    timings: dict[str, timing.Timing] = field(default_factory=dict)
    errors: dict[str, dict[str, dict[str, float]]] = field(default_factory=dict)  # by contender, then by output
    missing: dict[str, str] = field(default_factory=dict)  # contender: why it did not run

    def __str__(self) -> str:
        def line(name: str, t: timing.Timing) -> list[str]:
            errors = [
                " / ".join(text.number(e[key]) for e in self.errors[name].values())
                for key in ("max_ulp", "relative_rms")
            ]
            times = f"{t.gpu_us:.1f}", f"{t.low_us:.1f}-{t.high_us:.1f}", f"{t.host_us:.0f}", f"{t.wall_us:.0f}"
            return [name, *times, f"{self.floor_us / t.gpu_us:.0%}", f"{t.peak_bytes / 2**20:.1f}", *errors]

        header = "", "GPU us", "quartiles", "host us", "wall us", "of floor", "peak MiB", "max ULP", "relative RMS"
        outputs = " / ".join(next(iter(self.errors.values()), {}))
        title = f"{self.op}, {self.label}, {self.dtype}: floor {self.floor_us:.1f} us; errors of {outputs}"
        missing = [text.printable(f"{name}: missing: {reason}") for name, reason in self.missing.items()]
        return "\n".join([title, text.table(header, [line(*each) for each in self.timings.items()], left=1), *missing])


def measure(workload: Workload, ceilings: dict[str, float]) -> Measurement:
    floor = max(workload.bytes / ceilings["bytes_per_second"], workload.flops / ceilings["flops"]) * 1e6
    result, ready = Measurement(workload.op, workload.label, workload.dtype, workload.series, workload.size, floor), {}
    for name, prepare in workload.contenders.items():
        try:
            timed = prepare()
            result.errors[name] = workload.errors(timed.call())  # type: ignore[arg-type]
        except Exception as error:
            if name.startswith("ours") and not isinstance(error, ImportError | torch.OutOfMemoryError):
                raise
            result.missing[name] = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        else:
            ready[name] = timed
    if ready:
        result.timings = dict(zip(ready, timing.interleaved(list(ready.values()), workload.warm_cache), strict=True))
    return result


def _require_replaceable(path: Path) -> None:
    disk.require_writable(path)
    if not path.is_file() or path.stat().st_size == 0:  # a pipe loses nothing, and `mktemp` leaves an empty file
        return
    try:
        content = disk.read_json(path)
    except CannotVerify:
        content = None
    if not (isinstance(content, dict) and content.keys() >= {"format", "ceilings", "results"}):
        raise CannotVerify(f"{path} is not a benchmark's file, so it is left as it is: name another file, or delete it")


def run(
    op: str | None,
    sweep: bool = False,
    json: Path | None = None,
    show: Callable[[str], None] = print,
    plots: Path | None = None,
) -> list[Measurement]:
    if op is not None and op not in SUITES:
        raise CannotVerify(unknown("benchmark", op, SUITES))
    if json is not None:
        _require_replaceable(json)
    if not torch.cuda.is_available():
        raise CannotVerify("bench needs a GPU, and torch sees none: emulation says nothing about speed")
    if plots is not None:
        disk.require_writable(plots / "speed-against-error.svg")
    torch.manual_seed(0)
    where, ceilings, results = environment.describe(torch.cuda.get_device_name()), timing.ceilings(), []
    terabytes, teraflops = ceilings["bytes_per_second"] / 1e12, ceilings["flops"] / 1e12
    show(f"{where['device']}: copy {terabytes:.2f} TB/s, bf16 GEMM {teraflops:.0f} TFLOP/s")
    for name in [op] if op else SUITES:
        for workload in importlib.import_module(f"{suites.__name__}.{name}").workloads(sweep):
            results.append(measure(workload, ceilings))
            show(str(results[-1]))
            if json is not None:  # after each, so that an interrupted run keeps what it measured
                disk.write_json(
                    json, {"format": FORMAT, "environment": where, "ceilings": ceilings, "results": results}
                )
            del workload
            torch.cuda.empty_cache()
    if plots is not None:
        importlib.import_module(f"{__name__}.plots").write(results, plots)
    return results
