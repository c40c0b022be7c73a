"""Runs a target on a case once, forward and backward, and notes what it did to memory."""

from __future__ import annotations

import gc
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fkverify import work
from fkverify.declaring.meaning import Role
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.emulation.core import launches
from fkverify.errors import CannotVerify
from fkverify.hooks import activity, fake_device, streams
from fkverify.hooks.dispatch import users_of_its_storage
from fkverify.hooks.following import unwatched
from fkverify.records.cases import Case, Recipe
from fkverify.running.arena import Arena, bits, guarded_allocations
from fkverify.running.devices import Device, free_garbage

# What torch says of an op with no backward pass, of `out=` and of `.numpy()`, and what kernels say of themselves.
_NO_BACKWARD = re.compile(r"no autograd formula|derivative for .* not implemented|requires?[ _](a )?grad|inference")


@dataclass
class Execution:
    """What one run of a case gave, and what it did to memory."""

    results: dict[str, Any] = field(default_factory=dict)  # outputs and gradients, by name
    without_backward: list[str] = field(default_factory=list)  # outputs that have no grad_fn
    error: BaseException | None = None
    stage: str = "forward"
    raised_after_a_launch: bool = False  # of the same stage
    modified: dict[str, str] = field(default_factory=dict)  # input or output: the stage that wrote to it
    spilled: list[str] = field(default_factory=list)  # tensors around which something was written
    aliases: dict[str, str] = field(default_factory=dict)  # output: the input or output whose memory it shares
    unjoined: bool = False  # whether it returned with work on a stream that its caller does not wait for


class _Inputs:
    """A call's tensors, each in its arena."""

    def __init__(self, case: Case, values: dict[str, Tensor], device: torch.device, poison: int) -> None:
        self._values, self._device, self._poison, self.arenas = values, device, poison, dict[str, Arena]()
        # A target that ignores a shape or a stride then reads poison, and does not fault. Emulation would stop it.
        largest = max(math.prod(recipe.filled_shape) for recipe in case.tensors.values())
        self._slack = 0 if device.type == "cpu" else 4 * largest

    def place(self, name: str, recipe: Recipe, dtype: torch.dtype) -> Tensor:
        self.arenas[name] = Arena(recipe, dtype, self._device, self._poison, self._slack)
        self.arenas[name].write(self._values[name])
        return self.arenas[name].tensor.detach()

    def overwrite(self, name: str, tensor: Tensor, values: Tensor) -> None:
        """Writes an input as an optimizer's step does, so that autograd's count of its versions goes up."""
        self.arenas[name].write(values)
        torch.autograd.graph.increment_version(tensor)

    def modified(self) -> list[str]:
        with unwatched():
            return [name for name, arena in self.arenas.items() if not arena.holds(self._values[name])]


def _snapshot(results: dict[str, Any]) -> dict[str, Any]:
    return {name: value.detach().clone() if isinstance(value, Tensor) else value for name, value in results.items()}


