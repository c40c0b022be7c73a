"""Runs a target on a case once, forward and backward, and notes what it did to memory."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify
from fkverify.hooks import activity, streams
from fkverify.records.cases import Case, Recipe
from fkverify.running.arena import Arena, bits, guarded_allocations
from fkverify.running.devices import Device

# What torch says of an op with no backward pass, of `out=` and of `.numpy()`, and what kernels say of themselves.
_NO_BACKWARD = re.compile(r"no autograd formula|derivative for .* not implemented|requires?[ _](a )?grad|inference")


@dataclass
class Execution:
    results: dict[str, Any] = field(default_factory=dict)  # outputs and gradients, by name
    without_backward: list[str] = field(default_factory=list)  # outputs that have no grad_fn
    error: BaseException | None = None
    stage: str = "forward"
    raised_after_a_launch: bool = False  # of the same stage
    modified: dict[str, str] = field(default_factory=dict)  # input: the stage that wrote to it
    spilled: list[str] = field(default_factory=list)  # tensors around which something was written
    unjoined: bool = False  # whether it returned with work on a stream that its caller does not wait for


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


def _snapshot(results: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in results.items()}


class _TargetCall:
    """One call of the target, on inputs in poisoned memory."""

    def __init__(
        self, op: Op, target: Target, case: Case, values: dict[str, Tensor], device: Device, poison: int
    ) -> None:
        self._op, self._target, self._case, self._device = op, target, case, device
        self.inputs, self._tensors = _Inputs(case, values, device.torch, poison), dict[str, Tensor]()
        for name, recipe in case.tensors.items():
            if name in case.aliases:
                tensor = self._tensors[case.aliases[name]].detach()
            else:
                tensor = self.inputs.place(name, recipe, values[name].dtype)
            self._tensors[name] = tensor.requires_grad_(name in case.requires_grad)
        self.outputs: dict[str, Any] = {}
        self.gradients: dict[str, Any] = {}
        self.without_backward: list[str] = []
        self.unjoined = False

    def forward(self) -> None:
        args, options = self._target.bind(self._op, self._case, self._tensors)
        with streams.watched() as seen:
            returned, names = self._target.function(*args, **options), self._op.meaning.output_names
        self.unjoined = seen.unjoined
        self._device.synchronize()
        several = len(names) > 1 and isinstance(returned, tuple | list) and len(returned) == len(names)
        self.outputs = dict(zip(names, returned if several else [returned], strict=False))

    def backward(self) -> None:
        case, sent, gradient_of = self._case, {}, self._op.meaning.name_of_gradient
        for name, output in self.outputs.items() if case.requires_grad else ():
            recipe = case.upstream[name]
            if not isinstance(output, Tensor) or list(output.shape) != recipe.shape:
                return
            if output.requires_grad:
                sent[name] = self.inputs.place(gradient_of(name), recipe, output.dtype)
            elif output.is_floating_point():
                self.without_backward.append(name)
        if sent:
            outputs, leaves = [self.outputs[name] for name in sent], [self._tensors[n] for n in case.requires_grad]
            gradients = torch.autograd.grad(outputs, leaves, list(sent.values()), allow_unused=True)
            self.gradients = dict(zip(map(gradient_of, case.requires_grad), gradients, strict=True))
            if not any(output.numel() for output in outputs):  # an empty result need not depend on any input
                self.gradients = {name: each for name, each in self.gradients.items() if each is not None}
            self._device.synchronize()


def _refused_gradients(error: BaseException | None) -> bool:
    is_refusal = isinstance(error, RuntimeError | ValueError | AssertionError) and _NO_BACKWARD.search(str(error))
    return isinstance(error, NotImplementedError) or bool(is_refusal)


def execute(
    op: Op,
    target: Target,
    case: Case,
    values: dict[str, Tensor],
    device: Device,
    poison: int,
    between: tuple[Case, dict[str, Tensor]] | None = None,
) -> Execution:
    """`between` is another case with its values. Each of its passes follows this case's, as in a pipeline."""
    run = _execute(op, target, case, values, device, poison, between)
    if not (op.meaning.backward_optional and case.requires_grad) or target.ours:
        return run
    if _refused_gradients(run.error):
        other = between and (replace(between[0], requires_grad=[]), between[1])
        run = _execute(op, target, replace(case, requires_grad=[]), values, device, poison, other)
        run.without_backward = [] if run.error else list(op.meaning.output_names)
    elif any(result is None and name not in op.meaning.output_names for name, result in run.results.items()):
        run.results = {name: result for name, result in run.results.items() if name in op.meaning.output_names}
        run.without_backward = list(op.meaning.output_names)
    return run


def _execute(
    op: Op,
    target: Target,
    case: Case,
    values: dict[str, Tensor],
    device: Device,
    poison: int,
    between: tuple[Case, dict[str, Tensor]] | None,
) -> Execution:
    call = _TargetCall(op, target, case, values, device, poison)
    calls = [call, _TargetCall(op, target, *between, device, poison)] if between else [call]
    run, launched = Execution(without_backward=call.without_backward), activity.launches()
    try:
        with torch.enable_grad(), guarded_allocations(device.torch, poison) as allocated, launches.unswallowed():
            with launches.unswallowed():
                for each in calls:
                    each.forward()
            run.results, run.unjoined = _snapshot(call.outputs), call.unjoined
            run.modified = dict.fromkeys(call.inputs.modified(), "forward")
            run.stage, launched = "backward" if case.requires_grad else "forward", activity.launches()
            for each in calls:
                each.backward()
    except (CannotVerify, KeyboardInterrupt):
        raise
    except BaseException as error:  # `sys.exit` and `pytest.skip` too
        run.error, run.raised_after_a_launch = error, activity.launches() > launched
        return run

    run.results |= _snapshot(call.gradients)
    run.modified = dict.fromkeys(call.inputs.modified(), "backward") | run.modified
    run.spilled = [f"`{name}`" for name, arena in call.inputs.arenas.items() if arena.spilled(gaps_too=True)]
    run.spilled += [
        f"a tensor of shape {list(arena.tensor.shape)} that it allocated"
        for arena in allocated
        if arena.spilled(gaps_too=False)
    ]
    return run
