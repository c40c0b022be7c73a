"""Turns a case's problem into a finding, with the notes that help a reader."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fkverify.checking import advice, blame
from fkverify.checking.judge import Judge
from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring import regimes
from fkverify.declaring.choice import AxisValues
from fkverify.generating.tensors import materialise
from fkverify.records import budgets
from fkverify.records.cases import Case
from fkverify.records.results import Finding

_SPELLED_OUT = 8  # elements up to which a tensor's values are printed
_ABOUT_VALUES = ("budget", "nonfinite", "nondeterministic", "choice")
_ABOUT_ROUNDING = ("budget", "rms", "bias")


def _spell(values: object) -> str:
    return f"[{', '.join(map(_spell, values))}]" if isinstance(values, list) else f"{values:.9g}"


def _relaxed_would_pass(judge: Judge, case: Case, problem: Problem, others: Sequence[Problem]) -> bool:
    """A looser budget is no cure for a wrong NaN or infinity, nor where it only waives the elements."""
    if problem.kind not in _ABOUT_ROUNDING or judge.budget.name in ("relaxed", budgets.MEASURED):
        return False
    if any(other.kind == "nonfinite" and other.output == problem.output for other in others):
        return False
    relaxed = replace(judge, budget=budgets.load("relaxed"))(case)
    checked = any(row.output == problem.output and row.checked for row in relaxed.rows)
    return checked and all(other.output != problem.output for other in relaxed.problems)


def _passes_if_narrow(judge: Judge, case: Case, problem: Problem, others: Sequence[Problem]) -> bool:
    is_measured = problem.kind == "budget" and judge.budget.name == budgets.MEASURED
    if not is_measured or case.dtype not in ("fp32", "fp64") or judge.contract.narrow:
        return False
    if any(other.kind == "logic" and other.output == problem.output for other in others):
        return False
    narrow = replace(judge, contract=replace(judge.contract, narrow=True))(case)
    return all(other.output != problem.output for other in narrow.problems)


def unexplained(judge: Judge, case: Case, problem: Problem) -> Finding:
    """The finding of a problem, with no notes."""
    subject = judge.target.name, case.dtype, judge.device.label
    return Finding(problem.kind, judge.op.name, problem.output, case, problem.message, *subject)


def finding(
    judge: Judge,
    case: Case,
    problem: Problem,
    needs: AxisValues | None = None,
    outcome: Outcome | None = None,
    with_lines: bool = True,
) -> Finding:
    """The finding of a problem. `outcome` is the one that has the problem. Its notes may cost a few more runs."""
    kind, outcome = problem.kind, outcome or Outcome(fatal=judge.device.lost())
    case = outcome.case or case
    tensors, defaults = materialise(judge.op, case), dict(judge.op.meaning.defaults)
    spelled = {name: _spell(tensor.tolist()) for name, tensor in tensors.items() if 0 < tensor.numel() <= _SPELLED_OUT}
    is_shrunk = case.is_one_call and not (case.file or outcome.fatal)
    notes = [f"{'smallest case' if is_shrunk else 'case'}: {case.describe(defaults, spelled)}"]
    if case.between:
        notes.append(f"it passes alone, and fails beside this other call: {case.between.describe(defaults)}")
    if case.before:
        notes.append(f"it passes alone, and fails if these tensors first held: {case.before.describe(defaults)}")
    frozen = [name for name in judge.op.meaning.gradients if name not in case.requires_grad]
    if frozen and case.requires_grad and any(name.startswith("gradients") for name in needs or {}):
        notes.append(f"it fails when {', '.join(frozen)} {'is' if len(frozen) == 1 else 'are'} frozen")
    if len(outcome.configurations) == 1 or case.configuration is not None:  # several are told only if they matter
        notes += [f"autotune configuration of {kernel}: {chosen}" for kernel, chosen in outcome.configurations.items()]
    if any(value == regimes.UNUSED for value in (needs or {}).values()):
        notes.append("only elements that the reference never reads are NaN, as in a cache's unused slots")
    if case.may_refuse:
        notes.append("these shapes do not match: the right answer is an error, or the broadcast result")
    if kind == "crash" and outcome.failure and outcome.failure.declined:
        notes.append("if it means to decline this, raise fkverify.Unsupported, or list the op's `sizes`")
    if not outcome.fatal:
        if not case.plain and problem not in judge(case.made_plain(), tensors).problems:
            kind = "layout" if kind in _ABOUT_VALUES else kind
            notes.append("passes on contiguous tensors")
        elif _relaxed_would_pass(judge, case, problem, outcome.problems):
            notes.append("passes at --budget relaxed")
        elif not needs and _passes_if_narrow(judge, case, problem, outcome.problems):
            notes.append(advice.AS_GOOD_AS_NARROWER)
    blamed = blame.of(judge, case, problem, outcome) if with_lines and kind != "layout" else blame.Blame()
    if blamed.is_not_rounding:
        notes.append("rounding is not the cause: the error stays with roundings off")
    needed = [f"{name}: {value}" for name, value in (needs or {}).items()]
    return replace(unexplained(judge, case, problem), kind=kind, notes=notes, needs=needed, lines=blamed.lines)
