"""Runs the cases that leave the example behind, and those of other layouts that no contract has promised.

They add no rows, so they are no part of a baseline's cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence

from fkverify.checking.problems import Outcome
from fkverify.checking.search import Search
from fkverify.checking.trials import Trials
from fkverify.declaring.cases import Ladder, Listing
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


class Exploration:
    """The cases beyond the example, for one dtype.

    One of each kind always runs. The long sizes, and then the profile's further cases, run while its budget lasts.
    """

    def __init__(self, search: Search, space: Space, trials: Trials, progress: Progress) -> None:
        self._search, self._space, self._trials, self._progress = search, space, trials, progress
        self._listing = space.op.cases.beyond(space.profile) if space.op.cases.beyond else Listing([], {})
        self._first = [*self._listing.choices, *map(Choice, filter(None, _layouts(space)))]
        self._tried: set[str] = set()
        self._taken: list[Choice] = []
        self._total = len(self._first) + len(self._listing.ladders) + len(self._listing.further)
        self._spent = 0.0

    def _expect(self, choices: Iterable[Choice]) -> None:
        self._trials.expect(self._space, map(self._search.beyond, choices))

    def expect(self) -> None:
        self._expect(self._first)

    def _outcome(self, changes: Choice) -> Outcome:
        """That of a case which has been visited, or else an empty one."""
        return self._trials.known(self._space, self._search.beyond(changes)) or Outcome()

    def _visit(self, choices: Sequence[Choice]) -> None:
        waiting = list(choices)
        self._expect(waiting)
        for changes in waiting:  # which grows on the way
            if repr(changes) not in self._tried:
                done = len(self._tried)
                self._tried.add(repr(changes))
                self._progress(f"{self._space.op.name} {self._space.dtype}, beyond the example", done, self._total)
                if self._search.visit_beyond(changes):
                    self._taken.append(changes)
                else:
                    waiting += map(Choice, _in_place_of(self._space, changes)[:_MOST_RETRIES])
                self._spent += self._trials.work_of(self._space, self._search.beyond(changes))
            self._total = max(self._total, len(self._tried) + 1)

    def _next_rung(self, ladder: Ladder, last: Choice) -> Choice | None:
        """The rung to run after `last`, which is empty at first. `quick` skips to the highest that is cheap.

        At worst, the work that the foot does not have grows with the size. That says little of the example, whose other
        sizes are larger, so the lowest rung always runs.
        """
        size = last.get(ladder.axis, self._space.axes[ladder.axis].base)
        least, known = (self._outcome(each).work_of_a_run for each in (ladder.foot, last))
        most = min(_SHARE_OF_A_RUNG * self._space.profile.work, self._space.profile.work - self._spent) / _RUNS
        higher = [rung for rung in ladder.rungs if rung[ladder.axis] > size]
        cheap = [rung for rung in higher if least + max(known - least, 0) * rung[ladder.axis] / size <= most]
        allowed = cheap or higher[: not last]
        return allowed[-1 if self._space.profile.abridged else 0] if allowed else None

    def _climb(self) -> None:
        ladders = [(ladder, Choice({})) for ladder in self._listing.ladders]
        while ladders := [(ladder, rung) for ladder, last in ladders if (rung := self._next_rung(ladder, last))]:
            self._visit([rung for _, rung in ladders])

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
                left = f"{len(listing.further) - done} of {len(self._tried) + len(listing.further) - done} did not run"
                self._search.gap(
                    "some cases beyond the example", f"{left}: {profile.name} has spent its budget of work"
                )
                break
            self._visit([changes])
        self._space.left_out.update(listing.left_out_by(self._taken))
