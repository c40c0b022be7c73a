"""Which problems count in a case that leaves its example behind: only gross faults, and no refusal."""

from __future__ import annotations

from dataclasses import replace

from fkverify.checking.accuracy import Accuracy
from fkverify.checking.problems import SECOND_RUN, SMALL, Outcome, Problem
from fkverify.errors import KernelFault
from fkverify.records import cases
from fkverify.records.cases import Case
from fkverify.records.contracts import Contract
from fkverify.running.refusals import Cause

_OF_ROUNDING = ("budget", "rms", "bias", "choice")


def excuse_a_refusal(case: Case, contract: Contract, outcome: Outcome) -> None:
    """Takes an exception for a refusal, and not for a crash, where the example did not ask for such a call.

    Any exception declines another size, scalar or layout, or a second backward pass. Other values must be declined on
    purpose: an index that torch finds out of range takes a GPU down.
    """
    if not outcome.failure or isinstance(outcome.error, KernelFault):
        return
    is_unasked = (
        case.beyond in (cases.SIZES, cases.SCALARS)
        or case.backward_twice
        or (not case.plain and contract.strided is None)
    )
    is_deliberate = outcome.failure.declined or outcome.failure.cause is Cause.NO_GPU
    if is_unasked or (case.beyond and is_deliberate):
        outcome.failure = replace(outcome.failure, cause=Cause.UNSUPPORTED)
        outcome.problems = [problem for problem in outcome.problems if problem.kind != "crash"]


def _counts(problem: Problem, accuracy: Accuracy, outcome: Outcome, is_finite_unrounded: bool) -> bool:
    if problem.kind == "nonfinite":
        # Scores that large overflow by their rounding alone.
        if accuracy.case.beyond == cases.SCORES and outcome.had_logic_test:
            return not is_finite_unrounded
        return accuracy.measuring.is_well_conditioned()
    if problem.kind not in _OF_ROUNDING:
        return True
    if outcome.had_logic_test and problem.variety not in (SMALL, SECOND_RUN):  # it has said what is no rounding
        return False
    return problem.is_gross and accuracy.measuring.is_well_conditioned()


def keep_gross_faults(accuracy: Accuracy, outcome: Outcome, is_finite_unrounded: bool) -> None:
    """Drops the errors of rounding. Where the logic test could not run, an error counts if no rounding is as large."""
    outcome.problems = [one for one in outcome.problems if _counts(one, accuracy, outcome, is_finite_unrounded)]
