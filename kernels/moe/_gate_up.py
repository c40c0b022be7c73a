"""The launches of `gate_up`, forward and backward: one expert, which has every token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host, _padding
from fkverify.kernels._gating import differentiate
from fkverify.kernels._math import in_vectors
from fkverify.kernels.moe import _epilogues, _gemm, _tiles, _weight_gradient

_BLOCK = 1024  # elements of one program: 16 bytes of `d_out` for each of its 128 threads


def forward(x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor | None) -> Tensor:
    """The activations. `x` is a matrix. `projections`, if given, is filled for the backward pass."""
    tokens, inner = len(x), len(w_gate)
    if w_gate.stride() != w_up.stride():
        w_gate, w_up = w_gate.contiguous(), w_up.contiguous()
    aligned = _host.is_aligned(x, w_gate, w_up) and inner == _padding.size(inner)
    if not aligned and (projections is not None or tokens > _tiles.MOST_UNALIGNED_ROWS):
        x, (w_gate, w_up), aligned = _padding.rows(x), _padding.weight(torch.stack([w_gate, w_up])), True
    tile = _tiles.plan(x, tokens, aligned).gate_up
    out = x.new_empty((tokens, len(w_gate)))
    _gemm.launch(x, (w_gate[None], w_up[None]), None, tile, _epilogues.store_activations, (out, projections))
    return _padding.undone(out, (tokens, inner))


@triton.jit(do_not_specialize=["d_out_stride", "inner"])
def d_projections_kernel(
    projections: tl.tensor,
    d_out: tl.tensor,
    d_out_stride: tl.tensor,
    d_projections: tl.tensor,
    inner: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    inner = in_vectors(inner, True)
    across = tl.cdiv(inner, BLOCK)
    token = (tl.program_id(0) // across).to(tl.int64)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    inside, gate_at = column < inner, 2 * token * inner + column
    up_at = gate_at + inner
    gate, up = tl.load(projections + gate_at, inside), tl.load(projections + up_at, inside)
    d_activation = tl.load(d_out + token * in_vectors(d_out_stride, True) + column, inside)
    _, d_gate, d_up = differentiate(gate, up, d_activation)
    tl.store(d_projections + gate_at, d_gate, inside)
    tl.store(d_projections + up_at, d_up, inside)


def backward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor, d_out: Tensor, needs_x: bool, needs_weights: bool
) -> list[Tensor]:
    """The needed gradients: d_x, and both weights' as one tensor [2, intermediate, hidden]."""
    plan, d_out = _tiles.backward_plan(x, len(x), x.shape[1], len(w_gate)), _padding.rows(d_out)
    tokens, inner = d_out.shape
    d_projections = _weight_gradient.new_sorted(x, tokens, 2 * inner)
    arguments = projections, d_out, d_out.stride(0), d_projections, inner, _BLOCK
    _host.launch(d_projections_kernel, (tokens * _host.ceil_div(inner, _BLOCK),), x, arguments)

    gradients = []
    if needs_x:  # the weights as one matrix, so that both parts of d_x meet in one fp32 sum
        both = _padding.weight(torch.stack([w_gate, w_up])).view(1, 2 * inner, -1)
        d_x = x.new_empty((tokens, both.shape[2]))
        _gemm.launch(d_projections, (both,), None, plan.d_x, _epilogues.store_rows, (d_x,), backward=True)
        gradients.append(_padding.undone(d_x, x.shape))
        del both
    if needs_weights:
        d_both = _weight_gradient.launch(
            _padding.rows(x), d_projections, None, None, plan.d_weights, hidden_first=False
        )
        gradients.append(_padding.undone(d_both.view(2, inner, -1), w_gate.shape))
    return gradients
