"""Calls a target at a vast size, forward and backward, to see which of its offsets wrap in 32 bits."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fkverify.emulation.core import launches, mode
from fkverify.emulation.core.launches import Kernel
from fkverify.emulation.core.memory import Memory
from fkverify.emulation.core.wraps import TensorEnd, Wrap, WrapSearch
from fkverify.errors import CannotVerify, LaunchRefused, one_line
from fkverify.hooks import backward, fake_device
from fkverify.hooks.dispatch import tree_leaves
from fkverify.running import phantoms

_MOST_LAUNCHES = 100  # a host that loops over chunks would never end

# Makes a call's tensors, by name, and the function that calls the target on them.
Preparation = Callable[[], tuple[dict[str, Tensor], Callable[[], Any]]]


@dataclass
class VastCall:
    """What came of one call at a vast size."""

    shapes: dict[str, list[int]] = field(default_factory=dict)  # of its inputs
    elements: dict[str, int] = field(default_factory=dict)  # of its inputs, and of each kernel's arguments
    launches: int = 0
    branches: set[str] = field(default_factory=set)  # each kernel's name, also with each of its constant flags
    ends: list[TensorEnd] = field(default_factory=list)
    wraps: list[Wrap] = field(default_factory=list)
    declined: str = ""  # what the target raised
    is_refused: bool = False  # whether that is a launch which the GPU refuses
    unfinished: str = ""  # why it could not be run to its end, if not for that

    @property
    def largest(self) -> int:
        return max(self.elements.values(), default=0)

    def wraps_beside(self, smaller: VastCall) -> list[Wrap]:
        """The first wrap on each line. One that a smaller call has too is no matter of size, and is left out."""

        def place(wrap: Wrap) -> tuple[object, ...]:  # the smaller call may be of a copy of the file
            return tuple((Path(line.file).name, line.line) for line in wrap.lines)

        first_on_its_line = {place(wrap): wrap for wrap in smaller.wraps}
        known = len(first_on_its_line)
        for wrap in self.wraps:
            first_on_its_line.setdefault(place(wrap), wrap)
        return list(first_on_its_line.values())[known:]

    def note(self, kernel: Kernel, memory: Memory) -> None:
        for name, tensor in kernel.tensors.items():
            key = f"{kernel.name}: {name}"
            self.elements[key] = max(tensor.numel(), self.elements.get(key, 0))
        self.launches += 1
        constants = kernel.triton.constants if kernel.triton else {}
        flags = ((path, value) for path, value in constants.items() if isinstance(value, bool))
        names = (f"{kernel.name} with {kernel.triton.kernel.arg_names[path[0]]}={value}" for path, value in flags)
        self.branches |= {kernel.name, *names}
        if self.launches > _MOST_LAUNCHES:
            raise phantoms.Halted(f"it makes over {_MOST_LAUNCHES} launches")

    def attempt(self, step: Callable[[], Any]) -> Any:
        try:
            with fake_device.as_on_cuda():
                return step()
        except CannotVerify as error:
            self.unfinished = str(error)
        except Exception as error:
            self.declined, self.is_refused = one_line(error), isinstance(error, LaunchRefused)
        return None


def of(prepare: Preparation, runs_programs: bool = True, most_to_prepare: int = phantoms.MOST_OPS) -> VastCall:
    """Inside `emulate`, and in a fork: the target is left with zeros in whatever it caches."""
    found, search = VastCall(), WrapSearch()
    search.runs_programs = runs_programs
    try:
        with phantoms.when_vast() as ops, mode.using(search), launches.observed(found.note), torch.enable_grad():
            ops.allow(most_to_prepare)
            tensors, call = prepare()
            ops.allow(phantoms.MOST_OPS)
            found.shapes = {name: list(tensor.shape) for name, tensor in tensors.items()}
            found.elements = {name: tensor.numel() for name, tensor in tensors.items()}
            outputs = [leaf for leaf in tree_leaves(found.attempt(call)) if isinstance(leaf, Tensor)]
            for step in backward.written_by_hand(outputs):
                found.attempt(step)
    except (phantoms.Halted, CannotVerify) as error:
        found.unfinished = str(error)
    found.wraps, found.ends = search.wraps, search.ends
    return found
