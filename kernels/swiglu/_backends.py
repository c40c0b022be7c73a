"""Which of SwiGLU's kernels runs."""

from __future__ import annotations

import importlib
from functools import cache
from typing import Any

import torch

from fkverify.kernels import _host
from fkverify.kernels.swiglu import _triton

NAMES = ("auto", "triton", "cute")

# Both kernels are bound by memory, so CuTe DSL wins only by its cheaper launch. These are the sizes, in bytes of one
# tensor, below which that was measured to show (docs/performance.md). Architectures that are not listed use Triton.
_CUTE_BELOW = {"sm_90": 1 << 27}


@cache
def _cute() -> Any:
    """The module, or the reason that it cannot be imported."""
    try:
        importlib.import_module("tvm_ffi")
        return importlib.import_module("fkverify.kernels.swiglu._cute")
    except ImportError as error:
        return str(error)


def choose(backend: str, like: torch.Tensor) -> Any:
    if backend == "auto":
        wins = like.is_cuda and like.nbytes < _CUTE_BELOW.get(_host.gpu_architecture(like.get_device()), 0)
        return _cute() if wins and not isinstance(_cute(), str) else _triton
    if backend == "triton":
        return _triton
    if isinstance(_cute(), str):
        raise ImportError(f'swiglu: backend="cute" needs CuTe DSL; in the checkout, pip install ".[cute]" ({_cute()})')
    if not like.is_cuda or torch.version.hip:
        raise ValueError('swiglu: backend="cute" needs an NVIDIA GPU, and cannot be emulated')
    return _cute()
