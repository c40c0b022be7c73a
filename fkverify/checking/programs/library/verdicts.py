"""Gathers what a library's tests showed into a verdict on each kernel, and into an ordinary run."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from fkverify.checking.programs import agreement
from fkverify.checking.programs.library import inventory
from fkverify.checking.programs.library.events import (
    Left,
    Located,
    Paired,
    Ran,
    RunStatus,
    Sharpened,
    Sharpness,
    WhyLeft,
    function_of,
)
from fkverify.checking.programs.report import FaultKind, KernelId, ProgramReport
from fkverify.checking.programs.settings import RunSettings
from fkverify.errors import CannotVerify
from fkverify.records import runs
from fkverify.records.budgets import MEASURED, Limit
from fkverify.records.lines import Line
from fkverify.records.results import Check, Finding, Gap, Row, Worth, emulated_label
from fkverify.records.runs import Run
from fkverify.records.text import count

OUTPUT, DTYPE = "logic", "any"  # of the row that a kernel's sharpened comparisons make
NO_VERDICT, NEVER_LAUNCHED, NEVER_RAN, LEFT = "its logic", "all of it", "some of its lines", "some tests"
UNCOMPARED, ELSEWHERE = "some of its results", "elsewhere"
_ONLY_ROUNDING = "with roundings off its two sides agree, so it is the kernel's rounding that is past the tolerance"
_EITHER_ROUNDING = (
    "it fails by rounding alone, and the other side, which torch sums in the CPU's order here, is about as far from "
    "exact as the kernel's: only a GPU can tell whether it passes"
)
_LIMIT = Limit(max_ulp=0.51, rms=agreement.RMS_MARGIN, cond=agreement.ELEMENT_MARGIN, bias=0, arithmetic=MEASURED)


def shortened(text: str) -> str:
    """The text with paths from the working directory, so that a run file does not depend on where the project lies."""
    return text.replace(f"{os.getcwd()}{os.sep}", "") if os.getcwd() != os.sep else text


def home_of(kernel: KernelId) -> str:
    """A kernel's file, as the `target` of a run file. Code that is generated into a cache has none that lasts."""
    file = Path(kernel.source.rpartition(":")[0])
    if (package := inventory.package_of(file)) and (
        "site-packages" in file.parts or not file.is_relative_to(Path.cwd())
    ):
        return str(file.absolute().relative_to(package.parent))
    return shortened(str(file)) if file.is_relative_to(Path.cwd()) or not file.is_absolute() else ELSEWHERE


def _with_a_wrong_constant(kernels: Sequence[KernelId], lines: list[Line]) -> KernelId | None:
    """The one whose source holds the line that would close the gap, or a call of it."""
    for line in lines[:-1]:  # the last is the store
        file, _, number = (line.callers[-1] if line.callers else f"{line.file}:{line.line}").rpartition(":")
        starts = {
            int(kernel.source.rpartition(":")[2]): kernel for kernel in kernels if kernel.source.startswith(f"{file}:")
        }
        if before := [start for start in starts if start <= int(number)]:
            return starts[max(before)]
    return None


@dataclass
class KernelVerdict:
    """All that is known of one kernel."""

    name: str
    home: str
    source: str
    launches: int = 0
    untried: int = 0  # autotune configurations
    was_tested: bool = False  # whether a test that launched it ran to its end
    comparisons: list[Sharpened] = field(default_factory=list)
    paired: list[str] = field(default_factory=list)  # the pairs that passed `compare` and launched it
    failures: list[str] = field(default_factory=list)  # the kinds of its findings
    is_suspect: bool = False  # whether it is one of several kernels behind a finding that names another
    results: set[str] = field(default_factory=set)  # the parameters that it writes

    @property
    def agreeing(self) -> list[Sharpened]:
        return [each for each in self.comparisons if each.result is Sharpness.AGREES]

    @property
    def doubts(self) -> list[Sharpened]:
        """Comparisons that are off for what may be a harmless reason. Others that agree do not outweigh them."""
        return [each for each in self.comparisons if each.result is Sharpness.NOT_FOLLOWED and each.distance]

    @property
    def uncompared(self) -> list[str]:
        """Its results that reach no comparison that agreed."""
        reached = {x.parameter for each in self.agreeing for x in each.results if x.kernel.name == self.name}
        return [] if self.paired else sorted(self.results - reached)

    @property
    def has_logic_verdict(self) -> bool:
        return bool("logic" in self.failures or self.is_suspect or ((self.agreeing or self.paired) and not self.doubts))

    @property
    def has_verdict(self) -> bool:
        return bool(self.failures) or self.has_logic_verdict

    @property
    def why_none(self) -> str:
        for doubt in self.doubts:
            return shortened(f"the comparison at {doubt.where} is {doubt.distance:.0e} off, but {doubt.message}")
        if lost := [each for each in self.comparisons if each.result is Sharpness.NOT_FOLLOWED]:
            return shortened(f"{count(len(lost), 'comparison')} could not be followed or judged: {lost[0].message}")
        if any(each.result is Sharpness.DISAGREES for each in self.comparisons):
            return "it is behind a comparison that another kernel has made wrong"
        if self.comparisons:
            return "the tests compare it only with itself"
        return "no test compares its results as tensors" if self.was_tested else "no test of it ran to its end"


