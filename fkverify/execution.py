"""Runs a target on a case once, forward and backward, and notes what it did to memory."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify import captures, regimes
from fkverify.arena import Arena, bits, guarded_allocations
from fkverify.cases import Case, Recipe
from fkverify.devices import Device
from fkverify.errors import CannotVerify
from fkverify.op import Op
from fkverify.targets import Target


def _rounded(values: Any, recipe: Recipe) -> Tensor:
    """With the repeats that a stride of 0 implies."""
    dtype, tensor = regimes.torch_dtype(recipe.dtype), torch.from_numpy(np.array(values))
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max
        tensor = torch.where(tensor.isfinite(), tensor.clamp(-limit, limit), tensor).float()
    first = tuple(slice(None) if stride else slice(1) for stride in recipe.strides)
    return tensor.to(dtype)[first].expand(recipe.filled_shape).contiguous()


def materialise(op: Op, case: Case) -> dict[str, Tensor]:
    """The case's tensors and, as `d_<output>`, its upstream gradients. Made on the CPU, for every device."""
    rng = np.random.RandomState(case.seed % 2**32)
    if case.file is not None:
        values = captures.values(case)
    else:
        values = {name: _rounded(array, case.tensors[name]) for name, array in op.fill(case, rng).items()}
    values |= {name: values[other] for name, other in case.aliases.items()}
    for name, recipe in case.upstream.items():
        values[f"d_{name}"] = _rounded(regimes.draw(recipe.values, rng, recipe.shape, recipe.dtype), recipe)
    return values


@dataclass
class Execution:
    results: dict[str, Any] = field(default_factory=dict)  # outputs, and gradients as `d_<input>`
    without_backward: list[str] = field(default_factory=list)  # outputs that have no grad_fn
    error: BaseException | None = None
    stage: str = "forward"
    modified: dict[str, str] = field(default_factory=dict)  # input: the stage that wrote to it
    spilled: list[str] = field(default_factory=list)  # tensors around which something was written


class _Inputs:
    def __init__(self, case: Case, values: dict[str, Tensor], device: torch.device, poison: int) -> None:
        self._values, self._device, self._poison, self.arenas = values, device, poison, dict[str, Arena]()
        # A target that ignores a shape or a stride then reads poison, and does not fault.
        self._slack = max(math.prod(recipe.filled_shape) for recipe in case.tensors.values()) * 4

    def place(self, name: str, recipe: Recipe, dtype: torch.dtype) -> Tensor:
        self.arenas[name] = Arena(recipe, dtype, self._device, self._poison, self._slack)
        self.arenas[name].write(self._values[name])
        return self.arenas[name].tensor.detach()

    def modified(self) -> list[str]:
        return [
            name
            for name, arena in self.arenas.items()
            if not torch.equal(
                bits(arena.tensor[arena.filled]), bits(self._values[name][arena.filled].to(arena.tensor.dtype))
            )
        ]


def _backward(
    op: Op, case: Case, inputs: _Inputs, tensors: dict[str, Tensor], outputs: dict[str, Any], run: Execution
) -> None:
    sent = {}
    for name, output in outputs.items():
        recipe = case.upstream[name]
        if not isinstance(output, Tensor) or list(output.shape) != recipe.shape:
            return
        if output.requires_grad:
            sent[name] = inputs.place(f"d_{name}", recipe, output.dtype)
        elif output.is_floating_point():
            run.without_backward.append(name)
    if sent:
        leaves = [tensors[name] for name in case.requires_grad]
        gradients = torch.autograd.grad(
            [outputs[name] for name in sent], leaves, list(sent.values()), allow_unused=True
        )
        run.results |= {f"d_{name}": gradient for name, gradient in zip(case.requires_grad, gradients, strict=True)}


def execute(op: Op, target: Target, case: Case, values: dict[str, Tensor], device: Device, poison: int) -> Execution:
    inputs, run = _Inputs(case, values, device.torch, poison), Execution()
    tensors: dict[str, Tensor] = {}
    for name, recipe in case.tensors.items():
        own = name not in case.aliases
        tensor = inputs.place(name, recipe, values[name].dtype) if own else tensors[case.aliases[name]].detach()
        tensors[name] = tensor.requires_grad_(name in case.requires_grad)
    options = {name: tensors.get(name, case.options.get(name, op.options[name])) for name in target.options}

    try:
        with torch.enable_grad(), guarded_allocations(device.torch, poison) as allocated:
            returned = target.function(*(tensors[name] for name in op.inputs), **options)
            device.synchronize()
            several = len(op.outputs) > 1 and isinstance(returned, tuple | list) and len(returned) == len(op.outputs)
            outputs = dict(zip(op.outputs, returned if several else [returned], strict=False))
            run.results = {
                name: out.detach().clone() if isinstance(out, Tensor) else out for name, out in outputs.items()
            }
            run.modified = dict.fromkeys(inputs.modified(), "forward")
            if case.requires_grad:
                run.stage = "backward"
                _backward(op, case, inputs, tensors, outputs, run)
                device.synchronize()
    except CannotVerify:
        raise
    except (Exception, SystemExit) as error:
        run.error = error
        return run

    run.results = {name: out.detach().clone() if isinstance(out, Tensor) else out for name, out in run.results.items()}
    run.modified = dict.fromkeys(inputs.modified(), "backward") | run.modified
    run.spilled = [f"`{name}`" for name, arena in inputs.arenas.items() if arena.spilled(gaps_too=True)]
    run.spilled += [
        f"a tensor of shape {list(a.tensor.shape)} that it allocated" for a in allocated if a.spilled(gaps_too=False)
    ]
    return run
