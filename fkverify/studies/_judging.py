"""Plans of `quick` runs in emulation, for studies that judge single cases."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from fkverify import ops, targets
from fkverify.checking.judge import Judge
from fkverify.checking.plan import Plan
from fkverify.declaring.comparing import subjects
from fkverify.declaring.comparing.declaration import Declaration
from fkverify.records import budgets, profiles
from fkverify.records.contracts import Contract
from fkverify.running import devices

_QUICK = profiles.load("quick")


def of_comparison(
    kernel: Any, reference: Any, args: Any, kwargs: Mapping[str, Any], budget: str = budgets.MEASURED, seed: int = 0
) -> Plan:
    declared = Declaration(subjects.of(kernel, reference, args, kwargs, None, __name__), Contract(), seed)
    judge = Judge(declared.op, declared.target, budgets.load(budget), devices.load("cpu"), Contract())
    return Plan(judge=judge, profile=_QUICK, seed=seed, dtypes=[declared.dtype], declaration=declared)


def of_our_kernel(name: str, seed: int) -> Plan:
    op = ops.load(name)
    judge = Judge(op, targets.load(op, "triton"), budgets.load("ours"), devices.load("cpu"))
    return Plan(judge=judge, profile=_QUICK, seed=seed, dtypes=list(op.meaning.dtypes))
