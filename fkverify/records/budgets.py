"""Budgets: `|got - exact| <= max_ulp * ulp(exact) + cond * 2**-24 * scale`, and limits on RMS error and bias."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path

from fkverify.errors import CannotVerify, unknown
from fkverify.records import dtypes
from fkverify.records.files import codec, disk, spelling

FORMAT = 1
MEASURED = "measured"  # an arithmetic whose scales are measured on the reference, and not derived
ARITHMETICS = ("compensated", "fp32", "split", "eager", MEASURED)  # from the tightest to the loosest
_HERE = Path(__file__).parent
BUILT_IN = {
    "strict": _HERE / "strict.toml",
    "relaxed": _HERE / "relaxed.toml",
    MEASURED: _HERE / "measured.toml",
    "ours": _HERE.parent / "properties" / "budgets.toml",
}
_SELECTORS = ("op", "target", "output", "dtype", "output_dtype", "gpu")


@dataclass(frozen=True)
class Limit:
    """The limits on one output's error.

    `rms` and `bias` are in units of `ulp(exact) + 2**-24 * scale`. `arithmetic` says what a scale counts.
    """

    max_ulp: float
    cond: float
    rms: float
    bias: float
    arithmetic: str

    def __post_init__(self) -> None:
        for name in ("max_ulp", "cond", "rms", "bias"):
            if not 0 <= getattr(self, name) < math.inf or self.max_ulp == 0:
                raise ValueError(f"{name} must be a finite number, {'above 0' if name == 'max_ulp' else '0 or more'}")
        if self.arithmetic not in ARITHMETICS:
            raise ValueError(unknown("arithmetic", self.arithmetic, ARITHMETICS))


@dataclass
class LimitEntry:
    """One `[[limit]]` of a file. A selector that is left out matches everything."""

    reason: str
    max_ulp: float | None = None
    cond: float | None = None
    rms: float | None = None
    bias: float | None = None
    arithmetic: str | None = None
    op: str | list[str] | None = None
    target: str | list[str] | None = None
    output: str | list[str] | None = None
    dtype: str | list[str] | None = None
    output_dtype: str | list[str] | None = None
    gpu: str | list[str] | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("reason is empty: say where the limit comes from")
        self.arithmetic = self.arithmetic and self.arithmetic.strip().lower()
        if not self.values():
            raise ValueError("it sets no limit: give max_ulp, cond, rms, bias or arithmetic")
        Limit(**{"max_ulp": 1, "cond": 0, "rms": 0, "bias": 0, "arithmetic": "fp32", **self.values()})  # type: ignore[arg-type]
        self.selectors = {
            name: selector(name, getattr(self, name)) for name in _SELECTORS if getattr(self, name) is not None
        }

    def values(self) -> dict[str, float | str]:
        return {each.name: getattr(self, each.name) for each in fields(Limit) if getattr(self, each.name) is not None}


def selector(name: str, given: str | list[str]) -> list[str]:
    """The values that a selector accepts, in one spelling."""
    wanted = [each.strip().lower() for each in ([given] if isinstance(given, str) else given)]
    if not wanted or not all(wanted):
        raise ValueError(f"{name} is empty: leave it out to match everything")
    if not name.endswith("dtype"):
        return wanted
    known = (*dtypes.FLOATS, *dtypes.FP8) if name == "output_dtype" else dtypes.FLOATS
    for dtype in wanted:
        if dtypes.short_name(dtype) not in known:
            raise ValueError(unknown("dtype", dtype, known))
    return [dtypes.short_name(dtype) for dtype in wanted]


def key_of(op: str, target: str, output: str, dtype: str, output_dtype: str, gpu: str) -> dict[str, str]:
    return {"op": op, "target": target, "output": output, "dtype": dtype, "output_dtype": output_dtype, "gpu": gpu}


def selects(selectors: dict[str, list[str]], key: dict[str, str]) -> bool:
    """Whether all selectors match. A GPU matches by any part of its name, and a target by its function's too."""

    def fits(name: str, wanted: str) -> bool:
        actual = key[name].lower()
        return wanted in actual if name == "gpu" else wanted in (actual, actual.rpartition(":")[2])

    return all(any(fits(name, each) for each in wanted) for name, wanted in selectors.items())


