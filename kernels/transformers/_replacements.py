"""What takes the place of the library's MLP, norm, router and experts, with the same signatures."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels._modules import is_observed
from fkverify.kernels.mlp import fusable_weights, gated_mlp
from fkverify.kernels.moe import moe
from fkverify.kernels.norm import rms_norm
from fkverify.kernels.router import route, router_logits
from fkverify.kernels.swiglu import swiglu
from transformers.integrations.moe import _default_apply_gate


def why_not_dtype(module: torch.nn.Module) -> str | None:
    if any(parameter.dtype == torch.float64 for parameter in module.parameters()):
        return "it is in float64, and our kernels compute in fp32"
    return None


def why_not_silu(module: Any) -> str | None:
    activation = type(getattr(module, "act_fn", None)).__name__
    return None if activation in ("SiLU", "SiLUActivation") else f"its activation is {activation}, not SiLU"


def why_not_experts(module: Any) -> str | None:
    """Why our kernels cannot take these experts, by the flags that the library gives every module of experts."""
    if not module.has_gate:
        return "its experts have no gate"
    if module.has_bias:
        return "its experts have biases"
    if getattr(module, "has_post_expert_norm", False):
        return "its experts end in a norm"
    if not module.is_concatenated or type(module)._apply_gate is not _default_apply_gate:
        return "its experts have a gate of their own"
    if module.gate_up_proj.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        return f"its weights are {module.gate_up_proj.dtype}"
    return why_not_silu(module)


def mlp(module: Any, x: Tensor) -> Tensor:
    """Projections with adapters, quantisation or hooks are called as modules, so that those still work."""
    if why_not_silu(module) or is_observed(module.act_fn):  # since it was patched
        return type(module).forward(module, x)
    if weights := fusable_weights(module, x):
        return gated_mlp(x, *weights)
    return module.down_proj(swiglu(module.gate_proj(x), module.up_proj(x)))


def norm(module: Any, hidden_states: Tensor) -> Tensor:
    """Sharded tensors are left to the library. So are norms under `torch.compile`, which computes them in fp32 too,
    fuses them with their neighbours, and spends less of the host's time."""
    weight = module.weight
    if _host.is_traced(weight, hidden_states):
        return type(module).forward(module, hidden_states)
    if weight.dtype != hidden_states.dtype:  # the library's result has the wider of the two
        hidden_states = hidden_states.to(torch.promote_types(weight.dtype, hidden_states.dtype))
    return rms_norm(hidden_states, weight.shape, weight, module.variance_epsilon)


def returns_probabilities(module: Any) -> bool:
    """Whether a router's first result is the softmax of its logits, as it is in early releases of transformers 5."""
    zeros = torch.zeros(2, 1, device="cpu")
    two_experts = SimpleNamespace(weight=zeros, hidden_dim=1, num_experts=2, top_k=1, norm_topk_prob=False)
    return bool(type(module).forward(two_experts, zeros)[0].any())


def router_with_probabilities(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    logits, weights, indices = router(module, hidden_states)
    return logits.softmax(-1), weights, indices


def router(module: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The logits, which the auxiliary loss reads, and the chosen experts' weights and indices."""
    terms = 3 if module.weight.dtype == torch.float32 else 2  # the fewest that hold the weight exactly
    logits = router_logits(hidden_states.reshape(-1, module.hidden_dim), module.weight.float(), terms=terms)
    return logits, *route(logits, module.top_k, renormalize=bool(getattr(module, "norm_topk_prob", True)))


def experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    if reason := why_not_experts(module):
        raise NotImplementedError(f'experts_implementation="fkverify" cannot serve {type(module).__name__}: {reason}')
    device = hidden_states.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else module.down_proj.dtype
    gate_up_proj, down_proj = module.gate_up_proj.to(dtype), module.down_proj.to(dtype)
    if module.is_transposed:
        gate_up_proj, down_proj = gate_up_proj.mT, down_proj.mT
    # With expert parallelism, an index past the last names another rank's expert. Older releases have no flag for it.
    if getattr(module, "_is_expert_parallel", True):
        count = down_proj.shape[0]
        top_k_weights, top_k_index = (
            top_k_weights.masked_fill(top_k_index >= count, 0),
            top_k_index.clamp_max(count - 1),
        )
    return moe(hidden_states.to(dtype), gate_up_proj, down_proj, top_k_index, top_k_weights).to(hidden_states.dtype)
