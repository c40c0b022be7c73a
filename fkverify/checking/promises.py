"""What a contract does not promise: it is listed as not covered, or tried a little and told in one warning."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.checking import narrowing
from fkverify.checking.problems import Problem
from fkverify.checking.substitutes import Substitutes
from fkverify.checking.trials import Trials
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.errors import Rejected
from fkverify.generating.space import Space

NOT_TRIED = {"strided": "strided tensors", "deterministic": "determinism", "empty": "empty tensors"}


class Unsaid:
    """Tries, in one dtype, what the contract leaves unsaid. Its cases add no rows and no findings."""

    def __init__(self, space: Space, trials: Trials) -> None:
        self._space, self._trials = space, trials
        self.not_covered: dict[str, str] = {}

    def _new_problems(self, usual: Choice, settings: AxisValues, what: str) -> list[Problem] | None:
        """The problems that the settings add. None if they could not be tried, or were declined."""
        try:
            before, outcome = (self._trials.of_choice(self._space, choice) for choice in (usual, usual | settings))
        except Rejected as error:
            self.not_covered[what] = str(error)
            return None
        if before is None or outcome is None or outcome.fatal:
            return None
        if outcome.failure and outcome.failure.declined:
            self.not_covered[what] = f"it declines them: {outcome.failure.reason}"
            return None
        failing = {problem.output for problem in before.problems}
        return [problem for problem in outcome.problems if problem.output not in failing]

    def _empty(self, usual: Choice) -> Iterator[str]:
        for settings in self._space.empty():
            if problems := self._new_problems(usual, settings, NOT_TRIED["empty"]):
                yield f"on an empty tensor, {problems[0].message}; if it never gets one, say Contract(empty=False)"
                return

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each with its kind."""
        if self._space.contract.empty is None and (usual := Substitutes(self._space, self._trials).usual):
            yield from (("empty", message) for message in self._empty(usual))


def of_all_cases(unpromised: list[Problem]) -> Iterator[tuple[str, str]]:
    """The warnings for what any case may show."""

    def outputs(kind: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(problem.output for problem in unpromised if problem.kind == kind))

    if names := outputs("nondeterministic"):
        differ = f"two runs differ in {', '.join(names)}, each within its budget"
        yield "nondeterministic", f"{differ}; if they may, say Contract(deterministic=False)"
    for problem in (problem for problem in unpromised if problem.kind == narrowing.KIND):
        yield problem.kind, f"{problem.message}; if it may, say Contract(narrow=True)"
