"""RoPE on views of [batch, tokens, heads, size], as attention has them. Each pass reads and writes q and k."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from fkverify.kernels.rope import rope
from fkverify.studies.benchmarks.workload import Workload, freshly_compiled, normal, of_op
from fkverify.targets import pytorch

_BATCH = 4


def workload(tokens: int, q_heads: int, k_heads: int, size: int, trains: bool) -> Workload:
    q, k, *upstream = (normal(_BATCH, tokens, heads, size).transpose(1, 2) for heads in (q_heads, k_heads) * 2)
    angles = (2 * torch.pi * torch.rand(1, tokens, size // 2, device="cuda")).repeat(1, 1, 2)
    tensors = {"q": q, "k": k, "cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16()}
    functions: dict[str, Any] = {"ours": rope, "eager": pytorch.rope, "torch.compile": freshly_compiled(pytorch.rope)}
    functions["liger"] = "fkverify.targets.liger:rope"
    problem = of_op("rope", tensors, {}, tuple(upstream) if trains else None, functions, destructive=("liger",))
    label = f"{_BATCH} x {tokens} x ({q_heads} + {k_heads}) x {size}, {'forward and backward' if trains else 'forward'}"
    moved = 2 * (1 + trains) * (q.nbytes + k.nbytes)
    return Workload(label=label, dtype="bf16", bytes=moved, checked_pieces=None, **problem)


def workloads(sweep: bool) -> Iterator[Workload]:
    sizes = (2048, 32, 8, 128), (3000, 14, 2, 64)
    return (workload(*each, trains) for trains in (False, True) for each in sizes)
