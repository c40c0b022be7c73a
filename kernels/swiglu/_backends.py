"""Which of SwiGLU's kernels runs."""

from __future__ import annotations

from typing import Any

import torch

from fkverify.kernels import _host
from fkverify.kernels.swiglu import _triton
from fkverify.kernels.swiglu._matrix import are_vectors

# Where CuTe DSL was measured to be at least as fast at every size, for less of the host's time (docs/performance.md).
_CUTE_WINS = ("sm_90",)


def choose(backend: str, like: torch.Tensor, strides: tuple[int, ...]) -> Any:
    """`strides` are each tensor's two. Triton's tiles read unaligned rows better."""
    if backend == "auto":
        wins = like.is_cuda and _host.gpu_architecture(like.get_device()) in _CUTE_WINS
        module = _host.cute_module("swiglu") if wins and are_vectors(strides, 8) else _triton
        return _triton if isinstance(module, str) else module
    return _triton if backend == "triton" else _host.require_cute("swiglu", "swiglu", like)
