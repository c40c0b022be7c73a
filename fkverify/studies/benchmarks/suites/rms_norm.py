"""RMSNorm. Forward 2 tensors cross the bus and backward 3; with a residual, 4 and 4."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from fkverify.studies.benchmarks.workload import Workload, freshly_compiled, normal, of_op
from fkverify.targets import ours, pytorch


def workload(rows: int, size: int, trains: bool, has_residual: bool = False) -> Workload:
    name, inputs = ("add_rms_norm", ("input", "residual")) if has_residual else ("rms_norm", ("input",))
    tensors = {each: normal(rows, size) for each in inputs} | {"weight": 1 + normal(size, deviation=0.25)}
    functions: dict[str, Any] = {
        "ours": getattr(ours, name),
        "torch.compile": freshly_compiled(getattr(pytorch, name)),
        "liger": f"fkverify.targets.liger:{name}",
        "quack": f"fkverify.targets.quack:{name}",
    }
    upstream = tuple(normal(rows, size) for _ in inputs) if trains else None
    problem = of_op(name, tensors, {"eps": 1e-6}, upstream, functions, destructive=("liger",))
    passes = 4 + 4 * trains if has_residual else 2 + 3 * trains
    label = f"{rows} x {size}, {'forward and backward' if trains else 'forward'}"
    return Workload(label=label, dtype="bf16", bytes=passes * tensors["input"].nbytes, checked_pieces=None, **problem)


def workloads(sweep: bool) -> Iterator[Workload]:
    for trains in (False, True):
        for sizes in (
            (8192, 4096),
            (8192, 1024),
            (131072, 128),
            (6000, 7168),
            (4096, 16384),
            (11000, 896),
            (5000, 2560),
        ):
            yield workload(*sizes, trains)
        yield workload(8192, 4096, trains, has_residual=True)
