"""What a benchmark's solution is put through once its cases have run at sizes that fit."""

from __future__ import annotations

from torch import Tensor

from fkverify.checking import large_examples, own_sizes
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.judge import Judge
from fkverify.checking.measuring import relative_rms
from fkverify.checking.plan import Plan
from fkverify.declaring.comparing.subject import OwnSizes
from fkverify.errors import CannotVerify, EmulationUnsupported, Rejected
from fkverify.generating.tensors import materialise
from fkverify.records.results import LARGE_EXAMPLE, Finding, Gap
from fkverify.records.runs import Run
from fkverify.running.arena import POISONS
from fkverify.running.execution import execute

_NEAREST = "the largest sizes that one run can afford"
_OF_VALUES = ("logic", "budget", "rms", "bias", "choice")
_WHATEVER_THE_SIZES = ("input-modified", "alias", "stream", "dtype", "narrowed", "stale", "interleaved")
# A shrunk constant is at most half its own value, so relying on it, or on its root, is off by 29% or more.
_SLIGHT = 1 / 8


def _is_slightly_wrong(judge: Judge, found: Finding) -> bool:
    if not (case := found.case) or found.kind not in _OF_VALUES:
        return False
    values = {name: tensor.to(judge.device.torch) for name, tensor in materialise(judge.op, case).items()}
    got = execute(judge.op, judge.target, case, values, judge.device, POISONS[0]).results
    if not isinstance(result := got.get(found.output), Tensor):
        return False
    accuracy = Accuracy(judge.op, judge.target.name, judge.budget, judge.device.label, case, values, got)
    return relative_rms(result, accuracy.measuring.exact[found.output].double()) <= _SLIGHT


def _keep_what_no_constant_explains(judge: Judge, own: OwnSizes, run: Run) -> None:
    """A solution may rely on a constant without naming it, so a gross fault at a smaller one proves nothing."""
    found, run.findings = run.findings, []
    run.findings = [one for one in found if one.kind in _WHATEVER_THE_SIZES or _is_slightly_wrong(judge, one)]
    if found and not run.findings:
        run.rows.clear()
        raise CannotVerify(
            f"{judge.op.name} is too large at its own constants, and the solution may rely on them, since it fails "
            f"with {own.shrunk_constants}: {found[0].message}"
        )
    why = f"the definition is too large at its own constants, so its cases had smaller ones ({own.shrunk_constants})"
    run.add_gap(Gap(judge.op.name, judge.target.name, LARGE_EXAMPLE, why))


def check_own_sizes(plan: Plan, run: Run) -> None:
    """Runs the largest sizes that can be afforded, and then the problem's own on no memory."""
    judge, declaration = plan.judge, plan.declaration
    if not declaration or not (own := declaration.subject.own_sizes):
        return
    if own.shrunk_constants:
        _keep_what_no_constant_explains(judge, own, run)
    if own.nearest and not run.findings:
        try:
            fate = large_examples.run_once(plan, own.nearest, run, may_be_costly=True)
        except (Rejected, EmulationUnsupported) as error:
            fate = f"did not run: {error}"
        why = f"one ({own.nearest_described or 'the problem itself'}) {fate}"
        run.add_gap(Gap(judge.op.name, judge.target.name, f"further cases at {_NEAREST}", why))
    if not run.findings:
        space = plan.space(plan.dtypes[0])
        own_sizes.check(judge, declaration, space.case(space.usual()), run)
