"""`check` and `replay`."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from fkverify import ops, targets
from fkverify.checking import interleaving
from fkverify.checking.findings import finding
from fkverify.checking.judge import Judge
from fkverify.checking.plan import Part, Plan, wanted_dtypes
from fkverify.checking.search import Search
from fkverify.checking.trials import CannotGoOn, Trials
from fkverify.declaring.choice import Choice
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.generating import captures
from fkverify.records import budgets, profiles
from fkverify.records.cases import Case
from fkverify.records.results import Gap
from fkverify.records.runs import Run
from fkverify.running import devices, fallbacks, precompile
from fkverify.running.refusals import Cause
from fkverify.storing import context, environment, journal
from fkverify.storing.recording import PathLike, Progress, load_to_replay, recorded

_SEEDS = 1 << 24


class _Checker:
    """Takes a plan through its cases, into a run."""

    def __init__(self, plan: Plan, run: Run, progress: Progress) -> None:
        self.plan, self.judge, self.run, self.progress = plan, plan.judge, run, progress
        self.trials = Trials(plan.judge, run)

    def gap(self, what: str, reason: str, **where: Any) -> None:
        self.run.add_gap(Gap(self.judge.op.name, self.judge.target.name, what, reason, **where))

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
        for choice in part.choices:
            visit(choice)
        if part.choices and self.plan.shard == 0:
            self.run.findings += interleaving.findings(self.judge, space, self.trials)
        if part.choices and searched:
            space.explore(searched, lambda choice: visit(space.tempered(choice)))
        search.conclude()

    def check_all(self) -> None:
        op, target, device = self.judge.op, self.judge.target, self.judge.device
        for option in op.meaning.defaults:
            if option not in target.options:
                self.gap(f"option {option}", "the target's signature does not name it")
        if unable := op.why_not_runnable(target.source, has_gpu=not device.emulated):
            return self.gap("accuracy", f"not run: {unable}", device=device.label)
        for what, reason in op.cases.untried.items():
            self.gap(what, reason)
        try:
            taken = self.taken_dtypes()
            parts = [self.plan.part(dtype, taken) for dtype in self.plan.dtypes]
            if not device.emulated:
                small = (case for part in parts for case in part.small_cases())
                precompile.for_this_gpu(op, target, small)
            for part in parts:
                self.run.checks.append(planned := self.plan.record(part))
                refused = planned.cases
                if planned.dtype in taken:
                    search = Search(self.judge, part.space, self.run, self.trials)
                    with self.emulating(planned.dtype):
                        self.search(part, search)
                    refused = search.refused
                self.run.checks[-1] = replace(planned, refused=refused)
        except CannotGoOn as stop:
            if not self.run.checks:  # a replay needs one
                self.run.checks.append(self.plan.record(Part(self.plan.space(self.plan.dtypes[0]))))
            self.gap("the remaining cases", str(stop), device=device.label, blocking=True)


def check(
    op: str | Op,
    target: str | Callable[..., Any] | None = None,
    *,
    budget: PathLike | None = None,
    profile: str | None = None,
    dtypes: object = None,
    device: object = None,
    arch: str | Iterable[str] | None = None,
    inputs: PathLike | None = None,
    seed: int | None = None,
    json: PathLike | None = None,
    shard: tuple[int, int] = (0, 1),
    progress: Progress = lambda what, done, total: None,
) -> Run:
    """Checks every property of `target` on generated cases of `op`, and returns all that it found.

    `budget` is "strict" (the default for kernels that are not ours), "relaxed" or a TOML file. `dtypes` is one dtype
    or several. With `shard=(i, n)` only every n-th case runs. `inputs` is a file of real tensors (see `capture`) to
    check on instead of generated cases. Bad usage raises `CannotVerify`.
    """
    run = Run()
    with recorded(run, json) as checkpoint, contextlib.ExitStack() as stack:
        (first, *others) = [arch] if arch is None or isinstance(arch, str) else arch
        where, effort = devices.load(device, first), profiles.load(profile or context.profile or profiles.DEFAULT)
        if seed is None:
            seed = journal.current().once("seed", lambda: secrets.randbelow(_SEEDS)) if effort.searched else 0
        if seed < 0 or not 0 <= shard[0] < shard[1]:
            raise CannotVerify(
                f"the seed must be 0 or more, and a shard (i, n) have 0 <= i < n; got {seed} and {shard}"
            )
        run.environment = {**environment.describe(where.label), "profile": effort.name, "seed": seed}

        # The op's file may import the kernels, and they may ask for a GPU.
        stack.enter_context(where.active())
        stack.enter_context(captures.read_once())
        declared = ops.load(op)
        names, kernel = wanted_dtypes(declared, dtypes), targets.load(declared, target)
        limits = budgets.load(budget or ("ours" if kernel.ours else "strict"))
        limits.require_selectors_known(declared.name, declared.meaning.results, ops.NAMES)
        captured = []
        if inputs is not None:
            captured = captures.cases(declared, inputs, None if dtypes is None else names, kernel.options)
            names = list(dict.fromkeys(case.dtype for case in captured))
        elif dtypes is None:
            names = list(declared.catalogue.target_dtypes.get(kernel.source, names))
        plan = Plan(
            judge=Judge(declared, kernel, limits, where),
            op_source=op if isinstance(op, str) else declared.source,
            profile=effort,
            seed=seed,
            shard=shard[0],
            shards=shard[1],
            dtypes=names,
            captured=captured,
        )

        def step(what: str, done: int, total: int) -> None:
            checkpoint()
            journal.current().keep(run)
            progress(what, done, total)

        with fallbacks.noticed(run, declared.name, kernel.name, kernel.function, where):
            _Checker(plan, run, step).check_all()
        for other in others:
            _Checker(
                replace(plan, judge=replace(plan.judge, device=devices.load(device, other))), run, step
            ).check_all()
    return run


def _replay_case(judge: Judge, case: Case, run: Run) -> None:
    outcome = judge(case)
    if outcome.failure and outcome.failure.cause is Cause.NO_GPU:
        reason = f"PyTorch needs a GPU for them: {outcome.failure.reason}"
        run.add_gap(Gap(judge.op.name, judge.target.name, "some cases", reason, case.dtype, blocking=True))
    else:
        run.findings += [finding(judge, case, problem, outcome=outcome) for problem in outcome.problems]
    for row in outcome.rows:
        run.add_row(row)
    journal.current().keep(run)


def replay(
    run: PathLike | Run,
    *,
    only: str | None = None,
    target: str | Callable[..., Any] | None = None,
    budget: PathLike | None = None,
    device: object = None,
    json: PathLike | None = None,
) -> Run:
    """Runs the cases of a run's findings again, on the target as it is now. With no finding, each row's worst case.

    `only` is the id of one finding or row. This imports the code that the run names.
    """
    stored, again = load_to_replay(run, only, json), Run()
    with recorded(again, json), captures.read_once(), (where := devices.load(device)).active():
        again.environment = dict(environment.describe(where.label))
        for (op_name, target_name), distinct in stored.cases_to_replay(only).items():
            asked = next((one for one in stored.checks if (one.op, one.target) == (op_name, target_name)), None)
            if asked is None or not (target or asked.target_source):
                raise CannotVerify(f"the run does not say where to import {target_name} from: give --target")
            op = ops.load(asked.op_source)
            kernel, limits = targets.load(op, target or asked.target_source), budgets.load(budget or asked.budget)
            limits.require_selectors_known(op.name, op.meaning.results, ops.NAMES)
            with fallbacks.noticed(again, op.name, kernel.name, kernel.function, where):
                for case in distinct.values():
                    _replay_case(Judge(op, kernel, limits, where), case, again)
                    if where.lost():
                        return again
    return again
