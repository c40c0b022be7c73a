"""Does the logic test pass right kernels? Ours, and those of the study `compare`, on 20 seeds.

Each seed runs its own example, and one more of a `quick` run's cases: so between them the seeds take all in turn.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fkverify import ops
from fkverify.checking import harsh_values
from fkverify.checking.plan import Plan
from fkverify.records import text
from fkverify.running import devices
from fkverify.studies import Show, _judging
from fkverify.studies._outside import running
from fkverify.studies._outside.entry import OutsideKernel

SEEDS = 20


class Count(NamedTuple):
    tested: int  # cases that emulation followed with roundings off
    alarms: list[str]


def counted(plan_of: Callable[[int], Plan], seeds: int = SEEDS) -> Count:
    tested, alarms, milder_values = 0, [], {}
    for seed in range(seeds):
        plan = plan_of(seed)
        space = plan.space(dtype := plan.dtypes[seed % len(plan.dtypes)])
        if dtype not in milder_values:
            milder_values[dtype] = harsh_values.milder_values(plan.judge, space)
        space = replace(space, milder_values=milder_values[dtype])
        mild = [choice for choice in space.choices() if space.softened(choice) == choice][1:]
        for choice in (space.usual(), *mild[seed * len(mild) // seeds :][:1]):
            outcome = plan.judge(case := space.case(choice))
            tested += outcome.had_logic_test
            wrong = (problem for problem in outcome.problems if problem.kind == "logic")
            alarms += [f"seed {seed}, {case.describe()}: {problem.output} {problem.message}" for problem in wrong]
    return Count(tested, alarms)


def _of_ours(op: str) -> Count:
    with devices.load("cpu").active():
        return counted(partial(_judging.of_our_kernel, op))


def _of_theirs(entry: OutsideKernel, folder: Path) -> Count:
    def plan_of(seed: int) -> Plan:
        return _judging.of_comparison(kernel, entry.reference, running.example_of(entry, seed), entry.kwargs, seed=seed)

    with running.loaded(entry, folder) as kernel, devices.load("cpu").active():
        return counted(plan_of)


def study(subject: str | None, show: Show) -> bool:
    """Runs the study. With no folder, it is of our kernels."""
    jobs: dict[str, Callable[[], Count]] = {op: partial(_of_ours, op) for op in ops.NAMES}
    faulty: list[str] = []
    if subject is not None:
        folder, entries = running.chosen(subject)
        jobs = {entry.name: partial(_of_theirs, entry, folder) for entry in entries}
        faulty = [entry.name for entry in entries if entry.fault]
    counts = []
    for name, count in zip(jobs, running.in_forks(list(jobs.values())), strict=True):
        counts.append(count)
        show("\n    ".join([f"{name}: {text.count(count.tested, 'case')} tested", *count.alarms]))
    alarms = sum(len(count.alarms) for name, count in zip(jobs, counts, strict=True) if name not in faulty)
    tested, followed = sum(count.tested for count in counts), sum(bool(count.tested) for count in counts)
    show(f"\n{alarms} alarms on right kernels in {tested} cases, of {followed} of {len(counts)} kernels")
    return followed > 0 and not alarms
