"""What is known of an example from watching its reference. Each part costs runs of it, so none is made until needed."""

from __future__ import annotations

from functools import cached_property

from fkverify.declaring.comparing import integers, usage
from fkverify.declaring.comparing.calls import Calls
from fkverify.declaring.comparing.examples import Examples
from fkverify.declaring.comparing.integers import Structure
from fkverify.declaring.comparing.resizing import Resizing
from fkverify.declaring.comparing.scalars import MOST_SCALARS, ScalarArguments
from fkverify.errors import Rejected
from fkverify.records import contracts
from fkverify.records.contracts import Contract


class ReferenceSurvey:
    """How the reference uses each argument, and so how the example may be changed."""

    def __init__(self, calls: Calls, examples: Examples, contract: Contract) -> None:
        self._calls, self._example, self._contract = calls, examples.usual, contract
        self.scalars = ScalarArguments(calls, examples.scalars)

    @cached_property
    def usage(self) -> usage.Usage:
        return usage.of(self._calls)

    @cached_property
    def structures(self) -> dict[str, Structure]:
        """The structures of the tensors that are integers or masks. A module's own stay as they are."""
        has_integers = any(not tensor.is_floating_point() for tensor in self._example.tensors.values())
        has_hints = has_integers and any(map(self.scalars.is_a_hint, list(self._example.scalars)[:MOST_SCALARS]))
        tensors = {name: one for name, one in self._example.tensors.items() if name not in self._example.as_bytes}
        found = integers.structures(tensors, self.usage, has_hints)
        return found | {name: Structure() for name in found if contracts.covers(self._contract.keep, name)}

    @cached_property
    def resizing(self) -> Resizing:
        structures, tensors = self.structures, self._example.tensors
        parameters = self._calls.modules.tensors.values()
        kept = {name: tensor for name, tensor in tensors.items() if contracts.covers(self._contract.keep, name)}
        fixed = self.usage.fixed_sizes | {
            size for tensor in (*parameters, *kept.values()) for size in tensor.shape if size > 1
        }
        fixed = fixed.union(*(self.usage.of[name].bounds | self.usage.of[name].lengths_of for name in kept))
        resizing = Resizing(tensors, structures, self.scalars, self._example.scalars, fixed)
        if resizing.inner_ones and (1 in fixed or kept or not self._grows_with_its_inner_ones(resizing)):
            resizing.inner_ones = []
            if next(iter(tensors.values())).shape[0] > 1:
                resizing.fixed.add(1)
        return resizing

    def _grows_with_its_inner_ones(self, resizing: Resizing) -> bool:
        """Whether the reference takes 2 in their place, and its first result grows as its first input does."""
        try:
            grown = resizing.tensors({1: 2})
            before, after = (self._calls.in_float64(tensors)[0].numel() for tensors in ({}, grown))
        except Rejected:
            return False
        name = next(iter(grown))
        return after * self._example.tensors[name].numel() == before * grown[name].numel()
