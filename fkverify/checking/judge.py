"""The properties that every op must have, checked on one case."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fkverify import emulation, work
from fkverify.analysis.explaining import origins
from fkverify.checking import batches, forms, gross, logic, narrowing
from fkverify.checking.accuracy import Accuracy, KnownWrong
from fkverify.checking.glance import Glance
from fkverify.checking.problems import SECOND_RUN, Outcome, Problem, first_of
from fkverify.declaring.meaning import Role
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.emulation.triton import as_ptx, machine
from fkverify.errors import KernelFault
from fkverify.generating.tensors import materialise
from fkverify.hooks import activity, autotuning
from fkverify.numerics.tally import Tally
from fkverify.records import cases, contracts
from fkverify.records.budgets import MEASURED, Budget
from fkverify.records.cases import Case
from fkverify.records.contracts import Contract
from fkverify.running import refusals
from fkverify.running.arena import POISONS, differing_bits, is_poison
from fkverify.running.devices import Device
from fkverify.running.execution import Execution, execute
from fkverify.running.refusals import Cause, Failure
from fkverify.running.storing import journal

# For a case of several calls: the kind of its finding, what comes first, and the likely cause.
_BESIDE_ANOTHER = "interleaved", "another call before its backward pass", "it shares a buffer or state"
_AFTER_AN_UPDATE = "stale", "an earlier call, before the inputs were changed in place,", "it keeps what it made of them"
_BACKWARD_AGAIN = "second-backward", "an earlier backward pass", "that one overwrites what the forward pass saved"
# Scores past 2**32 are held to a hundredth: float64 itself has only six digits of their differences.
_OF_FAR_SCORES = 0.01
_VARIES = "its programs may race, or its autotuner may lack `reset_to_zero` or `restore_value`"


def _other_call(case: Case) -> tuple[str, str, str] | None:
    if case.between:
        return _BESIDE_ANOTHER
    if case.before:
        return _AFTER_AN_UPDATE
    return _BACKWARD_AGAIN if case.backward_twice else None


@contextlib.contextmanager
def _with_worst_scheduling(case: Case) -> Iterator[None]:
    """Adds what a GPU does only at times: another order of programs, and for a sample an autotuner's trials.

    A sample's Triton kernels also have their threads checked.
    """
    with contextlib.ExitStack() as stack:
        if case.is_one_call:  # whatever goes wrong in the others is put down to their other call
            stack.enter_context(machine.staggered())
            if case.sample:
                stack.enter_context(autotuning.as_first_calls())
                stack.enter_context(as_ptx.checking_threads())
        yield


@dataclass(frozen=True)
class Judge:
    """Runs a case on a target, and says what is wrong with it."""

    op: Op
    target: Target
    budget: Budget
    device: Device
    contract: Contract = contracts.PROMISING
    glance: Glance | None = field(default=None, compare=False)

    def _accuracy(self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]) -> Accuracy:
        subject = self.op, self.target.name, self.budget, self.device.label
        return Accuracy(*subject, case, values, results, self.contract.narrow, self.known_wrong(case))

    def known_wrong(self, case: Case) -> KnownWrong:
        return self.glance.known_wrong(self.device.label, case) if self.glance else KnownWrong()

    def tally(self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]) -> list[Tally]:
        """Measures results against the reference."""
        return self._accuracy(case, values, results).tallies()[0]

    def _malformed(self, case: Case, name: str, got: Any, notes: dict[str, str]) -> Problem | None:
        return forms.malformed(self.op, case, self.device.torch, name, got, notes)

    def _crash(self, case: Case, run: Execution) -> list[Problem]:
        output = (
            self.op.meaning.output_names[0]
            if run.stage == "forward"
            else self.op.meaning.name_of_gradient(case.requires_grad[0])
        )
        if isinstance(run.error, KernelFault) and run.error.kind != "crash":
            return [Problem(run.error.kind, output, str(run.error))]
        if run.error is None or (case.may_refuse and not self.device.lost()):
            return []
        name, lines = type(run.error).__name__, str(run.error).strip().splitlines() or [""]
        text = " ... ".join(dict.fromkeys([lines[0], lines[-1].strip()]))[:500]
        where = f" (at {line})" if (line := origins.raised_at(run.error)) else ""
        return [Problem("crash", output, f"the {run.stage} pass raised {name}: {text}{where}", name)]

    def at_a_glance_first(self, case: Case) -> Outcome:
        """Judges a case that is too large to be run twice, unless one run leaves a doubt."""
        return replace(self, glance=Glance(self.contract, is_for_every_case=True))(case)

    def __call__(
        self, case: Case, values: dict[str, Tensor] | None = None, elsewhere: Callable[[], Outcome | None] | None = None
    ) -> Outcome:
        """Judges a case. `values` take the place of the case's own. `elsewhere` may have its outcome from a fork."""
        subject = self.op.name, self.target.name, self.budget.name, self.device.label
        key = *subject, case.digest(), values is None, self.contract.narrow
        known = journal.current().recall(key)
        if isinstance(known, journal.Death):
            problem = Problem("crash", self.op.meaning.output_names[0], known.message, known.variety)
            return Outcome([problem], failure=Failure(Cause.CRASH, known.message), fatal=True)
        if known is None and elsewhere and (known := elsewhere()):
            journal.current().note(key, known)
        if known is not None:
            activity.report(known.activity)
            work.spend(known.work)
            return known
        emulation.seed_order(case.digest())
        with activity.observed() as seen, self._configured(case) as chosen, work.metered() as meter:
            is_glanced = values is None and self.glance is not None and self.glance.applies(case)
            placed = self._on_device(case, values)
            if values is None and (reshaped := forms.with_its_own_shapes(self.op, case, placed)) is not case:
                case, placed = reshaped, self._on_device(reshaped)
            outcome = (self._at_a_glance(key, case, placed) if is_glanced else None) or self._judge(key, case, placed)
        outcome.activity, outcome.configurations, outcome.case = seen, dict(chosen), case
        outcome.work, outcome.work_of_a_run = meter.seconds, meter.largest_part
        journal.current().note(key, outcome.plain(), start_afresh=outcome.fatal)
        return outcome

    def _configured(self, case: Case) -> contextlib.AbstractContextManager[dict[str, str]]:
        """A block in which the case's autotune configuration runs.

        On a GPU, an autotuner chooses for itself unless the case says otherwise.
        """
        if case.configuration is None and not self.device.emulated:
            return contextlib.nullcontext({})
        return autotuning.choosing(case.configuration or 0)

    def _on_device(self, case: Case, values: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        work.spend(work.CASE_ELEMENT * sum(math.prod(recipe.filled_shape) for recipe in case.tensors.values()))
        values = {name: each.to(self.device.torch) for name, each in (values or materialise(self.op, case)).items()}
        return values | {name: values[name].expand(recipe.shape) for name, recipe in case.tensors.items()}

    def _run_with_worst_scheduling(self, case: Case, values: dict[str, Tensor], poison: int) -> Execution:
        """Runs the case, and its other calls if it has any, in the order that is likeliest to show a fault."""
        other = case.between or case.before
        with _with_worst_scheduling(case):
            with_values = (other, self._on_device(other)) if other else None
            return execute(self.op, self.target, case, values, self.device, poison, with_values)

    def _at_a_glance(self, key: journal.Key, case: Case, values: dict[str, Tensor]) -> Outcome | None:
        """The outcome of one run. None if its values must be judged in full."""
        assert self.glance is not None
        with journal.current().calling_target(key):
            run = self._run_with_worst_scheduling(case, values, POISONS[0])
            outcome = self._all_but_values(case, values, run, run)
        if outcome.fatal or (run.error and not run.results and case.is_one_call):
            return outcome
        if run.error or run.without_backward or any(self._malformed(case, *named, {}) for named in run.results.items()):
            return None
        if self.glance.is_for_every_case:
            return outcome if self.glance.is_near(self._accuracy(case, values, run.results)) else None
        if not case.beyond:
            return outcome if self.glance.repeats_the_example(self.device.label, case, run.results) else None
        accuracy, known = self._accuracy(case, values, run.results), len(outcome.problems)
        if not self.glance.is_near(accuracy):
            return None
        if self.budget.name == MEASURED and not self.contract.approximates:
            outcome.problems += accuracy.of_small_elements()
        self._test_logic(key, accuracy, outcome)
        return outcome if len(outcome.problems) == known else None

    def _judge(self, key: journal.Key, case: Case, values: dict[str, Tensor]) -> Outcome:
        """The case runs twice, with two poisons."""
        alone = replace(case, backward_twice=None) if case.backward_twice else case
        with journal.current().calling_target(key):
            first = execute(self.op, self.target, alone, values, self.device, POISONS[0])
            second = first if first.error else self._run_with_worst_scheduling(case, values, POISONS[1])
            outcome = self._all_but_values(case, values, first, second)
        if outcome.fatal or not (first.error or first.results.keys() >= case.upstream.keys()):
            return outcome
        for name in first.without_backward:  # no gradient was sent into it, so none is into the reference's
            sent = self.op.meaning.name_of_gradient(name)
            values = values | {sent: torch.zeros_like(values[sent])}
        self._judge_values(key, case, values, first, second, outcome)
        return outcome

    def _all_but_values(self, case: Case, values: dict[str, Tensor], first: Execution, second: Execution) -> Outcome:
        """What the runs raised, what they did to memory, and the form of their results."""
        fatal = second.error is not None and self.device.lost()
        outcome = Outcome(self._crash(case, second), without_backward=first.without_backward, fatal=fatal)
        outcome.overwritten = list(first.modified)
        if second.error:
            outcome.error = second.error
            outcome.failure = refusals.classify(second.error, self.device.emulated, second.raised_after_a_launch)
        if fatal:
            outcome.failure = Failure(Cause.CRASH, outcome.problems[0].message)
            return outcome
        gross.excuse_a_refusal(case, self.contract, outcome)
        self._judge_memory(case, first, second, outcome)
        outputs = self.op.meaning.output_names
        if not first.error and not first.results.keys() >= case.upstream.keys():
            outcome.problems.append(Problem("shape", outputs[0], f"it must return ({', '.join(outputs)})"))
            return outcome
        forms.judge(self.op, case, values, first, self.contract.in_place or (), outcome)
        if case.batched:
            run = partial(execute, self.op, self.target, device=self.device, poison=POISONS[0])
            outcome.problems += batches.problems(case, values, first, run)
        return outcome

    def _judge_values(
        self,
        key: journal.Key,
        case: Case,
        values: dict[str, Tensor],
        first: Execution,
        second: Execution,
        outcome: Outcome,
    ) -> None:
        measurable, unsteady = self._measurable(case, first, second, outcome)
        accuracy = self._accuracy(case, values, measurable)
        outcome.rows, problems = accuracy.judged()
        outcome.problems += problems
        if outcome.rows and not problems and case.is_one_call and case.plain:
            self._judge_digits(accuracy, outcome)
        if unsteady:
            outcome.problems += self._of_the_second_run(replace(accuracy, results=measurable | unsteady), problems)
        if not second.error and measurable.keys() == first.results.keys() and case.is_one_call:
            self._test_logic(key, accuracy, outcome)
        if self.glance and case.sample and case.is_one_call and not unsteady:
            self.glance.remember(self.device.label, case, measurable)
        if case.beyond and any(problem.kind != "input-modified" for problem in outcome.problems):
            unrounded = self._unrounded(key, accuracy, None).results if outcome.had_logic_test else {}
            gross.keep_gross_faults(accuracy, outcome, unrounded)

    def _test_logic(self, key: journal.Key, accuracy: Accuracy, outcome: Outcome) -> None:
        is_far = accuracy.case.beyond == cases.SCORES
        if is_far or logic.applies(accuracy, is_suspect=any(problem.is_gross for problem in outcome.problems)):
            approximates = max(self.contract.approximates, _OF_FAR_SCORES if is_far else 0.0)
            logic.judge(accuracy, partial(self._unrounded, key, accuracy), approximates, outcome)

    def _judge_digits(self, accuracy: Accuracy, outcome: Outcome) -> None:
        """Looks for the digits that a result within its budget may still have lost."""
        case, contract = accuracy.case, self.contract
        if case.sample and not contract.narrow:
            narrowing.judge(accuracy, outcome)
        if all(row.budget.arithmetic == MEASURED for row in outcome.rows) and not contract.approximates:
            outcome.problems += accuracy.of_small_elements()

    def _unrounded(self, key: journal.Key, accuracy: Accuracy, variation: logic.Variation | None) -> logic.Unrounded:
        with journal.current().calling_target(key):
            return logic.run_unrounded(accuracy, self.target, self.device, variation)

    def _measurable(
        self, case: Case, first: Execution, second: Execution, outcome: Outcome
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The first run's results that have the right form, and those of the second that may differ and do."""
        measurable, unsteady = {}, {}
        for name, got in first.results.items():
            again: Any = got if second.error else second.results.get(name)
            problem = self._malformed(case, name, got, outcome.notes) or self._malformed(case, name, again, {})
            if problem := problem or self._unwritten(name, got, again):
                outcome.problems.append(problem)
                continue
            measurable[name] = got
            if self.contract.deterministic and not (case.before or case.backward_twice):
                outcome.problems += self._unrepeatable(case, name, got, again)
            elif differing_bits(got, again).any():
                unsteady[name] = again
                if self.contract.deterministic is None and case.is_one_call:
                    outcome.unpromised += self._unrepeatable(case, name, got, again)
        return measurable, unsteady

    @staticmethod
    def _of_the_second_run(accuracy: Accuracy, known: list[Problem]) -> list[Problem]:
        """Results that may differ from run to run must be right in both."""
        problems = [problem for problem in accuracy.judged()[1] if problem not in known]
        if (other_call := _other_call(accuracy.case)) is None:
            cause = f"only {SECOND_RUN} is wrong: {_VARIES}"
            return [replace(one, message=f"{one.message}; {cause}", variety=SECOND_RUN) for one in problems]
        kind, first, cause = other_call
        return [Problem(kind, one.output, f"{first} makes it wrong: {cause}; {one.message}") for one in problems]

    def _judge_memory(self, case: Case, first: Execution, second: Execution, outcome: Outcome) -> None:
        for name, stage in first.modified.items():
            if name in self.op.meaning.with_role(Role.IN_PLACE) or contracts.covers(self.contract.in_place or (), name):
                continue
            message = f"the {stage} pass overwrote `{name}`"
            if self.op.meaning.gradients and not case.requires_grad:
                message += ", though no gradient was wanted"
            outcome.problems.append(Problem("input-modified", name, message, message))
        output = self.op.meaning.output_names[0]
        for what in (first.spilled or second.spilled)[:1]:
            outcome.problems.append(Problem("out-of-bounds", output, f"it wrote outside {what}"))
        if first.unjoined:
            message = "it returns while another stream has its work, and the caller's stream does not wait for that one"
            outcome.problems.append(Problem("stream", output, message))

    @staticmethod
    def _unwritten(name: str, got: Tensor, again: Any) -> Problem | None:
        unwritten = is_poison(got, POISONS[0]) & is_poison(again, POISONS[1])
        if not unwritten.any():
            return None
        return Problem("unwritten", name, f"{first_of(unwritten)}, hold uninitialised memory")

    @staticmethod
    def _unrepeatable(case: Case, name: str, got: Tensor, again: Any) -> list[Problem]:
        differ = differing_bits(got, again)
        if not differ.any() or (got.isnan() & differ).any():  # a NaN from the first poison is over its budget
            return []
        if other_call := _other_call(case):
            kind, first, cause = other_call
            return [Problem(kind, name, f"{first} changes {first_of(differ)}: {cause}")]
        return [Problem("nondeterministic", name, f"two runs differ in {first_of(differ)}")]
