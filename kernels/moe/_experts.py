"""The launches of `moe`, forward and backward. Tokens are the rows of a matrix here, and no size is 0."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fkverify.kernels import _host, _padding
from fkverify.kernels.moe import _epilogues, _gemm, _routing, _tiles, _weight_gradient
from fkverify.kernels.moe._routing import Groups

# The pairs' fp32 outputs are the largest temporary by far. Past this size they are made and added a range of columns
# at a time, which costs two more launches of about a millisecond each, and no more work.
_MOST_BYTES_BY_PAIR = 1 << 31


class WantedGradients(NamedTuple):
    """Which gradients are wanted."""

    x: bool
    gate_up_proj: bool
    down_proj: bool
    top_k_weights: bool


def _project_and_add(
    by_row: Tensor, weight: Tensor, top_k_weights: Tensor | None, groups: Groups, tile: _tiles.Tile, *, backward: bool
) -> Tensor:
    """Each sorted row times its expert's weight, and then each token's sum of those, which is rounded once."""
    pairs, hidden_axis = len(by_row), 2 if backward else 1
    hidden = weight.shape[hidden_axis]
    out = by_row.new_empty((pairs // groups.top_k, hidden))
    width = max(1, _MOST_BYTES_BY_PAIR // (4 * pairs * tile.columns)) * tile.columns
    ranges = (
        [(weight, out)] if width >= hidden else zip(weight.split(width, hidden_axis), out.split(width, 1), strict=True)
    )
    for weight_range, out_range in ranges:
        by_pair = _routing.new_by_pair(pairs, out_range)
        _gemm.launch(by_row, (weight_range,), groups, tile, _epilogues.store_by_pair, (by_pair,), backward=backward)
        _routing.combine(by_pair, top_k_weights, out_range)
        del by_pair
    return out


def forward(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    routing: _routing.Routing,
    top_k_weights: Tensor,
    projections: Tensor | None,
) -> Tensor:
    """`projections`, if given, is filled for the backward pass."""
    shape, rows_per_expert = x.shape, routing.rows_per_expert
    aligned = _host.is_aligned(x, gate_up_proj, down_proj)
    if not aligned and (projections is not None or rows_per_expert > _tiles.MOST_UNALIGNED_ROWS):
        x, gate_up_proj, down_proj = _padding.rows(x), _padding.gate_up_proj(gate_up_proj), _padding.weight(down_proj)
        aligned = True
    plan = _tiles.plan(x, rows_per_expert, aligned)
    groups = _routing.group(routing, plan.gate_up.rows)
    activations = x.new_empty((len(routing.order), down_proj.shape[2]))
    both, results = gate_up_proj.unflatten(1, (2, -1)), (activations, projections)
    _gemm.launch(x, (both,), groups, plan.gate_up, _epilogues.store_activations, results, gather=True)
    out = _project_and_add(activations, down_proj, top_k_weights, groups, plan.down, backward=False)
    return _padding.undone(out, shape)


def backward(
    x: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    routing: _routing.Routing,
    top_k_weights: Tensor,
    projections: Tensor,
    d_out: Tensor,
    needs: WantedGradients,
) -> list[Tensor]:
    """The gradients that are needed, in the order of `WantedGradients`.

    They are computed in the order that holds least memory: d_x's temporary is gone before a weight's gradient exists.
    """
    plan = _tiles.backward_plan(x, routing.rows_per_expert, *down_proj.shape[1:])
    groups, d_out = _routing.group(routing, plan.d_x.rows), _padding.rows(d_out)
    pairs, inner = len(projections), projections.shape[1] // 2
    d_projections, weighted_activations = (_weight_gradient.new_sorted(x, pairs, size) for size in (2 * inner, inner))
    d_weight_parts = projections.new_empty((pairs, _host.ceil_div(inner, plan.d_activations.columns)))
    _gemm.launch(
        d_out,
        (_padding.weight(down_proj),),
        groups,
        plan.d_activations,
        _epilogues.store_gradients,
        (projections, _fresh_fp32(top_k_weights), d_projections, weighted_activations, d_weight_parts),
        gather=True,
        backward=True,
    )

    d_x = d_gate_up_proj = d_down_proj = d_top_k_weights = None
    if needs.top_k_weights:
        d_top_k_weights = d_weight_parts.sum(1).to(top_k_weights.dtype).view(top_k_weights.shape)
    if needs.x:
        d_x = _project_and_add(
            d_projections, _padding.gate_up_proj(gate_up_proj), None, groups, plan.d_x, backward=True
        )
        d_x = _padding.undone(d_x, x.shape)
    by_expert = routing.order // routing.top_k, routing.ends, plan.d_weights
    if needs.down_proj:
        d_down_proj = _weight_gradient.launch(d_out, weighted_activations, *by_expert, hidden_first=True)
        d_down_proj = _padding.undone(d_down_proj, down_proj.shape)
    del weighted_activations
    if needs.gate_up_proj:
        d_halves = _weight_gradient.launch(_padding.rows(x), d_projections, *by_expert, hidden_first=False)
        d_gate_up_proj = _padding.undone(d_halves.unflatten(1, (2, inner)), down_proj.mT.shape).flatten(1, 2)
    return [gradient for gradient in (d_x, d_gate_up_proj, d_down_proj, d_top_k_weights) if gradient is not None]


def _fresh_fp32(tensor: Tensor) -> Tensor:
    """One dtype, layout and alignment for a small tensor, so that a large kernel is compiled for no other."""
    return tensor.to(torch.float32, copy=True, memory_format=torch.contiguous_format)
