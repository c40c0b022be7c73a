"""An MoE router in fp32: its logits, and the choice of experts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fkverify.kernels import _host
from fkverify.kernels.router import _op, _route_op, _split
from fkverify.kernels.router._dispatch import is_supported, kernel_for

__all__ = ["Router", "is_supported", "kernel_for", "route", "router_logits"]

_MOST_EXPERTS = 1 << 15  # `route` holds a row in registers


def _check_options(terms: int, backend: str) -> None:
    if type(terms) is not int or terms not in (2, 3):
        raise ValueError(f"router_logits: terms must be 2 or 3, not {terms!r}")
    _host.require_backend("router_logits", backend)


def _check_weight(weight: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    _host.require_tensor("router_logits", "weight", weight, dtypes)
    if weight.dim() != 2:
        raise ValueError(f"router_logits: weight must have shape [experts, hidden], not {list(weight.shape)}")


def router_logits(hidden: Tensor, weight: Tensor, *, terms: int = 3, backend: str = "auto") -> Tensor:
    """`hidden[..., H] @ weight[E, H].T` in fp32, whatever the TF32 flag and autocast say.

    `hidden` is bf16, fp16 or fp32, and `weight` is fp32. Past a few tokens the weight is split into `terms` bf16 terms
    for the tensor cores: three hold it exactly, two hold 16 of its 24 bits. This splits it on every call, and a
    frozen `Router` only once. `backend` says whose tensor-core kernel that is, and "cute" warns if it has none for the
    geometry. `kernel_for` names the kernel that will run.
    """
    return _logits(hidden, weight, terms, backend, split=None)


def _logits(hidden: Tensor, weight: Tensor, terms: int, backend: str, split: Tensor | None) -> Tensor:
    _host.require_tensor("router_logits", "hidden", hidden)
    _check_weight(weight, (torch.float32,))
    _host.require_same_device("router_logits", "weight", weight, "hidden", hidden)
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"router_logits: hidden has shape {list(hidden.shape)}, and a weight of shape {list(weight.shape)} "
            f"needs its last size to be {weight.shape[1]}"
        )
    _check_options(terms, backend)
    forward = _op.forward_op if _host.needs_op(hidden, weight) else _op.forward
    return forward(hidden, weight, terms, backend, split)


def route(
    logits: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Each token's `top_k` experts, best first: (fp32 weights, int64 indices), both [..., top_k].

    The scores are the softmax or the sigmoid of `logits[..., experts]`. `bias[experts]` is added to them for the choice
    alone, and gets no gradient. Ties go to the lower index. With `renormalize` a token's weights sum to 1.

    A token's indices are always distinct, and finite logits give finite weights. As in `torch.topk` a NaN ranks first,
    so it shows in the weights.
    """
    _host.require_tensor("route", "logits", logits)
    if logits.dim() == 0 or not 0 < logits.shape[-1] <= _MOST_EXPERTS:
        raise ValueError(f"route: logits need 1 to {_MOST_EXPERTS} experts last, not shape {list(logits.shape)}")
    if isinstance(top_k, bool) or not isinstance(top_k, int | torch.SymInt):
        raise TypeError(f"route: top_k must be an int, not {type(top_k).__name__}")
    if not 1 <= top_k <= logits.shape[-1]:
        raise ValueError(f"route: top_k must be from 1 to the number of experts, {logits.shape[-1]}, not {top_k}")
    if scoring not in ("softmax", "sigmoid"):
        raise ValueError(f"route: scoring must be 'softmax' or 'sigmoid', not {scoring!r}")
    if not isinstance(renormalize, bool):
        raise TypeError(f"route: renormalize must be True or False, not {renormalize!r}")
    if bias is not None:
        _host.require_tensor("route", "bias", bias)
        _host.require_same_device("route", "bias", bias, "logits", logits)
        if bias.shape != logits.shape[-1:]:
            raise ValueError(f"route: bias must have shape [{logits.shape[-1]}], not {list(bias.shape)}")
        bias = bias.detach()
    forward = _route_op.forward_op if _host.needs_op(logits) else _route_op.forward
    return forward(logits, bias, top_k, scoring == "sigmoid", renormalize)


class Router(torch.nn.Module):
    """`router_logits` with an fp32 `weight[experts, hidden]`, which stays fp32 when a model is cast.

    Each call splits the weight as it is then, so no way of changing it can go unseen. For serving, `freeze` keeps the
    split from call to call.
    """

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        terms: int = 2,
        *,
        backend: str = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        _check_options(terms, backend)
        self.terms, self.backend, self.frozen = terms, backend, False
        self._frozen_split: Tensor | None = None
        with torch.inference_mode(False):  # so that it can be trained later
            bound = max(hidden_size, 1) ** -0.5
            weight = torch.empty(num_experts, hidden_size, device=device, dtype=torch.float32).uniform_(-bound, bound)
            self.weight = torch.nn.Parameter(weight)

    @classmethod
    def from_weight(cls, weight: Tensor, terms: int = 2, *, backend: str = "auto") -> Router:
        """A router with a copy of `weight`, widened to fp32 if need be."""
        _check_weight(weight, _host.FLOATS)
        router = cls(weight.shape[1], weight.shape[0], terms, backend=backend, device="meta")
        with torch.inference_mode(False):
            copy = weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            router.weight = torch.nn.Parameter(copy)
        return router

    def freeze(self) -> Router:
        """Keeps the weight's split, which saves each call a launch, and turns its gradient off.

        The router follows every change that torch counts. After one that it does not, such as a write through `.data`,
        and before a CUDA graph is replayed with a changed weight, call `refresh`.
        """
        self.frozen = True
        self.weight.requires_grad_(False)
        self.refresh()
        return self

    def unfreeze(self) -> Router:
        self.frozen, self._frozen_split = False, None
        self.weight.requires_grad_(True)
        return self

    def refresh(self) -> None:
        """Splits a frozen weight again: into the same memory if it fits, where a captured CUDA graph will find it."""
        weight = self.weight
        if self.frozen and weight.numel() and not _host.is_traced(weight) and _host.can_launch_on(weight):
            with torch.inference_mode(False):
                self._frozen_split = _split.to_keep(weight, self.terms, out=self._fitting_split())
        else:
            self._frozen_split = None

    def _fitting_split(self) -> Tensor | None:
        split, weight = self._frozen_split, self.weight
        if split is None or split.device != weight.device or split.shape != _split.shape_for(weight, self.terms):
            return None
        return split

    def forward(self, hidden: Tensor) -> Tensor:
        if self.frozen and self.weight.requires_grad:
            raise RuntimeError("Router: it is frozen, but its weight requires a gradient; call unfreeze() to train it")
        if self.frozen and not torch.compiler.is_compiling() and not _split.is_current(self._frozen_split, self.weight):
            self.refresh()
        return _logits(hidden, self.weight, self.terms, self.backend, self._fitting_split())

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Router:
        def keeping_fp32(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            return result if result.dtype == tensor.dtype else tensor.to(result.device)

        super()._apply(keeping_fp32, recurse)
        self.refresh()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        super()._load_from_state_dict(*args, **kwargs)
        if self.weight.dtype != torch.float32:  # `assign=True` takes the checkpoint's tensor
            self.weight = torch.nn.Parameter(self.weight.detach().float(), self.weight.requires_grad)
        self.refresh()

    def extra_repr(self) -> str:
        experts, hidden_size = self.weight.shape
        return f"hidden_size={hidden_size}, num_experts={experts}, terms={self.terms}{', frozen' * self.frozen}"
