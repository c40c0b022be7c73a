"""The MoE forward pass of three models. Its floor is reading each expert that is used once, or the products."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fkverify.kernels.moe import moe
from fkverify.references import moe as reference
from fkverify.studies.benchmarks.workload import Workload, of_op
from fkverify.targets import pytorch

# Experts, top-k, hidden size and intermediate size.
MODELS = {"Mixtral-8x7B": (8, 2, 4096, 14336), "Qwen2-57B": (64, 8, 3584, 2560), "DeepSeek-V3": (256, 8, 7168, 2048)}
_CHECKED_TOKENS = 4


def weights(experts: int, hidden: int, inner: int) -> dict[str, Tensor]:
    shapes = {"gate_up_proj": (experts, 2 * inner, hidden), "down_proj": (experts, hidden, inner)}
    return {
        name: torch.empty(shape, device="cuda", dtype=torch.bfloat16).normal_(0, 0.02) for name, shape in shapes.items()
    }


def inputs(tokens: int, top_k: int, experts: dict[str, Tensor], skew: float = 0.0) -> dict[str, Tensor]:
    """The inputs of an MoE. `skew` is the deviation of the experts' mean logits."""
    count, hidden, _ = experts["down_proj"].shape
    popularity = skew * torch.randn(count, device="cuda")
    scores, index = (torch.randn(tokens, count, device="cuda") + popularity).softmax(-1).topk(top_k)
    x = torch.randn(tokens, hidden, device="cuda", dtype=torch.bfloat16)
    return {"x": x, **experts, "top_k_index": index, "top_k_weights": scores.bfloat16()}


def _workload(model: str, tokens: int, top_k: int, experts: dict[str, Tensor]) -> Workload:
    tensors, each_expert = inputs(tokens, top_k, experts), 3 * experts["down_proj"][0].numel()
    functions: dict[str, str | Callable[..., Tensor]] = {
        "ours": moe,
        "torch._grouped_mm": pytorch.moe_grouped,
        "liger": "fkverify.targets.liger:moe",
    }
    problem = of_op("moe", tensors, {}, None, functions)
    first = [each if name in experts else each[:_CHECKED_TOKENS] for name, each in tensors.items()]
    problem["exact"] = lambda: reference.moe(*first)
    return Workload(
        label=f"{model}, {tokens} tokens",
        dtype="bf16",
        bytes=2 * each_expert * tensors["top_k_index"].unique().numel(),
        flops=2 * each_expert * tokens * top_k,
        series=f"tokens of {model}",
        size=tokens,
        **problem,
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    for model, (count, top_k, hidden, inner) in MODELS.items():
        experts = weights(count, hidden, inner)
        for tokens in (32, 512, 4096, *((40960,) if sweep and count < 256 else ())):
            yield _workload(model, tokens, top_k, experts)
        del experts
