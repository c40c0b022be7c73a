"""Calls a benchmark's solution at the problem's own sizes, on tensors that take no memory.

No result can be read there. But an offset may wrap, a launch be refused, or a kernel run that no case has reached.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, replace
from functools import partial

from fkverify.checking import growable as growables
from fkverify.checking import offsets
from fkverify.checking.judge import Judge
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.hooks import shape_rules
from fkverify.records.cases import Case
from fkverify.records.results import Finding, Gap
from fkverify.records.runs import Run
from fkverify.running import devices, vast_call
from fkverify.running.forking import ForkFailed, in_a_fork
from fkverify.running.vast_call import VastCall

NOT_COVERED, NEED = "the launches at the problem's own sizes", "size: the problem's own"


@dataclass
class _Calls:
    """What came of the calls in the fork."""

    at_usual: VastCall
    at_own: VastCall
    unchecked: set[str]  # the kernels that are launched there alone
    has_a_sound_reference: bool = True  # on these tensors, whose large ones are all zeros


def _calls(declaration: Declaration, dtype: str, checked: list[dict[str, int]], own: dict[str, int]) -> _Calls:
    growable = growables.of_comparison(declaration, dtype)
    growth = offsets.Growth(growable)
    growth.at_usual = growth.call({})
    at_own = growth.call(own)
    calls = _Calls(growth.at_usual, at_own, at_own.kernels - growth.at_usual.kernels)
    for sizes in checked:
        calls.unchecked -= growth.call(sizes, runs_programs=False).kernels if calls.unchecked else set()

    def of_the_reference() -> growables.Prepared:
        tensors, _ = growable.prepare(own)
        return tensors, partial(declaration.reference, declaration.inputs.options(own) | tensors)

    if at_own.declined:
        calls.has_a_sound_reference = not (vast_call.of(of_the_reference).unfinished or growth.at_usual.declined)
    return calls


def check(judge: Judge, declaration: Declaration, case: Case, run: Run) -> None:
    """Adds a finding to the run, or what was not covered. `case` is the usual one, which a finding keeps."""
    if not (own := declaration.subject.own_sizes) or not own.exact:
        return
    subject, device = (judge.op.name, judge.target.name), judge.device
    listed = [{name: number} for name, numbers in declaration.subject.sizes.items() for number in numbers]
    checked = [*listed, *([dict(own.nearest)] if own.nearest else [])]
    shape_rules.load()
    try:
        with contextlib.nullcontext() if device.emulated else devices.load("cpu").active():
            calls = in_a_fork(partial(_calls, declaration, case.dtype, checked, dict(own.exact)))
    except ForkFailed as failure:
        return run.add_gap(Gap(*subject, NOT_COVERED, str(failure)))
    at_own = calls.at_own
    if at_own.wraps and judge.contract.huge is not False:
        found = offsets.finding(judge, case, offsets.Attempt(call=at_own), calls.at_usual)
        run.findings.append(replace(found, case=case, needs=[NEED]))
    elif at_own.is_refused and calls.has_a_sound_reference:
        message = f"at the problem's own sizes a launch is refused: {at_own.declined}"
        where = judge.target.name, case.dtype, device.label
        run.findings.append(Finding("crash", judge.op.name, "", case, message, *where, needs=[NEED]))
    elif at_own.declined:
        why = f"on tensors of zeros it raises {at_own.declined}"
        run.add_gap(Gap(*subject, NOT_COVERED, why, blocking=calls.has_a_sound_reference))
    elif calls.unchecked:
        why = f"only there does it launch {', '.join(sorted(calls.unchecked))}, so no result of that was checked"
        run.add_gap(Gap(*subject, NOT_COVERED, why, blocking=True))
    elif at_own.unfinished:
        run.add_gap(Gap(*subject, NOT_COVERED, at_own.unfinished))
    return None
