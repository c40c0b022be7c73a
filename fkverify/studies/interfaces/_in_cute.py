"""Divides each row by its length, in CuTe DSL. A warp takes a row."""

from functools import cache
from typing import Any

import cutlass
import torch
from cutlass import Float32, cute

_WARP = 32
_ELEMENTS = {torch.float32: Float32, torch.bfloat16: cutlass.BFloat16, torch.float16: cutlass.Float16}


@cute.kernel
def _normalise(x: cute.Tensor, out: cute.Tensor) -> None:
    row, lane, total = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], Float32(0)
    for column in range(lane, x.shape[1], _WARP):
        total += x[row, column].to(Float32) * x[row, column].to(Float32)
    length = cute.math.sqrt(cute.arch.warp_reduction_sum(total) + 1e-6)
    for column in range(lane, x.shape[1], _WARP):
        out[row, column] = (x[row, column].to(Float32) / length).to(out.element_type)


@cute.jit
def _launch(x: cute.Tensor, out: cute.Tensor) -> None:
    _normalise(x, out).launch(grid=(x.shape[0], 1, 1), block=(_WARP, 1, 1))


@cache
def _compiled(dtype: torch.dtype) -> Any:
    def matrix() -> Any:
        return cute.runtime.make_fake_tensor(
            _ELEMENTS[dtype], (cute.sym_int32(), cute.sym_int32()), (cute.sym_int64(), cute.sym_int64())
        )

    return cute.compile(_launch, matrix(), matrix(), options="--enable-tvm-ffi")


def normalise(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    if x.numel():
        _compiled(x.dtype)(x, out)
    return out
