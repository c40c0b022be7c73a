"""Takes a plan through its cases, into a run."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from fkverify.checking import batches, interleaving, offsets, promises, variants
from fkverify.checking.beyond import Exploration
from fkverify.checking.findings import finding
from fkverify.checking.plan import Part, Plan
from fkverify.checking.search import Search
from fkverify.checking.trials import CannotGoOn, Trials
from fkverify.declaring.choice import Choice
from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.generating.space import Space
from fkverify.hooks import shape_rules
from fkverify.records.cases import Case
from fkverify.records.results import NO_LOGIC, Finding, Gap
from fkverify.records.runs import Run
from fkverify.running import cores, fallbacks, precompile
from fkverify.running.devices import Device
from fkverify.running.lookahead import Lookahead
from fkverify.running.storing import journal
from fkverify.running.storing.recording import Progress

_WORTH_FORKS = 4  # seconds of work, if each case took as much as the first, which is the costliest of its size
_SHARE_WHEN_WRONG = 1 / 4  # of the budget of work, for a quick comparison whose example is wrong


class Checker:
    """Runs a plan on one device."""

    def __init__(self, plan: Plan, run: Run, progress: Progress) -> None:
        self.plan, self.judge, self.run, self.progress = plan, plan.judge, run, progress
        self.trials = Trials(plan.judge, run)
        self._has_checked_offsets = False  # one dtype stands for all
        has_a_spare_core = cores.available() > 1 and self.judge.device.emulated  # a fork cannot use a GPU
        self._offsets = Lookahead(self._search_offsets, 1 if has_a_spare_core else 0)

    def close(self) -> None:
        self._offsets.close()

    def gap(self, what: str, reason: str, **where: Any) -> None:
        self.run.add_gap(Gap(self.judge.op.name, self.judge.target.name, what, reason, **where))

    def warn(self, warnings: Iterable[tuple[str, str]]) -> None:
        """Adds one warning of each kind, whatever the dtype."""
        for kind, message in warnings:
            if all(known.kind != kind for known in self.run.warnings):
                self.run.warnings.append(Finding(kind, self.judge.op.name, "", None, message, self.judge.target.name))

    @contextlib.contextmanager
    def emulating(self, dtype: str) -> Iterator[None]:
        """What emulation lacks costs one dtype. Each starts with a fresh order of programs, so that it stands alone."""
        try:
            with self.judge.device.active():
                yield
        except EmulationUnsupported as error:
            self.gap(f"dtype {dtype}", str(error), dtype=dtype, device=self.judge.device.label, blocking=True)

    def taken_dtypes(self) -> list[str]:
        taken = []
        for dtype in self.plan.dtypes:
            with self.emulating(dtype):
                if (
                    self.plan.captured
                    or not Search(self.judge, self.plan.space(dtype), self.run, self.trials).refuses_dtype()
                ):
                    taken.append(dtype)
        return taken

    def _search_offsets(self, case: Case) -> Run:
        offsets.check(self.judge, self.plan.declaration, case, found := Run())
        return found

    def check_offsets(self, case: Case) -> None:
        self._has_checked_offsets, found = True, self._offsets.take(case.digest()) or self._search_offsets(case)
        self.run.findings += found.findings
        if all(known.kind != offsets.KIND for known in self.run.warnings):
            self.run.warnings += found.warnings
        for gap in found.not_covered:
            self.run.add_gap(gap)

    def start_exploring(self, space: Space, search: Search) -> Exploration | None:
        """None if the usual case is wrong, since other cases would only show the same fault again."""
        if not search.is_right_on_the_usual_case():
            return None
        if not self._has_checked_offsets and offsets.are_tried(self.judge, self.plan.declaration):
            shape_rules.load()  # once, and not in each fork
            self._offsets.expect({(case := space.case(space.usual())).digest(): case})
        (exploration := Exploration(search, space, self.trials, self.progress)).expect()
        return exploration

    def search_further(self, space: Space, search: Search, exploration: Exploration | None) -> None:
        """The cases that add no rows: several calls, empty tensors, batches, and what lies beyond an example."""
        several = interleaving.SeveralCalls(self.judge, space, self.trials)
        self.run.findings += several.findings()
        (empty := promises.EmptyTensors(self.judge, space, self.trials)).run()
        self.run.findings += empty.findings
        self.warn(empty.warnings)
        for what, reason in (several.not_covered | empty.not_covered).items():
            self.gap(what, reason)
        if exploration:
            exploration.run()
            if self.judge.contract.batch_invariant:
                self.check_batches(space)
            if not self._has_checked_offsets:
                self.check_offsets(space.case(space.usual()))
                if self.plan.declaration:
                    variants.check(self.plan, space.dtype, self.run)

    def check_batches(self, space: Space) -> None:
        if (case := batches.case_of(space)) is None:
            why = "the reference has no batch of two rows or more, along the first axis of its first tensor"
            return self.gap("batch invariance", why, blocking=True)
        outcome = self.trials.of_case(case)
        if outcome.failure and outcome.failure.declined:
            self.gap("batch invariance", f"it declines a large batch: {outcome.failure.reason}", blocking=True)
        problems = (problem for problem in outcome.problems if problem.kind == "batch")
        self.run.findings += [finding(self.judge, case, problem, outcome=outcome) for problem in problems]

    def search(self, part: Part, search: Search) -> None:
        space, done = part.space, 0
        searched = 0 if part.captured else space.profile.searched

        def step() -> None:
            nonlocal done
            done += 1
            self.progress(f"{space.op.name} {space.dtype}", done, len(part.choices) + len(part.captured) + searched)

        def visit(choice: Choice) -> float:
            step()
            return search.visit(choice)

        for case in part.captured:
            step()
            search.visit_captured(case)
        if part.choices:
            visit(part.choices[0])  # before any fork, which then has its kernels and knows if it is wrong
            spent = self.trials.work_of(space, part.choices[0])
            is_cut = self.plan.declaration and space.profile.abridged and search.has_wrong_values_on_the_usual_case()
            most = _SHARE_WHEN_WRONG * space.profile.work if is_cut else math.inf
            is_long = spent < most and spent * len(part.choices) > _WORTH_FORKS
            with self.trials.on_all_cores(space.case(part.choices[0])) if is_long else contextlib.nullcontext():
                self.trials.expect(space, part.choices)
                exploration = self.start_exploring(space, search) if self.plan.shard == 0 else None
                for ran, choice in enumerate(part.choices[1:], 1):
                    if spent >= most:
                        left = f"{len(part.choices) - ran} did not run, since the example itself fails"
                        return self.gap("the remaining cases", f"{left}; the profile ci runs them all the same")
                    visit(choice)
                    spent += self.trials.work_of(space, choice)
                if self.plan.shard == 0:
                    self.search_further(space, search, exploration)
        if part.choices and searched:
            space.explore(searched, lambda choice: visit(space.promised(space.softened(choice))))
        for what, reason in space.left_out.items():
            self.gap(what, reason)
        search.conclude()

    def had_logic_test_in_fp32(self) -> bool:
        """Tries the logic test of a 16-bit comparison in fp32, where fewer roundings hide a mistake.

        Says whether it ran.

        A kernel that is not written for fp32 may give anything there, so only a small mistake counts.
        """
        if not self.plan.declaration or {"fp32", "fp64"} & set(self.plan.dtypes):
            return False
        space, judge = self.plan.space("fp32"), replace(self.judge, contract=replace(self.judge.contract, narrow=True))
        with contextlib.suppress(CannotVerify):
            outcome = judge(case := space.case(space.usual()))
            if not outcome.failure and not any(problem.is_gross for problem in outcome.problems):
                mistakes = [problem for problem in outcome.problems if problem.kind == "logic"]
                self.run.findings += [finding(judge, case, problem, outcome=outcome) for problem in mistakes]
                return outcome.had_logic_test
        return False

    def require_a_logic_test(self) -> None:
        """Says so if a whole check had none. A shard need not have a case for it."""
        if self.trials.had_logic_test or self.run.findings or not self.run.rows or self.plan.shards > 1:
            return
        if not self.had_logic_test_in_fp32():
            self.gap(NO_LOGIC, "no case could be run with its roundings off", device=self.judge.device.label)

    def check_all(self) -> None:
        op, target, device = self.judge.op, self.judge.target, self.judge.device
        for option in op.meaning.defaults:
            if option not in target.options:
                self.gap(f"option {option}", "the target's signature does not name it")
        if unable := op.why_not_runnable(target.source, device.arch):
            return self.gap("accuracy", f"not run: {unable}", device=device.label)
        for what, reason in op.cases.untried.items():
            self.gap(what, reason)
        for promise, what in promises.NOT_TRIED.items():
            if getattr(self.judge.contract, promise) is False:
                self.gap(what, f"the contract says {promise}=False")
        if allowed := self.judge.contract.approximates:
            self.gap("small mistakes of logic", f"the contract says approximates={allowed:g}")
        try:
            taken = self.taken_dtypes()
            parts = [self.plan.part(dtype, taken, self.trials.configurations) for dtype in self.plan.dtypes]
            if not device.emulated:
                small = (case for part in parts for case in part.small_cases())
                precompile.for_this_gpu(op, target, small)
            for part in parts:
                place = len(self.run.checks)
                self.run.checks.append(planned := self.plan.record(part))
                refused = planned.cases
                if planned.dtype in taken:
                    search = Search(self.judge, part.space, self.run, self.trials, self.progress)
                    with self.emulating(planned.dtype):
                        self.search(part, search)
                    refused = search.refused
                self.run.checks[place] = replace(planned, refused=refused)
            self.require_a_logic_test()
        except CannotGoOn as stop:
            if not self.run.checks:  # a replay needs one
                self.run.checks.append(self.plan.record(Part(self.plan.space(self.plan.dtypes[0]))))
            self.gap("the remaining cases", str(stop), device=device.label, blocking=True)
        for kernel, why in self.trials.unchecked_threads.items():
            self.gap(f"races in {kernel}", why, device=device.label)
        self.warn(promises.of_all_cases(self.trials.unpromised()))


def carry_out(
    plan: Plan, places: Sequence[Device], function: Any, run: Run, checkpoint: Callable[[], None], progress: Progress
) -> None:
    """Runs the plan on each device. `function` is the user's own, which may name kernels that it never launched."""

    def step(what: str, done: int, total: int) -> None:
        checkpoint()
        journal.current().keep(run)
        found = "".join(f"; found {one.kind} in {one.output}" for one in run.findings[:1])
        progress(what + found, done, total)

    for device in places:
        judge = replace(plan.judge, device=device)
        active = device.active() if device != places[0] else contextlib.nullcontext()  # the first is already
        noticing = fallbacks.noticed(run, judge.op.name, judge.target.name, function, device)
        with active, noticing, contextlib.closing(Checker(replace(plan, judge=judge), run, step)) as checker:
            checker.check_all()
