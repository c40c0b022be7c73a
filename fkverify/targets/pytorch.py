"""The ops as people write them in PyTorch, eager and compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.hooks import activity, unlisted


def swiglu(gate: Tensor, up: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    out = F.silu(gate if gate_multiplier == 1 else gate * gate_multiplier) * up
    return out if down_multiplier == 1 else out * down_multiplier


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
) -> Tensor:
    z = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(
        z, target, weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
    )
    if not lse_square_scale:
        return loss
    counted = target != ignore_index
    z_loss = lse_square_scale * torch.where(counted, z.logsumexp(-1), 0.0).square()
    if reduction == "none":
        return loss + z_loss
    return loss + (z_loss.sum() if reduction == "sum" else z_loss.sum() / counted.sum().clamp_min(1))


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
) -> Tensor:
    """The last layer and the loss, as transformers does it: the logits are stored, and then widened."""
    logits, weight = F.linear(input, linear_weight, linear_bias).float(), None if weight is None else weight.float()
    return cross_entropy(logits, target, weight, ignore_index, reduction, label_smoothing, softcap, lse_square_scale)


def rms_norm(input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    """RMSNorm as transformers does it, but that the result has the input's dtype."""
    wide = input.float()
    return (weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(input.dtype)).to(input.dtype)


def add_rms_norm(input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
    total = input + residual
    return rms_norm(total, weight, eps), total


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return (x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)

    return rotated(q), rotated(k)


def rms_norm_rope(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float = 1e-6
) -> tuple[Tensor, Tensor]:
    return rope(rms_norm(q, q_weight, eps), rms_norm(k, k_weight, eps), cos, sin)


def router_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """The logits, in TF32 if torch's global flag says so."""
    return F.linear(hidden.float(), weight)


def route(
    logits: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The top k with a stable sort, as `torch.topk` breaks ties in no fixed way."""
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    indices = (scores if bias is None else scores + bias).argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = scores.gather(-1, indices)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, indices


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return F.silu(F.linear(x, w_gate)) * F.linear(x, w_up)


def gated_mlp(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(gate_up(x, w_gate, w_up), w_down)


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """One expert at a time."""
    outputs = x.new_zeros((*top_k_index.shape, x.shape[1]))
    for expert in top_k_index.unique().tolist():
        token, k = (top_k_index == expert).nonzero(as_tuple=True)
        outputs[token, k] = F.linear(gate_up(x[token], *gate_up_proj[expert].chunk(2)), down_proj[expert])
    return (outputs * top_k_weights[..., None]).sum(1).to(x.dtype)


def moe_grouped(
    x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """An MoE with `torch._grouped_mm`, and no wait for the GPU."""
    experts, order = top_k_index.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(down_proj), device=x.device), right=True, out_int32=True)
    gate, up = unlisted.grouped_mm(x[order // top_k_index.shape[1]], gate_up_proj.mT, ends).chunk(2, -1)
    outputs = unlisted.grouped_mm(F.silu(gate) * up, down_proj.mT, ends)
    outputs = torch.empty_like(outputs).index_copy_(0, order, outputs).view(*top_k_index.shape, -1)
    return (outputs * top_k_weights[..., None]).sum(1).to(x.dtype)


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """The function under `torch.compile`, with no limit of recompilations.

    Past its limit of recompilations Dynamo runs a function eagerly, and we would be checking the wrong code.
    """
    optimised = torch.compile(function, fullgraph=True, dynamic=True)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        with activity.recompiling_freely():
            return optimised(*args, **kwargs)

    return call


def __getattr__(name: str) -> Callable[..., Tensor]:
    """`<op>_compiled`, made on first use: importing the compiler takes seconds."""
    if not name.endswith("_compiled") or name.removesuffix("_compiled") not in globals():
        raise AttributeError(name)
    return compiled(globals()[name.removesuffix("_compiled")])
