"""The cases of a comparison: the example, values that hurt, frozen inputs and sizes, each by itself."""

from __future__ import annotations

import random
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.declaring.comparing import values
from fkverify.declaring.comparing.declaration import EMPTY, Declaration, values_axis
from fkverify.errors import Rejected
from fkverify.generating.space import Space, layout_axis
from fkverify.records.cases import GIVEN, LAYOUTS, Case

_UPSTREAM = ("normal", "ones", "with zeros", "small", "loss scale to 256")
# How many tensors get each regime by themselves, and how many cases are drawn: under `quick`, and under the others.
_ALONE, _DRAWN = (1, 8), (2, 16)
# The most that a size may cost, in units of the profile's limit on elements: in an input, and in a step's result.
_INPUT_COST, _STEP_COST = 4, 32
_ELEMENTS_PER_STEP = 64  # so `quick` allows a recurrence 1024 steps


@dataclass(frozen=True, kw_only=True)
class ExampleSpace(Space):
    declaration: Declaration = field(compare=False)

    @cached_property
    def axes(self) -> dict[str, Axis]:
        """Only an upstream gradient is expanded: that would change the values of any other tensor."""
        own = {layout_axis(name) for name in self.op.meaning.positional}
        layouts = Axis("layout", (GIVEN, *(layout for layout in LAYOUTS if layout != "expanded")))

        def axis(name: str, usual: Axis) -> Axis:
            if name in own:
                return layouts
            return Axis("values", _UPSTREAM) if usual.kind == "values" and name not in self.op.cases.axes else usual

        return {name: axis(name, usual) for name, usual in self._axes().items()}

    def case(self, chosen: AxisValues) -> Case:
        """The samples, on which the error is set beside the yardstick's, are the example and its like."""
        choice = Choice.of(chosen, self.axes)
        changed = {choice[name] for name, axis in self.axes.items() if choice[name] != axis.base}
        is_sample = changed <= {values.NORMAL} and not choice.get(EMPTY)
        return replace(super().case(choice), example=self.declaration.id, sample=is_sample)

    def empty(self) -> list[AxisValues]:
        if not self.declaration.subject.may_be_empty:
            return []
        sizes = self.declaration.subject.sizes
        listed = [name for name, allowed in sizes.items() if 0 in allowed]
        return [{name: 0} for name in listed or list(sizes)[:1]] or [{EMPTY: True}]

    def _together(self, regime: str) -> AxisValues:
        return {values_axis(name): regime for name in self.declaration.domains}

    def _of_values(self) -> Iterator[AxisValues]:
        yield from map(self._together, values.TOGETHER)
        for name in list(self.declaration.domains)[: _ALONE[not self.profile.deals]]:
            regimes = values.ALONE if self.profile.deals else (*values.ALONE, "large", "zero rows")
            yield from ({values_axis(name): regime} for regime in regimes)

    def _of_the_other_axes(self) -> Iterator[AxisValues]:
        """Upstream gradients, frozen inputs, and layouts if they are promised."""
        for name, axis in self.axes.items():
            if name in self.op.cases.axes or axis.kind == "configuration":
                continue
            if axis.kind == "feature" and self.profile.deals:  # with nothing wanted, and with each input frozen
                frozen = [value for value in axis.values if value.startswith("all but")] or axis.values[2:]
                yield from ({name: value} for value in (*axis.values[1:2], *frozen))
            elif axis.kind != "layout" or self.contract.strided:
                most = 1 if axis.kind == "values" and self.profile.deals else None
                yield from ({name: value} for value in axis.values[1:][:most])

    def _is_affordable(self, pins: AxisValues) -> bool:
        """A size that is rejected costs nothing: `choices` leaves it out, and says so."""
        declaration, limit = self.declaration, self.profile.elements
        usual = declaration.form({})
        try:
            inputs = max(tensor.numel() for tensor in declaration.tensors(pins).values())
            if inputs > max(_INPUT_COST * limit, 2 * self.case(self.usual()).elements):
                return False
            form = declaration.form(pins)
        except Rejected:
            return True
        most_steps = max(limit // _ELEMENTS_PER_STEP, 2 * usual.steps)
        return form.largest <= max(_STEP_COST * limit, 2 * usual.largest) and form.steps <= most_steps

    def _up_to_the_limit(self, name: str, others: AxisValues) -> list[int]:
        """It climbs by doubling, so that no trial is far past the limit."""
        listed, reached = self.axes[name].values, self.axes[name].base
        while larger := [size for size in listed if size > reached]:
            following = max([larger[0], *(size for size in larger if size <= 2 * reached + 1)])
            if not self._is_affordable({**others, name: following}):
                break
            reached = following
        return [size for size in listed if size <= reached]

    @cached_property
    def _affordable(self) -> dict[str, list[int]]:
        return {name: self._up_to_the_limit(name, {}) for name in self.declaration.size_axes}

    def _of_sizes(self) -> Iterator[AxisValues]:
        """Each is also as long as it can be with the others at their least, so that a narrow accumulator shows."""
        least = {name: axis.values[0] for name, axis in self.declaration.size_axes.items()}
        for name, sizes in self._affordable.items():
            of_whole_tiles = [size for size in sizes if size.bit_count() == 1][-1:]
            few = [sizes[0], *(size for size in sizes if size in (64, 129)), *of_whole_tiles] if sizes[3:] else sizes
            yield from ({name: size} for size in (few if self.profile.deals else sizes))
            longest = {name: sizes[-1]}
            if sizes[-1] < self.axes[name].values[-1]:
                longest = max(longest, {**least, name: self._up_to_the_limit(name, least)[-1]}, key=lambda p: p[name])
            if longest[name] < self.axes[name].values[-1]:
                self.left_out[f"sizes past {name} = {longest[name]}"] = f"they cost too much for {self.profile.name}"
            yield longest

    def _drawn(self) -> list[Choice]:
        """All sizes at once, in other examples."""
        rng, drawn = random.Random(self.seed), []
        for number in range(1, 1 + _DRAWN[not self.profile.deals] * bool(self._affordable)):
            pins = {name: rng.choice(sizes) for name, sizes in self._affordable.items()}
            while not self._is_affordable(pins):
                self.left_out["several large sizes at once"] = f"they cost too much for {self.profile.name}"
                furthest = max(pins, key=lambda name: pins[name] / self.axes[name].base)
                pins[furthest] = self.axes[furthest].base
            regime = rng.choice([values.EXAMPLE, values.EXAMPLE, *values.TOGETHER])
            drawn.append(replace(self.usual({**pins, **self._together(regime)}), seed=number))
        return drawn

    def _systematic(self) -> Iterator[Choice]:
        empty = self.empty() if self.contract.empty else []
        return map(self.usual, [{}, *self._of_values(), *self._of_the_other_axes(), *self._of_sizes(), *empty])
