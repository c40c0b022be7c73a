"""The gated MLP's products, forward and backward. All tensors are matrices here, and no size is 0.

product                                 by       rounded to the dtype
gate, up = x @ w_gate.T, x @ w_up.T     ours     the activations, from the fp32 sums; gate and up, to be kept
out = activations @ w_down.T            cuBLAS   out
d_out @ w_down                          ours     d_gate and d_up, from the fp32 sums; the activations again
d_gate @ w_gate + d_up @ w_up           ours     d_x, from one sum
the three weights' gradients            cuBLAS   each of them; those of w_gate and w_up are one product
"""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels import _padding, _product
from fkverify.kernels._product import ProductForm, blocks
from fkverify.kernels.mlp import _triton


def new_projections(x: Tensor, rows: int, inner: int) -> Tensor:
    """Each row's gate projection, and then its up projection."""
    return x.new_empty((rows, 2 * _padding.size(inner)))


def _times(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, of which either may be a transposed view. In fp32, cuBLAS might take TF32."""
    out = a.new_empty((a.shape[0], b.shape[1]))
    if a.element_size() == 2:
        return torch.mm(a, b, out=out)  # with `out`, autocast leaves it alone
    form, blocking = ProductForm(a.stride(1) != 1, b.stride(1) == 1), _product.blocking_for(a, *out.shape)
    factors = (a.T if form.a_transposed else a,), (b if form.b_transposed else b.T,)
    _product.launch(*factors, form, blocking, _product.store, (blocks(out, blocking.rows, blocking.piece),))
    return out


def forward(x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, projections: Tensor | None) -> Tensor:
    """`projections`, if given, is filled for the backward pass."""
    shape, x = x.shape, _padding.rows(x)
    w_gate, w_up, w_down = map(_padding.weight, (w_gate, w_up, w_down))
    rows, inner = x.shape[0], w_gate.shape[0]
    blocking = _product.blocking_for(x, rows, 2 * inner)
    (weights, up_comes_first), activations = _product.pair(w_gate, w_up, blocking), x.new_empty((rows, inner))
    extras = projections, activations, up_comes_first
    _product.launch((x,), (weights,), ProductForm(paired=True), blocking, _triton.store_activations, extras=extras)
    return _padding.undone(_times(activations, w_down.T), shape)


def backward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, projections: Tensor, d_out: Tensor, needs: list[bool]
) -> list[Tensor]:
    """Those that are needed of d_x, of the stacked d_w_gate and d_w_up, and of d_w_down.

    `projections` is overwritten with its own gradient.
    """
    needs_x, needs_gate, needs_up, needs_down = needs
    shapes = x.shape, w_gate.shape, w_down.shape
    d_out, (d_gate, d_up) = _padding.rows(d_out), projections.chunk(2, 1)
    (rows, hidden), inner = d_out.shape, d_gate.shape[1]

    blocking, activations = _product.blocking_for(x, rows, inner), x.new_empty((rows, inner)) if needs_down else None
    _product.launch(
        (d_out,),
        (_padding.weight(w_down),),
        ProductForm(b_transposed=True),
        blocking,
        _triton.store_gradients,
        extras=(projections, activations),
        ahead=_triton.prefetch_projections if blocking.is_persistent else None,
    )
    d_x, d_w_stacked = None, None
    d_w_down = None if activations is None else _times(d_out.T, activations)
    del activations

    if needs_x:
        d_x, blocking = x.new_empty((rows, hidden)), _product.blocking_for(x, rows, hidden)
        weights, out = (_padding.weight(w_gate), _padding.weight(w_up)), blocks(d_x, blocking.rows, blocking.piece)
        _product.launch((d_gate, d_up), weights, ProductForm(b_transposed=True), blocking, _product.store, (out,))
    if needs_gate or needs_up:
        d_projections = projections if needs_gate and needs_up else d_gate if needs_gate else d_up
        d_w_stacked = _times(d_projections.T, _padding.rows(x)).view(-1, inner, hidden)
    gradients = zip((d_x, d_w_stacked, d_w_down), shapes, strict=True)
    return [_padding.undone(gradient, shape) for gradient, shape in gradients if gradient is not None]
