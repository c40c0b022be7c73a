"""Calls a target, forward and backward, for the sake of its launches. Unlike the audit, this imports no Inductor."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.hooks import backward
from fkverify.hooks.dispatch import tree_leaves, tree_map_only
from fkverify.hooks.launches import HOPPER, Specialised, intercept
from fkverify.records.cases import FAR, HUGE, Case
from fkverify.records.dtypes import torch_dtype
from fkverify.running.arena import zeroed_allocations


@dataclass
class Invocation:
    """The arguments of one call."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    compile_modes: tuple[bool, ...] = ()  # the values of torch.compile's `dynamic` to try

    @property
    def on_gpu(self) -> bool:
        return any(isinstance(each, Tensor) and each.is_cuda for each in tree_leaves((self.args, self.kwargs)))

    def __call__(self, function: Callable[..., Any]) -> None:
        """Calls the function on copies of the arguments, forward and backward, without touching any `.grad`."""
        with torch.enable_grad():
            args, kwargs = tree_map_only(Tensor, _Activation.of, (self.args, self.kwargs))
            outputs = [each for each in tree_leaves(function(*args, **kwargs)) if getattr(each, "requires_grad", False)]
            if leaves := _leaves_behind(outputs):
                # Not ones: a kernel that scales by the upstream gradient may be skipped for 1.
                torch.autograd.grad(outputs, leaves, [torch.full_like(each, 2) for each in outputs], allow_unused=True)


class _Activation(torch.autograd.Function):
    """A copy with the same strides that, as in a model, is no leaf: torch.compile lets no kernel overwrite a leaf."""

    @staticmethod
    def of(tensor: Tensor) -> Tensor:
        return _Activation.apply(tensor.detach().requires_grad_(tensor.requires_grad))

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        copy = torch.empty(0, dtype=leaf.dtype, device=leaf.device)
        return copy.set_(leaf.untyped_storage().clone(), leaf.storage_offset(), leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:  # type: ignore[override]
        return gradient


def _leaves_behind(outputs: list[Tensor]) -> list[Tensor]:
    """Arguments, and the parameters of any module that the function holds."""
    return [node.variable for node in backward.nodes_behind(outputs) if hasattr(node, "variable")]


def launched(op: Op, target: Target, case: Case, gpu: Any = HOPPER) -> list[Specialised]:
    """The kernels that a case launches. One of vast strides gets plain ones, and one of vast sizes is left out."""
    kernels: list[Specialised] = []
    if case.may_refuse or any(recipe.layout == HUGE for recipe in case.tensors.values()):
        return kernels
    tensors = {}
    for name, recipe in case.tensors.items():
        recipe = recipe.laid_out("contiguous") if recipe.layout == FAR else recipe
        storage = torch.zeros(recipe.span, dtype=torch_dtype(recipe.dtype))
        tensors[name] = storage.as_strided(recipe.shape, recipe.strides, recipe.offset).requires_grad_(
            name in case.requires_grad
        )
    with intercept(lambda launch: kernels.append(launch.specialise(gpu)), gpu), zeroed_allocations():
        Invocation(*target.bind(op, case, tensors))(target.function)
    return kernels