@dataclass
class _BudgetFile:
    limit: list[LimitEntry]
    format: int = FORMAT
    extends: str | None = None
    other_ops: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.extends = self.extends and self.extends.strip().lower()
        if self.extends not in (None, "strict", "relaxed", MEASURED):
            raise ValueError(f"extends must be 'strict', 'relaxed' or 'measured', not {self.extends!r}")


@dataclass
class Budget:
    """The limits of one file, and the built-in budget that it extends."""

    name: str
    entries: list[LimitEntry]
    base: Budget | None = None
    other_ops: list[str] = field(default_factory=list)  # names that the file says are no misspellings

    def require_selectors_known(self, op: str, outputs: Collection[str], built_in_ops: Iterable[str]) -> None:
        """Refuses a misspelt selector, whose limit would never apply. `outputs` includes gradients, as `d_x`."""
        if self.name.lower() in BUILT_IN:  # a user's op may have a name close to one of ours, or the same
            return
        others = [*built_in_ops, *spelling.declared_ops, *self.other_ops]
        for number, entry in enumerate(self.entries, 1):
            spelling.require_known(f"{self.name}: limit {number}", entry.selectors, {op: outputs}, others)

    def _values(self, key: dict[str, str]) -> dict[str, float | str]:
        """The limits for `key`. Each comes from the matching entry with the most selectors that sets it."""
        chosen: dict[str, tuple[int, int, float | str]] = {}
        matching = [(number, entry) for number, entry in enumerate(self.entries, 1) if selects(entry.selectors, key)]
        for number, entry in sorted(matching, key=lambda pair: -len(pair[1].selectors)):
            for name, value in entry.values().items():
                first, rank, winner = chosen.setdefault(name, (number, len(entry.selectors), value))
                if rank == len(entry.selectors) and winner != value:
                    raise CannotVerify(
                        f"{self.name}: limits {first} and {number} both set {name} for {_spell(key)}; "
                        "give one of them another selector"
                    )
        inherited = self.base._values(key) if self.base else {}
        return inherited | {name: value for name, (_, _, value) in chosen.items()}

    def arithmetic(self, op: str, target: str, output: str, dtype: str, output_dtype: str, gpu: str) -> str:
        """The arithmetic alone, for an output that needs no other limit, such as an integer."""
        key = key_of(op, target, output, dtype, output_dtype, gpu)
        return str(self._values(key).get("arithmetic", "fp32"))

    def limit(self, op: str, target: str, output: str, dtype: str, output_dtype: str, gpu: str) -> Limit:
        key = key_of(op, target, output, dtype, output_dtype, gpu)
        unapplied = {"rms": 0.0, "bias": 0.0} if output_dtype in dtypes.FP8 else {}  # fp8 is judged element by element
        values = {"arithmetic": "fp32", **unapplied, **self._values(key)}
        if missing := [each.name for each in fields(Limit) if each.name not in values]:
            raise CannotVerify(
                f"{self.name} has no {', '.join(missing)} for {_spell(key)}; "
                'add a [[limit]], or start the file with extends = "strict"'
            )
        return Limit(**values)  # type: ignore[arg-type]


def _spell(key: dict[str, str]) -> str:
    return ", ".join(f"{name} {value}" for name, value in key.items())


def load(budget: str | os.PathLike[str]) -> Budget:
    """Reads a budget: `strict`, `relaxed`, `measured`, `ours`, or the path of a TOML file."""
    name = os.fspath(budget)
    path = BUILT_IN.get(name.lower(), Path(name))
    if not path.exists():
        raise CannotVerify(f"the budget {name!r} is not a file, nor one of {', '.join(BUILT_IN)}")
    data = disk.read_toml(path)
    disk.require_known_format(data, path, FORMAT)
    file = codec.decode(_BudgetFile, data, name)
    base = load(file.extends) if file.extends else None
    return Budget(name=name, entries=file.limit, base=base, other_ops=file.other_ops)
