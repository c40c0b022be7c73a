"""The lines of source behind a finding about values."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import Tensor

from fkverify.analysis.explaining import account, cases, source
from fkverify.checking import logic_lines
from fkverify.checking.judge import Judge
from fkverify.checking.problems import SECOND_RUN, Outcome, Problem
from fkverify.errors import CannotVerify
from fkverify.records.cases import Case
from fkverify.records.lines import SMALLEST_SHOWN, Line
from fkverify.records.results import Worst
from fkverify.running.storing import journal

_KINDS = ("budget", "rms", "bias", "nonfinite")
_MOST_LINES = 5
# Half a GiB and a few seconds, beside a check's other workers. An element seldom takes fewer than 8 operations.
_MOST_ON_THE_TAPE, _MOST_ELEMENTS = 1 << 24, 1 << 21


@dataclass(frozen=True)
class Blame:
    """Where in the source an error comes from."""

    lines: list[Line] = field(default_factory=list)  # the costliest first
    is_not_rounding: bool = False


def _blame(judge: Judge, case: Case, problem: Problem, worst: Worst | None) -> Blame:
    """A fault in one element is explained there: over the whole result, the honest roundings could outweigh it."""
    whole, values = cases.call_of(judge.op, judge.target, case, judge.device), list[float]()
    element = problem.element or (worst if problem.kind == "budget" else None)
    shape = judge.op.meaning.results[problem.output].shape_in(case)

    def call() -> dict[str, Tensor]:
        result = whole().get(problem.output)
        if not isinstance(result, Tensor) or list(result.shape) != shape:
            return {}
        if element:
            one = result.detach()[tuple(element.index)]
            values.append(float(one))  # first with roundings off
        return {problem.output: one if problem.element else result}

    found = account.of(lambda: call, _MOST_ON_THE_TAPE)
    lines = [line for line in found.lines if line.share >= SMALLEST_SHOWN]
    if problem.kind == "nonfinite":
        lines = [line for line in lines if line.error == math.inf]
    elif element and values and abs(values[0] - element.exact) > abs(element.got - element.exact) / 2:
        return Blame(is_not_rounding=found.is_all_followed)
    return Blame(source.with_functions(lines[:_MOST_LINES]))


def of(judge: Judge, case: Case, problem: Problem, outcome: Outcome) -> Blame:
    """The lines behind a problem. No rounding is blamed on a GPU, or beside a wrong formula."""
    is_wrong_formula = any(other.kind == "logic" and other.output == problem.output for other in outcome.problems)
    is_wrong_formula |= problem.output in judge.known_wrong(case).formulas
    is_small = case.elements <= _MOST_ELEMENTS
    may_be_rounding = problem.kind in _KINDS and problem.variety != SECOND_RUN and not is_wrong_formula
    is_logic = problem.kind == "logic" and outcome.had_logic_test
    if not is_small or not (is_logic or (may_be_rounding and judge.device.emulated)):
        return Blame()
    key = "blame", judge.op.name, judge.target.name, judge.budget.name, judge.device.label, case.digest(), problem

    def attempt() -> Blame:
        try:
            with journal.current().calling_target(key):
                if is_logic:
                    return Blame(logic_lines.of(judge, case, problem.output))
                worst = next((row.worst for row in outcome.rows if row.output == problem.output), None)
                return _blame(judge, case, problem, worst)
        except CannotVerify:
            return Blame()

    known = journal.current().once(key, attempt)
    return known if isinstance(known, Blame) else Blame()  # or else it cost a worker its life
