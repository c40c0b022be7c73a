"""Runs a space's cases, and turns their problems into distinct, shrunk findings."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from fkverify import work
from fkverify.checking import shortfall
from fkverify.checking.findings import finding, unexplained
from fkverify.checking.judge import Judge
from fkverify.checking.problems import Outcome, Problem
from fkverify.checking.substitutes import Substitute, Substitutes
from fkverify.checking.trials import Trials
from fkverify.declaring.choice import Choice, Extent
from fkverify.errors import CannotVerify, EmulationUnsupported, Rejected
from fkverify.generating import shrink
from fkverify.generating.space import Space
from fkverify.records.cases import FAR, Case
from fkverify.records.results import Finding, Gap
from fkverify.records.runs import Run
from fkverify.running.refusals import Cause, Failure
from fkverify.running.storing.recording import Progress

_MOST_SHRUNK = 12  # for one kind of problem; later cases are reported as they are, if they differ from all of those
_SHARE_OF_EXPLAINING = 1 / 2  # of the profile's budget of work, and on top of it
_APART = ("input-modified", "alias", "narrowed", "nondeterministic", "stream", "budget")  # faults that hide no other


def _without_crash(problems: list[Problem]) -> list[Problem]:
    return [problem for problem in problems if problem.kind != "crash"]


class Search:
    """Visits the cases of one dtype of a check, and reports what they show."""

    def __init__(
        self, judge: Judge, space: Space, run: Run, trials: Trials | None = None, progress: Progress | None = None
    ) -> None:
        self.judge, self.space, self.run = judge, space, run
        self._progress = progress or (lambda what, done, total: None)
        self._trials = trials or Trials(judge, run)
        self._substitutes = Substitutes(space, self._trials)
        self._smallest: dict[Problem, list[Choice]] = defaultdict(list)
        self._told: dict[Problem, list[tuple[Choice, Finding]]] = defaultdict(list)
        self._recorded: set[int] = set()
        self._substituted: set[int] = set()  # many declined cases may have one substitute
        self._visited: list[Case] = []
        self._ran: list[Case] = []  # those that the target did not decline, and the substitutes of the others
        self._declined_sizes: list[Failure] = []
        self._avoided = 0
        self.refused = 0

    def gap(self, what: str, reason: str, blocking: bool = False) -> None:
        judge = self.judge
        where = {"dtype": self.space.dtype, "device": judge.device.label}
        self.run.add_gap(Gap(judge.op.name, judge.target.name, what, reason, **where, blocking=blocking))

    def _takes_some_case(self) -> bool:
        """Whether the target takes some case in any dtype. A target that takes none is broken, whatever it raises."""
        spaces = (replace(self.space, dtype=dtype) for dtype in self.space.op.meaning.dtypes)
        for space in sorted(spaces, key=lambda space: space.dtype != self.space.dtype):
            usual = Substitutes(space, self._trials).usual
            if usual and (outcome := self._trials.of_choice(space, usual)) and not outcome.failure:
                return True
        return False

    def refuses_dtype(self) -> bool:
        """A target refuses a dtype if it takes no case near the usual one, and takes one in another dtype."""
        outcome = self._trials.of_choice(self.space, self.space.usual())
        if outcome is None or (failure := outcome.failure) is None:
            return False
        if failure.declined and self._substitutes.usual:
            return False
        if failure.declined and self._takes_some_case():
            self.gap(f"dtype {self.space.dtype}", failure.reason)
            return True
        if failure.mentions_a_gpu:
            raise CannotVerify(
                f"{self.judge.target.name} insists on a GPU, in a way that emulation cannot meet: {failure.reason}"
            )
        if failure.cause is Cause.UNSUPPORTED:
            advice = "; for the forward pass alone, declare the op with differentiable=[]" if outcome.rows else ""
            self.gap(f"dtype {self.space.dtype}", failure.reason + advice)
        return failure.cause is Cause.UNSUPPORTED

    def visit(self, choice: Choice, adds_rows: bool = True) -> float:
        """Checks one choice, or its substitute if it is declined. Returns the largest share of a budget used."""
        try:
            self._visited.append(case := self.space.case(choice))
        except Rejected:  # only a search draws such a one
            return 0.0
        outcome = self._outcome(choice)
        failure = outcome.failure if outcome and not case.may_refuse else None
        if outcome and failure and failure.declined:
            if substitute := self._substitutes.instead_of(choice):
                self._declined(choice, failure, substitute)
                self._take(choice, replace(outcome, problems=_without_crash(outcome.problems)))
                choice, outcome = substitute.choice, self._outcome(substitute.choice)
                self._substituted.add(self.space.case(choice).digest())
            elif self._may_decline(choice, failure):
                self.refused += 1
                self.gap(failure.reason, "the target declines such cases")
                outcome = replace(outcome, problems=_without_crash(outcome.problems))
        if outcome is None:
            return 0.0
        self._take(choice, outcome if adds_rows or outcome.problems else replace(outcome, rows=[]))
        if self.judge.glance and len(self._visited) == 1:  # the example itself
            self.judge.glance.note_wrong(self.judge.device.label, case, outcome.problems)
        return max((row.budget_used for row in outcome.rows), default=0.0)

    def _may_decline(self, choice: Choice, failure: Failure) -> bool:
        """Whether a refusal that has no substitute is a limit of the target's, and no crash."""
        case = self.space.case(choice)
        if self.space.promises_strides and not case.plain:
            return False
        is_about_values = case.example is not None and not case.sample and not failure.may_be_a_self_test
        return failure.cause is Cause.UNSUPPORTED or (is_about_values and self._substitutes.usual is not None)

    def is_right_on_the_usual_case(self) -> bool:
        """Whether it gives the right values there. If not, other cases would only show the same fault again."""
        usual = self._substitutes.usual
        outcome = self._trials.of_choice(self.space, usual) if usual else None
        return bool(outcome and not outcome.failure and all(one.kind in _APART for one in outcome.problems))

    def has_wrong_values_on_the_usual_case(self) -> bool:
        """Whether it fails there, if only by its budget."""
        outcome = self._trials.known(self.space, self.space.usual())
        is_over = outcome is not None and any(problem.kind == "budget" for problem in outcome.problems)
        return is_over or not self.is_right_on_the_usual_case()

    def beyond(self, changes: Choice) -> Choice:
        """The usual choice with these changes."""
        return replace((self._substitutes.usual or self.space.usual()) | changes, extent=changes.extent)

    def visit_beyond(self, changes: Choice) -> bool:
        """Checks the usual case with these changes, for its findings alone. Says whether the target took it."""
        choice = self.beyond(changes)
        if any(self.space.axes[name].kind == "size" for name in changes):  # the user's own, which are as any other
            self.visit(choice, adds_rows=False)
            return True
        try:
            outcome = self._outcome(choice)
        except Rejected:
            return True
        except EmulationUnsupported as error:
            self.gap("some cases beyond the example", str(error))
            return True
        if outcome is None or outcome.fatal:
            return True
        for problem in outcome.problems:
            self._report(choice, outcome, problem)
        if outcome.failure and outcome.failure.declined:
            for name in changes if len(changes) == 1 else ():
                what = (
                    "strided tensors"
                    if self.space.axes[name].kind == "layout"
                    else f"other values of {name.removesuffix(' values')}"
                )
                self.gap(what, f"it declines some: {outcome.failure.reason}")
            return False
        return True

    def _outcome(self, choice: Choice) -> Outcome | None:
        is_vast = FAR in choice.by_axis.values() or choice.extent is Extent.HUGE
        try:
            outcome = self._trials.of_choice(self.space, choice)
        except (MemoryError, RuntimeError) as error:
            if not is_vast or not (isinstance(error, torch.OutOfMemoryError) or "allocate" in str(error)):
                raise
            self.gap("offsets past 2**31", "there is not enough memory for the case")
            return None
        finally:
            if is_vast and not self.judge.device.lost():
                torch.cuda.empty_cache()
        self._avoided += outcome is None
        return outcome

    def _declined(self, choice: Choice, failure: Failure, substitute: Substitute) -> None:
        self.refused += 1
        kinds = [self.space.axes[name].kind for name in substitute.declined]
        if "size" in kinds:
            self._declined_sizes.append(failure)
        for name, kind in zip(substitute.declined, kinds, strict=True):
            # Each layout and option is also tried alone, so naming those is enough.
            if kind != "size" and kinds.count(kind) == 1 and (kind == "option" or len(kinds) == 1):
                self.gap(f"{name} {choice[name]}", failure.reason)

    def _record(self, case: Case, outcome: Outcome, is_harsh: bool = False) -> list[Problem]:
        """Adds what a case measured to the run. Returns the problems that are still to be reported.

        A harsh case, whose values the budget cannot judge, is listed as not covered and has no part in a pass.
        """
        digest = case.digest()
        if outcome.fatal or (digest in self._substituted and digest in self._recorded):
            return []
        self._recorded.add(digest)
        if not (outcome.failure and outcome.failure.declined):
            self._ran.append(case)
        for row in outcome.rows if outcome.problems or not is_harsh else ():
            self.run.add_row(row)
        for output in outcome.without_backward:
            self.gap("backward", f"`{output}` has no grad_fn")
        for what, reason in outcome.notes.items():
            self.gap(what, reason)
        if outcome.failure and outcome.failure.cause is Cause.NO_GPU and not case.may_refuse:
            self.gap("some cases", f"PyTorch needs a GPU for them: {outcome.failure.reason}", blocking=True)
            return _without_crash(outcome.problems)
        return outcome.problems

    def _take(self, choice: Choice, outcome: Outcome) -> None:
        is_harsh = self.space.softened(choice) != choice
        if is_harsh:  # there, even a mask of -1e6 is another function than one of -inf
            outcome = replace(outcome, problems=[problem for problem in outcome.problems if problem.kind != "logic"])
        for problem in self._record(self.space.case(choice), outcome, is_harsh):
            self._report(choice, outcome, problem)

    def visit_captured(self, case: Case) -> None:
        """Real tensors are reported as they are, and have no substitute."""
        outcome = self._trials.of_case(case)
        problems, failure = self._record(case, outcome), outcome.failure
        if failure and failure.declined and (failure.cause is Cause.UNSUPPORTED or self._takes_some_case()):
            self.refused += 1
            self.gap("a captured call", f"the target declines it: {failure.reason}", blocking=True)
            problems = _without_crash(problems)
        self.run.findings += [finding(self.judge, case, problem, outcome=outcome) for problem in problems]

    def _problems(self, choice: Choice) -> list[Problem]:
        try:
            outcome = self._trials.of_choice(self.space, choice)
            failure = outcome.failure if outcome and any(one.kind == "crash" for one in outcome.problems) else None
            if outcome and failure and failure.declined and self._substitutes.instead_of(choice):
                return _without_crash(outcome.problems)
        except CannotVerify:
            return []
        return outcome.problems if outcome and not outcome.fatal else []

    def _may_explain(self) -> bool:
        return self._trials.explaining < _SHARE_OF_EXPLAINING * self.space.profile.work

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        with work.metered() as meter:
            yield
        self._trials.explaining += meter.seconds

    def _still_fails(self, problem: Problem, simpler: Choice) -> bool:
        """Once the share of work is spent, shrinking has only the cases that have run."""
        if not (self._may_explain() or self._trials.known(self.space, simpler)):
            return False
        with self._explaining():
            return problem in self._problems(simpler)

    def _announce(self, choice: Choice, problem: Problem) -> None:
        """Shows a finding before it is shrunk and explained, and has it saved in case the run ends there."""
        self.run.findings.append(unexplained(self.judge, self.space.case(choice), problem))
        self._progress(f"{self.space.op.name} {self.space.dtype}, shrinking", 0, 1)
        self.run.findings.pop()

    def _report(self, choice: Choice, outcome: Outcome, problem: Problem) -> None:
        known = self._smallest[problem]
        if any(shrink.contains(self.space, choice, smallest) for smallest in known):
            return
        self._announce(choice, problem)
        if len(known) < _MOST_SHRUNK and choice.extent is not Extent.HUGE:
            choice = shrink.shrink(self.space, choice, partial(self._still_fails, problem))
            outcome = self._trials.of_case(self.space.case(choice))
            problem = next(same for same in outcome.problems if same == problem)
        repeated = any(shrink.contains(self.space, choice, smallest, any_size=True) for smallest in known)
        known.append(choice)
        if repeated:
            return
        for smallest, earlier in self._told[problem]:  # a more general finding replaces its special cases
            if shrink.contains(self.space, smallest, choice, any_size=True) and earlier in self.run.findings:
                self.run.findings.remove(earlier)
        # Finding the line of a wrong formula takes seconds, and its other outputs and dtypes would show the same.
        is_located = problem.kind == "logic" and any(one.kind == "logic" for one in self.run.findings)
        with_lines = not is_located and (self._may_explain() or not self.run.findings)
        with self._explaining():
            needs = shrink.needs(self.space, choice)
            found = finding(self.judge, self.space.case(choice), problem, needs, outcome, with_lines)
        self.run.findings.append(found)
        self._told[problem].append((choice, found))

    def conclude(self) -> None:
        """Says what the target's refusals and deaths have left out."""
        visited, ran = self._visited, self._ran
        if milder := ", ".join(map(str, self.space.milder_values.values())):
            tried = "the budget bounds little there, so each had one case, which is not counted"
            self.gap("the harshest values", f"{tried}; the other {self.space.dtype} cases took {milder}")
        if self._avoided:
            self.gap("cases like the one that it died on", f"{self._avoided} of {len(visited)} were not run")
        if declined := self._declined_sizes:
            moved = f"{len(declined)} of {len(visited)} {self.space.dtype} cases were moved to sizes that it takes"
            self.gap("some sizes", f"{moved}: {declined[0].reason}")
        for what, reason in shortfall.of(self.space, visited, ran, self.refused, is_whole=not self.run.findings):
            self.gap(what, reason, blocking=True)
