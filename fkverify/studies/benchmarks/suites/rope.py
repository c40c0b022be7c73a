"""RoPE on views of [batch, tokens, heads, size], as attention has them. Each pass reads and writes q and k.

After a norm, the backward pass also reads the inputs.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels.rope import rope
from fkverify.studies.benchmarks.workload import Workload, freshly_compiled, normal, of_op
from fkverify.targets import ours, pytorch

_BATCH = 4


def _unfused(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *weights: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    q, k = (ours.rms_norm(x.transpose(1, 2), w, eps).transpose(1, 2) for x, w in zip((q, k), weights, strict=True))
    return rope(q, k, cos, sin)


def workload(tokens: int, q_heads: int, k_heads: int, size: int, trains: bool, normalises: bool = False) -> Workload:
    q, k, *upstream = (normal(_BATCH, tokens, heads, size).transpose(1, 2) for heads in (q_heads, k_heads) * 2)
    angles = (2 * torch.pi * torch.rand(1, tokens, size // 2, device="cuda")).repeat(1, 1, 2)
    tensors = {"q": q, "k": k, "cos": angles.cos().bfloat16(), "sin": angles.sin().bfloat16()}
    name = "rms_norm_rope" if normalises else "rope"
    functions: dict[str, Any] = {
        "ours": f"fkverify.kernels.rope:{name}",
        "eager": getattr(pytorch, name),
        "torch.compile": freshly_compiled(getattr(pytorch, name)),
    }
    if normalises:
        tensors |= {each: 1 + normal(size, deviation=0.25) for each in ("q_weight", "k_weight")}
        functions["ours, not fused"] = _unfused
    else:
        functions |= {"liger": "fkverify.targets.liger:rope", "quack": "fkverify.targets.quack:rope"}
    options = {"eps": 1e-6} if normalises else {}
    problem = of_op(name, tensors, options, tuple(upstream) if trains else None, functions, destructive=("liger",))
    label = f"{_BATCH} x {tokens} x ({q_heads} + {k_heads}) x {size}, {'forward and backward' if trains else 'forward'}"
    moved = (2 + trains * (2 + normalises)) * (q.nbytes + k.nbytes)
    return Workload(label=label, dtype="bf16", bytes=moved, checked_pieces=None, **problem)


def workloads(sweep: bool) -> Iterator[Workload]:
    for trains in (False, True):
        for sizes in ((2048, 32, 8, 128), (3000, 14, 2, 64), (1500, 28, 4, 128), (4096, 32, 8, 64)):
            yield workload(*sizes, trains)
        yield workload(2048, 16, 8, 128, trains, normalises=True)
