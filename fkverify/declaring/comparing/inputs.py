"""A comparison's inputs for any settings of its sizes and scalars, and what the reference makes of them."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fkverify.declaring.arguments import Arguments
from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.comparing import resizing
from fkverify.declaring.comparing.calls import Calls
from fkverify.declaring.comparing.examples import Examples
from fkverify.declaring.comparing.survey import ReferenceSurvey
from fkverify.declaring.costs import CostLimit, TooCostly
from fkverify.errors import Rejected


@dataclass(frozen=True)
class Cost:
    """What a case costs, or may cost."""

    inputs: float  # elements of the largest input
    largest: float  # elements of the largest result of one step of the reference
    steps: float
    # No limit holds these: the multiplications of its products, and the elements of all its results.
    products: float = 0
    elements: float = 0

    def is_within(self, limit: Cost) -> bool:
        return self.inputs <= limit.inputs and self.largest <= limit.largest and self.steps <= limit.steps

    def at_least(self, other: Cost, times: float) -> Cost:
        return Cost(
            max(self.inputs, times * other.inputs),
            max(self.largest, times * other.largest),
            max(self.steps, times * other.steps),
        )


@dataclass(frozen=True)
class ReferenceRun:
    """What the reference makes of one example."""

    shapes: list[list[int]]  # of its outputs
    cost: Cost


_NO_LIMIT = Cost(math.inf, math.inf, math.inf)
_SCRATCH = 8  # a function that makes inputs may make tensors this many times as large on its way


class ExampleInputs:
    """The inputs of a comparison at any settings.

    Its axes are the user's `sizes`, or else those of the plain example; and the example's scalars.
    """

    def __init__(self, examples: Examples, calls: Calls, survey: ReferenceSurvey, resizes: bool) -> None:
        self._examples, self._calls, self._survey = examples, calls, survey
        self.size_axes = examples.size_axes
        self.shapes = resizing.axes_of(examples.usual.tensors) if resizes else {}
        # A scalar that has a size's name is that size.
        self.scalars = {name: value for name, value in examples.scalars.items() if name not in self.size_axes}
        self.axes = {
            **self.size_axes,
            **{name: Axis("shape", [size]) for name, size in self.shapes.items()},
            **{name: Axis("scalar", [value]) for name, value in self.scalars.items() if value == value},
        }
        elements, spent = max(tensor.numel() for tensor in calls.tensors.values()), calls.cost
        cost = Cost(elements, max(elements, spent.largest), spent.steps, spent.products, spent.elements)
        usual = ReferenceRun([list(output.shape) for output in calls.outputs.values()], cost)
        self._runs = {repr(self.options({})): usual}
        self._resized = functools.lru_cache(maxsize=2)(lambda sizes: survey.resizing.tensors(dict(sizes)))

    def _other_sizes(self, settings: AxisValues) -> dict[int, int]:
        sizes = {size: settings[name] for name, size in self.shapes.items() if settings.get(name) not in (None, size)}
        if sizes and (fixed := sizes.keys() & self._survey.resizing.fixed):
            raise Rejected(f"the example's size {fixed.pop()} is fixed by its reference, a parameter or a pattern")
        return sizes

    def options(self, settings: AxisValues) -> dict[str, Any]:
        """What a case stores of the settings. Of shapes and scalars it has those that are not the example's."""
        sizes = self._other_sizes(settings)
        changed = {name: settings[name] for name in (*self.shapes, *self.scalars) if settings.get(name) is not None}
        return {
            **self._examples.options(settings),
            **(self._survey.resizing.scalars(sizes) if sizes else {}),
            **changed,
        }

    def tensors(self, settings: AxisValues) -> dict[str, Tensor]:
        """The example's own at these settings. The reference runs only once, to learn how to resize them."""
        if sizes := self._other_sizes(settings):
            return self._resized(tuple(sizes.items())) | self._calls.modules.tensors
        tensors = self._examples.at(settings).tensors
        if tensors.keys() != self._examples.usual.tensors.keys():
            raise Rejected(f"the inputs hold other tensors for some sizes: {', '.join(tensors)}")
        return tensors | self._calls.modules.tensors

    def arguments(self, settings: AxisValues) -> Arguments:
        """Those of a call at these settings, as a user would give them."""
        wanted = self._examples.usual.requires_grad
        copies = {name: one.clone().requires_grad_(name in wanted) for name, one in self.tensors(settings).items()}
        return self._examples.call(self.options(settings) | copies)

    def run(self, settings: AxisValues, limit: Cost = _NO_LIMIT) -> ReferenceRun:
        """Runs the reference at these settings.

        It raises `TooCostly` past the limit, and `Rejected` if the reference does not take the settings.
        """
        options = self.options({name: value for name, value in settings.items() if value != self.shapes.get(name)})
        if (key := repr(options)) not in self._runs:
            with CostLimit(_SCRATCH * limit.inputs):
                tensors = self.tensors(options)
            if (inputs := max(tensor.numel() for tensor in tensors.values())) > limit.inputs:
                raise TooCostly
            with CostLimit(max(limit.largest, inputs), limit.steps) as spent:
                outputs = self._calls.in_float64(options | tensors)
            shapes = [list(output.shape) for output in outputs]
            cost = Cost(inputs, spent.largest, spent.steps, spent.products, spent.elements)
            self._runs[key] = ReferenceRun(shapes, cost)
        return self._runs[key]

    def is_affordable(self, settings: AxisValues, limit: Cost) -> bool:
        """Settings that are rejected cost nothing: the space leaves them out, and says so."""
        try:
            return self.run(settings, limit).cost.is_within(limit)
        except TooCostly:
            return False
        except Rejected:
            return True

    def accepts(self, settings: AxisValues, limit: Cost) -> bool:
        """Whether the reference takes the settings, within the limit."""
        try:
            return self.run(settings, limit).cost.is_within(limit)
        except (TooCostly, Rejected):
            return False
