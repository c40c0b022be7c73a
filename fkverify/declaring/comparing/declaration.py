"""The op and the target that a subject amounts to."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.cases import Axis, Cases, Draft
from fkverify.declaring.choice import Choice
from fkverify.declaring.comparing import values
from fkverify.declaring.comparing.beyond import Beyond
from fkverify.declaring.comparing.calls import CPU, Calls, after
from fkverify.declaring.comparing.coverage import Coverage
from fkverify.declaring.comparing.examples import DRAW, EMPTY, Examples
from fkverify.declaring.comparing.filling import Filling
from fkverify.declaring.comparing.inputs import ExampleInputs
from fkverify.declaring.comparing.subject import Subject
from fkverify.declaring.comparing.survey import ReferenceSurvey
from fkverify.declaring.comparing.variants import Variants
from fkverify.declaring.derived.reference import bounded
from fkverify.declaring.meaning import Argument, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.errors import CannotVerify
from fkverify.records import cases, dtypes
from fkverify.records.cases import GIVEN, LAYOUTS, Case, Recipe
from fkverify.records.contracts import Contract
from fkverify.records.results import Comparison

LARGE = 1 << 20  # elements of an input, from which a comparison's dozens of cases take minutes


class Declaration:
    """The op and the target of a comparison.

    `wanted` are dtypes to use in place of the example's narrowest. The kernel may be run once on `device`, to pair a
    module's parameters.
    """

    def __init__(
        self, subject: Subject, contract: Contract, seed: int, wanted: Sequence[str] = (), device: torch.device = CPU
    ) -> None:
        self.subject, self._contract, self._seed = subject, contract, seed
        self._examples = examples = Examples(subject, seed)
        self._calls = calls = Calls(subject, examples, device)
        self.dtype, self.reference = calls.dtype, calls.reference
        upstream = (f"d_{name}" for name in calls.outputs)
        contract.require_known([*calls.tensors, *calls.outputs, *upstream], [*examples.scalars, *examples.unset])
        self._survey = ReferenceSurvey(calls, examples, contract)
        self._filling = Filling(calls, self._survey, contract, subject)
        self.variants = Variants(subject, examples, calls, self._survey.scalars, contract)
        self.unset = [] if subject.is_benchmark else examples.unset  # the arguments that are None
        resizes = contract.other_sizes and not (subject.sizes or subject.is_benchmark)
        self.inputs = ExampleInputs(examples, calls, self._survey, resizes)
        structure = [(name, [*tensor.shape], tensor.dtype) for name, tensor in calls.tensors.items()]
        known_by = subject.reference_source, subject.sizes or structure, calls.requires_grad, examples.usual.constants()
        self.id = hashlib.sha256(repr(known_by).encode()).hexdigest()[:8]
        self.op = Op(meaning=self._meaning(tuple(wanted) or (self.dtype,)), cases=self._cases())
        self.target = Target(subject.target, subject.kernel_source, calls.kernel, tuple(self.op.meaning.defaults))

    def record(self) -> Comparison:
        subject = self.subject
        return Comparison(
            self.id,
            subject.reference_source,
            subject.inputs_source,
            dict(subject.sizes),
            subject.saved,
            subject.is_inference,
        )

    def _in(self, tensor: Tensor, dtype: str) -> str:
        """A tensor's dtype in a case of `dtype`."""
        name = dtypes.short_name(tensor.dtype)
        return dtype if name == self.dtype else name

    def _how_far_beyond(self, changed: dict[str, Any]) -> str | None:
        axes = self.op.cases.axes
        kinds = {axes[name].kind for name in changed}
        regimes = [value for name, value in changed.items() if axes[name].kind == "values"]
        if any(regime in values.FAR for regime in regimes):
            return cases.SCORES
        if "shape" in kinds:
            return cases.SIZES
        if "scalar" in kinds:
            return cases.SCALARS
        return cases.VALUES if any(regime not in values.REGIMES for regime in regimes) else None

    def _draft(self, choice: Choice, dtype: str, most: int) -> Draft:
        axes = self.op.cases.axes
        changed = {name: choice[name] for name, axis in axes.items() if choice[name] != axis.base}
        options, beyond = (
            self.inputs.options({**changed, EMPTY: choice.get(EMPTY, False), DRAW: choice.seed}),
            self._how_far_beyond(changed),
        )
        # Another seed must give other values, and a resized example only repeats its own.
        is_redrawn = bool(changed.keys() & self.inputs.shapes.keys()) or (choice.seed and self.subject.is_fixed)

        def recipe(name: str, tensor: Tensor) -> Recipe:
            regime = choice.get(values.axis_of(name), values.EXAMPLE)
            is_a_large_weight = name in self._calls.modules.tensors and tensor.numel() > LARGE
            if regime == values.EXAMPLE and is_redrawn and name in self._filling.domains and not is_a_large_weight:
                regime = values.NORMAL
            plain = Recipe.of(list(tensor.shape), self._in(tensor, dtype), regime)
            return plain if tensor.is_contiguous() else replace(plain, strides=list(tensor.stride()), layout=GIVEN)

        return Draft(
            tensors={name: recipe(name, tensor) for name, tensor in self.inputs.tensors(options).items()},
            outputs=dict(zip(self._calls.outputs, self.inputs.run(options).shapes, strict=True)),
            options=options,
            is_typical=set(changed.values()) <= {values.NORMAL} and not options[EMPTY],
            beyond=beyond,
        )

    def _output_shapes(self, case: Case, values: Mapping[str, Tensor]) -> dict[str, list[int]] | None:
        if not self._survey.usage.shapes_follow_values:
            return None
        outputs = self._calls.in_float64({**case.options, **{name: values[name] for name in case.tensors}})
        return {name: list(output.shape) for name, output in zip(self._calls.outputs, outputs, strict=True)}

    def _formats(self, example: Tensor, case: Case) -> tuple[str, ...]:
        """A reference may leave in fp32 what a kernel stores as it does its inputs. Indices have two usual dtypes."""
        own = self._in(example, case.dtype)
        if not example.is_floating_point():
            return (own, "int64", "int32") if own in ("int64", "int32") else (own,)
        has_fp64_input = any(recipe.dtype == "fp64" for recipe in case.tensors.values())
        if dtypes.is_quantised(own) or (own == "fp64" and has_fp64_input):
            return (own,)
        return (own, case.dtype) if own != "fp64" else (case.dtype, own)

    def _argument(self, name: str, tensor: Tensor) -> Argument:
        differentiable = name in self._calls.requires_grad
        if name in self._calls.written and not differentiable:
            return Argument(name, Role.IN_PLACE)
        if not tensor.is_floating_point():
            return Argument(name, Role.MASK if tensor.dtype == torch.bool else Role.INDEX)
        role = Role.PARAMETER if name in self._calls.modules.parameters else Role.INPUT
        return Argument(name, role, differentiable=differentiable)

    def _output(self, name: str, example: Tensor) -> Result:
        if name in self._calls.numbers:  # it may be the same for all values, as a count of rows is
            return Result(name, Role.NUMBER, formats=("fp64", "int64"), is_constant=True)
        is_rounded = example.is_floating_point() and example.element_size() > 1
        is_counter = name in map(after, self._calls.modules.counters)
        is_constant = dict(zip(self._calls.outputs, self._calls.constant, strict=False)).get(name, is_counter)
        formats = functools.partial(self._formats, example)
        return Result(name, Role.OUTPUT if is_rounded else Role.INDEX, formats=formats, is_constant=is_constant)

    def _meaning(self, wanted: tuple[str, ...]) -> Meaning:
        calls, defaults = self._calls, {**dict.fromkeys(self.inputs.axes), DRAW: 0, EMPTY: False}
        if clash := defaults.keys() & calls.tensors.keys():
            raise CannotVerify(f"a size cannot be called {clash.pop()!r}, since a tensor is")
        options = (Argument(name, Role.OPTION, default=default) for name, default in defaults.items())
        meaning: Meaning = Meaning(
            name=self.subject.name,
            arguments=(*(self._argument(*named) for named in calls.tensors.items()), *options),
            outputs=tuple(self._output(*named) for named in calls.outputs.items()),
            reference=lambda call: bounded(meaning, call),
            plain=calls.reference,
            dtypes=wanted,
        )
        return meaning

    def _cases(self) -> Cases:
        filling, inputs, modules, contract = self._filling, self.inputs, self._calls.modules, self._contract
        regimes = values.WITHIN_RANGE if contract.like_example else values.REGIMES
        axes = {
            values.axis_of(name): Axis("values", regimes if name in filling.domains else [values.EXAMPLE])
            for name in filling.free
        }
        untried = dict(self.subject.untried)
        if modules.unpaired and not self.subject.is_inference:
            untried[f"the gradients of {', '.join(modules.unpaired)}"] = "the reference has no such parameters"
        if modules.may_train_otherwise():
            untried["training mode"] = "the example is in evaluation mode; compare the modules after `.train()` too"
        if modules.unshared and not modules.unpaired:
            untried[f"other values of the reference's {', '.join(modules.unshared)}"] = "the kernel has no such tensors"
        if modules.frozen and not self.subject.is_inference:
            untried[f"the gradients of {', '.join(modules.frozen)}"] = "the kernel has them frozen"
        coverage = functools.cache(
            lambda profile: Coverage(
                inputs, list(filling.domains), regimes, profile, self._seed, self.op.meaning.dtypes
            )
        )
        beyond = Beyond(self._calls, self._survey, filling, inputs, contract, self.subject.is_benchmark)
        return Cases(
            axes=inputs.axes | axes,
            draft=self._draft,
            fill=lambda case, rng: filling.fill(case, inputs.tensors(case.options), rng),
            untried=untried,
            listed=lambda profile: coverage(profile).listing,
            beyond=functools.cache(lambda profile: beyond.listing(profile, coverage(profile).costly())),
            other_values=beyond.other_values,
            output_shapes=self._output_shapes,
            empty=self._examples.empty(),
            layouts=(GIVEN, *(layout for layout in LAYOUTS if layout != "expanded")),  # which would change the values
            has_new_inputs=self.subject.own_sizes is not None,
            varies_layouts=not self.subject.is_benchmark,
            upstream=values.UPSTREAM,
            example=self.id,
        )
