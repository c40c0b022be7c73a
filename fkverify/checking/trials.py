"""Runs each case of a check at most once, and keeps away from those that are like one that killed its process."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.errors import CannotVerify, Rejected
from fkverify.generating.space import Space
from fkverify.records.cases import Case
from fkverify.records.runs import Run
from fkverify.running import cores
from fkverify.running.lookahead import Lookahead

_BYTES_PER_ELEMENT = 256  # of a case's largest tensor: the reference and its errors hold it many times in float64
_MOST_DEATHS = 8  # each costs a new worker, and a hang its timeout


class CannotGoOn(Exception):
    """The remaining cases cannot be run. It says why."""


class DeviceLost(CannotGoOn):
    """The target has made the GPU unusable for this process."""


@dataclass
class _Lethal:
    """How a case that killed its process differs from the usual one."""

    dtype: str
    differences: AxisValues

    def is_like(self, space: Space, choice: Choice) -> bool:
        def goes_as_far(name: str, value: object) -> bool:
            axis = space.axes[name]
            if axis.kind != "size":
                return choice[name] == value
            return choice[name] >= value if value > axis.base else choice[name] <= value

        if not self.differences:  # nothing but its dtype is left to blame
            return space.dtype == self.dtype
        return all(goes_as_far(name, value) for name, value in self.differences.items())


class Trials:
    """The outcomes of a check's cases, in all of its dtypes."""

    def __init__(self, judge: Judge, run: Run) -> None:
        self._judge, self._run = judge, run
        self._outcomes: dict[int, Outcome] = {}
        self._lethal: list[_Lethal] = []
        self._deaths: list[Problem] = []
        self._ahead = Lookahead(self._in_a_fork, 0)
        self.explaining = 0.0  # the work that has gone into shrinking and explaining its findings

    def _in_a_fork(self, case: Case) -> Outcome | None:
        """A call that raised is left to the check's own process, since the fork may be the cause."""
        outcome = self._judge(case).plain()
        return None if outcome.failure else outcome

    @contextlib.contextmanager
    def on_all_cores(self, usual: Case) -> Iterator[None]:
        """In this block, the cases that are expected run in forks. A fork cannot use a GPU."""
        may_fork = self._judge.device.emulated and not self._deaths
        count = cores.available(bytes_each=_BYTES_PER_ELEMENT * usual.elements) if may_fork else 1
        with contextlib.closing(Lookahead(self._in_a_fork, count if count > 1 else 0)) as self._ahead:
            yield

    def expect(self, space: Space, choices: Iterable[Choice]) -> None:
        """Says which cases will be asked for next."""
        cases: dict[Hashable, Case] = {}
        for choice in choices if self._ahead.has_forks else ():
            with contextlib.suppress(CannotVerify):
                if (digest := (case := space.case(choice)).digest()) not in self._outcomes:
                    cases[digest] = case
        self._ahead.expect(cases)

    @property
    def configurations(self) -> int:
        """The most configurations that one autotuned kernel has, of those that ran so far."""
        return max([1, *(outcome.activity.most_configurations for outcome in self._outcomes.values())])

    @property
    def unchecked_threads(self) -> dict[str, str]:
        """By kernel: why it could not be checked for races."""
        return {name: why for each in self._outcomes.values() for name, why in each.activity.unchecked_threads.items()}

    @property
    def had_logic_test(self) -> bool:
        return any(outcome.had_logic_test for outcome in self._outcomes.values())

    def unpromised(self) -> list[Problem]:
        """The breaches of what the contract leaves unsaid. That two wrong runs differ is no news."""
        return [
            problem
            for outcome in self._outcomes.values()
            for problem in outcome.unpromised
            if problem.kind != "nondeterministic" or not outcome.problems
        ]

    def known(self, space: Space, choice: Choice) -> Outcome | None:
        """The outcome of a choice that has run."""
        with contextlib.suppress(Rejected):
            return self._outcomes.get(space.case(choice).digest())
        return None

    def work_of(self, space: Space, choice: Choice) -> float:
        return outcome.work if (outcome := self.known(space, choice)) else 0.0

    def of_case(self, case: Case) -> Outcome:
        """A case's outcome. A death is reported here and not shrunk, once for each way of dying."""
        digest = case.digest()
        if digest not in self._outcomes:
            outcome = self._judge(case, elsewhere=partial(self._ahead.take, digest))
            outcome = self._outcomes[digest] = outcome.plain()
            if outcome.fatal:
                self._died(case, outcome)
        return self._outcomes[digest]

    def _died(self, case: Case, outcome: Outcome) -> None:
        problem = outcome.problems[0]
        if problem not in self._deaths:
            self._run.findings.append(finding(self._judge, case, problem, outcome=outcome))
        self._deaths.append(problem)
        if self._judge.device.lost():
            raise DeviceLost("the crash left the GPU unusable for this process")
        if len(self._deaths) >= _MOST_DEATHS:
            raise CannotGoOn(f"the target has died or hung {_MOST_DEATHS} times")

    def of_choice(self, space: Space, choice: Choice) -> Outcome | None:
        """A choice's outcome. None if it is not run, for being like one that was fatal."""
        case = space.case(choice)
        if case.digest() in self._outcomes:
            return self._outcomes[case.digest()]
        if any(lethal.is_like(space, choice) for lethal in self._lethal):
            return None
        outcome = self.of_case(case)
        if outcome.fatal:
            differences = {name: choice[name] for name, axis in space.axes.items() if choice[name] != axis.base}
            self._lethal.append(_Lethal(space.dtype, differences))
        return outcome
