"""Which of SwiGLU's kernels runs."""

from __future__ import annotations

from typing import Any

import torch

from fkverify.kernels import _host
from fkverify.kernels.swiglu import _triton

NAMES = ("auto", "triton", "cute")

# Both kernels are bound by memory, so CuTe DSL wins only by its cheaper launch. These are the sizes, in bytes of one
# tensor, below which that was measured to show (docs/performance.md). Architectures that are not listed use Triton.
_CUTE_BELOW = {"sm_90": 1 << 27}


def choose(backend: str, like: torch.Tensor) -> Any:
    if backend == "auto":
        wins = like.is_cuda and like.nbytes < _CUTE_BELOW.get(_host.gpu_architecture(like.get_device()), 0)
        module = _host.cute_module("swiglu") if wins else _triton
        return _triton if isinstance(module, str) else module
    return _triton if backend == "triton" else _host.require_cute("swiglu", "swiglu", like)
