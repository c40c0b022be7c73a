"""Finds offsets that wrap in 32 bits, with no vast tensor in memory.

The example is grown until a tensor passes 2**31 elements. The target's own host code runs on it, so its guards and its
choice of 64-bit kernels count, and of each launch a few programs run. What is reported was seen to happen in one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from fkverify.analysis.explaining import source
from fkverify.checking import growable as growables
from fkverify.checking.growable import Growable, Sizes
from fkverify.checking.judge import Judge
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.emulation.core.sites import SourceLine
from fkverify.emulation.core.wraps import Wrap
from fkverify.errors import Rejected
from fkverify.hooks import shape_rules
from fkverify.records.cases import Case
from fkverify.records.lines import Line, short
from fkverify.records.results import Finding, Gap
from fkverify.records.runs import Run
from fkverify.running import devices, phantoms, vast_call
from fkverify.running.forking import ForkFailed, in_a_fork
from fkverify.running.vast_call import VastCall

KIND, NOT_COVERED = "overflow", "offsets past 2**31"
NEED = "size: past 2**31 elements"
# Elements of the largest tensor. At the first, a fifth of it lies past 2**31. The second shows unsigned offsets too,
# and those into a tensor an eighth as large.
_VAST, _VASTER = 2**31 * 5 // 4, 2**34
_MOST_CORRECTIONS = 4  # doublings, if a tensor grows more slowly than it seemed to
_MOST_NAMED = 3


@dataclass
class Attempt:
    """The last call along one way of growing the example."""

    sizes: Sizes = field(default_factory=dict)
    call: VastCall = field(default_factory=VastCall)

    @property
    def is_owed(self) -> bool:
        """Of one at the user's own sizes: whether they reach 2**31 elements, and the search could not be made."""
        return bool(self.call.unfinished) and self.call.largest >= 2**31


def _leads(before: dict[str, list[int]], after: dict[str, list[int]]) -> bool:
    """Whether a size counts rows, batches or the like. One that is only ever innermost is a width."""
    are_vectors = all(len(shape) < 2 for name, shape in before.items() if shape != after[name])
    return before != after and (are_vectors or any(shape[:-1] != after[name][:-1] for name, shape in before.items()))


class _Growth:
    """Calls a target at larger sizes. Each method that does is for a fork."""

    def __init__(self, growable: Growable) -> None:
        self.usual, self.allowed, self._prepared = growable.usual, growable.allowed, growable.prepare
        self.at_usual = VastCall()

    def call(self, sizes: Sizes, runs_programs: bool = True) -> VastCall:
        call = vast_call.of(partial(self._prepared, sizes), runs_programs)
        return replace(call, wraps=call.wraps_beside(self.at_usual))

    def _doubled(self, names: list[str], times: int) -> Sizes:
        return {name: self.usual[name] << times for name in names}

    def survey(self) -> tuple[VastCall, list[str]]:
        """The call at the usual sizes, and the sizes that are worth growing."""
        usual, leading = self.call({}), []
        for name in self.usual if usual.launches and not usual.unfinished else ():
            with contextlib.suppress(Rejected), phantoms.when_vast():
                tensors, _ = self._prepared(self._doubled([name], 1))
                if _leads(usual.shapes, {name: list(tensor.shape) for name, tensor in tensors.items()}):
                    leading.append(name)
        return usual, leading

    def _doublings(self, twice: VastCall, elements: int) -> int:
        """How many doublings give the first tensor so many elements, going by what one doubling did."""
        before = self.at_usual.elements
        rates = {key: count / before[key] for key, count in twice.elements.items() if count > before.get(key, 0) > 0}
        return max(
            1, min((math.ceil(math.log(elements / before[key], rate)) for key, rate in rates.items()), default=1)
        )

    def grown(self, names: list[str]) -> Attempt:
        """Doubles these sizes until an offset wraps, or the tensors are vast enough."""
        twice = self.call(sizes := self._doubled(names, 1), runs_programs=False)
        attempt = Attempt(sizes, twice)
        for elements in (_VAST, _VASTER) if twice.shapes else ():
            first = self._doublings(twice, elements)
            for times in range(first, first + _MOST_CORRECTIONS):
                sizes = self._doubled(names, times)
                if elements == _VASTER and max(sizes.values()) >= 2**31:  # so many rows are a matter of their own
                    return attempt
                call = self.call(sizes)
                if call.wraps or elements == _VAST:
                    attempt = Attempt(sizes, call)
                if call.wraps or call.declined or call.unfinished:
                    return attempt
                if call.largest >= elements:
                    break
        return attempt

    def at_the_largest_allowed(self) -> Attempt:
        """Calls the target with all of the user's `sizes` at their largest.

        If the target declines that, all but one.
        """
        corners = [{**self.allowed, name: self.usual[name]} for name in self.allowed]
        whole = Attempt(self.allowed, self.call(self.allowed))
        has_stopped = not whole.call.wraps and (whole.call.declined or whole.call.unfinished)
        others = (Attempt(sizes, self.call(sizes)) for sizes in corners if has_stopped and len(corners) > 1)
        return next((attempt for attempt in others if attempt.call.wraps), whole)

    def is_allowed(self, sizes: Sizes) -> bool:
        return bool(self.allowed) and all(size <= self.allowed[name] for name, size in sizes.items())


def _forked(attempt: Callable[[], Attempt]) -> Attempt:
    try:
        return in_a_fork(attempt)
    except ForkFailed as failure:
        return Attempt(call=VastCall(unfinished=str(failure)))


