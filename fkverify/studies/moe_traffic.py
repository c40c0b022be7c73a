"""The memory traffic of MoE's gate and up stage, fused and unfused: counted, and measured with Nsight Compute."""

from __future__ import annotations

import csv
import itertools
import shutil
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F

from fkverify.errors import CannotVerify
from fkverify.hooks import unlisted
from fkverify.kernels.moe import _epilogues, _gemm, _routing, _tiles
from fkverify.records import text
from fkverify.studies import Show
from fkverify.studies.benchmarks.suites import moe as suite

_TOKENS = 4096
_BYTES = 2  # of a bf16 element
_MARKER = "spin_kernel"  # of `unlisted.spin`, which parts the stages in the profile


def _stages() -> None:
    """Runs under the profiler."""
    for experts, top_k, hidden, inner in suite.MODELS.values():
        x, weight, _, index, _ = suite.inputs(_TOKENS, top_k, suite.weights(experts, hidden, inner)).values()
        plan = _tiles.plan(x, index.numel() / experts)
        routing = _routing.sort(index, experts)
        groups, results = _routing.group(routing, plan.gate_up.rows), (x.new_empty(index.numel(), inner), None)
        token, ends = routing.order // top_k, index.flatten().bincount(minlength=experts).cumsum(0).int()
        torch.cuda.profiler.start()
        both = weight.unflatten(1, (2, inner))
        _gemm.launch(x, (both,), groups, plan.gate_up, _epilogues.store_activations, results, gather=True)
        unlisted.spin(1)
        gate, up = unlisted.grouped_mm(x[token], weight.mT, ends).chunk(2, -1)
        F.silu(gate) * up
        unlisted.spin(1)
        torch.cuda.profiler.stop()


def counted(experts: int, top_k: int, hidden: int, inner: int) -> tuple[int, int]:
    """Bytes if each step moves each tensor once. Unfused, the gathered input, both projections and silu(gate) are
    written and read again."""
    pairs = _TOKENS * top_k
    x, both_weights, activations = _TOKENS * hidden, 2 * experts * inner * hidden, pairs * inner
    fused = _BYTES * (x + both_weights + activations)
    intermediates = pairs * (hidden + 3 * inner)
    return fused, fused + 2 * _BYTES * intermediates


def study(show: Show) -> bool:
    if not (torch.cuda.is_available() and shutil.which("ncu")):
        raise CannotVerify("measuring memory traffic needs a GPU and Nsight Compute (ncu)")
    # Both counters fit one pass, so no kernel is replayed and each meets the cache as the one before left it.
    options = "--csv", "--print-units=base", "--profile-from-start=off", "--clock-control=none", "--cache-control=none"
    command = ["ncu", *options, "--metrics=dram__bytes_read.sum,dram__bytes_write.sum", sys.executable, "-m", __name__]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    rows = csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"'))
    stages = itertools.groupby(rows, lambda row: _MARKER in row["Kernel Name"])
    measured = [
        sum(float(row["Metric Value"].replace(",", "")) for row in group) for marker, group in stages if not marker
    ]
    if len(measured) != 2 * len(suite.MODELS):
        raise CannotVerify(f"ncu did not measure each stage: {(done.stdout + done.stderr).strip()[-600:]}")
    lines = []
    for (model, sizes), *both in zip(suite.MODELS.items(), measured[::2], measured[1::2], strict=True):
        lines.append([model])
        for fused, unfused in (counted(*sizes), both):
            lines[-1] += [f"{fused / 1e6:.0f}", f"{unfused / 1e6:.0f}", f"{1 - fused / unfused:.0%}"]
    show(f"MB at {_TOKENS} tokens, bf16, {torch.cuda.get_device_name()}")
    show(
        text.table(
            ("model", "counted: fused", "unfused", "saved", "measured: fused", "unfused", "saved"), lines, left=1
        )
    )
    return all(fused < unfused for fused, unfused in zip(measured[::2], measured[1::2], strict=True))


if __name__ == "__main__":
    _stages()
