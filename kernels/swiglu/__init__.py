"""SwiGLU: `silu(gate * gate_multiplier) * up * down_multiplier`."""

from __future__ import annotations

import torch

from fkverify.kernels import _host
from fkverify.kernels._modules import is_observed
from fkverify.kernels.mlp import fusable_weights, gated_mlp
from fkverify.kernels.swiglu import _op

__all__ = ["SwiGLU", "SwiGLUMLP", "swiglu"]


def swiglu(
    gate: torch.Tensor,
    up: torch.Tensor,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
    *,
    inplace_backward: bool = False,
    backend: str = "auto",
) -> torch.Tensor:
    """`silu(gate * gate_multiplier) * up * down_multiplier`, computed in fp32 and rounded once.

    `gate` and `up` have one shape, dtype (fp32, bf16 or fp16) and GPU, and any strides. The result is contiguous.

    With `inplace_backward`, the backward pass writes the gradients over `gate` and `up`, and autograd raises if
    another backward step then needs either. Inputs that share elements are left alone, and so are all inputs under
    `torch.compile`, which plans memory itself.

    `backend` is "triton", "cute" (CuTe DSL), or "auto" for the one measured to be faster. All give the same bits.
    """
    _host.require_tensor("swiglu", "gate", gate)
    _host.require_tensor("swiglu", "up", up)
    _host.require_same_device("swiglu", "up", up, "gate", gate)
    _host.require_number("swiglu", "gate_multiplier", gate_multiplier)
    _host.require_number("swiglu", "down_multiplier", down_multiplier)
    if up.dtype != gate.dtype:
        raise TypeError(f"swiglu: gate has dtype {gate.dtype} but up has {up.dtype}")
    if up.shape != gate.shape:
        raise ValueError(f"swiglu: gate has shape {list(gate.shape)} but up has {list(up.shape)}")
    _host.require_backend("swiglu", backend)

    options = gate_multiplier, down_multiplier, backend
    if _host.is_traced(gate, up):
        return _op.forward_op(gate, up, *options)
    if torch.is_grad_enabled() and (gate.requires_grad or up.requires_grad):
        return _op.with_autograd(gate, up, options, inplace_backward)
    return _op.forward(gate, up, *options)


class SwiGLU(torch.nn.Module):
    """`swiglu` with fixed options. Call it with `(gate, up)`."""

    def __init__(
        self,
        gate_multiplier: float = 1.0,
        down_multiplier: float = 1.0,
        *,
        inplace_backward: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.gate_multiplier, self.down_multiplier = gate_multiplier, down_multiplier
        self.inplace_backward, self.backend = inplace_backward, backend

    def forward(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        multipliers = self.gate_multiplier, self.down_multiplier
        return swiglu(gate, up, *multipliers, inplace_backward=self.inplace_backward, backend=self.backend)

    def extra_repr(self) -> str:
        return f"gate_multiplier={self.gate_multiplier}, down_multiplier={self.down_multiplier}"


def _is_plain_swiglu(module: torch.nn.Module) -> bool:
    """Whether a fused product computes the same, and nobody has asked for the kernel in CuTe DSL."""
    if type(module) is not SwiGLU or is_observed(module):
        return False
    return module.gate_multiplier == 1 == module.down_multiplier and module.backend != "cute"


class SwiGLUMLP(torch.nn.Module):
    """`down_proj(swiglu(gate_proj(x), up_proj(x)))`. It loads the state dict of a transformers Llama or Qwen MLP.

    Wherever `fusable_weights` allows, it is one call of `gated_mlp`.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = False,
        *,
        inplace_backward: bool = False,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.up_proj = torch.nn.Linear(hidden_size, intermediate_size, bias, device, dtype)
        self.down_proj = torch.nn.Linear(intermediate_size, hidden_size, bias, device, dtype)
        self.activation = SwiGLU(inplace_backward=inplace_backward, backend=backend)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if _is_plain_swiglu(self.activation) and (weights := fusable_weights(self, x)):
            return gated_mlp(x, *weights)
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))
