"""How much work a check does."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fkverify.errors import CannotVerify, unknown


@dataclass(frozen=True)
class Profile:
    """How many cases a check runs, and how large they are."""

    name: str
    elements: int  # rows are dropped from a case until its tensors have no more than this
    drawn: int  # cases that Hypothesis draws for each dtype
    work: float = 20  # seconds as `fkverify.work` counts them, for cases that add no rows. Shrinking gets half as much.
    searched: int = 0  # further cases, in which it climbs toward the largest error
    assembled: float = 8  # variants of a kernel that an audit compiles to machine code, though their IR shows no fault
    abridged: bool = False  # whether long lists of cases are cut short, or shared out among the dtypes
    kinds_of_values: int | None = None  # if cases are so costly that only so many run, and nothing runs past the budget


PROFILES = {
    "quick": Profile("quick", elements=1 << 16, drawn=3, assembled=1, abridged=True),
    "ci": Profile("ci", elements=1 << 18, drawn=120, work=60),
    "deep": Profile("deep", elements=1 << 20, drawn=120, work=1200, searched=1000, assembled=math.inf),
}
DEFAULT = "ci"


def load(name: str) -> Profile:
    if name not in PROFILES:
        raise CannotVerify(unknown("profile", name, PROFILES))
    return PROFILES[name]
