"""Runs a large example itself, once, after all other cases have run on a smaller one."""

from __future__ import annotations

from dataclasses import replace

from fkverify.checking import replaying
from fkverify.checking.findings import finding
from fkverify.checking.plan import Part, Plan
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.records.results import LARGE_EXAMPLE, Gap
from fkverify.records.runs import Run

# Multiplications of the reference's forward pass, for each element that the profile allows a case. Under `quick` it
# is a product of two 2048 x 2048 matrices, which emulation takes about 5 seconds over.
_PRODUCTS_PER_ELEMENT = 1 << 17


def check(plan: Plan, whole: Declaration, changes: str, run: Run) -> bool:
    """Adds the findings on the example of `whole`, and what was done with it. Says whether it ran.

    `plan` is that of the smaller example, whose sizes `changes` describes.
    """
    judge, dtype = replace(plan.judge, op=whole.op, target=whole.target), plan.dtypes[0]
    plan = replace(plan, judge=judge, declaration=whole)
    is_cheap = whole.inputs.run({}).cost.products <= _PRODUCTS_PER_ELEMENT * plan.profile.elements
    is_wrong_already = any(found.case and found.case.sample and found.kind == "logic" for found in run.findings)
    has_run, fate = False, "did not run, since emulation would take minutes over it"
    if is_wrong_already:
        fate = "did not run, since the smaller one is wrong"
    elif is_cheap or not judge.device.emulated:
        space = plan.space(dtype)
        case, has_run, fate = replace(space.case(space.usual()), sample=False), True, "ran once, whole"
        known = {(found.kind, found.output) for found in run.findings if not found.needs}
        outcome = judge.at_a_glance_first(case)
        problems = [problem for problem in outcome.problems if (problem.kind, problem.output) not in known]
        run.findings += [finding(judge, case, problem, outcome=outcome) for problem in problems]
        if problems:  # a replay needs both
            run.checks.append(plan.record(Part(space, captured=[case])))
            replaying.remember(whole)
    reason = f"the example itself {fate}, and the other cases had smaller sizes ({changes})"
    run.add_gap(Gap(judge.op.name, judge.target.name, LARGE_EXAMPLE, reason))
    return has_run
