"""Which of SwiGLU's kernels runs."""

from __future__ import annotations

from typing import Any

import torch

from fkverify.kernels import _host
from fkverify.kernels.swiglu import _triton
from fkverify.kernels.swiglu._matrix import are_vectors

# Where CuTe DSL was measured to take less of the host's time.
_CUTE_WINS = ("sm_90",)
# With this many elements the host's time is hidden, and on an H100 both kernels are as fast as memory allows.
_LARGE = 1 << 25


def choose(backend: str, like: torch.Tensor, strides: tuple[int, ...]) -> Any:
    """The backend's module. `strides` are each tensor's two. Triton's tiles read unaligned rows better."""
    if backend == "auto":
        wins = like.is_cuda and _host.gpu_architecture(like.get_device()) in _CUTE_WINS
        wins = wins and like.numel() < _LARGE
        module = _host.cute_module("swiglu") if wins and are_vectors(strides, 8) else _triton
        return _triton if isinstance(module, str) else module
    return _triton if backend == "triton" else _host.require_cute("swiglu", "swiglu", like)
