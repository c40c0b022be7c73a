"""Calls of another form than the example's: a flag that changes what is returned, or an argument that was None.

They have other outputs or other tensors, so each is the example of a comparison of its own.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.arguments import Arguments, returned_tensors, signature_of
from fkverify.declaring.comparing import subjects
from fkverify.declaring.comparing.calls import CPU, Calls
from fkverify.declaring.comparing.examples import Examples, seeded
from fkverify.declaring.comparing.scalars import ScalarArguments, differs
from fkverify.declaring.comparing.subject import Subject
from fkverify.records import contracts, dtypes
from fkverify.records.contracts import Contract

_MOST_UNSET = 6  # that are tried
_ANY_NUMBER, _ANY_FLOAT = 3, 0.7  # the first serves as a scale, a cap, a window or a count


@dataclass(frozen=True)
class Variant:
    """The example with one argument changed."""

    name: str
    value: Any
    subject: Subject

    @property
    def is_a_guess(self) -> bool:
        """Whether the value is a tensor, whose shape the reference may broadcast where the kernel wants another."""
        return isinstance(self.value, Tensor)

    @property
    def described(self) -> str:
        return f"a tensor of shape {list(self.value.shape)}" if self.is_a_guess else repr(self.value)


class Variants:
    """Finds the variants of an example."""

    def __init__(
        self, subject: Subject, examples: Examples, calls: Calls, scalars: ScalarArguments, contract: Contract
    ) -> None:
        self._subject, self._examples, self._calls, self._scalars = subject, examples, calls, scalars
        self._is_varied = not (contract.like_example or subject.is_benchmark)
        self._keep = contract.keep

    def _arguments(self, changes: dict[str, Any]) -> Arguments:
        """With copies of the example's tensors."""
        example = self._examples.usual
        copies = {
            name: one.clone().requires_grad_(name in example.requires_grad) for name, one in example.tensors.items()
        }
        args, kwargs = example.call_with(copies)
        by_position = [changes.get(name, value) for name, value in zip(example.names, args, strict=True)]
        return tuple(by_position), kwargs | {name: one for name, one in changes.items() if name not in example.names}

    def _results(self, changes: dict[str, Any]) -> list[Tensor]:
        """The reference's, as it is written. There are none if it raises."""
        tensors = {name: tensor.clone() for name, tensor in self._calls.modules.tensors.items()}
        try:
            with torch.no_grad(), seeded(0):
                returned = self._calls.modules.call_reference(tensors, self._arguments(changes), CPU)
        except Exception:
            return []
        return list(returned_tensors(returned).values())

    def _variant(self, name: str, value: Any) -> Variant:
        return Variant(name, value, subjects.with_example(self._subject, self._arguments({name: value})))

    def _may_vary(self, name: str) -> bool:
        return self._is_varied and not contracts.covers(self._keep, name)

    def of_flags(self) -> Iterator[Variant]:
        for name, value in self._scalars.given.items():
            is_a_flag = isinstance(value, bool) and name.isidentifier() and self._may_vary(name)
            if is_a_flag and not self._scalars.keeps_the_form(name, not value) and self._results({name: not value}):
                yield self._variant(name, not value)

    def _guesses(self, name: str) -> Iterator[Any]:
        """A number, and then tensors like a result's row, a result, the first input and its row."""
        signature = signature_of(self._subject.reference)
        parameter = signature.parameters.get(name) if signature else None
        annotation = (
            "" if not parameter or parameter.annotation is inspect.Parameter.empty else str(parameter.annotation)
        )
        if "Tensor" not in annotation:
            yield _ANY_FLOAT if "float" in annotation else _ANY_NUMBER
        result, first = (next(iter(tensors.values())).shape for tensors in (self._calls.outputs, self._calls.tensors))
        random = torch.Generator().manual_seed(0)
        for shape in dict.fromkeys([result[-1:], result, first, first[-1:]]):
            yield (0.5 + torch.rand(shape, generator=random)).to(dtypes.torch_dtype(self._calls.dtype))

    def of_unset(self) -> Iterator[list[Variant]]:
        """For each argument that is None: a number and a tensor, of those that change the reference's results."""
        names = list(filter(self._may_vary, self._examples.unset))[:_MOST_UNSET]
        usual = self._results({}) if names else []
        for name in names if usual else ():
            found: dict[bool, Variant] = {}
            for value in self._guesses(name):
                results = self._results({name: value}) if isinstance(value, Tensor) not in found else []
                if any(map(differs, results, usual)) and all(bool(one.double().isfinite().all()) for one in results):
                    found[isinstance(value, Tensor)] = self._variant(name, value)
            yield list(found.values())
