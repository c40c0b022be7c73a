"""Does `strict` pass correct kernels? Three versions of each op, on 20 seeds."""

from __future__ import annotations

from fkverify.checking.verify import check
from fkverify.records import runs, text
from fkverify.studies import Show, _correct, chosen_ops

SEEDS = 20


def study(op: str | None, show: Show) -> bool:
    lines, alarms = [], 0
    for name in chosen_ops(op):
        for label, version in _correct.versions(name).items():
            run = runs.merge(check(name, version, profile="quick", device="cpu", seed=seed) for seed in range(SEEDS))
            for finding in text.findings(run.findings):
                show(f"{label}: {finding}")
            alarms += len(run.findings) + bool(run.why_unverified())
            used = max(row.budget_used for row in run.rows if row.output_dtype == "fp32")
            cases = sum(made.cases for made in run.checks)
            lines.append([name, label, str(cases), str(len(run.findings)), text.percent(used)])
    show(text.table(("op", "version", "cases", "findings", "budget used in fp32"), lines, left=2))
    return not alarms
