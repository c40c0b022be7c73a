"""Are our limits tight? Each over the worst error of our kernels in a run."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import replace

from fkverify import budgets, ops, profiles, text
from fkverify.errors import CannotVerify
from fkverify.generate import Space
from fkverify.judge import SMALLEST_SAMPLE
from fkverify.runs import Row, Run
from fkverify.studies import Show

MOST = 2.0
_DEVIATIONS = 4  # a bias cannot be held below what chance gives its sample


def _smallest_sample(row: Row) -> int:
    op = ops.load(row.op)
    space, sizes = Space(op, tuple(op.options), row.dtype, profiles.load("ci"), 0), []
    for pins in op.samples:
        case = space.case(space.usual({**pins, "sample": True}))
        sizes.append(math.prod((case.upstream.get(row.output) or case.tensors[row.output.removeprefix("d_")]).shape))
    return min(size for size in sizes if size >= SMALLEST_SAMPLE)


def _ratios(limit: budgets.Limit, rows: list[Row]) -> list[float | None]:
    """For each element, for RMS error and for bias."""
    sampled = [(row.rms, abs(row.bias or 0), _smallest_sample(row)) for row in rows if row.rms]
    rms = max((each[0] for each in sampled), default=0)
    bias = max((bias + _DEVIATIONS * rms / size**0.5 for rms, bias, size in sampled), default=0)
    pairs = (1.0, max(row.budget_used for row in rows)), (limit.rms, rms), (limit.bias, bias)
    return [allowed / seen if seen else None for allowed, seen in pairs]


def study(file: str | None, show: Show) -> bool:
    if file is None:
        raise CannotVerify("name a run file: fkverify study tightness RUN.json")
    groups, ours = defaultdict(list), budgets.load("ours")
    for row in Run.load(file).rows:
        if row.op in ops.NAMES and row.target in ops.load(row.op).ours:
            limit = ours.limit(row.op, row.target, row.output, row.dtype, row.output_dtype, row.device)
            if replace(limit, rms=row.budget.rms, bias=row.budget.bias) != row.budget:
                raise CannotVerify(f"{file} was measured against other limits for {row.op}: make a new run")
            groups[row.op, row.output_dtype == "fp32", limit].append(row)
    if not groups:
        raise CannotVerify(f"{file} has no measurements of our kernels")
    lines, loosest = [], 0.0
    for (op, wide, limit), rows in groups.items():
        ratios = _ratios(limit, rows)
        loosest = max(loosest, *(each or 0 for each in ratios))
        outputs = ", ".join(dict.fromkeys(row.output for row in rows))
        lines.append([op, outputs, "fp32" if wide else "16-bit", limit.arithmetic, *map(text.number, ratios)])
    show(text.table(("op", "outputs", "in", "scale", "each element", "RMS", "bias"), lines, left=4))
    return loosest <= MOST
