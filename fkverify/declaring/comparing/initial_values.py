"""Moves a model's weights and biases off the ones and zeros that they start as, where ignoring them would not show."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn

Start = tuple[float, int]  # a parameter's one value, and its number of elements
_SPREAD = 0.5  # so that a weight keeps its sign


def _start(parameter: Tensor | None) -> Start | None:
    if parameter is None or not parameter.is_floating_point() or not parameter.numel() or parameter.is_meta:
        return None
    first = float(parameter.detach()[(0,) * parameter.dim()])
    return (abs(first), parameter.numel()) if first in (0.0, 1.0) and bool((parameter == first).all()) else None


def starts_of(model: nn.Module) -> set[Start]:
    return set(filter(None, map(_start, model.parameters())))


def move(parameter: Tensor | None, starts: Collection[Start]) -> None:
    """The new values depend on the start alone, so two models get the same, whatever their names and order."""
    if parameter is not None and (start := _start(parameter)) and start in starts:
        value, count = start
        random = torch.Generator().manual_seed(2 * count + int(value))
        moved = value + _SPREAD * (2 * torch.rand(count, generator=random, device="cpu") - 1)
        parameter.detach().copy_(moved.view(parameter.shape))


def move_all(model: nn.Module | None, starts: Collection[Start]) -> None:
    for parameter in model.parameters() if model is not None else ():
        move(parameter, starts)


@contextlib.contextmanager
def moved_as_they_are_made(starts: Collection[Start]) -> Iterator[None]:
    """Moves each parameter off its ones or zeros as it is made, before `__init__` derives other tensors from it."""

    def on_parameter(module: nn.Module, name: str, parameter: Any) -> None:
        move(parameter, starts)

    def on_module(module: nn.Module, name: str, part: Any) -> None:
        move_all(part, starts)

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(on_parameter),
        hooks.register_module_module_registration_hook(on_module),
    ):
        yield
