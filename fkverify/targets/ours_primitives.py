"""The one-argument functions inside our kernels, each as a function of an fp32 tensor that can be swept."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _math
from fkverify.kernels.cross_entropy._formulas import capped
from fkverify.kernels.swiglu._triton import sigmoid_parts

_BLOCK = 1024  # a sweep's inputs come in whole blocks of this size, so the kernel needs no mask


@triton.jit
def unary(inputs: tl.tensor, outputs: tl.tensor, NAME: tl.constexpr, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(inputs + offsets)
    if NAME == "exp":
        # Beyond 200 either way, the result is 0 or infinite in fp32.
        near = tl.clamp(x, -200.0, 200.0, propagate_nan=tl.PropagateNan.ALL)
        n = _math.even_exponent(near)
        y = _math.times_even_power(_math.exp_over_power(near, n), n)
    elif NAME == "sigmoid":
        mantissa, exponent, _ = sigmoid_parts(x)
        y = _math.join_exponent(mantissa, exponent, 0)
    else:
        y = capped(x, (1.0, 1.0))[0]  # a soft cap of 1 is tanh
    tl.store(outputs + offsets, y)


def _run(name: str, x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    unary[(len(x) // _BLOCK,)](x, out, name, _BLOCK, enable_fp_fusion=False)
    return out


class Bounded(NamedTuple):
    function: partial[Tensor]
    reference: str  # the function that it approximates
    roundings: float  # its relative error is at most this many u, as derived beside its code in `kernels`


PRIMITIVES = {
    "ours.exp": Bounded(partial(_run, "exp"), reference="exp", roundings=3.2),
    "ours.sigmoid": Bounded(partial(_run, "sigmoid"), reference="sigmoid", roundings=6.3),
    "ours.tanh": Bounded(partial(_run, "tanh"), reference="tanh", roundings=4),
}
