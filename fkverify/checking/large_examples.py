"""Runs a large example itself, once, after all other cases have run on a smaller one."""

from __future__ import annotations

import math
from dataclasses import replace

from fkverify.checking import forms, replaying
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.findings import finding
from fkverify.checking.glance import Glance
from fkverify.checking.judge import Judge
from fkverify.checking.plan import Part, Plan
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.emulation.core import mode
from fkverify.emulation.core.chosen_blocks import ChosenBlocks
from fkverify.errors import EmulationUnsupported
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.hooks import autotuning
from fkverify.records.cases import Case
from fkverify.records.results import LARGE_EXAMPLE, Gap
from fkverify.records.runs import Run
from fkverify.running.arena import POISONS
from fkverify.running.execution import execute
from fkverify.running.storing import journal

# Multiplications of the reference's forward pass, for each element that the profile allows a case. Under `quick` it
# is a product of two 2048 x 2048 matrices, which emulation takes about 5 seconds over.
_PRODUCTS_PER_ELEMENT = 1 << 17
_WHOLE = "ran once, whole"


def _agreeing_on_chosen_blocks(judge: Judge, case: Case) -> int | None:
    """How many elements come of a few blocks of each costly launch. None unless they all pass at a glance.

    That is only a doubt, since a later kernel may have made a number of a NaN that stands for another block's result.
    """
    key = "chosen blocks", judge.op.name, judge.target.name, judge.device.label, case.digest()
    if isinstance(journal.current().recall(key), journal.Death):
        return None
    values = materialise(judge.op, case)
    with journal.current().calling_target(key), autotuning.choosing(0), mode.using(ChosenBlocks()):
        run = execute(judge.op, judge.target, case, values, judge.device, POISONS[0])
    malformed = (forms.malformed(judge.op, case, judge.device.torch, *named, {}) for named in run.results.items())
    if run.error or any(malformed):
        return None
    floats = {name: result for name, result in run.results.items() if result.is_floating_point()}
    accuracy = Accuracy(judge.op, judge.target.name, judge.budget, judge.device.label, case, values, floats)
    known = sum(result.numel() - int(result.isnan().count_nonzero()) for result in floats.values())
    return known if not known or Glance.is_near(accuracy, leaves_out_nans=True) else None


def _run_whole(plan: Plan, space: Space, case: Case, run: Run) -> None:
    known = {(found.kind, found.output) for found in run.findings if not found.needs}
    outcome = plan.judge.at_a_glance_first(case)
    problems = [problem for problem in outcome.problems if (problem.kind, problem.output) not in known]
    run.findings += [finding(plan.judge, case, problem, outcome=outcome) for problem in problems]
    if problems and plan.declaration:  # a replay needs both
        run.checks.append(plan.record(Part(space, captured=[case])))
        replaying.remember(plan.declaration)


def run_once(plan: Plan, settings: AxisValues, run: Run, may_be_costly: bool) -> str:
    """Does with a large case what can be afforded, and says what that was."""
    space = plan.space(plan.dtypes[0])
    case = replace(space.case(space.usual(settings)), sample=False)
    if plan.judge.device.emulated and may_be_costly:
        try:
            if (agreeing := _agreeing_on_chosen_blocks(plan.judge, case)) == 0:
                return "did not run whole, and no result comes of a few blocks alone"
        except EmulationUnsupported as error:
            return f"did not run, since emulation would take minutes over it and {error}"
        if agreeing == sum(math.prod(recipe.shape) for recipe in case.upstream.values()) and not case.requires_grad:
            return _WHOLE
        if agreeing:
            return f"ran on its first, last and a few other blocks, which gave {agreeing:,} elements"
    _run_whole(plan, space, case, run)
    return _WHOLE


def check(plan: Plan, whole: Declaration, changes: str, run: Run) -> bool:
    """Adds the findings on the example of `whole`, and what was done with it. Says whether it ran whole.

    `plan` is that of the smaller example, whose sizes `changes` describes.
    """
    judge = replace(plan.judge, op=whole.op, target=whole.target)
    if any(found.case and found.case.sample and found.kind == "logic" for found in run.findings):
        fate = "did not run, since the smaller one is wrong"
    else:
        may_be_costly = whole.inputs.run({}).cost.products > _PRODUCTS_PER_ELEMENT * plan.profile.elements
        fate = run_once(replace(plan, judge=judge, declaration=whole), {}, run, may_be_costly)
    reason = f"the example itself {fate}, and the other cases had smaller sizes ({changes})"
    run.add_gap(Gap(judge.op.name, judge.target.name, LARGE_EXAMPLE, reason))
    return fate == _WHOLE
