"""Gives two modules the same parameters and buffers, as tensors of a case."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.arguments import Arguments


def _state(function: Callable[..., Any]) -> dict[str, Tensor]:
    if not isinstance(function, torch.nn.Module):
        return {}
    return {**dict(function.named_parameters()), **dict(function.named_buffers())}


def _paired(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, str]:
    """By name, and the rest by their order if all their shapes then agree."""
    pairs = {name: name for name in ours if name in theirs and ours[name].shape == theirs[name].shape}
    left, right = ([name for name in state if name not in pairs] for state in (ours, theirs))
    if [ours[name].shape for name in left] == [theirs[name].shape for name in right]:
        pairs |= dict(zip(left, right, strict=True))
    return pairs


class Modules:
    """A tensor that both have takes the reference's values. Any other stays its module's own, and is not checked."""

    def __init__(self, kernel: Callable[..., Any], reference: Callable[..., Any], shares: bool) -> None:
        self._kernel, self._reference = kernel, reference
        ours, theirs = _state(kernel), _state(reference)
        self._pairs = _paired(ours, theirs) if shares else {}
        self.tensors = {
            f"self.{name}": theirs[other].detach().to("cpu", ours[name].dtype) for name, other in self._pairs.items()
        }
        self.parameters = [f"self.{name}" for name in self._pairs if isinstance(ours[name], torch.nn.Parameter)]
        self.requires_grad = [
            f"self.{name}"
            for name, other in self._pairs.items()
            if ours[name].requires_grad and theirs[other].requires_grad
        ]
        self.counters = [name for name, one in self.tensors.items() if not (one.dim() or one.is_floating_point())]
        self.unpaired = [name for name, tensor in ours.items() if tensor.requires_grad and name not in self._pairs]

    @staticmethod
    def _call(function: Callable[..., Any], shared: dict[str, Tensor], arguments: Arguments, device: Any) -> Any:
        if not (state := _state(function)):
            return function(*arguments[0], **arguments[1])
        # Copies, so that no case leaves its running statistics to the next.
        own = {name: tensor.detach().to(device, copy=True) for name, tensor in state.items() if name not in shared}
        assert isinstance(function, torch.nn.Module)
        return torch.func.functional_call(function, own | shared, *arguments)

    def call_kernel(self, tensors: Mapping[str, Tensor], arguments: Arguments, device: torch.device) -> Any:
        return self._call(self._kernel, {name: tensors[f"self.{name}"] for name in self._pairs}, arguments, device)

    def call_reference(self, tensors: Mapping[str, Tensor], arguments: Arguments, device: torch.device) -> Any:
        shared = {other: tensors[f"self.{name}"] for name, other in self._pairs.items()}
        return self._call(self._reference, shared, arguments, device)