def _attempts(growth: _Growth) -> Iterator[Attempt]:
    """The user's largest sizes, then each leading size grown alone, and then all of them together."""
    try:
        growth.at_usual, leading = in_a_fork(growth.survey)
    except ForkFailed as failure:
        growth.at_usual, leading = VastCall(unfinished=str(failure)), []
    failure_at_usual = growth.at_usual.unfinished or growth.at_usual.declined
    if not (failure_at_usual or growth.at_usual.launches):
        return
    if growth.allowed and ((largest := _forked(growth.at_the_largest_allowed)).call.wraps or largest.is_owed):
        yield largest
    if failure_at_usual:
        yield Attempt(call=VastCall(unfinished=failure_at_usual))
        return
    if not leading:
        why = "none of `sizes` counts rows" if growth.allowed else "no size of the example may grow; give `sizes`"
        yield Attempt(call=VastCall(unfinished=why))
        return
    together = _forked(partial(growth.grown, leading))
    for name in leading if len(leading) > 1 else ():
        alone = _forked(partial(growth.grown, [name]))
        if len(alone.call.wraps) >= len(together.call.wraps):  # one size says more than several
            yield alone
    yield together


def _line(wrap: Wrap) -> Line:
    place, *callers = wrap.lines or [SourceLine(f"(kernel {wrap.kernel})", 0)]
    reach = f" reaches {wrap.value:,}" if wrap.value else " wraps"
    return Line(
        file=place.file,
        line=place.line,
        text=source.text_at(place),
        output="",
        error=math.inf,
        share=1.0,
        kind=KIND,
        operation=f"a 32-bit offset of the kernel {wrap.kernel}{reach}",
        callers=list(map(str, callers)),
    )


def _message(attempt: Attempt, usual: VastCall) -> str:
    shapes = {name: shape for name, shape in attempt.call.shapes.items() if shape != usual.shapes.get(name)}
    name = max(shapes, key=lambda name: math.prod(shapes[name]), default="")
    sizes = ", ".join(f"{size}={value}" for size, value in attempt.sizes.items() if size.isidentifier())
    when = " and ".join(filter(None, [sizes, name and f"`{name}` is {shapes[name]}"]))
    places = [short(str(wrap.lines[0])) if wrap.lines else wrap.kernel for wrap in attempt.call.wraps]
    more = f" and {len(places) - _MOST_NAMED} more" if len(places) > _MOST_NAMED else ""
    return f"a 32-bit offset wraps at {', '.join(places[:_MOST_NAMED])}{more}, when {when}; compute it in 64 bits"


def finding(judge: Judge, case: Case, attempt: Attempt, usual: VastCall) -> Finding:
    """That of an attempt with wraps. It has no case yet."""
    message, lines = _message(attempt, usual), source.with_functions([*map(_line, attempt.call.wraps[:_MOST_NAMED])])
    return Finding(
        KIND, judge.op.name, "", None, message, judge.target.name, case.dtype, judge.device.label, lines=lines
    )


def are_tried(judge: Judge, declaration: Declaration | None) -> bool:
    """A benchmark's problem fixes its sizes."""
    huge = judge.contract.huge
    return not (declaration and declaration.subject.is_benchmark) if huge is None else huge


def check(judge: Judge, declaration: Declaration | None, case: Case, run: Run) -> None:
    """Adds a warning or a finding to the run, or what was not covered. On a host with a GPU too, this is emulated.

    `declaration` is a comparison's, and `case` the usual one. A finding keeps it, and a replay of that grows it again.
    """
    op, target, huge, device = judge.op.name, judge.target.name, judge.contract.huge, judge.device
    if huge is False:
        return run.add_gap(Gap(op, target, NOT_COVERED, "the contract says huge=False"))
    if not are_tried(judge, declaration):
        return None
    shape_rules.load()  # once, and not in each fork
    if declaration:
        growth = _Growth(growables.of_comparison(declaration, case.dtype))
    else:
        growth = _Growth(growables.of_case(judge.op, judge.target, case))
    tried: list[VastCall] = []
    with contextlib.nullcontext() if device.emulated else devices.load("cpu").active():
        for attempt in _attempts(growth):
            tried.append(attempt.call)
            if attempt.call.wraps or (attempt.is_owed and growth.is_allowed(attempt.sizes)):
                break
    if tried and tried[-1].wraps:
        is_allowed, found = growth.is_allowed(attempt.sizes), finding(judge, case, attempt, growth.at_usual)
        if huge or is_allowed:
            notes = ["`sizes` allow this case"] if is_allowed else []
            run.findings.append(replace(found, case=case, needs=[NEED], notes=notes))
        else:
            advice = "if it never gets so large a tensor, say Contract(huge=False)"
            run.warnings.append(replace(found, message=f"{found.message}; {advice}"))
    elif tried and attempt.is_owed and growth.is_allowed(attempt.sizes):
        why = f"`sizes` reach that far, but {attempt.call.unfinished}; to do without, say Contract(huge=False)"
        run.add_gap(Gap(op, target, NOT_COVERED, why, blocking=True))
    elif unfinished := [call.unfinished for call in tried if call.unfinished]:
        is_untried = len(unfinished) == len(tried)
        run.add_gap(Gap(op, target, NOT_COVERED, unfinished[0], blocking=bool(huge) and is_untried))
    elif tried and all(call.declined for call in tried):
        run.add_gap(Gap(op, target, NOT_COVERED, f"it declines such sizes: {tried[0].declined}"))
    return None
