"""Runs a space's cases, and turns their problems into distinct, shrunk findings."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace

import torch

from fkverify import budgets, refusals, shrink
from fkverify.cases import FAR, Case
from fkverify.errors import CannotVerify
from fkverify.execution import materialise
from fkverify.generate import Space
from fkverify.judge import Judge, Outcome, Problem
from fkverify.op import Choice
from fkverify.runs import EMULATED, Finding, Gap, Run

_SPELLED_OUT = 8  # elements up to which a tensor's values are printed
_MOST_SHRUNK = 12  # for one kind of problem; later cases are reported as they are, if they differ from all of those
_ABOUT_VALUES = ("budget", "nonfinite", "nondeterministic", "choice")


class DeviceLost(Exception):
    """The target has made the GPU unusable for this process."""


def _spell(values: object) -> str:
    return f"[{', '.join(map(_spell, values))}]" if isinstance(values, list) else f"{values:.9g}"


def finding(judge: Judge, case: Case, problem: Problem, needs: Choice | None = None) -> Finding:
    """Says all that a reader needs. Each note costs one more run of the case."""
    kind, notes, alive = problem.kind, [], not judge.device.lost()
    tensors = materialise(judge.op, case)
    spelled = {name: _spell(tensor.tolist()) for name, tensor in tensors.items() if 0 < tensor.numel() <= _SPELLED_OUT}
    notes.append(f"{'case' if case.file else 'smallest case'}: {case.describe(dict(judge.op.options), spelled)}")
    if case.may_refuse:
        notes.append("these shapes do not match: the right answer is an error, or the broadcast result")
    if alive and not case.plain and problem not in judge(case.made_plain(), tensors).problems:
        kind = "layout" if kind in _ABOUT_VALUES else kind
        notes.append("passes on contiguous tensors")
    elif alive and kind in ("budget", "nonfinite", "rms", "bias") and judge.budget.name != "relaxed":
        relaxed = replace(judge, budget=budgets.load("relaxed"))(case)
        if all(each.output != problem.output for each in relaxed.problems):
            notes.append("passes at --budget relaxed")
    labels = [f"{name}: {value}" for name, value in (needs or {}).items()]
    where = judge.target.name, case.dtype, judge.device.label
    return Finding(kind, judge.op.name, problem.output, case, problem.message, *where, notes, labels)


class Search:
    def __init__(self, judge: Judge, space: Space, run: Run) -> None:
        self.judge, self.space, self.run = judge, space, run
        self._outcomes: dict[int, list[Problem]] = {}
        self._smallest: dict[Problem, list[Choice]] = defaultdict(list)
        self._told: dict[Problem, list[tuple[Choice, Finding]]] = defaultdict(list)

    def _gap(self, what: str, reason: str, blocking: bool = False) -> None:
        judge = self.judge
        self.run.add_gap(
            Gap(judge.op.name, judge.target.name, what, reason, self.space.dtype, judge.device.label, blocking)
        )

    def _judge(self, case: Case) -> Outcome:
        outcome = self.judge(case)
        self._outcomes[case.digest()] = outcome.problems
        if outcome.error and self.judge.device.lost():
            self.run.findings += [finding(self.judge, case, problem) for problem in outcome.problems]
            raise DeviceLost
        return outcome

    def _problems(self, choice: Choice) -> list[Problem]:
        case = self.space.case(choice)
        if case.digest() not in self._outcomes:
            try:
                self._judge(case)
            except CannotVerify:
                return []
        return self._outcomes[case.digest()]

    def refuses_dtype(self) -> bool:
        """A target refuses a dtype if it declines the usual case, which it accepts in another dtype."""
        error = self._judge(self.space.case(self.space.usual())).error
        if error is None:
            return False
        if self.judge.device.label == EMULATED and refusals.is_about_the_device(error):
            raise CannotVerify(
                f"{self.judge.target.name} insists on a GPU, and emulation uses CPU tensors; allocate on an input's "
                f"device, not on 'cuda': {refusals.reason(error)}"
            )
        others = (replace(self.space, dtype=dtype) for dtype in self.space.op.dtypes if dtype != self.space.dtype)
        if refusals.is_deliberate(error) and (
            isinstance(error, NotImplementedError)
            or any(not self._judge(each.case(each.usual())).error for each in others)
        ):
            self._gap(f"dtype {self.space.dtype}", refusals.reason(error))
            return True
        return False

    def _without_refused_layouts(self, choice: Choice, error: BaseException) -> Choice | None:
        """The choice with plain layouts, if it is those that the target declined."""
        layouts = {name: axis.values[0] for name, axis in self.space.axes.items() if axis.kind == "layout"}
        odd = [name for name in layouts if choice[name] != layouts[name]]
        if not odd or any(problem.kind == "crash" for problem in self._problems({**choice, **layouts})):
            return None
        if len(odd) == 1:  # each layout is also tried alone, so naming these is enough
            self._gap(f"{odd[0]} {choice[odd[0]]}", refusals.reason(error))
        return {**choice, **layouts}

    def visit(self, choice: Choice) -> float:
        """Checks one choice. Returns the largest share of a budget that it used."""
        case, vast = self.space.case(choice), FAR in choice.values() or choice.get("huge")
        try:
            outcome = self._judge(case)
        except (MemoryError, RuntimeError) as error:
            if not vast or not (isinstance(error, torch.OutOfMemoryError) or "allocate" in str(error)):
                raise
            self._gap("offsets past 2**31", "there is not enough memory for the case")
            return 0.0
        finally:
            if vast and not self.judge.device.lost():
                torch.cuda.empty_cache()
        if outcome.error and outcome.problems and refusals.is_deliberate(outcome.error):
            if plain := self._without_refused_layouts(choice, outcome.error):
                return self.visit(plain)
            if isinstance(outcome.error, NotImplementedError):
                self._gap(refusals.reason(outcome.error), "the target says that it is not implemented")
                outcome.problems = [problem for problem in outcome.problems if problem.kind != "crash"]
        self._record(outcome)
        for problem in outcome.problems:
            self._report(choice, problem)
        return max((row.budget_used for row in outcome.rows), default=0.0)

    def visit_captured(self, case: Case) -> None:
        """Real tensors are reported as they are."""
        outcome = self._judge(case)
        self._record(outcome)
        self.run.findings += [finding(self.judge, case, problem) for problem in outcome.problems]

    def _record(self, outcome: Outcome) -> None:
        for row in outcome.rows:
            self.run.add_row(row)
        for output in outcome.without_backward:
            self._gap("backward", f"`{output}` has no grad_fn")

    def _report(self, choice: Choice, problem: Problem) -> None:
        known = self._smallest[problem]
        if any(shrink.contains(self.space, choice, smallest) for smallest in known):
            return
        if len(known) < _MOST_SHRUNK and not choice.get("huge"):
            choice = shrink.shrink(self.space, choice, lambda simpler: problem in self._problems(simpler))
            problem = next(each for each in self._problems(choice) if each == problem)
        repeated = any(shrink.contains(self.space, choice, smallest, any_size=True) for smallest in known)
        known.append(choice)
        if repeated:
            return
        for smallest, earlier in self._told[problem]:  # a more general finding replaces its special cases
            if shrink.contains(self.space, smallest, choice, any_size=True) and earlier in self.run.findings:
                self.run.findings.remove(earlier)
        self.run.findings.append(
            finding(self.judge, self.space.case(choice), problem, shrink.needs(self.space, choice))
        )
        self._told[problem].append((choice, self.run.findings[-1]))
