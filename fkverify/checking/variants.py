"""Runs the variants of a comparison's example. As all else beyond the example, they report only gross faults."""

from __future__ import annotations

import contextlib
from dataclasses import replace

from torch import Tensor

from fkverify.checking import replaying
from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.plan import Part, Plan
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.comparing.variants import Variant
from fkverify.errors import CannotVerify
from fkverify.generating.tensors import materialise
from fkverify.records import cases
from fkverify.records.cases import Case
from fkverify.records.results import Gap
from fkverify.records.runs import Run
from fkverify.running.arena import POISONS, differing_bits
from fkverify.running.execution import execute
from fkverify.running.storing import journal


def _plan_of(plan: Plan, variant: Variant, dtype: str) -> Plan:
    """The contract's names are left out, since the variant's outputs have others."""
    contract = replace(plan.judge.contract, keep=(), in_place=None, other_sizes=False)
    declaration = Declaration(variant.subject, contract, plan.seed, [dtype], plan.judge.device.torch)
    judge = replace(plan.judge, op=declaration.op, target=declaration.target, contract=contract, glance=None)
    return replace(plan, judge=judge, declaration=declaration)


def _case_of(plan: Plan, dtype: str) -> Case:
    space = plan.space(dtype)
    return replace(space.case(space.usual()), beyond=cases.SCALARS, sample=False)


def _outputs(judge: Judge, case: Case) -> list[Tensor]:
    """Of its forward pass. There are none if it raises, or has died on this case before."""
    case = replace(case, requires_grad=[])
    key = "outputs", judge.op.name, judge.target.name, judge.device.label, case.digest()
    if isinstance(journal.current().recall(key), journal.Death):
        return []
    with journal.current().calling_target(key):
        run = execute(judge.op, judge.target, case, materialise(judge.op, case), judge.device, POISONS[0])
    return [] if run.error else [result for result in run.results.values() if isinstance(result, Tensor)]


def _is_ignored(plan: Plan, other: Plan, dtype: str) -> bool:
    usual, given = (_outputs(one.judge, _case_of(one, dtype)) for one in (plan, other))
    forms = [[(tensor.shape, tensor.dtype) for tensor in outputs] for outputs in (usual, given)]
    return bool(usual) and forms[0] == forms[1] and not any(map(Tensor.any, map(differing_bits, usual, given)))


def _try(plan: Plan, variant: Variant, dtype: str, run: Run) -> bool:
    """Adds a variant's findings to the run, and says whether the target took it.

    With a tensor whose shape is a guess, only a target that ignores it is known to be wrong. A GPU gets no such tensor.
    """
    other = _plan_of(plan, variant, dtype)
    if variant.is_a_guess and not (plan.judge.device.emulated and _is_ignored(plan, other, dtype)):
        return False
    outcome = other.judge(case := _case_of(other, dtype))
    may_overwrite = plan.judge.contract.in_place or any(one.kind == "input-modified" for one in run.findings)
    problems = [one for one in outcome.problems if not (may_overwrite and one.kind in ("input-modified", "alias"))]
    needs = {variant.name: variant.described}
    for problem in problems:
        run.findings.append(found := finding(other.judge, case, problem, needs, outcome))
        found.notes.insert(1, f"it fails when `{variant.name}` is {variant.described}")
    if problems and other.declaration:  # a replay needs both
        run.checks.append(other.record(Part(other.space(dtype), captured=[case])))
        replaying.remember(other.declaration)
    return bool(problems) or not outcome.failure


def check(plan: Plan, dtype: str, run: Run) -> None:
    """Tries each variant of the plan's example in one dtype, and lists the arguments that stay None."""
    assert plan.declaration is not None
    variants, judge = plan.declaration.variants, plan.judge
    untried = dict.fromkeys(plan.declaration.unset)

    def is_taken(variant: Variant) -> bool:
        with contextlib.suppress(CannotVerify):
            return _try(plan, variant, dtype, run)
        return False

    for variant in variants.of_flags():
        if not is_taken(variant):
            run.add_gap(
                Gap(judge.op.name, judge.target.name, f"{variant.name}={variant.described}", "it declines that")
            )
    for alternatives in variants.of_unset():
        if any(map(is_taken, alternatives)):
            del untried[alternatives[0].name]
    if untried:
        what = f"other values of {', '.join(untried)} than None"
        run.add_gap(Gap(judge.op.name, judge.target.name, what, "to try them, give them in the example"))
