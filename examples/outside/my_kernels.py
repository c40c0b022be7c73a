"""Somebody's own kernel, for an op that fkverify does not ship."""

import triton
import triton.language as tl


@triton.jit
def _l2_normalize(x, row_stride, step, out, cols, eps, BLOCK: tl.constexpr):
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK).to(tl.int64)
    values = tl.load(x + row * row_stride + col * step, col < cols, other=0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(values * values) + tl.cast(eps, tl.float32))
    tl.store(out + row * cols + col, values * inverse, col < cols)


def l2_normalize(x, eps=1e-6):
    out = x.new_empty(x.shape)
    _l2_normalize[(len(x),)](x, *x.stride(), out, x.shape[1], eps, triton.next_power_of_2(x.shape[1]))
    return out
