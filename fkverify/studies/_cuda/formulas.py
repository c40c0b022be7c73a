"""References that several of the kernels share."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

EPS = 1e-6


def rms_norm(x: Tensor, weight: Tensor, offset: float = 0.0) -> Tensor:
    return (F.rms_norm(x.float(), x.shape[-1:], eps=EPS) * (offset + weight.float())).to(x.dtype)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x.float(), x.shape[-1:], weight.float(), bias.float(), EPS).to(x.dtype)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def gated(activation: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """A gated activation of a tensor whose last dimension has the gates and then the values."""
    return lambda x: activation(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.matmul(x, weight.T)
