"""The dense gated MLP, forward and backward: nine products of one size."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.kernels.mlp import gated_mlp
from fkverify.kernels.swiglu import swiglu
from fkverify.references import gated_mlp as reference
from fkverify.references.model import Piece
from fkverify.studies.benchmarks.timing import Timed
from fkverify.studies.benchmarks.workload import Workload, freshly_compiled, normal, of_op
from fkverify.targets import pytorch

_CHECKED_TOKENS = 64


def _unfused(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(swiglu(F.linear(x, w_gate), F.linear(x, w_up)), w_down)


def _quack(tensors: dict[str, Tensor], d_out: Tensor) -> Timed:
    """quack's MLP. It takes the gate's rows and the up projection's interleaved, which is not timed."""
    from quack.mlp import mlp_func

    x, w_gate, w_up, w_down = tensors.values()
    leaves = [each.detach().requires_grad_() for each in (x, torch.stack([w_gate, w_up], 1).flatten(0, 1), w_down)]

    def call() -> dict[str, Tensor]:
        out = mlp_func(*leaves, activation="swiglu", tuned=False)
        return {"out": out, "d_x": torch.autograd.grad(out, leaves, d_out)[0]}

    return Timed(call)


def workload(tokens: int, hidden: int, inner: int) -> Workload:
    tensors = {"x": normal(tokens, hidden)}
    tensors |= {name: normal(inner, hidden, deviation=hidden**-0.5) for name in ("w_gate", "w_up")}
    tensors["w_down"], d_out = normal(hidden, inner, deviation=inner**-0.5), normal(tokens, hidden)

    def exact() -> Iterator[Piece]:
        (x, *weights), first = tensors.values(), slice(_CHECKED_TOKENS)
        for piece in reference.evaluate(x[first], *weights, d_out=d_out[first]):
            if piece.output == "d_x":
                yield piece._replace(where=(first,))
                return
            yield piece

    functions: dict[str, Any] = {
        "ours": gated_mlp,
        "ours, Triton alone": "fkverify.targets.ours:gated_mlp_triton",
        "ours, not fused": _unfused,
        "eager": pytorch.gated_mlp,
        "torch.compile": freshly_compiled(pytorch.gated_mlp),
        "liger": "fkverify.targets.liger:gated_mlp",
    }
    problem = of_op("gated_mlp", tensors, {}, d_out, functions)
    problem["exact"] = exact
    problem["contenders"]["quack"] = lambda: _quack(tensors, d_out)
    label, flops = f"{tokens} x {hidden} x {inner}", 18 * tokens * hidden * inner
    return Workload(label=label, dtype="bf16", bytes=0, flops=flops, checked_pieces=None, **problem)


def workloads(sweep: bool) -> Iterator[Workload]:
    """The MLPs of Qwen3-8B, Qwen3-0.6B, Qwen2.5-7B, Llama-3.2-1B, Qwen3-4B and Llama-2-13B."""
    sizes = (8192, 4096, 12288), (8192, 1024, 3072), (4096, 3584, 18944), (16384, 2048, 8192)
    return (workload(*each) for each in (*sizes, (6000, 2560, 9728), (3000, 5120, 13824)))
