"""SwiGLU, forward and backward: 3 tensors cross the bus forward and 5 backward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fkverify.declaring.regimes import torch_dtype
from fkverify.kernels.swiglu import swiglu
from fkverify.studies.benchmarks.workload import PADDING_SCALES, Workload, freshly_compiled, of_op, scaled
from fkverify.targets import ours, pytorch

WIDTHS = (2048, 8192, 11008, 12288, 14336, 18944, 28672)
_GATE_SCALE = 3.0  # so that the gates cover silu's bend and both of its tails


def _workload(
    rows: int,
    columns: int,
    dtype: str = "bf16",
    halves: bool = False,
    series: str = "",
    size: int = 0,
    scale: float = 1.0,
) -> Workload:
    gate, up, d_out = (torch.randn(rows, columns, device="cuda", dtype=torch_dtype(dtype)) for _ in range(3))
    gate *= _GATE_SCALE * scale
    if halves:
        gate, up = torch.cat([gate, up], 1).chunk(2, 1)
    functions: dict[str, Any] = {
        "ours": swiglu,
        "ours triton": ours.swiglu_triton,
        "ours cute": ours.swiglu_cute,
        "eager": pytorch.swiglu,
        "liger": "fkverify.targets.liger:swiglu",
        "liger cute": "fkverify.targets.liger:swiglu_cute",
    } | ({} if series else {"torch.compile": freshly_compiled(pytorch.swiglu)})
    label = f"{rows} x {columns}{', halves of one tensor' if halves else ''}{scaled('gate', scale)}"
    problem = of_op("swiglu", {"gate": gate, "up": up}, {}, d_out, functions, destructive=("liger", "liger cute"))
    return Workload(label=label, dtype=dtype, bytes=8 * d_out.nbytes, series=series, size=size, **problem)


def _compiled(rows: int, columns: int) -> Workload:
    """A kernel that `torch.compile` widened to fp64 would take longer there."""
    gate, up, d_out = (torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16) for _ in range(3))
    functions: dict[str, Any] = {"ours triton": ours.swiglu_triton, "ours cute": ours.swiglu_cute}
    functions |= {f"{name}, compiled": freshly_compiled(function) for name, function in functions.items()}
    options = {"gate_multiplier": 0.7, "down_multiplier": 1.3}
    problem = of_op("swiglu", {"gate": gate, "up": up}, options, d_out, functions)
    return Workload(label=f"{rows} x {columns}, with multipliers", dtype="bf16", bytes=8 * d_out.nbytes, **problem)


def workloads(sweep: bool) -> Iterator[Workload]:
    yield _workload(8192, 14336)
    yield _workload(8192, 14335)
    yield _workload(8192, 14336, halves=True)
    yield from (_workload(8192, 14336, scale=scale) for scale in PADDING_SCALES)
    yield _workload(3072, 12288)
    yield _compiled(3072, 12288)
    yield _workload(256, 4096)
    if sweep:
        yield from (_workload(8192, 14336, dtype) for dtype in ("fp16", "fp32"))
        yield from (_workload(2**k, 14336, series="tokens", size=2**k) for k in range(10, 17))
        yield from (_workload(8192, width, series="width", size=width) for width in WIDTHS)
