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
from fkverify.records.contracts import Contract

NOT_TRIED = {"strided": "strided tensors", "deterministic": "determinism", "empty": "empty tensors"}
_LAYOUTS = ("sliced", "transposed", "expanded")  # other row strides, other column strides, and what `.sum()` sends back


class Unsaid:
    """For one dtype. The cases that it runs add no rows and no findings."""

    def __init__(self, space: Space, trials: Trials) -> None:
        self._space, self._trials = space, trials
        self.not_covered: dict[str, str] = {}

    def _new_problems(self, usual: Choice, settings: AxisValues, what: str) -> list[Problem] | None:
        """None if it could not be tried, or was declined."""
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

    def _strided(self, usual: Choice) -> Iterator[str]:
        """All tensors at once, and one by one only if that goes wrong."""
        space, what = self._space, NOT_TRIED["strided"]
        wrong: dict[str, None] = {}
        for layout in _LAYOUTS:
            axes = [name for name in space.strided_axes() if layout in space.axes[name].values and name not in wrong]
            if axes and self._new_problems(usual, dict.fromkeys(axes, layout), what) != []:
                wrong |= {name: None for name in axes if self._new_problems(usual, {name: layout}, what)}
        if names := [name.removesuffix(" layout") for name in space.axes if name in wrong]:
            advice = "if it takes only contiguous tensors, say Contract(strided=False)"
            if sent := [name for name in names if name not in space.op.meaning.positional]:
                advice = f"autograd picks the layout of {sent[0]}, as after `.sum()`, so make it contiguous; {advice}"
            yield f"wrong on a strided {', '.join(names)}; {advice}"

    def _empty(self, usual: Choice) -> Iterator[str]:
        for settings in self._space.empty():
            if problems := self._new_problems(usual, settings, NOT_TRIED["empty"]):
                yield f"on an empty tensor, {problems[0].message}; if it never gets one, say Contract(empty=False)"
                return

    def warnings(self) -> Iterator[tuple[str, str]]:
        """Each with its kind."""
        contract = self._space.contract
        if None not in (contract.strided, contract.empty):
            return
        if (usual := Substitutes(self._space, self._trials).usual) is not None:
            yield from (("layout", message) for message in (self._strided(usual) if contract.strided is None else ()))
            yield from (("empty", message) for message in (self._empty(usual) if contract.empty is None else ()))


def of_all_cases(unpromised: list[Problem], contract: Contract) -> Iterator[tuple[str, str]]:
    """The warnings for what any case may show."""

    def outputs(kind: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(problem.output for problem in unpromised if problem.kind == kind))

    if names := outputs("input-modified"):
        yield "input-modified", f"it overwrites {', '.join(names)}; if it may, say Contract(in_place={names!r})"
    if names := outputs("nondeterministic"):
        differ = f"two runs differ in {', '.join(names)}, each within its budget"
        yield "nondeterministic", f"{differ}; if they may, say Contract(deterministic=False)"
    yield from ((problem.kind, problem.message) for problem in unpromised if problem.kind == narrowing.KIND)
