"""What a benchmark's solution is put through once its cases have run at sizes that fit."""

from __future__ import annotations

from torch import Tensor

from fkverify.checking import large_examples, own_sizes
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.judge import Judge
from fkverify.checking.measuring import relative_rms
from fkverify.checking.plan import Plan
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.comparing.subject import OwnSizes
from fkverify.errors import EmulationUnsupported, Rejected
from fkverify.generating.tensors import materialise
from fkverify.records.results import LARGE_EXAMPLE, Finding, Gap
from fkverify.records.runs import Run
from fkverify.running.arena import POISONS
from fkverify.running.execution import execute

_OF_VALUES = ("logic", "budget", "rms", "bias", "choice")
_WHATEVER_THE_SIZES = ("input-modified", "stream", "dtype", "narrowed", "stale", "interleaved")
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


def _relies_on_its_own_sizes(judge: Judge, declaration: Declaration, own: OwnSizes, run: Run) -> bool:
    """Whether all that is wrong is an error that it raises at smaller sizes, and not at the problem's own."""
    if not own.exact or any(found.kind != "crash" for found in run.findings):
        return False
    at_own = own_sizes.call_at(judge, declaration, run.findings[0].dtype, own.exact).at_own
    return not (at_own.declined or at_own.unfinished)


def _keep_what_no_shrinking_explains(judge: Judge, declaration: Declaration, own: OwnSizes, run: Run) -> None:
    """A solution may rely on a constant without naming it, so a gross fault at a smaller one proves nothing."""
    first = run.findings[0]
    if own.shrunk_constants:
        run.findings = [
            one for one in run.findings if one.kind in _WHATEVER_THE_SIZES or _is_slightly_wrong(judge, one)
        ]
    elif not run.rows and _relies_on_its_own_sizes(judge, declaration, own, run):
        run.findings = []
    if not run.findings:
        run.rows.clear()
        tried = own.shrunk_constants or "smaller ones"
        why = f"it fails at {tried}, either since it relies on the problem's own or for this alone: {first.message}"
        run.add_gap(Gap(judge.op.name, judge.target.name, "sizes that fit", why, blocking=True))


def _at_the_nearest(plan: Plan, own: OwnSizes, nearest: AxisValues, run: Run) -> str:
    try:
        fate = large_examples.run_once(plan, nearest, run, may_be_costly=True)
    except (Rejected, EmulationUnsupported) as error:
        fate = f"did not run: {error}"
    return (
        f"the largest case ({own.nearest_described}) {fate}" if own.nearest_described else f"the problem itself {fate}"
    )


def check_own_sizes(plan: Plan, run: Run) -> None:
    """Runs the largest sizes that can be afforded, and then the problem's own on no memory. The verdict says so."""
    judge, declaration = plan.judge, plan.declaration
    if not declaration or not (own := declaration.subject.own_sizes):
        return
    run.findings = [found for found in run.findings if found.kind != "alias"]  # no harness writes to a result
    if run.findings:
        _keep_what_no_shrinking_explains(judge, declaration, own, run)
    told = [f"its cases had smaller constants ({own.shrunk_constants})"] if own.shrunk_constants else []
    if run.rows and not run.findings:
        told += [_at_the_nearest(plan, own, own.nearest, run)] if own.nearest else []
    if run.rows and not run.findings and own.exact:
        space = plan.space(plan.dtypes[0])
        is_followed = own_sizes.check(judge, declaration, space.case(space.usual()), run)
        if own.nearest_described or not own.nearest:
            told += [f"at its own sizes {'only its launches were' if is_followed else 'nothing was'} checked"]
    if told:
        run.add_gap(Gap(judge.op.name, judge.target.name, LARGE_EXAMPLE, ", and ".join(told)))
