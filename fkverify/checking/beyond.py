"""Runs the cases that leave the example behind, and those of other layouts that no contract has promised.

They add no rows, so they are no part of a baseline's cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from fkverify.checking.problems import Outcome
from fkverify.checking.search import Search
from fkverify.checking.trials import Trials
from fkverify.declaring.cases import Listing
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.generating.space import Space, layout_axis
from fkverify.records.cases import GIVEN, PERMUTED
from fkverify.running.storing.recording import Progress

_LAYOUTS = ("sliced", "transposed", PERMUTED)  # other row strides, other column strides, and other strides of heads
_MOST_RETRIES = 8
_SHARE_OF_A_RUNG, _RUNS = 1 / 4, 2  # of the budget of work. A case runs as on a GPU, and with its roundings off.


def _layouts(space: Space) -> Iterator[AxisValues]:
    """Neighbouring tensors get different layouts, so that one's strides used for another show too.

    A module's own tensors are as it made them. An upstream gradient is also expanded, as after `.sum()`.
    """
    axes = [name for name in space.strided_axes() if not name.startswith("self.")]
    inputs = {layout_axis(name): recipe for name, recipe in space.case(space.usual()).tensors.items()}
    if not space.op.cases.example or space.contract.strided is False or not space.op.cases.varies_layouts:
        return
    has_heads = any(len(recipe.shape) > 2 for recipe in inputs.values())
    yield {name: "contiguous" for name in axes if name in inputs and inputs[name].layout == GIVEN}
    if space.contract.strided:  # the other layouts are among its own cases
        yield from ({name: PERMUTED} for name in axes if has_heads)
        return
    layouts = _LAYOUTS if has_heads else _LAYOUTS[:2]
    for turn in range(len(layouts)):
        yield dict(zip(axes, itertools.islice(itertools.cycle(layouts), turn, None), strict=False))
    yield {name: "expanded" for name in axes if name not in inputs}
    if not space.profile.abridged:
        yield from (dict.fromkeys(axes, layout) for layout in (*layouts, "stepped"))
        yield from ({name: layout} for name in axes for layout in layouts)


def _in_place_of(space: Space, declined: Choice) -> list[AxisValues]:
    """The settings to try for a declined case: each of its changes by itself.

    A size that is declined even so is doubled, which keeps any multiple.
    """
    changes = [{name: value} for name, value in declined.items() if space.axes[name].kind in ("shape", "layout")]
    if len(declined) > 1:  # it may only insist that all tensors have one layout
        alike = [dict.fromkeys(declined, layout) for layout in _LAYOUTS if layout in declined.values()]
        return [*alike, *changes]
    return [{name: 2 * space.axes[name].base} for name in declined if space.axes[name].kind == "shape"]


@dataclass
class _Ladder:
    """The long values of one size."""

    rungs: list[int]
    reached: int = 0


class Exploration:
    """The cases beyond the example, for one dtype.

    One of each kind always runs. The long sizes, and then the profile's further cases, run while its budget lasts.
    """

    def __init__(self, search: Search, space: Space, trials: Trials, progress: Progress) -> None:
        self._search, self._space, self._trials, self._progress = search, space, trials, progress
        self._listing = space.op.cases.beyond(space.profile) if space.op.cases.beyond else Listing([], {})
        self._first = [*self._listing.choices, *map(Choice, filter(None, _layouts(space)))]
        self._is_taken: dict[str, bool] = {}  # of each case that has been tried
        self._taken: list[Choice] = []
        self._spent = 0.0

    def _expect(self, choices: Iterable[Choice]) -> None:
        self._trials.expect(self._space, map(self._search.beyond, choices))

    def expect(self) -> None:
        self._expect(self._first)

    def _outcome(self, changes: Choice) -> Outcome:
        """That of a case which has been visited, or else an empty one."""
        return self._trials.known(self._space, self._search.beyond(changes)) or Outcome()

    def _takes(self, changes: Choice) -> bool:
        """Visits a case once, and says whether the target took it."""
        if (key := repr(changes)) not in self._is_taken:
            done = len(self._is_taken)
            self._progress(f"{self._space.op.name} {self._space.dtype}, beyond the example", done, self._total(done))
            self._is_taken[key] = self._search.visit_beyond(changes)
            self._taken += [changes] if self._is_taken[key] else []
            self._spent += self._outcome(changes).work
        return self._is_taken[key]

    def _total(self, done: int) -> int:
        return max(done + 1, len(self._first) + len(self._listing.smallest) + len(self._listing.further))

    def _visit(self, choices: Sequence[Choice]) -> None:
        waiting = list(choices)
        for changes in waiting:  # which grows on the way
            if repr(changes) not in self._is_taken and not self._takes(changes):
                waiting += map(Choice, _in_place_of(self._space, changes)[:_MOST_RETRIES])

    def _foot(self) -> Choice:
        """The sizes at their least, as far as the target takes that."""
        if self._is_taken.get(repr(smallest := self._listing.smallest)):
            return smallest
        alone = Choice({name: size for name, size in smallest.items() if Choice({name: size}) in self._taken})
        return alone if not alone or self._takes(alone) else Choice({})

    def _next_rung(self, foot: Choice, axis: str, ladder: _Ladder) -> int | None:
        """`quick` skips to the longest size that is cheap.

        At worst, the work that the foot does not have grows with the size. That says little of the example, whose other
        sizes are larger, so the lowest rung always runs.
        """
        size, profile = ladder.reached or self._space.axes[axis].base, self._space.profile
        last = foot | {axis: size} if ladder.reached else Choice({})
        least, known = (self._outcome(each).work_of_a_run for each in (foot, last))
        most = min(_SHARE_OF_A_RUNG * profile.work, profile.work - self._spent) / _RUNS
        higher = sorted(rung for rung in ladder.rungs if rung > size)
        cheap = [rung for rung in higher if least + max(known - least, 0) * rung / size <= most]
        allowed = cheap or ([] if ladder.reached else higher[:1])
        return allowed[-1 if profile.abridged else 0] if allowed else None

    def _climb(self) -> None:
        """Makes each size long in turn, with the others small.

        If that is declined, the example's size is doubled instead, which keeps any multiple, and a power of two.
        """
        foot = self._foot()
        ladders = {axis: _Ladder(list(rungs)) for axis, rungs in self._listing.long_sizes(foot).items()}
        while rungs := {axis: rung for axis in ladders if (rung := self._next_rung(foot, axis, ladders[axis]))}:
            self._expect(foot | {axis: rung} for axis, rung in rungs.items())
            for axis, rung in rungs.items():
                if self._takes(foot | {axis: rung}):
                    ladders[axis].reached = rung
                else:
                    size = self._space.axes[axis].base
                    doubled = {size << ((other // size).bit_length() - 1) for other in ladders[axis].rungs}
                    ladders[axis].rungs = [other for other in doubled if rung not in doubled or other < rung]

    def run(self) -> None:
        listing, profile = self._listing, self._space.profile
        self._space.left_out.update(listing.left_out)
        for what, reason in listing.missed.items():
            self._search.gap(what, reason, blocking=True)
        self._visit(self._first)
        self._climb()
        self._expect(listing.further if self._spent < profile.work else ())
        for done, changes in enumerate(listing.further):
            if self._spent >= profile.work:
                why = f"{len(listing.further) - done} did not run: {profile.name} has spent its budget of work"
                self._search.gap("some cases beyond the example", why)
                break
            self._visit([changes])
        self._space.left_out.update(listing.left_out_by(self._taken))
