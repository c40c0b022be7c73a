"""Replaces the `forward` of one module, so that each copy of the module still computes with its own weights."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from torch import nn


class Forward(partial[Any]):
    """A function bound to a module. Unlike a bound method, it follows the module through a pickle."""

    @property
    def __signature__(self) -> inspect.Signature:
        """That of the class's `forward`, from which `Trainer` and `generate` learn what a model takes."""
        (module,) = self.args
        return inspect.signature(MethodType(type(module).forward, module))


def replace(module: nn.Module, function: Callable[..., Any]) -> None:
    """`function` takes the module first."""
    vars(module).update(forward=Forward(function, module), _replicate_for_data_parallel=partial(_replicate, module))


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes as they are, which would leave `forward` bound to the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if isinstance(module.forward, Forward):
        replace(replica, module.forward.func)
    return replica
