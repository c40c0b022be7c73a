"""The router's logits: `hidden @ weight.T`."""

from __future__ import annotations

from collections.abc import Iterator

import mpmath
from torch import Tensor

from fkverify.references import products
from fkverify.references.model import FP32, Arithmetic, Exact, Piece


def _product(name: str, a: Tensor, b: Tensor, arithmetic: Arithmetic) -> Iterator[Piece]:
    """The output `name`, which is `a @ b.T`."""
    for where in products.row_chunks(len(a), *b.shape, device=a.device):
        sums = products.sums(a[where], b)
        # The weight is fp32, so only steps that are stored in 16 bits can leave the whole sum to a tensor core.
        scale = sums.scale(arithmetic, tensor_core=arithmetic.stores_steps and arithmetic.tensor_cores)
        if arithmetic.splits_weight:
            scale += sums.split_weight_scale()
        if arithmetic.stores_steps:  # each term's 2 factors are rounded to the storage dtype, and so is the result
            scale += arithmetic.step * (2 * sums.rounded_terms() + sums.value.abs())
        yield Piece(name, where, Exact(sums.value, scale, against=sums.value))


def evaluate(
    hidden: Tensor, weight: Tensor, *, d_logits: Tensor | None = None, arithmetic: Arithmetic = FP32
) -> Iterator[Piece]:
    """`logits` and, given `d_logits`, `d_hidden` and `d_weight`."""
    yield from _product("logits", hidden, weight, arithmetic)
    if d_logits is not None:
        yield from _product("d_hidden", d_logits, weight.T, arithmetic)
        yield from _product("d_weight", d_logits.T, hidden.T, arithmetic)


def twin(
    hidden: list[list[float]], weight: list[list[float]], d_logits: list[list[float]]
) -> dict[str, list[mpmath.mpf]]:
    """Each result as a flat list. The logits are linear, so each gradient is the loss at a unit matrix."""

    def loss(x: list[list[float]], w: list[list[float]]) -> mpmath.mpf:
        return mpmath.fsum(mpmath.fdot(*rows) for rows in zip(products.twin(x, w), d_logits, strict=True))

    def units(like: list[list[float]]) -> Iterator[list[list[float]]]:
        rows, columns = range(len(like)), range(len(like[0]))
        return ([[float((r, c) == (i, j)) for c in columns] for r in rows] for i in rows for j in columns)

    with mpmath.workprec(800):  # bits: products of fp32 numbers span 554 binades, so no sum rounds
        return {
            "logits": [logit for row in products.twin(hidden, weight) for logit in row],
            "d_hidden": [loss(unit, weight) for unit in units(hidden)],
            "d_weight": [loss(hidden, unit) for unit in units(weight)],
        }
