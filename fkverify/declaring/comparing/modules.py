"""Gives two modules the same parameters and buffers, as tensors of a case."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.arguments import Arguments, Example, returned_tensors
from fkverify.declaring.comparing import returns
from fkverify.errors import KernelFault

_ALL_ORDERS_UP_TO = 24  # past this many ways to pair tensors of like shapes, two are swapped at a time


class MissingParameter(KernelFault):
    """The reference has a parameter that the kernel's module lacks, or cannot train."""

    kind = "parameter"


def state_of(function: Callable[..., Any]) -> dict[str, Tensor]:
    if not isinstance(function, torch.nn.Module):
        return {}
    return {**dict(function.named_parameters()), **dict(function.named_buffers())}


def call(function: Callable[..., Any], shared: dict[str, Tensor], arguments: Arguments, device: Any) -> Any:
    """Calls a function, or a module with the `shared` tensors in place of its own."""
    if not (state := state_of(function)):
        return returns.opened(function(*arguments[0], **arguments[1]))
    # Copies, so that no case leaves its running statistics to the next.
    own = {name: tensor.detach().to(device, copy=True) for name, tensor in state.items() if name not in shared}
    assert isinstance(function, torch.nn.Module)
    return returns.opened(torch.func.functional_call(function, own | shared, *arguments))


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.is_floating_point() == other.is_floating_point()


