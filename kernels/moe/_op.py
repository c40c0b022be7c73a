"""The steps of `gate_up` and `moe`, and their custom ops."""

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.moe import _gemm, _routing, _tiles


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.dim() == 2 else tensor.unsqueeze(0).flatten(0, -2)


def _new_activations(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    return x.new_empty((*x.shape[:-1], w_gate.shape[0]))


def gate_up(x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
    _host.require_gpu("gate_up", x)
    out, rows = _new_activations(x, w_gate, w_up), _as_rows(x)
    if not (out.numel() and x.numel()):
        return out.zero_()
    if w_gate.stride() != w_up.stride():
        w_gate, w_up = w_gate.contiguous(), w_up.contiguous()
    aligned = _host.is_aligned(rows, w_gate, w_up, out)
    plan = _tiles.plan(_host.architecture(x), x.element_size(), rows.shape[0], aligned)
    _gemm.launch(rows, (w_gate[None], w_up[None]), _as_rows(out), None, plan)
    return out


def _require_in_range(index: Tensor, experts: int) -> None:
    """On the host the check costs no wait, and can name the token."""
    if (bad := (index < 0) | (index >= experts)).any():
        where = bad.nonzero()[0].tolist()
        raise IndexError(
            f"moe: top_k_index{where} is {index[tuple(where)]}, which is out of range for {experts} experts"
        )


def moe(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    _host.require_gpu("moe", x)
    (experts, hidden, inner), pairs = down_proj.shape, top_k_index.numel()
    if pairs > 2**30:
        raise ValueError(f"moe: tokens times top_k must be at most 2**30, not {pairs}")
    if not (x.is_cuda and experts):
        _require_in_range(top_k_index, experts)
    if not (pairs and hidden and inner):
        return x.new_zeros(x.shape)

    rows = _as_rows(x)
    aligned = _host.is_aligned(rows, gate_up_proj, down_proj)
    plan = _tiles.plan(_host.architecture(x), x.element_size(), pairs / min(experts, pairs), aligned)
    routing = _routing.sort(top_k_index, experts, plan.rows)
    activations = x.new_empty((pairs, inner))  # sorted by expert
    _gemm.launch(rows, gate_up_proj.chunk(2, 1), activations, routing, plan)
    outputs = x.new_empty((pairs, hidden), dtype=torch.float32)  # back in the order of the tokens
    _gemm.launch(activations, (down_proj,), outputs, routing, plan)
    del activations
    out = x.new_empty(x.shape)
    _routing.combine(outputs, _as_rows(top_k_weights), out)
    return out


gate_up_op = torch.library.custom_op("fkverify::gate_up", gate_up, mutates_args=())
moe_op = torch.library.custom_op("fkverify::moe", moe, mutates_args=())
gate_up_op.register_fake(_new_activations)
moe_op.register_fake(lambda x, *_: x.new_empty(x.shape))
