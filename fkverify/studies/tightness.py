"""Are our limits tight? Each over the worst error of our kernels in a run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from dataclasses import replace
from functools import cache
from statistics import mean, pstdev

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.declaring.choice import Extent
from fkverify.errors import CannotVerify
from fkverify.generating.space import Space
from fkverify.numerics.samples import SMALLEST_SAMPLE
from fkverify.records import budgets, profiles, text
from fkverify.records.results import Row
from fkverify.records.runs import Run
from fkverify.running import devices
from fkverify.studies import Show

MOST = 2.0  # a limit that is over twice the worst error would let that error double unseen
_SEEDS, _DEVIATIONS = 12, 4  # a bias cannot be held below what chance gives its sample


@cache
def _samples(op_name: str, target_name: str, dtype: str) -> list[list[Row]]:
    """The rows of each sample case and output over several seeds, on this machine."""
    op, where, found = ops.load(op_name), devices.load(), defaultdict(list)
    with where.active():
        judge = Judge(op, targets.load(op, target_name), budgets.load("ours"), where)
        for seed, (number, settings) in itertools.product(range(_SEEDS), enumerate(op.cases.samples)):
            space = Space(op, judge.target.options, dtype, profiles.load("ci"), seed)
            for row in judge(space.case(space.usual(settings, Extent.SAMPLE))).rows:
                if row.sampled >= SMALLEST_SAMPLE:
                    found[number, row.output].append(row)
    return list(found.values())


def _worst_bias(row: Row) -> float:
    """The row's own, or what other seeds may give. CuTe DSL cannot be run again without its GPU."""
    if row.target in ops.load(row.op).catalogue.cute:
        return abs(row.bias or 0)
    worst = abs(row.bias or 0)
    for over_seeds in _samples(row.op, row.target, row.dtype):
        if over_seeds[0].output == row.output:
            biases = [seeded.bias or 0 for seeded in over_seeds]
            worst = max(worst, abs(mean(biases)) + _DEVIATIONS * pstdev(biases))
    return worst


def _ratios(limit: budgets.Limit, rows: list[Row]) -> list[float | None]:
    """Each limit over the worst error: for each element, for RMS error and for bias."""
    rms = max((row.rms for row in rows if row.rms), default=0)
    bias = max((_worst_bias(row) for row in rows if row.rms), default=0)
    pairs = (1.0, max(row.budget_used for row in rows)), (limit.rms, rms), (limit.bias, bias)
    return [allowed / seen if seen else None for allowed, seen in pairs]


def study(file: str | None, show: Show) -> bool:
    if file is None:
        raise CannotVerify("name a run file: fkverify study tightness RUN.json")
    groups, ours = defaultdict(list), budgets.load("ours")
    for row in Run.load(file).rows:
        if row.op in ops.NAMES and row.target in ops.load(row.op).catalogue.ours:
            limit = ours.limit(row.op, row.target, row.output, row.dtype, row.output_dtype, row.device)
            if replace(limit, rms=row.budget.rms, bias=row.budget.bias) != row.budget:
                raise CannotVerify(f"{file} was measured against other limits for {row.op}: make a new run")
            groups[row.op, row.output_dtype == "fp32", limit].append(row)
    if not groups:
        raise CannotVerify(f"{file} has no measurements of our kernels")
    lines, loosest = [], 0.0
    for (op, wide, limit), rows in groups.items():
        ratios = _ratios(limit, rows)
        loosest = max(loosest, *(ratio or 0 for ratio in ratios))
        outputs = ", ".join(dict.fromkeys(row.output for row in rows))
        lines.append([op, outputs, "fp32" if wide else "16-bit", limit.arithmetic, *map(text.number, ratios)])
    show(text.table(("op", "outputs", "in", "scale", "each element", "RMS", "bias"), lines, left=4))
    return loosest <= MOST
