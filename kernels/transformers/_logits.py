"""Logits that are computed only if somebody reads them.

A model's output must hold a tensor, and wrappers such as DDP and FSDP look at every tensor in it. So these logits are a
real node of the autograd graph, with a shape and a dtype, whose values come into being with the first op that reads
them.

By then an optimiser may have changed the weight. So when a backward pass ends, all logits that are still held and still
unread get a copy of it, or their values if those are smaller. A loop that keeps only the loss pays for neither.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

_aten = torch.ops.aten


class _Factors:
    """The last layer's input and weight, as they were in the forward pass."""

    def __init__(self, hidden: Tensor, weight: Tensor) -> None:
        self.hidden, self.weight = hidden.detach(), weight.detach()
        self.kept_product: Tensor | None = None
        self.versions = self._versions()
        if weight.requires_grad:  # no optimiser changes another
            _unprotected.add(self)

    def _versions(self) -> tuple[int, ...]:
        return self.hidden._version, self.weight._version

    def _are_intact(self) -> bool:
        return self._versions() == self.versions and self.weight.untyped_storage().size() >= self.weight.nbytes

    def product(self) -> Tensor:
        """A new tensor each time."""
        if self.kept_product is not None:
            return self.kept_product.clone()
        if not self._are_intact():
            raise RuntimeError(
                "these logits are computed when first read, and lm_head's weight or input has changed since the "
                "forward pass; read them earlier, as with `logits = outputs.logits.clone()`"
            )
        with torch.autocast(self.hidden.device.type, enabled=False):
            return F.linear(self.hidden, self.weight)

    def protect(self) -> None:
        """Protects the logits from any later change of the weight."""
        _unprotected.discard(self)
        if not self._are_intact():
            return
        if self.hidden.numel() <= self.weight.shape[1] ** 2:  # no more rows than features
            self.kept_product = self.product()
        else:
            self.weight = self.weight.clone()
            self.versions = self._versions()


_unprotected: weakref.WeakSet[_Factors] = weakref.WeakSet()


class _Values:
    """What a `DeferredLogits` shares with its aliases."""

    def __init__(self, factors: _Factors, dtype: torch.dtype) -> None:
        self.factors: _Factors | None = factors
        self.dtype, self.tensor = dtype, torch.empty(0)

    def read(self) -> Tensor:
        if self.factors is not None:
            with torch.inference_mode(False):  # the reader's mode is not that of the forward pass
                self.tensor, self.factors = self.factors.product().to(self.dtype), None
        return self.tensor


def _on_values(name: str) -> Callable[..., Any]:
    """A method that does not go through the dispatcher."""
    return lambda self, *args, **kwargs: getattr(self.values_of.read(), name)(*args, **kwargs)


class DeferredLogits(Tensor):
    """`hidden @ weight.T`, not yet computed. Every op on it gives an ordinary tensor, but for aliases and `float()`."""

    values_of: _Values
    for_loss: tuple[
        Tensor, Tensor, int | None
    ]  # the operands with their history, and `buffer_bytes`, until it takes them

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    data_ptr, untyped_storage, tolist, numpy = map(_on_values, ("data_ptr", "untyped_storage", "tolist", "numpy"))
    __repr__, __reduce_ex__, __deepcopy__ = map(_on_values, ("__repr__", "__reduce_ex__", "__deepcopy__"))  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, values: _Values, shape: tuple[int, ...], device: torch.device) -> Any:
        logits = Tensor._make_wrapper_subclass(cls, shape, dtype=values.dtype, device=device)
        logits.values_of = values
        return logits

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if op in (_aten.detach.default, _aten.alias.default) or (
            op is _aten.view.default and first.shape == tuple(args[1])
        ):
            return cls(first.values_of, first.shape, first.device)
        # Accelerate widens all outputs of a model under autocast.
        if op is _aten._to_copy.default and kwargs == {"dtype": torch.float32} and first.values_of.factors:
            return cls(_Values(first.values_of.factors, torch.float32), first.shape, first.device)
        args, kwargs = tree_map_only(cls, lambda logits: logits.values_of.read(), (args, kwargs))
        return op(*args, **kwargs)


class _DeferredLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, factors: _Factors) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        ctx.set_materialize_grads(False)
        return DeferredLogits(_Values(factors, hidden.dtype), (*hidden.shape[:-1], weight.shape[0]), hidden.device)

    @staticmethod
    def backward(ctx: Any, d_logits: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if d_logits is None:
            return None, None, None
        (hidden, weight), (needs_hidden, needs_weight, _) = ctx.saved_tensors, ctx.needs_input_grad
        d_weight = d_logits.flatten(0, -2).T @ hidden.flatten(0, -2) if needs_weight else None
        return d_logits @ weight if needs_hidden else None, d_weight, None


def defer(hidden: Tensor, weight: Tensor, is_lent: bool) -> Tensor:
    """A weight that `is_lent`, as by FSDP, is gone after the forward pass. Changes to an inference tensor are not
    counted, so it is copied."""
    with torch.inference_mode(False):
        factors = _Factors(*(each.clone() if each.is_inference() else each for each in (hidden, weight)))
        if is_lent:
            factors.protect()
    return _DeferredLinear.apply(hidden, weight, factors)


def protect_after_backward(loss: Tensor) -> None:
    def protect_all() -> None:
        for factors in list(_unprotected):
            factors.protect()

    if loss.requires_grad:
        loss.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(protect_all))