def shared_memory(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, str]:
    """The first input or earlier output whose memory each output shares, if it shares any."""
    places, shared = dict[str, tuple[Any, int]](), {}
    for name, tensor in {**inputs, **outputs}.items():
        if isinstance(tensor, Tensor) and tensor.numel() and tensor.layout == torch.strided:
            storage, start = tensor.untyped_storage(), int(tensor.storage_offset()) * tensor.element_size()
            is_input_storage = (other for other in inputs if other in places and places[other][0] is storage)
            # Outputs may be disjoint parts of one buffer.
            starts_alike = (other for other, place in places.items() if place[0] is storage and place[1] == start)
            if name in outputs and (other := next(is_input_storage, None) or next(starts_alike, None)):
                shared[name] = other
            places[name] = storage, start
    return shared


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
        self.aliases: dict[str, str] = {}
        self.unjoined = False

    def call_before(self, earlier: dict[str, Tensor], values: dict[str, Tensor]) -> None:
        """Calls the target with the `earlier` values in these very tensors, and then gives them their own again."""
        if self._op.cases.has_new_inputs:
            return self._call_on_freed_inputs(earlier, values)
        own = {name: tensor for name, tensor in self._tensors.items() if name not in self._case.aliases}
        for name, tensor in own.items():
            self.inputs.overwrite(name, tensor, earlier[name])
        self.forward()
        self.backward()
        for name, tensor in own.items():
            self.inputs.overwrite(name, tensor, values[name])
        return None

    def _call_on_freed_inputs(self, earlier: dict[str, Tensor], values: dict[str, Tensor]) -> None:
        """A new tensor gets a freed one's address, and a version of 0. What the target keeps is not freed."""
        arenas = {name: self.inputs.arenas[name] for name in self._tensors}
        users = {name: users_of_its_storage(arena.tensor) for name, arena in arenas.items()}
        for name, arena in arenas.items():
            arena.write(earlier[name])
        self.forward()
        self.outputs, self._tensors = {}, {name: arena.tensor.detach() for name, arena in arenas.items()}
        gc.collect(1)
        for name, arena in arenas.items():
            if users_of_its_storage(arena.tensor) > users[name]:
                self.inputs.overwrite(name, self._tensors[name], values[name])
            else:
                arena.write(values[name])

    def forward(self) -> None:
        args, options = self._target.bind(self._op, self._case, self._tensors)
        with streams.watched() as seen, fake_device.as_on_cuda():
            returned, names = self._target.function(*args, **options), self._op.meaning.output_names
        self.unjoined = seen.unjoined
        self._device.synchronize()
        several = len(names) > 1 and isinstance(returned, tuple | list) and len(returned) == len(names)
        outputs = zip(names, returned if several else [returned], strict=False)
        # A stored case may be from before its op had some output.
        self.outputs = {name: output for name, output in outputs if name in self._case.upstream}
        self.aliases = shared_memory(self._tensors, self.outputs)

    def changed_outputs(self, snapshot: dict[str, Any]) -> list[str]:
        """The outputs that are no longer as in the snapshot. One that is an input's memory is told as that input."""
        tensors = {name: one for name, one in self.outputs.items() if isinstance(one, Tensor) and one.requires_grad}
        return [
            name
            for name, tensor in tensors.items()
            if name not in self.aliases and not torch.equal(bits(tensor), bits(snapshot[name]))
        ]

    def backward(self, retain_graph: bool = False) -> None:
        self.without_backward.clear()
        case, sent, gradient_of = self._case, {}, self._op.meaning.name_of_gradient
        for name, output in self.outputs.items() if case.requires_grad else ():
            recipe = case.upstream[name]
            if not isinstance(output, Tensor) or list(output.shape) != recipe.shape:
                return
            if output.requires_grad:
                sent[name] = self.inputs.place(gradient_of(name), recipe, output.dtype)
            elif output.is_floating_point() and self._op.meaning.results[name].role is not Role.NUMBER:
                self.without_backward.append(name)
        if sent:
            outputs, leaves = [self.outputs[name] for name in sent], [self._tensors[n] for n in case.requires_grad]
            with fake_device.as_on_cuda():
                gradients = torch.autograd.grad(outputs, leaves, list(sent.values()), retain_graph, allow_unused=True)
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
    other: tuple[Case, dict[str, Tensor]] | None = None,
) -> Execution:
    """Runs the case. `other` is its `between` or its `before`, with that one's values.

    Each pass of the case between follows this case's, as in a pipeline.
    """
    with work.metered():
        work.spend(work.CALL)
        run = _execute(op, target, case, values, device, poison, other)
    free_garbage(case.elements)
    if not (op.meaning.backward_optional and case.requires_grad) or target.ours:
        return run
    if _refused_gradients(run.error):
        other = other and (replace(other[0], requires_grad=[]), other[1])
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
    other: tuple[Case, dict[str, Tensor]] | None,
) -> Execution:
    call = _TargetCall(op, target, case, values, device, poison)
    calls = [call, _TargetCall(op, target, *other, device, poison)] if other and case.between else [call]
    run, launched = Execution(without_backward=call.without_backward), activity.launches()
    try:
        with torch.enable_grad(), guarded_allocations(device.torch, poison) as allocated, launches.unswallowed():
            with launches.unswallowed():
                if other and case.before:
                    call.call_before(other[1], values)
                for each in calls:
                    each.forward()
            run.results, run.unjoined = _snapshot(call.outputs), call.unjoined
            run.modified, run.aliases = dict.fromkeys(call.inputs.modified(), "forward"), call.aliases
            run.stage, launched = "backward" if case.requires_grad else "forward", activity.launches()
            if case.backward_twice:
                call.backward(retain_graph=True)
            for each in calls:
                each.backward()
    except (CannotVerify, KeyboardInterrupt):
        raise
    except BaseException as error:  # `sys.exit` and `pytest.skip` too
        run.error, run.raised_after_a_launch = error, activity.launches() > launched
        return run

    gradients = _snapshot(call.gradients)
    with unwatched():
        if case.requires_grad:
            changed = call.changed_outputs(run.results) if case.is_one_call else []
            run.modified = dict.fromkeys([*call.inputs.modified(), *changed], "backward") | run.modified
        run.spilled = [f"`{name}`" for name, arena in call.inputs.arenas.items() if arena.spilled(gaps_too=True)]
        run.spilled += [
            f"a tensor of shape {list(arena.tensor.shape)} that it allocated"
            for arena in allocated
            if arena.spilled(gaps_too=False)
        ]
    run.results |= gradients
    return run
