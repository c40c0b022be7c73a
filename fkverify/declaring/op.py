"""An op: what it means, how it is tested, and which targets it knows by name."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fkverify.declaring import derived
from fkverify.declaring.cases import Cases
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.meaning import Meaning, Plain
from fkverify.records.cases import Case
from fkverify.records.files import sources, spelling


@dataclass(frozen=True, kw_only=True)
class Op:
    """A function to be verified: what it computes, its cases, and the targets that it knows by name."""

    meaning: Meaning
    cases: Cases
    catalogue: Catalogue = field(default_factory=Catalogue)
    home: str = ""  # the module that made it, if it is not one of ours

    def __post_init__(self) -> None:
        spelling.declared_ops.add(self.meaning.name)

    @property
    def name(self) -> str:
        return self.meaning.name

    @property
    def source(self) -> str:
        """What `ops.load` can find it by in another process, if anything."""
        return sources.global_name(self, self.home) or self.name

    @property
    def plain(self) -> Plain | None:
        """The op in plain PyTorch. For one that is declared by hand, that is its target `torch`."""
        if self.meaning.plain or "torch" not in self.catalogue.targets:
            return self.meaning.plain
        given, positional = self.catalogue.targets["torch"], self.meaning.positional
        function = sources.load(given) if isinstance(given, str) else given
        keywords = self.meaning.defaults.keys() & inspect.signature(function).parameters.keys()

        def outputs(arguments: dict[str, Any]) -> Sequence[Any]:
            returned = function(*(arguments[name] for name in positional), **{key: arguments[key] for key in keywords})
            return returned if isinstance(returned, tuple | list) else [returned]

        return outputs

    def bind(self, case: Case, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Every argument of a case's call, by name. Targets and the reference are all called from this."""
        candidates = {name: axis.values for name, axis in self.cases.axes.items()}
        options = {name: case.option(name, candidates.get(name, ())) for name in case.options}
        return {**self.meaning.defaults, **options, **{name: tensors[name] for name in case.tensors}}

    def why_not_runnable(self, target: str, emulated_arch: str | None) -> str | None:
        return self.catalogue.why_not_runnable(target, emulated_arch)

    @staticmethod
    def from_reference(
        name: str,
        reference: Callable[..., Any],
        shapes: Mapping[str, str],
        options: Mapping[str, Sequence[Any]] | None = None,
        *,
        sizes: Mapping[str, Sequence[int]] | None = None,
        values: Mapping[str, Any] | None = None,
        integers: Mapping[str, str | int] | None = None,
        dtypes: Mapping[str, object] | None = None,
        outputs: Sequence[str] | None = None,
        differentiable: Sequence[str] | None = None,
    ) -> Op:
        """An op from a `reference` in plain PyTorch, which takes the tensors of `shapes` and then `options`.

        The reference's own steps give each element's scale.

        Args:
            name: The op's name in reports.
            reference: A function that returns a tensor, or several.
            shapes: Each tensor's sizes by name, as in "rows cols", "rows 2*cols" or "rows 3".
            options: The values to try for each argument that is no tensor.
            sizes: The values to try for a size, the usual one first.
            values: For a tensor, a range (low, high), or a function of a NumPy `RandomState` and the shape.
            integers: The tensors that hold indices, each below a size or a number.
            dtypes: The tensors whose dtype is fixed.
            outputs: The results' names.
            differentiable: The tensors that get a gradient. By default all floats do.

        Returns:
            The op, for `check`.
        """
        home = sys._getframe(1).f_globals.get("__name__", "")
        return from_reference(
            name, reference, shapes, options, sizes, values, integers, dtypes, outputs, differentiable, home
        )


def from_reference(
    name: str,
    function: Callable[..., Any],
    shapes: Mapping[str, str],
    options: Mapping[str, Sequence[Any]] | None,
    sizes: Mapping[str, Sequence[int]] | None,
    values: Mapping[str, Any] | None,
    integers: Mapping[str, str | int] | None,
    dtypes: Mapping[str, object] | None,
    outputs: Sequence[str] | None,
    differentiable: Sequence[str] | None,
    home: str,
) -> Op:
    """`Op.from_reference`, for a module `home` that is not the caller's."""
    definition = derived.define(
        name,
        function,
        shapes,
        options=options or {},
        sizes=sizes or {},
        ranges=values or {},
        integers=integers or {},
        dtypes=dtypes or {},
    )
    return Op(
        meaning=derived.meaning_of(definition, outputs, differentiable),
        cases=derived.cases_of(definition, outputs),
        catalogue=Catalogue(targets={"torch": function}),
        home=home,
    )
