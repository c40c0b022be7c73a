"""Checks that a call leaves another alone, as two layers of a model must: both forward, and then both backward.

An output buffer that is used again, or state that is saved on a class and not on `ctx`, passes every single call.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.substitutes import Substitutes
from fkverify.checking.trials import Trials
from fkverify.declaring.choice import Choice
from fkverify.errors import CannotVerify
from fkverify.generating.space import Space
from fkverify.records.results import Finding


def _pairs(space: Space, substitutes: Substitutes) -> Iterator[tuple[Choice, Choice]]:
    """The other call has other values, and then other sizes and options too."""
    if (usual := substitutes.usual) is None:
        return
    yield usual, replace(usual, seed=1)
    larger = {
        name: min((size for size in axis.values if size > usual[name]), default=usual[name])
        for name, axis in space.axes.items()
        if axis.kind == "size"
    }
    other = replace(usual, seed=1) | larger | space.option_combinations()[-1]
    with contextlib.suppress(CannotVerify):  # the reference may reject those sizes together
        if not substitutes.takes(other):
            substitute = substitutes.instead_of(other)
            other = substitute.choice if substitute else usual
        if other.by_axis != usual.by_axis:
            yield from ((usual, other), (other, usual))


def findings(judge: Judge, space: Space, trials: Trials) -> list[Finding]:
    """Those of the first pair that fails. These cases add no rows: their errors are those of the calls alone."""
    for pair in _pairs(space, Substitutes(space, trials)):
        alone = [trials.of_choice(space, choice) for choice in pair]
        if not all(outcome and not outcome.failure for outcome in alone):
            continue
        known = [problem for outcome in alone if outcome for problem in outcome.problems]
        unsteady = {problem.output for problem in known if problem.kind == "nondeterministic"}
        case = replace(space.case(pair[0]), between=space.case(pair[1]))
        outcome = trials.of_case(case)
        new = [problem for problem in outcome.problems if problem not in known and problem.output not in unsteady]
        if new:
            return [] if outcome.fatal else [finding(judge, case, problem, outcome=outcome) for problem in new]
    return []
