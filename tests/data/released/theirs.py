"""A user's kernels and references, which the stored runs beside this file name. Each kernel rounds once too often."""

import torch
import triton
import triton.language as tl

import fkverify


@triton.jit
def _scaled(x, weight, out, cols, factor, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    product = tl.load(x + row * cols + col, col < cols).to(tl.float32) * tl.load(weight + col, col < cols)
    tl.store(out + row * cols + col, product.to(tl.bfloat16) * tl.cast(factor, tl.float32), col < cols)


def scaled(x, weight, factor=1.5):
    out = x.new_empty(x.shape)
    if out.numel():
        block = triton.next_power_of_2(x.shape[1])
        _scaled[(len(x),)](x.contiguous(), weight.contiguous(), out, x.shape[1], factor, block)
    return out


def reference(x, weight, factor=1.5):
    return x * weight * factor


def inputs(rows, cols):
    return torch.randn(rows, cols), torch.randn(cols)


class Gain(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(-1, 2, 24))

    def forward(self, x):
        return x.sin() * self.weight


class RoundedGain(Gain):
    def forward(self, x):
        return x.sin().bfloat16().float() * self.weight


GAIN, ROUNDED_GAIN = Gain(), RoundedGain()
SCALED = fkverify.Op.from_reference(
    "scaled", reference, shapes={"x": "rows cols", "weight": "cols"}, options={"factor": [1.5, 0.3]}
)