class LibraryVerdicts:
    """Takes the events of all processes."""

    def __init__(self, settings: RunSettings) -> None:
        self.settings, self.device = settings, emulated_label(settings.arch)
        self.report = ProgramReport(settings.arch, settings.may_read_unwritten)
        self.ran: list[Ran] = []
        self.left: list[Left] = []
        self.sharpened: list[Sharpened] = []
        self.located: dict[str, Located] = {}  # by the comparison's line
        self.paired: dict[tuple[str, Hashable], Paired] = {}
        self.error: CannotVerify | None = None  # bad usage that only a worker could see

    def add(self, event: object) -> None:
        self.report.add(event)
        if isinstance(event, Ran):
            self.ran.append(event)
        elif isinstance(event, Left):
            self.left.append(event)
        elif isinstance(event, Sharpened):
            self.sharpened.append(event)
        elif isinstance(event, Located):
            self.located.setdefault(event.where, event)
        elif isinstance(event, Paired):
            known = self.paired.get((event.name, event.call))
            self.paired[event.name, event.call] = known if known and known.run is not None else event
        elif isinstance(event, CannotVerify):
            self.error = event

    def _disagreements(self) -> Iterator[tuple[Sharpened, list[KernelId]]]:
        """The comparisons that disagree, each with its suspects, the likeliest last.

        What only follows from one with fewer kernels in its test is left out.
        """
        agreeing = [each for each in self.sharpened if each.result is Sharpness.AGREES]
        right_in = {(each.test, result) for each in agreeing for result in each.results}
        right_somewhere = {kernel for each in agreeing for kernel in each.kernels}
        suspected: defaultdict[str, list[set[KernelId]]] = defaultdict(list)  # by test
        disagreeing = (each for each in self.sharpened if each.result is Sharpness.DISAGREES)
        for wrong in sorted(disagreeing, key=lambda each: len(each.kernels)):
            if any(earlier <= set(wrong.kernels) for earlier in suspected[wrong.test]):
                continue
            # A kernel is cleared if the same test found it right, as a forward pass often is; or else these results.
            cleared = {kernel for each in agreeing if each.test == wrong.test for kernel in each.kernels}
            uncleared = {result.kernel for result in wrong.results if (wrong.test, result) not in right_in}
            never_right = [kernel for kernel in wrong.kernels if kernel not in cleared]
            suspects = never_right or [kernel for kernel in wrong.kernels if kernel in uncleared] or [*wrong.kernels]
            suspects.sort(key=lambda kernel: kernel not in right_somewhere)
            located = self.located.get(wrong.where)
            if located and (culprit := _with_a_wrong_constant(wrong.kernels, located.lines)):
                suspects = [culprit]
            suspected[wrong.test].append(set(suspects))
            yield wrong, suspects

    def kernels(self) -> list[KernelVerdict]:
        verdicts: dict[tuple[str, str], KernelVerdict] = {}

        @functools.cache
        def of(kernel: KernelId) -> KernelVerdict:
            home = home_of(kernel)
            return verdicts.setdefault((home, kernel.name), KernelVerdict(kernel.name, home, shortened(kernel.source)))

        stopped = {each.test for each in self.left}
        for kernel, use in self.report.kernels.items():
            of(kernel).launches += use.launches
            of(kernel).untried = max(of(kernel).untried, use.untried or 0)
        ended = (each for each in self.ran if each.status is RunStatus.PASSED and each.test not in stopped)
        for kernel in {kernel for each in ended for kernel in each.kernels}:
            of(kernel).was_tested = True
        for result in {result for each in self.ran for result in each.results}:
            of(result.kernel).results.add(result.parameter)
        for each in self.sharpened:
            for kernel in each.kernels:
                of(kernel).comparisons.append(each)
        for _, (*others, last) in self._disagreements():
            of(last).failures.append("logic")
            for kernel in others:
                of(kernel).is_suspect = True
        for fault in self.report.faults.values():
            if fault.kernel and fault.kind is not FaultKind.UNSUPPORTED:
                of(fault.kernel).failures.append(fault.kind.finding)
        for pair in self.paired.values():
            for kernel in pair.kernels if pair.run is not None else ():
                of(kernel).failures += [finding.kind for finding in pair.run.findings]  # type: ignore[union-attr]
                of(kernel).paired += [pair.name] if pair.run else []
        return [verdicts[key] for key in sorted(verdicts)]

    def lacking_a_verdict(self) -> set[tuple[str, str]]:
        """The names and sources of the kernels that another test may give one, and that are not accepted without."""
        lacking = (x for x in self.kernels() if not x.has_verdict and x.name not in self.settings.project.unverified)
        return {
            (each.name, each.source)
            for each in lacking
            if each.was_tested and all(x.result is not Sharpness.DISAGREES for x in each.comparisons)
        }

    def progress(self) -> str:
        kernels = self.kernels()
        judged, wrong = sum(each.has_verdict for each in kernels), sum(bool(each.failures) for each in kernels)
        return f"{count(len(self.ran), 'test')} run; {judged} of {len(kernels)} kernels have a verdict; {wrong} failed"

    def _finding(self, kind: str, kernel: KernelId | None, message: str, notes: list[str], test: str = "") -> Finding:
        op, target = (kernel.name, home_of(kernel)) if kernel else ("", test)
        return Finding(
            kind, op, "", None, shortened(message), target, device=self.device, notes=list(map(shortened, notes))
        )

    def _logic_findings(self) -> Iterator[Finding]:
        """One for each kernel and line of a test."""
        groups = defaultdict(list)
        for wrong, suspects in self._disagreements():
            groups[suspects[-1], wrong.where].append((wrong, suspects))
        for (kernel, where), group in groups.items():
            located = self.located.get(where, Located("", where, []))
            wrong, suspects = min(group, key=lambda each: (each[0].test != located.test, each[0].test))
            notes = [f"compared at {where}", f"in {wrong.test}" + f", and {len(group) - 1} more" * (len(group) > 1)]
            notes.append(f"kernel {kernel.name}, {kernel.source}")
            if len(suspects) > 1:
                notes.append(f"or another that it comes from: {', '.join(each.name for each in suspects[:-1])}")
            message = f"with roundings off, the test's two sides differ: it is {wrong.message}"
            finding = self._finding("logic", kernel, message, notes)
            yield replace(finding, lines=located.lines if located.test == wrong.test else [])

    def _faults(self) -> Iterator[Finding]:
        for fault in self.report.faults.values():
            if fault.kind is not FaultKind.UNSUPPORTED:
                notes = [count(fault.times, "time") + (f", first in {fault.test}" if fault.test else "")]
                yield self._finding(fault.kind.finding, fault.kernel, fault.message, notes, fault.test or "")

    def _failed_by_either_sides_rounding(self) -> set[str]:
        return {each.test for each in self.sharpened if each.is_reference_as_coarse}

    def _failed_tests(self) -> Iterator[Finding]:
        """One for each function. A test that fails where the logic is wrong is that finding's."""
        explained = {each.test for each in self.sharpened if each.result is Sharpness.DISAGREES}
        explained |= self._failed_by_either_sides_rounding()
        only_rounded = {each.test for each in self.sharpened if each.result is Sharpness.AGREES and not each.held}
        groups = defaultdict(list)
        for each in sorted(self.ran, key=lambda each: each.test):
            if each.status is RunStatus.CRASHED or (each.status is RunStatus.FAILED and each.test not in explained):
                groups[function_of(each.test), "crash" if each.status is RunStatus.CRASHED else "test"].append(each)
        for (function, kind), (first, *others) in groups.items():
            notes = [f"in {first.test}" + f", and {len(others)} more" * bool(others)]
            notes += [_ONLY_ROUNDING] if first.test in only_rounded else []
            yield self._finding(kind, None, first.message, notes, function)

    def _warnings(self) -> Iterator[Finding]:
        """The warnings of tests that prove less than they seem to. One for each function."""
        seen = set()
        for each in sorted(self.sharpened, key=lambda each: each.test):
            doubts = {
                "compares this kernel with itself": each.result is Sharpness.WITH_ITSELF,
                "has a tolerance that would pass zeros": each.passes_zeros,
            }
            for what in (what for what, applies in doubts.items() if applies):
                if (function_of(each.test), what) not in seen:
                    seen.add((function_of(each.test), what))
                    yield self._finding("test", each.kernels[-1], f"{each.test} {what} ({each.where})", [])

    def _gap(self, op: str, target: str, what: str, reason: str, blocking: bool = False) -> Gap:
        return Gap(op, target, what, shortened(reason), device=self.device, blocking=blocking)

    def _gaps_in_tests(self) -> Iterator[Gap]:
        for fault in self.report.faults.values():
            if fault.kind is FaultKind.UNSUPPORTED:
                op, target = (
                    (fault.kernel.name, home_of(fault.kernel))
                    if fault.kernel
                    else (function_of(fault.test or "the program"), "")
                )
                yield self._gap(
                    op, target, "what emulation lacks", fault.message, op not in self.settings.project.unverified
                )
        for each in self.ran:
            if each.status is RunStatus.UNUSABLE:
                yield self._gap(function_of(each.test), "", "its tests", each.message, blocking=True)
        for name in sorted(self._failed_by_either_sides_rounding()):
            yield self._gap(function_of(name), "", "its tolerance", _EITHER_ROUNDING, blocking=True)
        has_failed_tests = any(each.status not in (RunStatus.PASSED, RunStatus.SKIPPED) for each in self.ran)
        if self.report.failure and (self.report.inconclusive or not has_failed_tests):
            yield self._gap("the program", "", "its tests", f"it {self.report.failure}", blocking=True)
        left: defaultdict[str, Counter[WhyLeft]] = defaultdict(Counter)
        for test in self.left:
            left[function_of(test.test)][test.reason] += 1
        for function, reasons in sorted(left.items()):
            yield self._gap("", function, LEFT, "; ".join(f"{n} left: {why.value}" for why, n in reasons.items()))

    def _gaps_in_kernels(self, kernels: list[KernelVerdict]) -> Iterator[Gap]:
        accepted = self.settings.project.unverified
        for each in kernels:
            if not each.has_verdict:
                yield self._gap(each.name, each.home, NO_VERDICT, each.why_none, each.name not in accepted)
            elif each.agreeing and each.uncompared:
                yield self._gap(each.name, each.home, UNCOMPARED, f"no comparison has {', '.join(each.uncompared)}")
            if each.untried:
                why = f"{each.untried} were not tried, as no launch was small enough or --configuration was given"
                yield self._gap(each.name, each.home, "its other autotune configurations", why)
        lines = {line for each in self.ran for line in each.lines}
        never_launched = inventory.never_launched(self.report.kernels, lines)
        unreached = {function_of(each.test) for each in self.left} - {
            function_of(each.test) for each in self.ran if each.status is not RunStatus.SKIPPED
        }
        if unreached and (not kernels or any(kernel.name not in accepted for kernel in never_launched)):
            why = f"no test of {count(len(unreached), 'function')} ran, and they may launch kernels that no other did"
            yield self._gap("the run", "", "the tests that were left", why, blocking=True)
        for kernel in never_launched:
            yield self._gap(
                kernel.name, home_of(kernel), NEVER_LAUNCHED, f"no test that ran launches it ({kernel.source})"
            )
        for (file, name), branches in inventory.never_ran(lines).items():
            spans = ", ".join(str(each[0]) + f"-{each[-1]}" * (len(each) > 1) for each in branches)
            if (home := home_of(KernelId(name, f"{file}:0"))) != ELSEWHERE:
                yield self._gap(name, home, NEVER_RAN, f"{spans} never ran")

    def _pairs(self) -> Iterator[Run]:
        """What `compare` cannot say of an override is no obstacle: nobody asked for that pair."""
        for pair in self.paired.values():
            if pair.run is not None and (pair.is_named or pair.run.exit_code != 2):
                yield pair.run
            else:
                problem = pair.problem if pair.run is None else str(pair.run.why_unverified())
                yield Run(not_covered=[self._gap(pair.name, "", "its pair", problem, pair.is_named)])
        for named in self.settings.project.pairs:
            if all(name != named.kernel for name, _ in self.paired):
                why = "no test that ran calls it with tensors that are small enough"
                yield Run(not_covered=[self._gap(named.kernel, "", "its pair", why, blocking=True)])

    def _measured(self, kernel: KernelVerdict) -> Run:
        """A verified kernel as a run, whose cases are the test functions that it agreed in."""
        agreeing, settings = kernel.agreeing, self.settings
        cases = len({function_of(each.test) for each in agreeing})
        row = Row(kernel.name, kernel.home, OUTPUT, DTYPE, self.device, _LIMIT, "fp64", cases)
        row.elements = sum(each.elements for each in agreeing)
        row.budget_used = max(each.distance / each.limit if each.limit else 0.0 for each in agreeing)
        row.worth = Worth(min(each.limit for each in agreeing), math.inf, -math.inf)
        check = Check(kernel.name, kernel.home, DTYPE, self.device, "", "", MEASURED, settings.profile, 0, cases=cases)
        return Run(rows=[row], checks=[check])

    def run(self, kernels: list[KernelVerdict]) -> Run:
        """The verdicts as an ordinary run. `kernels` is what `kernels()` gave."""
        own = Run(
            findings=[*self._faults(), *self._logic_findings(), *self._failed_tests()],
            warnings=list(self._warnings()),
            not_covered=[*self._gaps_in_tests(), *self._gaps_in_kernels(kernels)],
        )
        return runs.merge(
            [own, *(self._measured(each) for each in kernels if each.agreeing and not each.doubts), *self._pairs()]
        )
