"""`check` and `replay`."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

from fkverify import (
    budgets,
    captures,
    context,
    devices,
    environment,
    fallbacks,
    ops,
    precompile,
    profiles,
    schema,
    targets,
)
from fkverify import dtypes as dtype_names
from fkverify.cases import Case
from fkverify.errors import CannotVerify, EmulationUnsupported
from fkverify.generate import Space
from fkverify.judge import Judge
from fkverify.op import Op
from fkverify.recording import PathLike, Progress, recorded
from fkverify.runs import EMULATED, Check, Gap, Run
from fkverify.search import DeviceLost, Search, finding


def _wanted_dtypes(op: Op, wanted: object) -> list[str]:
    if wanted is None:
        return list(op.dtypes)
    given = list(wanted) if isinstance(wanted, Iterable) and not isinstance(wanted, str) else [wanted]
    names = list(dict.fromkeys(map(dtype_names.parse, given)))
    for name in names:
        if name not in op.dtypes:
            raise CannotVerify(schema.unknown(f"dtype of {op.name}", name, op.dtypes))
    return names


def _search(search: Search, choices: list[dict[str, Any]], progress: Progress) -> None:
    space = search.space
    total, done = len(choices) + space.profile.searched, 0

    def visit(choice: dict[str, Any]) -> float:
        nonlocal done
        progress(f"{space.op.name} {space.dtype}", done := done + 1, total)
        return search.visit(choice)

    if not search.refuses_dtype():
        for choice in choices:
            visit(choice)
        if space.profile.searched:
            space.explore(space.profile.searched, visit)


def _search_captured(search: Search, cases: list[Case], progress: Progress) -> None:
    for done, case in enumerate(cases, 1):
        progress(f"{case.op} {case.dtype}", done, len(cases))
        search.visit_captured(case)


def check(
    op: str | Op,
    target: str | Callable[..., Any] | None = None,
    *,
    budget: PathLike | None = None,
    profile: str | None = None,
    dtypes: object = None,
    device: object = None,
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
    declared, where = ops.load(op), devices.load(device)
    effort, names = profiles.load(profile or context.profile or profiles.DEFAULT), _wanted_dtypes(declared, dtypes)
    if seed is None:
        seed = secrets.randbelow(1 << 24) if effort.searched else 0
    if seed < 0 or not 0 <= shard[0] < shard[1]:
        raise CannotVerify(f"the seed must be 0 or more, and a shard (i, n) have 0 <= i < n; got {seed} and {shard}")
    run = Run(environment={**environment.describe(where.label), "profile": effort.name, "seed": seed})

    with where.active(), captures.read_once():
        kernel = targets.load(declared, target)
        judge = Judge(declared, kernel, budgets.load(budget or ("ours" if kernel.ours else "strict")), where)
        subject = declared.name, kernel.name
        for option in declared.options:
            if option not in kernel.options:
                run.add_gap(Gap(*subject, f"option {option}", "the target's signature does not name it"))
        unable = declared.why_not_runnable(kernel.source, where.label != EMULATED)
        real = (
            []
            if inputs is None
            else captures.cases(declared, inputs, None if dtypes is None else names, kernel.options)
        )
        if real or dtypes is None:
            names = list(dict.fromkeys(case.dtype for case in real)) or [
                *declared.target_dtypes.get(kernel.source, names)
            ]
        with recorded(run, json) as checkpoint, fallbacks.noticed(run, *subject, kernel.function, where):

            def step(what: str, done: int, total: int) -> None:
                checkpoint()
                progress(what, done, total)

            spaces = (Space(declared, kernel.options, dtype, effort, seed, where.label != EMULATED) for dtype in names)
            plans = {
                each.dtype: (each, [] if real or unable else each.choices()[shard[0] :: shard[1]]) for each in spaces
            }
            if where.label != EMULATED:
                small = (each.case(one) for each, chosen in plans.values() for one in chosen if not one.get("large"))
                precompile.for_this_gpu(declared, kernel, small)
            for dtype in names:
                if unable:
                    run.add_gap(Gap(*subject, "accuracy", f"not run: {unable}", device=where.label))
                    continue
                space, choices = plans[dtype]
                captured = [case for case in real if case.dtype == dtype][shard[0] :: shard[1]]
                digests = [case.digest() for case in (*map(space.case, choices), *captured)]
                sources = op if isinstance(op, str) else declared.source, kernel.source, judge.budget.name
                run.checks.append(
                    Check(
                        *subject,
                        dtype,
                        where.label,
                        *sources,
                        effort.name,
                        seed,
                        *shard,
                        len(digests),
                        sum(digests) % 2**48,
                    )
                )
                try:
                    with where.active():  # a fresh order of programs, so that each dtype's results stand alone
                        search = Search(judge, space, run)
                        if real:
                            _search_captured(search, captured, step)
                        else:
                            _search(search, choices, step)
                except EmulationUnsupported as error:
                    run.add_gap(Gap(*subject, f"dtype {dtype}", str(error), dtype, where.label, blocking=True))
                except DeviceLost:
                    reason = "the crash left the GPU unusable for this process"
                    run.add_gap(Gap(*subject, "the remaining cases", reason, dtype, where.label, blocking=True))
                    break
    return run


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
    stored, where = run if isinstance(run, Run) else Run.load(run), devices.load(device)
    failed = [(each.id, each.op, each.target, each.case) for each in stored.findings if each.case]
    worst = [(row.id, row.op, row.target, row.worst.case) for row in stored.rows if row.worst and row.worst.case]
    chosen = (failed or worst) if only is None else [each for each in failed + worst if each[0] == only]
    if not chosen:
        raise CannotVerify(f"the run has no case{f' with the id {only!r}' if only else ''} to replay")

    cases: dict[tuple[str, str], dict[int, Case]] = defaultdict(dict)
    for _, op_name, target_name, case in chosen:
        cases[op_name, target_name].setdefault(case.digest(), case)

    again = Run(environment=dict(environment.describe(where.label)))
    with where.active(), captures.read_once(), recorded(again, json):
        for (op_name, target_name), distinct in cases.items():
            asked = next((each for each in stored.checks if (each.op, each.target) == (op_name, target_name)), None)
            if asked is None or not (target or asked.target_source):
                raise CannotVerify(f"the run does not say where to import {target_name} from: give --target")
            op = ops.load(asked.op_source)
            kernel = targets.load(op, target or asked.target_source)
            judge = Judge(op, kernel, budgets.load(budget or asked.budget), where)
            with fallbacks.noticed(again, op.name, kernel.name, kernel.function, where):
                for case in distinct.values():
                    outcome = judge(case)
                    again.findings += [finding(judge, case, problem) for problem in outcome.problems]
                    for row in outcome.rows:
                        again.add_row(row)
                    if where.lost():
                        return again
    return again
