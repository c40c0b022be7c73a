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
    `Router` only once. `backend` says whose tensor-core kernel that is; `kernel_for` names the kernel that will run.
    """
    _host.require_tensor("router_logits", "hidden", hidden)
    _check_weight(weight, (torch.float32,))
    _host.require_same_device("router_logits", "weight", weight, "hidden", hidden)
    if hidden.dim() == 0 or hidden.shape[-1] != weight.shape[1]:
        raise ValueError(
            f"router_logits: hidden has shape {list(hidden.shape)}, and a weight of shape {list(weight.shape)} "
            f"needs its last size to be {weight.shape[1]}"
        )
    _check_options(terms, backend)
    if _host.needs_op(hidden, weight):
        return _op.forward_op(hidden, weight, terms, backend)
    return _op.forward(hidden, weight, terms, backend)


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
    """`router_logits` with an fp32 `weight[experts, hidden]` that is split once. Calling it gives the logits.

    The split follows `load_state_dict`, `.to()`, optimizers and in-place edits. Call `refresh` after an edit through
    `.data` outside training, and after any edit that a captured CUDA graph should see. The weight stays fp32 when a
    model is cast.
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
        self.terms, self.backend = terms, backend
        self._kept: _split.Kept | None = None
        with torch.inference_mode(False):  # an inference tensor does not count its edits
            bound = max(hidden_size, 1) ** -0.5
            weight = torch.empty(num_experts, hidden_size, device=device, dtype=torch.float32).uniform_(-bound, bound)
            self.weight = torch.nn.Parameter(weight)

    @classmethod
    def from_weight(cls, weight: Tensor, terms: int = 2, *, backend: str = "auto") -> Router:
        """With a copy of `weight`, widened to fp32 if need be."""
        _check_weight(weight, _host.FLOATS)
        router = cls(weight.shape[1], weight.shape[0], terms, backend=backend, device="meta")
        with torch.inference_mode(False):
            copy = weight.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
            router.weight = torch.nn.Parameter(copy)
        router.refresh()
        return router

    def _keep(self) -> None:
        if self._kept is None or not self._kept.is_of(self.weight, self.terms):
            self._kept = None if _host.is_traced(self.weight) else _split.Kept(self.weight, self.terms)

    def refresh(self) -> None:
        """Splits the weight again, into the same memory."""
        self._keep()
        if self._kept is not None:
            self._kept.refresh()

    def forward(self, hidden: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():
            self._keep()
        return router_logits(hidden, self.weight, terms=self.terms, backend=self.backend)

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

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kept": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._keep()

    def extra_repr(self) -> str:
        return f"hidden_size={self.weight.shape[1]}, num_experts={self.weight.shape[0]}, terms={self.terms}"
