"""Which problems count in a case that leaves its example behind: only gross faults, and no refusal."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from fkverify.checking.accuracy import Accuracy
from fkverify.checking.problems import SECOND_RUN, SMALL, Outcome, Problem
from fkverify.declaring.comparing.integers import LARGE_INTEGERS
from fkverify.errors import KernelFault
from fkverify.records import cases
from fkverify.records.cases import Case
from fkverify.records.contracts import Contract
from fkverify.running.refusals import Cause

AT_OTHER_SIZES = "precision"  # the kind of the warning for a budget that only the example's sizes keep
_A_NARROWER_FORMAT = 1000  # times the yardstick's error, as for a `narrowed` result: fp16 has 8192 times fp32's
_OF_ROUNDING = ("budget", "rms", "bias", "choice")
# As shares of the largest input: what float64 leaves of a 0, and what fp32 constants and 16-bit roundings may.
_ZERO, _LEFT_OF_CONSTANTS, _LEFT_OF_ROUNDINGS = 2.0**-40, 2.0**-16, 2.0**-4


def excuse_a_refusal(case: Case, contract: Contract, outcome: Outcome) -> None:
    """Takes an exception for a refusal, and not for a crash, where the example did not ask for such a call.

    Any exception declines another size, scalar or layout, or a second backward pass. Other values must be declined on
    purpose: an index that torch finds out of range takes a GPU down.
    """
    if not outcome.failure or isinstance(outcome.error, KernelFault):
        return
    is_unasked = (
        case.is_resized
        or case.beyond == cases.SCALARS
        or case.backward_twice
        or (not case.plain and contract.strided is None)
    )
    is_deliberate = outcome.failure.declined or outcome.failure.cause is Cause.NO_GPU
    if is_unasked or (case.beyond and is_deliberate):
        outcome.failure = replace(outcome.failure, cause=Cause.UNSUPPORTED)
        outcome.problems = [problem for problem in outcome.problems if problem.kind != "crash"]


def _is_nothing_on_both_sides(accuracy: Accuracy, name: str, unrounded: Mapping[str, Tensor]) -> bool:
    """Whether a result is 0, as a gradient may be at a size of 1, and the target's is what terms that cancel leave."""
    got, floats = (
        unrounded.get(name, accuracy.results[name]),
        [x for x in accuracy.values.values() if x.is_floating_point()],
    )
    scale = max(
        (float(tensor.double().nan_to_num(0.0, 0.0, 0.0).abs().max()) for tensor in floats if tensor.numel()),
        default=1.0,
    )
    left = _LEFT_OF_CONSTANTS if name in unrounded else _LEFT_OF_ROUNDINGS
    is_zero = bool((accuracy.measuring.exact[name].double().abs() <= _ZERO * scale).all())
    return got.is_floating_point() and is_zero and bool((got.double().abs() <= left * scale).all())


def _is_lost_to_size(problem: Problem, accuracy: Accuracy) -> bool:
    """Whether it is over its budget on ordinary values, where a size is larger than the example's."""
    case, axes = accuracy.case, accuracy.op.cases.axes
    shapes = {name: axis.base for name, axis in axes.items() if axis.kind == "shape"}
    has_grown = case.beyond == cases.SIZES and any(
        (case.options.get(name) or 0) > size for name, size in shapes.items()
    )
    return problem.kind == "budget" and has_grown and accuracy.measuring.is_well_conditioned()


def _counts(problem: Problem, accuracy: Accuracy, outcome: Outcome, unrounded: Mapping[str, Tensor]) -> bool:
    if problem.kind == "nonfinite":
        if accuracy.case.beyond == cases.SCORES and unrounded:  # scores that large overflow by their rounding alone
            return not bool(unrounded[problem.output].double().isfinite().all())
        return accuracy.measuring.is_well_conditioned()
    if problem.kind not in ("logic", *_OF_ROUNDING):
        return True
    if problem.kind == "choice" and any(one.values == LARGE_INTEGERS for one in accuracy.case.tensors.values()):
        return True  # the reference keeps them exact, so no rounding is allowed
    if _is_nothing_on_both_sides(accuracy, problem.output, unrounded):
        return False
    if problem.kind == "logic":
        return True
    is_an_output = problem.output in accuracy.op.meaning.output_names
    is_rounding = all(other.kind != "logic" for other in outcome.problems)
    if is_an_output and is_rounding and problem.times >= _A_NARROWER_FORMAT:
        is_of_a_scalar = accuracy.case.beyond == cases.SCALARS and accuracy.measuring.is_well_conditioned()
        if is_of_a_scalar or _is_lost_to_size(problem, accuracy):
            return True
    if outcome.had_logic_test and problem.variety not in (SMALL, SECOND_RUN):  # it has said what is no rounding
        return False
    return problem.is_gross and accuracy.measuring.is_well_conditioned()


def keep_gross_faults(accuracy: Accuracy, outcome: Outcome, unrounded: Mapping[str, Tensor]) -> None:
    """Drops the errors of rounding. Where the logic test could not run, an error counts if no rounding is as large.

    `unrounded` are the results of the logic test, if it ran.
    """
    kept = [one for one in outcome.problems if _counts(one, accuracy, outcome, unrounded)]
    lost = (one for one in outcome.problems if not kept and _is_lost_to_size(one, accuracy))
    for problem in (one for one in lost if not _is_nothing_on_both_sides(accuracy, one.output, unrounded)):
        name, recipe = max(accuracy.case.tensors.items(), key=lambda named: max(named[1].shape, default=0))
        message = f"when `{name}` is {recipe.shape}, `{problem.output}` is over its budget: {problem.message}"
        outcome.unpromised.append(Problem(AT_OTHER_SIZES, problem.output, message))
    outcome.problems = kept
