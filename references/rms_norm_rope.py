"""RoPE after the RMSNorm of each head. Each hands the other its result in fp32, or under `eager` as stored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import mpmath
from torch import Tensor

from fkverify.references import moe, moe_gradients, rms_norm, rope
from fkverify.references.model import FP32, Arithmetic, Exact, Piece
from fkverify.references.moe import Matrix


def evaluate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps: float,
    *,
    upstream: dict[str, Tensor],
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`q_out` and `k_out`. Given their `upstream`, also the gradients of q, of k and of their weights."""
    cos, sin = cos.double().unsqueeze(-3), sin.double().unsqueeze(-3)
    for name, x, weight in (("q", q, q_weight), ("k", k, k_weight)):
        given: dict[str, Any] = {"arithmetic": arithmetic}
        if upstream:
            d_normalised = rope.rotated_back(upstream[f"{name}_out"].double(), cos, sin, arithmetic)
            errors = d_normalised.scale + arithmetic.step * d_normalised.value.abs()
            given |= {"d_out": d_normalised.value.flatten(0, 2), "d_out_scale": errors.flatten(0, 2)}
        for output, _, exact in rms_norm.evaluate(x.flatten(0, 2), weight, eps, **given):
            if output == "d_weight":
                yield Piece(f"d_{name}_weight", (), exact)
                continue
            value, scale = exact.value.view(x.shape), exact.scale.view(x.shape)
            if output == "d_input":
                yield Piece(f"d_{name}", (), Exact(value, scale, value))
                continue
            out, scale = rope.rotated(value, cos, sin, arithmetic), scale + arithmetic.step * value.abs()
            carried = scale * cos.abs() + scale.roll(x.shape[-1] // 2, -1) * sin.abs()
            scale = (out.scale + carried).nan_to_num(float("inf"), float("inf"))
            yield Piece(f"{name}_out", (), moe.result(out._replace(scale=scale), x.dtype))


def twin(q: Matrix, cos: Matrix, sin: Matrix, q_weight: list[float], eps: float, d_out: Matrix) -> dict[str, Any]:
    """The definition in mpmath, for one head, as [tokens, size]. mpmath differentiates it numerically."""

    def out(q: Any, q_weight: Any) -> list[mpmath.mpf]:
        roots = [mpmath.sqrt(mpmath.fdot(row, row) / len(row) + eps) for row in q]
        rows = [[x / root * w for x, w in zip(row, q_weight, strict=True)] for row, root in zip(q, roots, strict=True)]
        return rope.rotated_exactly(rows, cos, sin)

    with mpmath.workprec(moe.TWIN_BITS):
        return {"q_out": out(q, q_weight), **moe_gradients.differentiated(out, d_out, q=q, q_weight=q_weight)}
