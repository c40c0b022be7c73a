"""The dense gated MLP: one expert of `moe` that has every token, with a routing weight of 1.

As there, the scales count one rounding to the storage dtype of each computed factor of a product. Unlike there, the
gradients' scales also count that of the gate and up projections, which a dense model cannot afford to keep in fp32.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mpmath
from torch import Tensor

from fkverify.references import moe, moe_gradients, products
from fkverify.references.model import FP32, Arithmetic, Exact, Piece
from fkverify.references.moe import Matrix
from fkverify.references.moe_gradients import times, transposed


def evaluate(
    x: Tensor,
    w_gate: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    *,
    d_out: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`out` and, given `d_out`, the four gradients."""
    for where in products.row_chunks(len(x), *w_gate.shape, device=x.device):
        value, scale = moe.mlp(x[where], w_gate, w_up, w_down, arithmetic)
        yield Piece("out", where, moe.result(Exact(value, scale, value), x.dtype))
    if d_out is None:
        return
    projections, sums = moe.Projections(x, w_gate, w_up, arithmetic, kept=True), products.sums(d_out, w_down.T)
    d_activations = Exact(sums.value, sums.scale(arithmetic, arithmetic.tensor_cores))
    if arithmetic.stores_steps:
        d_activations = moe.stored(d_activations, x.dtype)
    yield from moe_gradients.through_projections(x, w_gate, w_up, projections, d_activations)
    activations = moe.stored(projections.activations(), x.dtype)
    d_w_down = transposed(times(transposed(activations), d_out.T, x.shape[1], arithmetic))
    yield Piece("d_w_down", (), moe.result(d_w_down, x.dtype))


def twin(x: Matrix, w_gate: Matrix, w_up: Matrix, w_down: Matrix, d_out: Matrix) -> dict[str, list[mpmath.mpf]]:
    def out(x: Any, w_gate: Any, w_up: Any, w_down: Any) -> list[mpmath.mpf]:
        return moe.moe_twin(x, [w_gate + w_up], [w_down], [[0]] * len(x), [[1.0]] * len(x))["out"]

    inputs = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    return {"out": out(**inputs), **moe_gradients.differentiated(out, d_out, **inputs)}
