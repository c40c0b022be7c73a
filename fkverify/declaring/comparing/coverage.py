"""The cases of a comparison: values that hurt and sizes, each by itself, and a few that vary all sizes at once."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from functools import cached_property

from fkverify.declaring.cases import Listing
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.declaring.comparing import values
from fkverify.declaring.comparing.inputs import Cost, ExampleInputs
from fkverify.records.profiles import Profile

_MOST_TENSORS_ALONE = 8  # that get each regime by themselves. Under `quick` only the first does.
_DRAWN, _DRAWN_WHEN_ABRIDGED = 16, 2
# The most that a size may cost, in units of the profile's limit on elements: in an input, and in a step's result.
_INPUT_COST, _STEP_COST = 4, 32
_ELEMENTS_PER_STEP = 64  # so `quick` allows a recurrence 1024 steps
# The most that the largest of a size, or one that is listed, may cost under any profile: a few GiB, and about a minute.
_UTMOST = Cost(inputs=1 << 23, largest=1 << 25, steps=1 << 15)
# The values for the commonest faults: a lost epsilon, an overflow, a sum that cancels, and a 0 / 0.
_LIKELIEST = ("small", "large", "one offset", "zero rows", "outliers", values.MASKED, values.NORMAL, "ties")
_ALIKE, _LONG_SUM = "row offsets", 256  # a shorter sum is done in one tile
_WIDE_ENOUGH = 16  # for the other sizes beside a long one, so that its sums are more than one draw of their error


class Coverage:
    """Picks the cases of a comparison for one profile."""

    def __init__(
        self,
        inputs: ExampleInputs,
        varied: list[str],
        regimes: Sequence[str],
        profile: Profile,
        seed: int,
        dtypes: Sequence[str],
    ) -> None:
        self._dtypes = dtypes
        self._inputs, self._varied, self._regimes, self._profile, self._seed = inputs, varied, regimes, profile, seed
        self._sizes = inputs.size_axes
        self._least = {name: axis.values[0] for name, axis in self._sizes.items()}
        self._left_out: dict[str, str] = {}

    def _together(self, regime: str) -> AxisValues:
        return {values.axis_of(name): regime for name in self._varied}

    def _allowed(self, regimes: Sequence[str]) -> list[str]:
        return [regime for regime in regimes if regime in self._regimes]

    def _likeliest(self, regimes: list[str]) -> list[str]:
        """Those of the regimes that a costly example can afford."""
        if (most := self._profile.kinds_of_values) is None:
            return regimes
        return [regime for regime in regimes if regime in self._allowed(_LIKELIEST)[:most]]

    def _of_values(self) -> Iterator[AxisValues]:
        yield from map(self._together, self._likeliest(self._allowed(values.TOGETHER)))
        if "fp64" in self._dtypes:
            yield self._together(values.ALL_BITS)
        if self._profile.abridged:
            tensors, regimes = self._varied[:1], self._likeliest(self._allowed(values.ALONE))
        else:
            tensors, regimes = self._varied[:_MOST_TENSORS_ALONE], self._allowed([*values.ALONE, "large", "zero rows"])
        yield from ({values.axis_of(name): regime} for name in tensors for regime in regimes)
        if self._profile.kinds_of_values is not None:
            ran = ", ".join(self._likeliest(self._allowed(_LIKELIEST)))
            why = f"the example stays large, so quick tried only these values: {ran}; ci tries one case of each kind"
            self._left_out["most kinds of values, and frozen inputs"] = why

    def _is_affordable(self, settings: AxisValues) -> bool:
        elements = self._profile.elements
        limit = Cost(_INPUT_COST * elements, _STEP_COST * elements, elements // _ELEMENTS_PER_STEP)
        return self._inputs.is_affordable(settings, limit.at_least(self._inputs.run({}).cost, 2))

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
        """The settings that vary each size.

        Each is also made as long as it can be, so that a narrow accumulator shows.
        """
        least = self._least
        for name, sizes in self._affordable.items():
            of_whole_tiles = [size for size in sizes if size.bit_count() == 1][-1:]
            few = [sizes[0], *(size for size in sizes if size in (64, 129)), *of_whole_tiles] if sizes[3:] else sizes
            yield from ({name: size} for size in (few if self._profile.abridged else sizes))
            longest = {name: sizes[-1]}
            if sizes[-1] < self._sizes[name].values[-1]:
                longest = max(longest, {**least, name: self._up_to_the_limit(name, least)[-1]}, key=lambda p: p[name])
            yield longest

    def _drawn(self) -> Iterator[Choice]:
        """Random choices that vary all sizes at once, in other examples."""
        rng, count = random.Random(self._seed), _DRAWN_WHEN_ABRIDGED if self._profile.abridged else _DRAWN
        for number in range(1, 1 + count) if self._sizes and self._profile.kinds_of_values is None else ():
            settings = {name: rng.choice(sizes) for name, sizes in self._affordable.items()}
            while not self._is_affordable(settings):
                self._left_out["several large sizes at once"] = f"they cost too much for {self._profile.name}"
                furthest = max(settings, key=lambda name: settings[name] / self._sizes[name].base)
                settings[furthest] = self._sizes[furthest].base
            regime = rng.choice([values.EXAMPLE, values.EXAMPLE, *self._allowed(values.TOGETHER)])
            yield Choice({**settings, **self._together(regime)}, seed=number)

    @cached_property
    def listing(self) -> Listing:
        alone = map(Choice, [*self._of_values(), *self._of_sizes()])
        return Listing([*alone, *self._drawn()], self._left_out)

    def _beside(self, name: str, size: int) -> AxisValues | None:
        """Settings with this size, and with the others as large as is cheap. None if none can be afforded."""
        narrow = {
            other: min(axis.base, next((one for one in axis.values if one >= _WIDE_ENOUGH), axis.base))
            for other, axis in self._sizes.items()
        }
        cheap = Cost(_UTMOST.inputs / 8, _UTMOST.largest / 8, _UTMOST.steps)
        for others, limit in (({}, cheap), (narrow, cheap), (self._least, _UTMOST), (narrow, _UTMOST), ({}, _UTMOST)):
            if self._inputs.accepts(settings := {**others, name: size}, limit.at_least(self._inputs.run({}).cost, 2)):
                return settings
        return None

    def _long_sums(self, choices: list[Choice]) -> Iterator[Choice]:
        """The longest of each size again, with terms that are much alike: a 16-bit sum then rounds the same way."""
        is_16_bit = not {"bf16", "fp16"}.isdisjoint(self._dtypes)
        for name in self._sizes if is_16_bit and self._varied and _ALIKE in self._regimes else ():
            longest = max(choices, key=lambda choice: choice.get(name, 0), default=Choice({}))
            if longest.get(name, 0) > _LONG_SUM:
                sizes = {other: longest[other] for other in self._sizes if other in longest}
                yield Choice({**sizes, values.axis_of(self._varied[0]): _ALIKE})

    def costly(self) -> Listing:
        """What `listing` leaves out, and must run all the same: each size that is listed, and the end of each range."""
        choices, left_out = [], {}
        listed = [choice for choice in self.listing.choices if self._sizes and self._inputs.accepts(choice, _UTMOST)]
        for name, axis in self._sizes.items():
            reached = {axis.base, *(choice[name] for choice in listed if name in choice)}
            if axis.required:
                found = [self._beside(name, size) for size in axis.required if size not in reached]
                choices += [Choice(settings) for settings in found if settings]
                continue
            longer = [size for size in axis.values if size > max(reached)]
            # One size for each power of two, from the largest down.
            longest = next(filter(None, (self._beside(name, size) for size in longer[::-3])), {})
            choices += [Choice(longest)] if longest else []
            if (size := longest.get(name, max(reached))) < axis.values[-1]:
                left_out[f"sizes past {name} = {size}"] = "the reference rejects them, or they cost too much"
        return Listing([*choices, *self._long_sums([*listed, *choices])], left_out)
