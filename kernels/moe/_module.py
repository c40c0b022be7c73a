"""A whole MoE block: router, choice and experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fkverify.kernels._modules import is_plain_linear
from fkverify.kernels.moe._calls import gate_up, moe
from fkverify.kernels.router import Router, route
from fkverify.kernels.swiglu import swiglu

# A checkpoint's names for one expert's gate, up and down weights: Qwen's, and Mixtral's.
_SEPARATE = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


class _Experts(torch.nn.Module):
    def __init__(self, count: int, hidden: int, inner: int, **where: Any) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj = (
            torch.nn.Parameter(torch.empty(count, rows, size, **where).uniform_(-1, 1).mul_(max(size, 1) ** -0.5))
            for rows, size in ((2 * inner, hidden), (hidden, inner))
        )

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for names in _SEPARATE:
            keys = [[f"{prefix}{expert}.{name}.weight" for name in names] for expert in range(len(self.down_proj))]
            if keys and all(key in state for expert in keys for key in expert):
                state[f"{prefix}gate_up_proj"] = torch.stack(
                    [torch.cat([state.pop(g), state.pop(u)]) for g, u, _ in keys]
                )
                state[f"{prefix}down_proj"] = torch.stack([state.pop(down) for _, _, down in keys])
        super()._load_from_state_dict(state, prefix, *args)


class _SharedExpert(torch.nn.Module):
    def __init__(self, hidden: int, inner: int, **where: Any) -> None:
        super().__init__()
        self.gate_proj, self.up_proj = (torch.nn.Linear(hidden, inner, False, **where) for _ in range(2))
        self.down_proj = torch.nn.Linear(inner, hidden, False, **where)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj, self.up_proj
        if is_plain_linear(gate) and is_plain_linear(up):
            return self.down_proj(gate_up(x, gate.weight, up.weight))
        return self.down_proj(swiglu(gate(x), up(x)))  # so that an adapter or a hook takes part


class MoE(torch.nn.Module):
    """`Router`, `route` and `moe`. It loads the state dict of a transformers Mixtral or Qwen MoE block, with the
    experts stacked or, as in checkpoints, one by one. To serve it, call `gate.freeze()`.

    `renormalize` is Qwen's `norm_topk_prob`. Qwen2's shared expert needs `shared_intermediate_size`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        scoring: str = "softmax",
        renormalize: bool = True,
        shared_intermediate_size: int | None = None,
        terms: int = 2,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.top_k, self.scoring, self.renormalize = top_k, scoring, renormalize
        self.gate = Router(hidden_size, num_experts, terms, device=device)
        self.experts = _Experts(num_experts, hidden_size, intermediate_size, device=device, dtype=dtype)
        self.shared_expert = None
        if shared_intermediate_size is not None:
            self.shared_expert = _SharedExpert(hidden_size, shared_intermediate_size, device=device, dtype=dtype)
            self.shared_expert_gate = torch.nn.Linear(hidden_size, 1, False, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        weights, indices = route(self.gate(x), self.top_k, self.scoring, self.renormalize)
        out = moe(x, self.experts.gate_up_proj, self.experts.down_proj, indices, weights)
        if self.shared_expert is not None:
            out = torch.addcmul(out, torch.sigmoid(self.shared_expert_gate(x)), self.shared_expert(x))
        return out

    def extra_repr(self) -> str:
        return f"top_k={self.top_k}, scoring={self.scoring!r}, renormalize={self.renormalize}"
