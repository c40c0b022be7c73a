"""What `torch._scaled_mm` computes, in plain steps: a product of fp8 or fp4 with scales."""

from __future__ import annotations

import torch
from torch import Tensor

_E2M1 = [sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_TILE_ROWS, _TILE_BLOCKS = 128, 4  # of scales, as cuBLAS stores them


def has_blocks(a: Tensor, a_scale: Tensor) -> bool:
    """Whether it is NVFP4 or an MX format, and not scaled by tensor or by row."""
    return a.dtype == torch.float4_e2m1fn_x2 or a_scale.dtype == torch.float8_e8m0fnu


def _in_blocks(rows: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """The values of an operand whose rows run along the sum."""
    if rows.dtype == torch.float4_e2m1fn_x2:
        pairs = torch.tensor([(low, high) for high in _E2M1 for low in _E2M1], dtype=dtype, device=rows.device)
        rows = pairs.index_select(0, rows.view(torch.uint8).flatten().int()).view(len(rows), -1)
    count, depth = rows.shape
    block = 32 if scales.dtype == torch.float8_e8m0fnu else 16
    tiles = scales.to(dtype).reshape(-(-count // _TILE_ROWS), -1, _TILE_ROWS // 4, 4, _TILE_BLOCKS)
    by_row = tiles.permute(0, 3, 2, 1, 4).flatten(0, 2).flatten(1)
    return rows.to(dtype) * by_row[:count].repeat_interleave(block, 1)[:, :depth]


def operands(dtype: torch.dtype, a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor) -> tuple[Tensor, Tensor]:
    """The two matrices, times their scales."""
    if has_blocks(a, a_scale):
        return _in_blocks(a, a_scale, dtype), _in_blocks(b.T, b_scale, dtype).T
    return a.to(dtype) * a_scale, b.to(dtype) * b_scale


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    return a @ b if bias is None else a @ b + bias
