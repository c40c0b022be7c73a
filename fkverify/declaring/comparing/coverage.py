"""The cases of a comparison: values that hurt and sizes, each by itself, and a few that vary all sizes at once."""

from __future__ import annotations

import random
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Protocol

from torch import Tensor

from fkverify.declaring.cases import Axis, Listing
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.declaring.comparing import values
from fkverify.errors import Rejected
from fkverify.records.profiles import Profile

_MOST_TENSORS_ALONE = 8  # that get each regime by themselves. Under `quick` only the first does.
_DRAWN, _DRAWN_WHEN_ABRIDGED = 16, 2
# The most that a size may cost, in units of the profile's limit on elements: in an input, and in a step's result.
_INPUT_COST, _STEP_COST = 4, 32
_ELEMENTS_PER_STEP = 64  # so `quick` allows a recurrence 1024 steps


class Examples(Protocol):
    """Makes a comparison's example at any sizes."""

    size_axes: dict[str, Axis]

    def tensors(self, settings: AxisValues) -> dict[str, Tensor]: ...

    def form(self, settings: AxisValues) -> Any: ...


class Coverage:
    """Picks the cases of a comparison for one profile."""

    def __init__(self, examples: Examples, varied: list[str], profile: Profile, seed: int) -> None:
        self._examples, self._varied, self._profile, self._seed = examples, varied, profile, seed
        self._sizes = examples.size_axes
        self._left_out: dict[str, str] = {}

    def _together(self, regime: str) -> AxisValues:
        return {values.axis_of(name): regime for name in self._varied}

    def _of_values(self) -> Iterator[AxisValues]:
        yield from map(self._together, values.TOGETHER)
        if self._profile.abridged:
            tensors, regimes = self._varied[:1], values.ALONE
        else:
            tensors, regimes = self._varied[:_MOST_TENSORS_ALONE], (*values.ALONE, "large", "zero rows")
        yield from ({values.axis_of(name): regime} for name in tensors for regime in regimes)

    def _is_affordable(self, settings: AxisValues) -> bool:
        """A size that is rejected costs nothing: the space leaves it out, and says so."""
        examples, limit = self._examples, self._profile.elements

        def largest_input(settings: AxisValues) -> int:
            return max(tensor.numel() for tensor in examples.tensors(settings).values())

        usual = examples.form({})
        try:
            if largest_input(settings) > max(_INPUT_COST * limit, 2 * largest_input({})):
                return False
            form = examples.form(settings)
        except Rejected:
            return True
        most_steps = max(limit // _ELEMENTS_PER_STEP, 2 * usual.steps)
        return form.largest <= max(_STEP_COST * limit, 2 * usual.largest) and form.steps <= most_steps

    def _up_to_the_limit(self, name: str, others: AxisValues) -> list[int]:
        """The affordable values of a size. It climbs by doubling, so that no trial is far past the limit."""
        listed, reached = self._sizes[name].values, self._sizes[name].base
        while larger := [size for size in listed if size > reached]:
            following = max([larger[0], *(size for size in larger if size <= 2 * reached + 1)])
            if not self._is_affordable({**others, name: following}):
                break
            reached = following
        return [size for size in listed if size <= reached]

    @cached_property
    def _affordable(self) -> dict[str, list[int]]:
        return {name: self._up_to_the_limit(name, {}) for name in self._sizes}

    def _of_sizes(self) -> Iterator[AxisValues]:
        """Each is also as long as it can be with the others at their least, so that a narrow accumulator shows."""
        least = {name: axis.values[0] for name, axis in self._sizes.items()}
        for name, sizes in self._affordable.items():
            of_whole_tiles = [size for size in sizes if size.bit_count() == 1][-1:]
            few = [sizes[0], *(size for size in sizes if size in (64, 129)), *of_whole_tiles] if sizes[3:] else sizes
            yield from ({name: size} for size in (few if self._profile.abridged else sizes))
            longest = {name: sizes[-1]}
            if sizes[-1] < self._sizes[name].values[-1]:
                longest = max(longest, {**least, name: self._up_to_the_limit(name, least)[-1]}, key=lambda p: p[name])
            if longest[name] < self._sizes[name].values[-1]:
                self._left_out[f"sizes past {name} = {longest[name]}"] = f"they cost too much for {self._profile.name}"
            yield longest

    def _drawn(self) -> Iterator[Choice]:
        """All sizes at once, in other examples."""
        rng, count = random.Random(self._seed), _DRAWN_WHEN_ABRIDGED if self._profile.abridged else _DRAWN
        for number in range(1, 1 + count) if self._sizes else ():
            settings = {name: rng.choice(sizes) for name, sizes in self._affordable.items()}
            while not self._is_affordable(settings):
                self._left_out["several large sizes at once"] = f"they cost too much for {self._profile.name}"
                furthest = max(settings, key=lambda name: settings[name] / self._sizes[name].base)
                settings[furthest] = self._sizes[furthest].base
            regime = rng.choice([values.EXAMPLE, values.EXAMPLE, *values.TOGETHER])
            yield Choice({**settings, **self._together(regime)}, seed=number)

    def listing(self) -> Listing:
        alone = map(Choice, [*self._of_values(), *self._of_sizes()])
        return Listing([*alone, *self._drawn()], self._left_out)
