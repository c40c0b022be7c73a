"""Finds what a target declines, and the nearest case that it takes instead."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fkverify.checking.trials import Trials
from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues, Choice, Extent
from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.generating.space import Space

_TILES = (2, 4, 8, 16, 32, 64, 128, 256)  # what kernels want their sizes to be multiples of
_MODEL_WIDTHS = (768, 1024, 1536, 2048, 2560, 3072, 4096, 5120, 7168, 8192)  # and what some are written for alone
_LIMITS = ("layout", "size", "option")  # the kinds of axis on which a refusal is a limit. One for values is a crash.
_MOST_GROWTH = 4  # of a substitute's tensors, over those of the declined case or the profile's limit


def _nearby(axis: Axis, size: int) -> list[int]:
    """The other sizes of an axis, nearest first."""
    sizes = set(axis.values)
    if axis.any_size:
        sizes |= set(_MODEL_WIDTHS)
        sizes |= {-(-size // tile) * tile for tile in (*_TILES, 1 << (size - 1).bit_length())}
    return sorted(sizes - {0, size}, key=lambda other: (abs(math.log(other / max(size, 1))), -other))


@dataclass
class Substitute:
    """A case that the target takes, near one that it declines."""

    choice: Choice
    declined: list[str]  # the axes that had to change


class Substitutes:
    """The cases that run in place of those that a target declines."""

    def __init__(self, space: Space, trials: Trials) -> None:
        self._space, self._trials = space, trials

    def takes(self, choice: Choice) -> bool:
        """Whether the target does not decline it. A crash is no refusal."""
        try:
            outcome = self._trials.of_choice(self._space, choice)
        except EmulationUnsupported:
            raise
        except CannotVerify:  # the reference rejects these sizes
            return False
        return not (outcome and outcome.failure and outcome.failure.declined)

    def _may_be_a_self_test(self, choice: Choice) -> bool:
        """Whether the refusal may be a failed test of the result. A substitute would then hide the fault."""
        outcome = self._trials.of_choice(self._space, choice)
        return bool(outcome and outcome.failure and outcome.failure.may_be_a_self_test)

    def _axes(self, kind: str) -> dict[str, Axis]:
        return {name: axis for name, axis in self._space.axes.items() if axis.kind == kind}

    def _candidates(self) -> Iterator[AxisValues]:
        """What may stand in for the usual case: one other size, all sizes in whole tiles, or one other option."""
        yield {}
        if self._may_be_a_self_test(self._space.usual()):
            return
        sizes = {name: _nearby(axis, axis.base) for name, axis in self._axes("size").items()}
        for name, others in sizes.items():
            yield from ({name: size} for size in others)
        for tile in _TILES:
            multiples = {name: [self._space.axes[name].base, *others] for name, others in sizes.items()}
            yield {name: next((n for n in near if n % tile == 0), near[0]) for name, near in multiples.items()}
        for name, axis in self._axes("option").items():
            yield from ({name: value} for value in axis.values)

    @cached_property
    def usual(self) -> Choice | None:
        """The case nearest to the usual one that the target takes. None if it takes none in this dtype."""
        return next(filter(self.takes, map(self._space.usual, self._candidates())), None)

    def _nearest_taken(self, usual: Choice, name: str, value: object) -> object:
        axis = self._space.axes[name]
        others = _nearby(axis, value) if axis.kind == "size" and isinstance(value, int) and value else []
        return next((other for other in (value, *others) if self.takes(usual | {name: other})), usual[name])

    def _no_larger(self, choice: Choice, original: Choice) -> Choice:
        """Thousands of narrow rows must not become thousands of wide ones."""
        space = self._space
        most = _MOST_GROWTH * max(space.case(original).elements, space.profile.elements)
        return choice if space.case(choice).elements <= most else replace(choice, extent=Extent.CAPPED)

    def _from_the_nearest(self, choice: Choice, usual: Choice) -> Iterator[Choice]:
        """Candidates, from the least changed. The last are for limits that join two axes, such as `m == n`."""

        def made_usual(kind: str) -> AxisValues:
            return {name: usual[name] for name in self._axes(kind)}

        def nearest_taken(kind: str) -> AxisValues:
            return {name: self._nearest_taken(usual, name, choice[name]) for name in self._axes(kind)}

        yield (plain := choice if self._space.promises_strides else choice | made_usual("layout"))
        if self._may_be_a_self_test(plain):
            return
        yield choice | (resized := nearest_taken("size"))
        yield plain | resized
        yield plain | resized | (options := nearest_taken("option"))
        yield plain | made_usual("size") | options
        yield plain | made_usual("size") | made_usual("option")

    def instead_of(self, choice: Choice) -> Substitute | None:
        """The nearest case that the target takes. None if other layouts, sizes and options do not help."""
        for other in self._from_the_nearest(choice, self.usual) if self.usual else ():
            try:
                other = self._no_larger(other, choice)
            except CannotVerify:
                continue
            if self.takes(other):
                changed = [name for kind in _LIMITS for name in self._axes(kind) if other[name] != choice[name]]
                return Substitute(other, changed)
        return None
