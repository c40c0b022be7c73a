"""The gated MLP's products, forward and backward. All tensors are matrices here, and no size is 0.

product                                 by       rounded to the dtype
gate, up = x @ w_gate.T, x @ w_up.T     ours     the activations, from the fp32 sums; gate and up, to be kept
out = activations @ w_down.T            either   out
d_out @ w_down                          ours     d_gate and d_up, from the fp32 sums; the activations again
d_gate @ w_gate + d_up @ w_up           ours     d_x, from one sum
the three weights' gradients            either   each of them; those of w_gate and w_up are one product

"Either" is cuBLAS, unless the tiles of our kernel in CuTe DSL fill the GPU.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.kernels import _padding, _product
from fkverify.kernels._product import ProductForm
from fkverify.kernels.mlp import _triton

_PAIRED, _B_TRANSPOSED = ProductForm(paired=True), ProductForm(b_transposed=True)
_USUAL, _OVER_ROWS = ProductForm(), ProductForm(a_transposed=True, b_transposed=True)


def new_projections(x: Tensor, rows: int, inner: int) -> Tensor:
    """Each row's gate projection, and then its up projection."""
    return x.new_empty((rows, 2 * _padding.size(inner)))


def _times(a: Tensor, b: Tensor, form: ProductForm, backend: str) -> Tensor:
    """In fp32, cuBLAS might take TF32."""
    out = a.new_empty(form.sizes(a, b)[:2])
    product = _product.plain((a,), (b,), form, out, backend)
    if product.beats_cublas or a.element_size() == 4:
        product((a,), (b,), out)
    else:  # with `out`, autocast leaves it alone
        torch.mm(a.T if form.a_transposed else a, b if form.b_transposed else b.T, out=out)
    return out


def _activate(x: Tensor, w_gate: Tensor, w_up: Tensor, projections: Tensor | None, backend: str) -> Tensor:
    rows, inner = x.shape[0], w_gate.shape[0]
    blocking, activations = _product.blocking_for(x, rows, 2 * inner, backend), x.new_empty((rows, inner))
    if blocking.is_cute:
        epilogue = _product.cute("mlp").StoreActivations(keeps=projections is not None)
        outs = activations, *(() if projections is None else projections.chunk(2, 1))
        _product.cute().launch((x,), (w_gate, w_up), _PAIRED, blocking, epilogue, outs)
    else:
        weights, up_comes_first = _product.pair(w_gate, w_up, blocking)
        extras = projections, activations, up_comes_first
        _product.launch((x,), (weights,), _PAIRED, blocking, _triton.store_activations, extras=extras)
    return activations


def _differentiate(
    d_out: Tensor, w_down: Tensor, projections: Tensor, activations: Tensor | None, backend: str
) -> tuple[Tensor, ...]:
    """The gradients of the gate and up projections, in their place. It also fills `activations`."""
    halves, blocking = projections.chunk(2, 1), _product.blocking_for(d_out, d_out.shape[0], w_down.shape[1], backend)
    product = (d_out,), (w_down,), _B_TRANSPOSED, blocking
    if blocking.is_cute:
        epilogue = _product.cute("mlp").StoreGradients(activates=activations is not None)
        _product.cute().launch(*product, epilogue, (*halves, *halves, *(() if activations is None else (activations,))))
    else:
        ahead = _triton.prefetch_projections if blocking.is_persistent else None
        _product.launch(*product, _triton.store_gradients, extras=(projections, activations), ahead=ahead)
    return halves


def forward(
    x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, projections: Tensor | None, backend: str
) -> Tensor:
    """`projections`, if given, is filled for the backward pass."""
    shape, x = x.shape, _padding.rows(x)
    w_gate, w_up, w_down = map(_padding.weight, (w_gate, w_up, w_down))
    activations = _activate(x, w_gate, w_up, projections, backend)
    return _padding.undone(_times(activations, w_down, _USUAL, backend), shape)


def backward(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    projections: Tensor,
    d_out: Tensor,
    needs: list[bool],
    backend: str,
) -> list[Tensor]:
    """Those that are needed of d_x, of the stacked d_w_gate and d_w_up, and of d_w_down.

    `projections` is overwritten with its own gradient.
    """
    needs_x, needs_gate, needs_up, needs_down = needs
    shapes = x.shape, w_gate.shape, w_down.shape
    d_out = _padding.rows(d_out)
    (rows, hidden), inner = d_out.shape, projections.shape[1] // 2

    activations = x.new_empty((rows, inner)) if needs_down else None
    d_gate, d_up = _differentiate(d_out, _padding.weight(w_down), projections, activations, backend)
    d_x, d_w_stacked = None, None
    d_w_down = None if activations is None else _times(d_out, activations, _OVER_ROWS, backend)
    del activations

    if needs_x:
        d_x, weights = x.new_empty((rows, hidden)), (_padding.weight(w_gate), _padding.weight(w_up))
        _product.multiply((d_gate, d_up), weights, _B_TRANSPOSED, d_x, backend)
    if needs_gate or needs_up:
        d_projections = projections if needs_gate and needs_up else d_gate if needs_gate else d_up
        d_w_stacked = _times(d_projections, _padding.rows(x), _OVER_ROWS, backend).view(-1, inner, hidden)
    gradients = zip((d_x, d_w_stacked, d_w_down), shapes, strict=True)
    return [_padding.undone(gradient, shape) for gradient, shape in gradients if gradient is not None]