def _in_order(ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> dict[str, str]:
    """Pairs each of ours with the first of theirs that is free and alike, unless both sides then have some left."""
    pairs: dict[str, str] = {}
    for name, tensor in ours.items():
        free = (other for other in theirs if other not in pairs.values() and _is_alike(tensor, theirs[other]))
        if (other := next(free, None)) is not None:
            pairs[name] = other
    return pairs if len(pairs) in (len(ours), len(theirs)) else {}


class _ParameterPairing:
    """Pairs tensors whose names differ by what they do: the kernel runs once, and the reference in each order."""

    def __init__(self, kernel: Any, reference: Any, example: Example, device: torch.device) -> None:
        self._kernel, self._reference, self._example, self._device = kernel, reference, example, device
        self._ours, self._theirs = state_of(kernel), state_of(reference)

    def _outputs(self, module: Any, shared: dict[str, Tensor]) -> Tensor:
        def copied(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: tensor.detach().to(self._device, copy=True) for name, tensor in tensors.items()}

        with torch.no_grad():
            returned = call(
                module, copied(shared), self._example.call_with(copied(self._example.tensors)), self._device
            )
        return torch.cat([tensor.double().flatten().cpu() for tensor in returned_tensors(returned).values()])

    def unread(self, names: list[str]) -> list[str]:
        """Those of the reference's tensors that are all 0 or all 1, and change its result but not the kernel's.

        A kernel may reach them through the reference itself, so each is changed in place for a moment.
        """

        def matters_to(function: Any, tensor: Tensor) -> bool:
            before, values = self._outputs(function, {}), tensor.detach().clone()
            try:
                tensor.detach().add_(0.5)
                return not torch.equal(self._outputs(function, {}), before)
            finally:
                tensor.detach().copy_(values)

        floats = {name: self._theirs[name] for name in names if self._theirs[name].is_floating_point()}
        as_new = (name for name, tensor in floats.items() if not tensor.any() or bool((tensor == 1).all()))
        return [
            name
            for name in as_new
            if matters_to(self._reference, floats[name]) and not matters_to(self._kernel, floats[name])
        ]

    def _others(self, pairs: dict[str, str], names: list[str]) -> Iterator[dict[str, str]]:
        """The pairings near this one, or all of them if they are few."""
        if math.factorial(len(names)) <= _ALL_ORDERS_UP_TO:
            orders = (
                dict(zip(names, order, strict=True)) for order in itertools.permutations(pairs[name] for name in names)
            )
        else:
            orders = ({one: pairs[other], other: pairs[one]} for one, other in itertools.combinations(names, 2))
        for order in orders:
            if all(_is_alike(self._ours[name], self._theirs[other]) for name, other in order.items()):
                yield pairs | order

    def best(self, pairs: dict[str, str]) -> dict[str, str]:
        guessed = [name for name, other in pairs.items() if name != other and self._ours[name].is_floating_point()]
        if all(other == pairs for other in self._others(pairs, guessed)):
            return pairs
        random = torch.Generator().manual_seed(0)
        values = {name: self._theirs[other].detach().cpu() for name, other in pairs.items()}
        for name in guessed:  # positive, since it may be a variance, and small enough that no layer saturates
            shape = values[name].shape
            values[name] = torch.rand(shape, generator=random).add(0.01).square() / math.prod(shape[1:]) ** 0.5
        got = self._outputs(self._kernel, {name: value.to(self._ours[name].dtype) for name, value in values.items()})

        def distance(pairs: dict[str, str]) -> float:
            shared = {other: values[name].to(self._theirs[other].dtype) for name, other in pairs.items()}
            return float((self._outputs(self._reference, shared) - got).norm().nan_to_num(math.inf))

        while (nearest := min([pairs, *self._others(pairs, guessed)], key=distance)) != pairs:
            pairs = nearest
        return pairs


class Modules:
    """The state of a kernel and a reference that are modules.

    A tensor that both have takes the reference's values. Any other stays its module's own, and is not checked.
    """

    def __init__(self, kernel: Any, reference: Any, example: Example, device: torch.device) -> None:
        self._kernel, self._reference = kernel, reference
        ours, theirs = state_of(kernel), state_of(reference)
        self._pairs = {name: name for name in ours if name in theirs and ours[name].shape == theirs[name].shape}
        left, right = ({name: state[name] for name in state if name not in self._pairs} for state in (ours, theirs))
        self._pairs |= _in_order(left, right)
        with contextlib.suppress(Exception):  # a kernel that fails here does so in its cases too
            self._pairs = _ParameterPairing(kernel, reference, example, device).best(self._pairs)
        self.tensors = {
            f"self.{name}": theirs[other].detach().to("cpu", ours[name].dtype) for name, other in self._pairs.items()
        }
        self.parameters = [f"self.{name}" for name in self._pairs if isinstance(ours[name], torch.nn.Parameter)]
        trained = [name for name, other in self._pairs.items() if theirs[other].requires_grad]
        self.requires_grad = [f"self.{name}" for name in trained if ours[name].requires_grad]
        self.counters = [name for name, one in self.tensors.items() if not (one.dim() or one.is_floating_point())]
        self.unpaired = [name for name, tensor in ours.items() if tensor.requires_grad and name not in self._pairs]
        self.frozen = [name for name in trained if f"self.{name}" in self.parameters and not ours[name].requires_grad]
        self._buffers = [name for name in trained if f"self.{name}" not in self.parameters]
        self._lacking = self._only_in_the_reference(ours, theirs) if isinstance(kernel, torch.nn.Module) else []
        self.unshared = [name for name in theirs if name not in self._pairs.values()]  # of the reference's
        self._unread: list[str] = []
        if self.unshared and not self._lacking and len(ours) == len(self._pairs):
            with contextlib.suppress(Exception):
                self._unread = _ParameterPairing(kernel, reference, example, device).unread(self.unshared)

    def _only_in_the_reference(self, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> list[str]:
        """The reference's parameters that the kernel lacks.

        The kernel is taken to hold them in another form, such as fused, if it has as much left.
        """
        unpaired = (name for name in theirs if name not in self._pairs.values())
        lacking = [name for name in unpaired if isinstance(theirs[name], torch.nn.Parameter)]
        spare = [tensor for name, tensor in ours.items() if name not in self._pairs]
        is_packed = any(not tensor.is_floating_point() and tensor.dim() > 1 for tensor in spare)
        needed = sum(theirs[name].numel() for name in lacking)
        # A larger buffer is a table or a workspace.
        held = sum(one.numel() for one in spare if isinstance(one, torch.nn.Parameter) or one.numel() <= needed)
        return [] if is_packed or held >= needed else lacking

    def may_train_otherwise(self) -> bool:
        """Whether the reference is in evaluation mode, and has a part whose code asks for the mode."""
        if not isinstance(self._reference, torch.nn.Module) or self._reference.training:
            return False
        codes = (getattr(type(part).forward, "__code__", None) for part in self._reference.modules())
        return any("training" in code.co_names for code in codes if code)

    def require_the_same_parameters(self, is_trained: bool) -> None:
        if self._lacking:
            raise MissingParameter(f"only the reference has the parameter {', '.join(self._lacking)}")
        if self._unread:
            raise MissingParameter(
                f"it never reads the reference's {', '.join(self._unread)}, which the example leaves all ones or zeros"
            )
        if self._buffers and is_trained:
            raise MissingParameter(
                f"it has {', '.join(self._buffers)} as a buffer, which never trains, where the reference has a "
                "parameter; if it is for inference, compare under torch.no_grad()"
            )

    def call_kernel(self, tensors: Mapping[str, Tensor], arguments: Arguments, device: torch.device) -> Any:
        return call(self._kernel, {name: tensors[f"self.{name}"] for name in self._pairs}, arguments, device)

    def call_reference(self, tensors: Mapping[str, Tensor], arguments: Arguments, device: torch.device) -> Any:
        shared = {other: tensors[f"self.{name}"] for name, other in self._pairs.items()}
        return call(self._reference, shared, arguments, device)
