"""The references that several libraries' kernels share, as a user would write them."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

FP8, FP8_MAX, BLOCK = torch.float8_e4m3fn, 448.0, 128


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6, *_: Any) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, eps)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def geglu_tanh(gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate, approximate="tanh") * up


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def block_quantised(x: Tensor) -> tuple[Tensor, Tensor]:
    """An all-zero block gets a scale of 1."""
    blocks = x.float().unflatten(-1, (-1, BLOCK))
    scale = blocks.abs().amax(-1, keepdim=True) / FP8_MAX
    scale = torch.where(scale == 0, 1.0, scale)
    return (blocks / scale).flatten(-2).to(FP8), scale.squeeze(-1)


def dequantised(weight: Tensor, scale: Tensor) -> Tensor:
    """A weight in fp32, with a scale for each square block."""
    return weight.float() * scale.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)


def block_product(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    return ((a.float() * a_scale.repeat_interleave(BLOCK, -1)) @ dequantised(b, b_scale).T).bfloat16()


def block_operands() -> tuple[Tensor, Tensor, Tensor, Tensor]:
    a, a_scale = block_quantised(torch.randn(48, 4 * BLOCK))
    return a, a_scale, (100 * torch.randn(BLOCK, 4 * BLOCK)).clamp(-FP8_MAX, FP8_MAX).to(FP8), torch.rand(1, 4) / 100
