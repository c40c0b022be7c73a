"""The kernels that a target launches on generated cases, without running any."""

from __future__ import annotations

from typing import Any

import torch

from fkverify import regimes
from fkverify.arena import zeroed_allocations
from fkverify.auditing.capture import Invocation
from fkverify.cases import FAR, HUGE, Case
from fkverify.hooks.launches import HOPPER, Specialised, intercept
from fkverify.op import Op
from fkverify.targets import Target


def launched(op: Op, target: Target, case: Case, gpu: Any = HOPPER) -> list[Specialised]:
    """A case of vast strides is launched with plain ones, and one of vast sizes not at all."""
    kernels: list[Specialised] = []
    if case.may_refuse or any(recipe.layout == HUGE for recipe in case.tensors.values()):
        return kernels
    tensors = {}
    for name, recipe in case.tensors.items():
        recipe = recipe.laid_out("contiguous") if recipe.layout == FAR else recipe
        storage = torch.zeros(recipe.span, dtype=regimes.torch_dtype(recipe.dtype))
        tensors[name] = storage.as_strided(recipe.shape, recipe.strides, recipe.offset).requires_grad_(
            name in case.requires_grad
        )
    options = {name: tensors.get(name, case.options.get(name, op.options[name])) for name in target.options}
    with intercept(lambda launch: kernels.append(launch.specialise(gpu)), gpu), zeroed_allocations():
        Invocation(tuple(tensors[name] for name in op.inputs), options)(target.function)
    return kernels
