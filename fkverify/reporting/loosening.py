"""How a budget, a reference or a contract asks less of a kernel than the baseline's did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields

from fkverify.records import contracts
from fkverify.records.budgets import ARITHMETICS, Limit
from fkverify.records.contracts import Contract
from fkverify.records.results import Worth

_BY_WEAKNESS = (True, None, False)  # a breach is a finding; it is a warning; it is not looked for
# What is caught is measured in steps of up to 5 / 3, and a figure at the edge of one may fall either way.
_COARSER = 2


def of_budget(before: Limit, now: Limit) -> str:
    """Empty if nothing is looser."""

    def rank(limit: Limit, name: str) -> float:
        return ARITHMETICS.index(limit.arithmetic) if name == "arithmetic" else getattr(limit, name)

    names = (each.name for each in fields(Limit) if rank(now, each.name) > rank(before, each.name))
    changes = ", ".join(f"{name} from {getattr(before, name)} to {getattr(now, name)}" for name in names)
    return changes and f"the budget was loosened: {changes}"


def of_worth(before: Worth | None, now: Worth | None) -> str:
    """Under one budget, a reference that cancels more has wider bounds, and any kernel uses less of them."""
    if before is None or now is None or now.caught <= _COARSER * before.caught:
        return ""
    return f"a pass is worth less: the smallest error that it catches grew from {before.caught:g} to {now.caught:g}"


def _names_more(before: Sequence[str] | None, now: Sequence[str] | None) -> bool:
    """None stands for any tensor."""
    return before is not None and (now is None or not all(contracts.covers(before, name) for name in now))


def _looser_fields(before: Contract, now: Contract) -> Iterator[str]:
    for name in contracts.PROMISES:
        if _BY_WEAKNESS.index(getattr(now, name)) > _BY_WEAKNESS.index(getattr(before, name)):
            yield name
    if _names_more(before.in_place, now.in_place):
        yield "in_place"
    if _names_more(before.keep, now.keep):
        yield "keep"
    if now.approximates > before.approximates:
        yield "approximates"


def of_contract(before: Contract, now: Contract) -> str:
    """Empty if nothing is looser."""
    names = _looser_fields(before, now)
    changes = ", ".join(f"{name} from {getattr(before, name)} to {getattr(now, name)}" for name in names)
    return changes and f"the contract was loosened: {changes}"
