"""Checks that one call leaves the next alone. Each of these faults passes every single call.

Two layers of a model run both forward and then both backward, which shows an output buffer that is used again, or
state that is saved on a class and not on `ctx`. An optimizer changes weights in place, which shows a cache that goes
stale. Two losses make two backward passes, which shows one that overwrites what it saved.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.substitutes import Substitutes
from fkverify.checking.trials import Trials
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.errors import CannotVerify
from fkverify.generating.space import Space
from fkverify.records import contracts
from fkverify.records.cases import Case
from fkverify.records.results import Finding


def _pairs(space: Space, substitutes: Substitutes) -> Iterator[tuple[Choice, Choice]]:
    """Pairs of calls. The other call has other values, and then other sizes and options too."""
    if (usual := substitutes.usual) is None:
        return
    yield usual, replace(usual, seed=1)
    if space.profile.abridged and space.op.cases.example and not space.op.meaning.gradients:
        return  # only a backward pass reads the sizes and options that a call has left behind
    larger = {
        name: min((size for size in axis.values if size > usual[name]), default=usual[name])
        for name, axis in space.axes.items()
        if axis.kind == "size"
    }
    other = replace(usual, seed=1) | larger | space.option_combinations()[-1]
    # State that is saved on a class is often a size. A plain example's last free one is doubled.
    shapes = [{name: 2 * axis.base} for name, axis in space.axes.items() if axis.kind == "shape"]
    for doubled in reversed(shapes) if space.op.meaning.gradients else ():
        if substitutes.takes(usual | doubled):
            yield usual, usual | doubled
            break
    with contextlib.suppress(CannotVerify):  # the reference may reject those sizes together
        if other.by_axis != usual.by_axis and not substitutes.takes(other):
            substitute = substitutes.instead_of(other)
            other = substitute.choice if substitute else usual
        if other.by_axis != usual.by_axis:
            yield from ((usual, other), (other, usual))


def _forms(case: Case) -> list[object]:
    return [(recipe.shape, recipe.dtype) for recipe in case.tensors.values()]


class SeveralCalls:
    """The cases of several calls, for one dtype. They add no rows: their errors are those of the calls alone."""

    def __init__(self, judge: Judge, space: Space, trials: Trials) -> None:
        self._judge, self._space, self._trials = judge, space, trials
        self._substitutes = Substitutes(space, trials)
        self.not_covered: dict[str, str] = {}

    def _new_findings(
        self, case: Case, calls: Sequence[Choice], what: str, needs: AxisValues | None = None
    ) -> list[Finding]:
        """The problems of a case that none of its `calls` has alone. Most have none, and only the first is run so."""
        first = self._trials.of_choice(self._space, calls[0])
        if not first or first.failure:
            return []
        outcome = self._trials.of_case(case)
        is_clean = not outcome.failure and all(problem in first.problems for problem in outcome.problems)
        alone = [] if is_clean or outcome.fatal else [self._trials.of_choice(self._space, call) for call in calls]
        if not alone or not all(each and not each.failure for each in alone):
            return []
        known = [problem for each in alone if each for problem in each.problems]
        unsteady = {problem.output for problem in known if problem.kind == "nondeterministic"}
        new = [problem for problem in outcome.problems if problem not in known and problem.output not in unsteady]
        if outcome.failure and outcome.failure.declined and not case.between:
            self.not_covered[what] = f"it declines that: {outcome.failure.reason}"
            return []
        return [finding(self._judge, case, problem, needs, outcome) for problem in new]

    def _interleaved(self) -> list[Finding]:
        """The findings of the first pair of interleaved calls that fails."""
        space = self._space
        for pair in _pairs(space, self._substitutes):
            case = replace(space.case(pair[0]), between=space.case(pair[1]))
            if found := self._new_findings(case, pair, ""):
                return found
        return []

    def _after_an_update(self, usual: Choice) -> list[Finding]:
        """The findings of a call made after its inputs changed in place.

        All tensors change at once, and one by one only if that goes wrong.
        """
        space, others = self._space, self._space.op.cases.other_values
        case = replace(space.case(usual), sample=False)

        def after(earlier: Choice, needs: AxisValues) -> list[Finding]:
            if _forms(before := space.case(earlier)) != _forms(case):
                return []
            return self._new_findings(
                replace(case, before=before), [usual, earlier], "inputs that change in place", needs
            )

        changes = others() if others else {}
        if not (found := after(usual | changes if others else replace(usual, seed=1), {})):
            return []
        return [
            one for name in changes for one in after(usual | {name: changes[name]}, {name: "changed in place"})
        ] or found

    def _backward_twice(self, usual: Choice) -> list[Finding]:
        """A target that overwrites an input or an output has its finding, or its contract allows what follows."""
        case, alone = self._space.case(usual), self._trials.of_choice(self._space, usual)
        is_allowed = contracts.SAVED in (self._judge.contract.in_place or ())
        if not case.requires_grad or not alone or is_allowed or {*alone.overwritten} & {*case.tensors, *case.upstream}:
            return []
        return self._new_findings(replace(case, backward_twice=True, sample=False), [usual], "a second backward pass")

    def findings(self) -> list[Finding]:
        """State that two calls share would show in all three ways, so only the first is told."""
        if (usual := self._substitutes.usual) is None:
            return []
        return self._interleaved() or [*self._after_an_update(usual), *self._backward_twice(usual)]
