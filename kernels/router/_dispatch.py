"""Which kernel computes the logits, and with which tiles. Only sizes, dtype and architecture decide."""

from __future__ import annotations

from typing import NamedTuple

import torch

from fkverify.kernels import _host

MOST_GEMV_TOKENS = 16  # measured: docs/performance.md
K_TILE = 64  # 128 bytes of bf16: one row of the widest swizzle in shared memory
_PROCESSORS = 132  # of an H100
MOST_PARTS = 8  # of K, each with a sum of its own in memory


def _current_architecture() -> str:
    return _host.gpu_architecture(torch.cuda.current_device()) if torch.cuda.is_available() else "sm_90"


def is_supported(
    num_experts: int,
    hidden_size: int,
    dtype: torch.dtype = torch.bfloat16,
    backend: str = "triton",
    architecture: str | None = None,
) -> bool:
    """Whether a backend's tensor-core kernel takes this geometry. The architecture, such as "sm_90", is by default the
    current GPU's. Triton's takes bf16 and fp16 of any size from sm_80 on; that in CuTe DSL takes bf16 on Hopper, with
    an even number of experts and a hidden size that is a multiple of 8."""
    architecture = architecture or _current_architecture()
    if backend == "cute":
        return architecture == "sm_90" and dtype == torch.bfloat16 and hidden_size % 8 == 0 and num_experts % 2 == 0
    has_bf16 = not architecture.startswith("sm_") or int(architecture[3:]) >= 80
    return has_bf16 and dtype in (torch.bfloat16, torch.float16)


def kernel_for(
    tokens: int,
    num_experts: int,
    hidden_size: int,
    dtype: torch.dtype = torch.bfloat16,
    backend: str = "auto",
    architecture: str | None = None,
) -> str:
    """One of "gemv" (Triton, fp32), "cute" and "triton" (the split weight on tensor cores), or "linear" (torch)."""
    if tokens <= MOST_GEMV_TOKENS:
        return "gemv"
    geometry = num_experts, hidden_size, dtype
    fits_cute = backend != "triton" and is_supported(*geometry, "cute", architecture)
    if fits_cute and (backend == "cute" or not isinstance(_host.cute_module("router"), str)):
        return "cute"
    return "triton" if is_supported(*geometry, "triton", architecture) else "linear"


class RouterTiling(NamedTuple):
    tokens: int
    experts: int
    parts: int  # into which K is cut, where the tiles alone would leave the GPU idle
    paired: bool = False  # whether two neighbouring programs share each load of the weight


def tiling(kernel: str, tokens: int, experts: int, size: int, terms: int) -> RouterTiling:
    """The largest tile of which there are enough. The parts' sums are at most a third the size of the activations."""
    # A token has 2 * size bytes of activations, and 4 * experts of sums in each part. A part has two tiles or more.
    most_parts = max(1, min(MOST_PARTS, size // (6 * experts), size // (2 * K_TILE)))
    shapes = [(128, 64), (64, 32)]
    if kernel == "cute" and terms == 2 and experts > 64:  # wgmma has at most 256 columns, for all terms together
        shapes.insert(0, (128, 128))
    for rows, columns in shapes:
        tiles = _host.ceil_div(tokens, rows) * _host.ceil_div(experts, columns)
        # The widest tile needs the fewest loads, but its parts' sums cost more than that saves.
        if tiles * (1 if columns == 128 else most_parts) >= _PROCESSORS * 3 // 4:
            break
    if columns == 128 and _PROCESSORS < tiles <= _PROCESSORS * 3 // 2:  # a second wave would be mostly idle
        columns = 64
    parts = max(1, min(most_parts, _PROCESSORS // tiles))
    return RouterTiling(tokens=rows, experts=columns, parts=parts, paired=rows == 128)
