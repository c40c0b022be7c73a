"""Stands in for Triton's bindings of cuBLASLt and hipBLASLt, which its tutorials and tests take for a reference."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.triton.dots import unpacked_fp4
from fkverify.errors import EmulationUnsupported

_TILE_ROWS, _TILE_SCALES = 128, 4


def _scaled(values: Tensor, scales: Tensor, block: int) -> Tensor:
    """cuBLAS holds the scales in tiles. Within one, rows that are 32 apart are neighbours."""
    rows, depth = values.shape
    tiles = scales.float().view(-(-rows // _TILE_ROWS), -1, 32, _TILE_ROWS // 32, _TILE_SCALES)
    by_row = tiles.transpose(1, 3).flatten(0, 2).flatten(1)
    return values * by_row[:rows].repeat_interleave(block, 1)[:, :depth]


class Blas:
    """Matrix products in fp32. As in the real bindings, `b` is given transposed."""

    def __init__(self, workspace: Tensor) -> None: ...

    def matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        out.copy_(a.float() @ b.float().T)

    def gemm(self, a: Tensor, b: Tensor, c: Tensor, out: Tensor, alpha: float, beta: float) -> None:
        out.copy_(torch.addmm(c.float(), a.float(), b.float().T, alpha=alpha, beta=beta))

    def block_scaled_matmul_mxfp8(self, a: Tensor, b: Tensor, out: Tensor, a_scales: Tensor, b_scales: Tensor) -> None:
        a_scales, b_scales = (fields.view(torch.float8_e8m0fnu) for fields in (a_scales, b_scales))
        self.matmul(_scaled(a.float(), a_scales, 32), _scaled(b.float(), b_scales, 32), out)

    def block_scaled_matmul_nvfp4(self, a: Tensor, b: Tensor, out: Tensor, a_scales: Tensor, b_scales: Tensor) -> None:
        a, b = (torch.from_numpy(unpacked_fp4(pairs.numpy(), -1)) for pairs in (a, b))
        self.matmul(_scaled(a, a_scales, 16), _scaled(b, b_scales, 16), out)

    def __getattr__(self, name: str) -> Any:
        raise EmulationUnsupported(f"emulation lacks `{name}` of Triton's BLAS bindings")
