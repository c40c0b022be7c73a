"""Calls a benchmark's solution at the problem's own sizes, on tensors that take no memory.

No result can be read there. But an offset may wrap, a launch be refused, a grid stop short of its tensor's end, or a
kernel run that no case has reached.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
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
_MOST_TO_PREPARE = 1 << 16  # ops. A definition may make its inputs token by token.


@dataclass
class OwnCall:
    """What came of a call at a problem's own sizes, beside those at the sizes whose results were checked."""

    at_own: VastCall
    at_checked: VastCall  # at the largest of them
    unchecked: set[str]  # the kernels, and their flags, that are launched there alone
    has_a_sound_reference: bool = True  # on these tensors, whose large ones are all zeros

    def short_of_an_end(self) -> str | None:
        """Names a kernel that reaches a tensor's end at the checked sizes, and not here."""
        reached = {(end.kernel, end.name) for end in self.at_checked.ends if end.is_reached}
        possible = {(end.kernel, end.name) for end in self.at_own.ends if end.is_reached is not False}
        missed = (end for end in self.at_own.ends if (end.kernel, end.name) in reached - possible)
        return next((f"the last blocks of {end.kernel} stop short of the end of `{end.name}`" for end in missed), None)


def _call(declaration: Declaration, dtype: str, own: dict[str, int]) -> OwnCall:
    subject = declaration.subject
    nearest = subject.own_sizes and subject.own_sizes.nearest
    growable = growables.of_comparison(declaration, dtype)

    def at(sizes: Mapping[str, int], runs_programs: bool = True) -> VastCall:
        return vast_call.of(partial(growable.prepare, dict(sizes)), runs_programs, _MOST_TO_PREPARE)

    at_own = at(own)
    if not (at_own.launches or at_own.declined or at_own.unfinished):
        return OwnCall(at_own, VastCall(), set())
    at_checked = at(nearest or {})
    at_own.wraps = at_own.wraps_beside(at_checked)
    call = OwnCall(at_own, at_checked, at_own.branches - at_checked.branches)
    for sizes in ({name: number} for name, numbers in subject.sizes.items() for number in numbers):
        call.unchecked -= at(sizes, runs_programs=False).branches if call.unchecked else set()

    def of_the_reference() -> growables.Prepared:
        tensors, _ = growable.prepare(own)
        return tensors, partial(declaration.reference, declaration.inputs.options(own) | tensors)

    if at_own.declined:
        call.has_a_sound_reference = not vast_call.of(of_the_reference, most_to_prepare=_MOST_TO_PREPARE).unfinished
    return call


def call_at(judge: Judge, declaration: Declaration, dtype: str, own: Mapping[str, int]) -> OwnCall:
    """On a host with a GPU too, this is emulated."""
    shape_rules.load()
    try:
        with contextlib.nullcontext() if judge.device.emulated else devices.load("cpu").active():
            return in_a_fork(partial(_call, declaration, dtype, dict(own)))
    except ForkFailed as failure:
        return OwnCall(VastCall(unfinished=str(failure)), VastCall(), set())


def _outcome(judge: Judge, case: Case, call: OwnCall, has_other_constants: bool) -> Finding | Gap | None:
    at_own, gap = call.at_own, partial(Gap, judge.op.name, judge.target.name, NOT_COVERED)
    if at_own.wraps and judge.contract.huge is not False:
        found = offsets.finding(judge, case, offsets.Attempt(call=at_own), call.at_checked)
        return replace(found, case=case, needs=[NEED])
    if at_own.is_refused and call.has_a_sound_reference:
        message = f"at the problem's own sizes a launch is refused: {at_own.declined}"
        where = judge.target.name, case.dtype, judge.device.label
        return Finding("crash", judge.op.name, "", case, message, *where, needs=[NEED])
    if at_own.declined:
        # What it raises on zeros at the checked sizes too says nothing of the size.
        is_of_the_size = call.has_a_sound_reference and not call.at_checked.declined
        return gap(f"on tensors of zeros it raises {at_own.declined}", blocking=is_of_the_size)
    if call.unchecked:
        return gap(f"only there does it launch {min(call.unchecked)}, so no result of that was checked", blocking=True)
    if at_own.unfinished:  # with smaller constants, no case had a size that its kernels will meet
        return gap(at_own.unfinished, blocking=has_other_constants and call.at_checked.launches > 0)
    short = call.short_of_an_end()
    return (
        gap(f"{short}, which they reach at smaller sizes; a grid or a block may be capped", blocking=True)
        if short
        else None
    )


def check(judge: Judge, declaration: Declaration, case: Case, run: Run) -> bool:
    """Adds a finding to the run, or what was not covered. Says whether the call was followed to its end.

    `case` is the usual one, which a finding keeps.
    """
    if not (own := declaration.subject.own_sizes) or not own.exact:
        return False
    outcome = _outcome(judge, case, call_at(judge, declaration, case.dtype, own.exact), bool(own.shrunk_constants))
    if isinstance(outcome, Finding):
        run.findings.append(outcome)
    elif outcome:
        run.add_gap(outcome)
    return outcome is None


def found_other_launches(run: Run) -> bool:
    """Whether the solution does something at the problem's own sizes that the cases did not show."""
    return any(gap.what == NOT_COVERED and gap.blocking for gap in run.not_covered)
