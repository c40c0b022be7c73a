"""Divides each row by its length, in Triton."""

import torch
import triton
import triton.language as tl


@triton.jit
def _normalise(x: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * width + columns
    row = tl.load(x + at, columns < width, 0.0).to(tl.float32)
    tl.store(out + at, row / tl.sqrt_rn(tl.sum(row * row) + 1e-6), columns < width)


def normalise(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x := x.contiguous())
    if x.numel():
        _normalise[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return out
