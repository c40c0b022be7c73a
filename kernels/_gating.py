"""SwiGLU on the fp32 sums of a matrix product.

The plain sigmoid is enough here. Its error, 1.25 |gate| u, is below what any summation has put into the gate.
"""

import triton
import triton.language as tl

from fkverify.kernels._math import LOG2E_HIGH, reciprocal


@triton.jit
def _sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + tl.exp2(x * -LOG2E_HIGH))


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gate * _sigmoid(gate) * up


@triton.jit
def differentiate(gate: tl.tensor, up: tl.tensor, d_activation: tl.tensor) -> tl.tuple:
    """(activation, d_gate, d_up)."""
    s = _sigmoid(gate)
    silu = gate * s
    slope = tl.fma(silu, 1.0 - s, s)
    return silu * up, d_activation * (up * slope), d_activation * silu
