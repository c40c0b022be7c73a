"""What a contract does not promise: it is listed as not covered, or tried a little and told in one warning."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.checking import gross, narrowing
from fkverify.checking.advice import EMPTY_NEED
from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.problems import Problem
from fkverify.checking.substitutes import Substitutes
from fkverify.checking.trials import Trials
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.errors import Rejected
from fkverify.generating.space import Space
from fkverify.records.results import Finding

NOT_TRIED = {"strided": "strided tensors", "deterministic": "determinism", "empty": "empty tensors"}


class EmptyTensors:
    """Tries them in one dtype, where the contract is silent. Raising is a warning, and a wrong result a finding."""

    def __init__(self, judge: Judge, space: Space, trials: Trials) -> None:
        self._judge, self._space, self._trials = judge, space, trials
        self.not_covered: dict[str, str] = {}
        self.warnings: list[tuple[str, str]] = []  # each with its kind
        self.findings: list[Finding] = []

    def _try(self, usual: Choice, settings: AxisValues) -> None:
        what = NOT_TRIED["empty"]
        try:
            before, outcome = (self._trials.of_choice(self._space, choice) for choice in (usual, usual | settings))
        except Rejected as error:
            self.not_covered[what] = str(error)
            return
        if before is None or outcome is None or outcome.fatal:
            return
        if outcome.failure and outcome.failure.declined:
            self.not_covered[what] = f"it declines them: {outcome.failure.reason}"
            return
        failing = {problem.output for problem in before.problems}
        for problem in (problem for problem in outcome.problems if problem.output not in failing):
            if problem.kind == "crash":
                advice = "if it never gets one, say Contract(empty=False)"
                self.warnings.append(("empty", f"on an empty tensor, {problem.message}; {advice}"))
            else:
                case = self._space.case(usual | settings)
                self.findings.append(finding(self._judge, case, problem, {EMPTY_NEED: "empty"}, outcome))

    def run(self) -> None:
        contract = self._space.contract
        if contract.empty is None and contract.other_sizes and (usual := Substitutes(self._space, self._trials).usual):
            for settings in self._space.empty():
                self._try(usual, settings)


def of_all_cases(unpromised: list[Problem]) -> Iterator[tuple[str, str]]:
    """The warnings for what any case may show."""

    def outputs(kind: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(problem.output for problem in unpromised if problem.kind == kind))

    if names := outputs("nondeterministic"):
        differ = f"two runs differ in {', '.join(names)}, each within its budget"
        yield "nondeterministic", f"{differ}; if they may, say Contract(deterministic=False)"
    for problem in (problem for problem in unpromised if problem.kind == gross.AT_OTHER_SIZES):
        yield problem.kind, f"{problem.message}; to hold it to the budget there, give a function and `sizes`"
    for problem in (problem for problem in unpromised if problem.kind == narrowing.KIND):
        yield problem.kind, f"{problem.message}; if it may, say Contract(narrow=True)"
