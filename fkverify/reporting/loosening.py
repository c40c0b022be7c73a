"""How a budget, a reference or a contract asks less of a kernel than the baseline's did."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import fields

from fkverify.records import contracts
from fkverify.records.budgets import ARITHMETICS, Limit
from fkverify.records.contracts import Contract
from fkverify.records.results import Worth

# The values of a contract's fields, from the one that asks most of a kernel to the one that asks least.
_BY_WEAKNESS: dict[str, tuple[bool | None, ...]] = {
    **dict.fromkeys((*contracts.PROMISES, "huge"), (True, None, False)),
    **dict.fromkeys(("other_sizes", "batch_invariant"), (True, False)),
    **dict.fromkeys(("like_example", "narrow"), (False, True)),
}
# What is caught is measured in steps of up to 5 / 3, and a figure at the edge of one may fall either way.
_COARSER = 2


def of_budget(before: Limit, now: Limit) -> str:
    """A message that names the limits that were loosened, or "" if none was."""

    def rank(limit: Limit, name: str) -> float:
        return ARITHMETICS.index(limit.arithmetic) if name == "arithmetic" else getattr(limit, name)

    names = (each.name for each in fields(Limit) if rank(now, each.name) > rank(before, each.name))
    changes = ", ".join(f"{name} from {getattr(before, name)} to {getattr(now, name)}" for name in names)
    return changes and f"the budget was loosened: {changes}"


def of_worth(before: Worth | None, now: Worth | None) -> str:
    """A message if a row catches much less than it did, or else "".

    That can happen under one budget: a reference that cancels more has wider bounds.
    """
    if before is None or now is None or now.caught <= _COARSER * before.caught:
        return ""
    return f"a pass is worth less: the smallest error that it catches grew from {before.caught:g} to {now.caught:g}"


def _names_more(before: Sequence[str] | None, now: Sequence[str] | None) -> bool:
    """Whether `now` names a tensor that `before` does not."""
    return not all(contracts.covers(before or (), name) for name in now or ())


def _looser_fields(before: Contract, now: Contract) -> Iterator[str]:
    for name, values in _BY_WEAKNESS.items():
        if values.index(getattr(now, name)) > values.index(getattr(before, name)):
            yield name
    if _names_more(before.in_place, now.in_place):
        yield "in_place"
    if _names_more(before.keep, now.keep):
        yield "keep"
    if now.approximates > before.approximates:
        yield "approximates"


def of_contract(before: Contract, now: Contract) -> str:
    """A message that names the fields that ask less, or "" if none does."""
    names = _looser_fields(before, now)
    changes = ", ".join(f"{name} from {getattr(before, name)} to {getattr(now, name)}" for name in names)
    return changes and f"the contract was loosened: {changes}"
