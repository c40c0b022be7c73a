"""The ops as people write them in PyTorch, eager and compiled."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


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


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Past its limit of recompilations Dynamo runs a function eagerly, and we would be checking the wrong code."""
    optimised = torch.compile(function, fullgraph=True, dynamic=True)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Tensor:
        with torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20):
            return optimised(*args, **kwargs)

    return call


def __getattr__(name: str) -> Callable[..., Tensor]:
    """`<op>_compiled`, made on first use: importing the compiler takes seconds."""
    if not name.endswith("_compiled") or name.removesuffix("_compiled") not in globals():
        raise AttributeError(name)
    return compiled(globals()[name.removesuffix("_compiled")])
