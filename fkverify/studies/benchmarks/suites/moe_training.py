"""The MoE, forward and backward. Its floor is the products, or reading the weights twice and writing their gradients.

Liger searches for its tiles only with LIGER_FUSED_MOE_AUTOTUNE=1, as that takes minutes a shape. Its name says which.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fkverify.kernels.moe import moe
from fkverify.references import moe as reference
from fkverify.references import moe_gradients
from fkverify.references.model import Piece
from fkverify.studies.benchmarks.suites.moe import inputs, weights
from fkverify.studies.benchmarks.workload import PADDING_SCALES, Workload, of_op, scaled
from fkverify.targets import pytorch

_EXPERTS, _TOP_K = 128, 8
_CHECKED_TOKENS = 16


def _exact(tensors: dict[str, Tensor], d_out: Tensor) -> Iterator[Piece]:
    """The exact results of the first few tokens, and both gradients of the busiest expert."""
    x, gate_up_proj, down_proj, index, routing_weights = tensors.values()
    first = slice(_CHECKED_TOKENS)
    few = x[first], gate_up_proj, down_proj, index[first], routing_weights[first]
    for piece in (*reference.moe(*few), *moe_gradients.moe(*few, d_out[first], wanted=())):
        yield piece._replace(where=(first,))
    busiest = int(index.flatten().bincount().argmax())
    (token, k), one = (index == busiest).nonzero(as_tuple=True), slice(busiest, busiest + 1)
    alone = x[token], gate_up_proj[one], down_proj[one], index[token, k, None] * 0, routing_weights[token, k, None]
    for piece in moe_gradients.moe(*alone, d_out[token]):
        if piece.output in ("d_gate_up_proj", "d_down_proj"):
            yield piece._replace(where=(one,))


def workload(tokens: int, hidden: int, inner: int, skew: float = 0.0, scale: float = 1.0) -> Workload:
    tensors = inputs(tokens, _TOP_K, weights(_EXPERTS, hidden, inner), skew)
    tensors["x"] *= scale
    d_out, tuned = torch.randn_like(tensors["x"]), os.environ.get("LIGER_FUSED_MOE_AUTOTUNE") == "1"
    functions: dict[str, str | Callable[..., Tensor]] = {
        "ours": moe,
        "torch._grouped_mm": pytorch.moe_grouped,
        "liger, tuned" if tuned else "liger, not tuned": "fkverify.targets.liger:moe",
    }
    problem = of_op("moe", tensors, {}, d_out, functions)
    problem["exact"] = lambda: _exact(tensors, d_out)
    each_expert = 3 * hidden * inner
    label = f"training, {tokens} tokens, {hidden} x {inner}{', skewed' if skew else ''}"
    return Workload(
        label=label + scaled("x", scale),
        dtype="bf16",
        bytes=3 * 2 * each_expert * _EXPERTS,
        flops=3 * 2 * each_expert * tokens * _TOP_K,
        checked_pieces=None,
        **problem,
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    yield workload(8192, 2048, 768)
    yield workload(32768, 4096, 1024)
    yield workload(8192, 2048, 768, skew=1.0)
    yield workload(8192, 2047, 767)
    yield from (workload(8192, 2048, 768, scale=scale) for scale in PADDING_SCALES)
    if sweep:
        yield from (workload(tokens, 2048, 768) for tokens in (256, 2048))
