"""Are a run's limits tight? Each over the worst error that it was applied to."""

from __future__ import annotations

from collections import defaultdict

from fkverify import text
from fkverify.errors import CannotVerify
from fkverify.runs import Row, Run
from fkverify.studies import Show

MOST = 2.0
_DEVIATIONS = 4  # a bias cannot be held below what chance gives its sample


def _ratios(rows: list[Row]) -> list[float | None]:
    """For each element, for RMS error and for bias."""
    limit, sampled = rows[0].budget, [row for row in rows if row.rms and row.bias is not None]
    rms = max((row.rms or 0 for row in sampled), default=0)
    bias = max((abs(row.bias or 0) + _DEVIATIONS * (row.rms or 0) / row.sampled**0.5 for row in sampled), default=0)
    pairs = (1.0, max(row.budget_used for row in rows)), (limit.rms, rms), (limit.bias, bias)
    return [allowed / seen if seen else None for allowed, seen in pairs]


def study(file: str | None, show: Show) -> bool:
    if file is None:
        raise CannotVerify("name a run file: fkverify study tightness RUN.json")
    groups = defaultdict(list)
    for row in Run.load(file).rows:
        groups[row.op, row.output_dtype == "fp32", row.budget].append(row)
    if not groups:
        raise CannotVerify(f"{file} has no measurements")
    lines, loosest = [], 0.0
    for (op, wide, _), rows in groups.items():
        ratios = _ratios(rows)
        loosest = max(loosest, *(each or 0 for each in ratios))
        outputs = ", ".join(dict.fromkeys(row.output for row in rows))
        lines.append([op, outputs, "fp32" if wide else "16-bit", rows[0].budget.arithmetic, *map(text.number, ratios)])
    show(text.table(("op", "outputs", "in", "scale", "each element", "RMS", "bias"), lines, left=4))
    return loosest <= MOST
