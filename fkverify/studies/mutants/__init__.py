"""Mutation testing: how many small mistakes in our kernels does the accuracy suite catch, and the usual tests?"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fkverify.records import text
from fkverify.records.files import codec, disk
from fkverify.running import devices
from fkverify.studies import Show, chosen_ops
from fkverify.studies.mutants import usual
from fkverify.studies.mutants.operators import Mutant, mutants
from fkverify.studies.mutants.trial import NO_MUTANT, SURVIVED, MutantTrials

_CASES_IF_EQUIVALENT = 300


@dataclass
class _Equivalent:
    mutants: list[str]
    reason: str


@dataclass
class _File:
    equivalent: list[_Equivalent]


def equivalents() -> dict[str, str]:
    """Why each of the mutants that no test can catch is as right as the kernel."""
    path = Path(__file__).with_name("equivalent.toml")
    entries = codec.decode(_File, disk.read_toml(path), path.name).equivalent
    return {name: entry.reason for entry in entries for name in entry.mutants}


@dataclass
class MutantResult:
    name: str
    operator: str
    verdict: str  # the kind of the first finding, or SURVIVED
    usual: list[str]  # the usual rules that catch it


@cache
def _false_alarms(op: str) -> set[tuple[str, ...]]:
    """A comparison that the unchanged kernel fails would be loosened or dropped, so it catches nothing."""
    return set(usual.failures(op))


def tried(trials: MutantTrials, chosen: Sequence[Mutant], most: int | None = None) -> Iterator[MutantResult]:
    """A mutant that is argued to be equivalent gets a few hundred cases, and not thousands."""
    known = equivalents()
    for mutant in chosen:
        reached = trials.ops_reached(mutant)
        verdict = (
            trials.verdict(mutant, _CASES_IF_EQUIVALENT if mutant.name in known else most) if reached else NO_MUTANT
        )
        if verdict != NO_MUTANT:
            ignored = set().union(*map(_false_alarms, reached))
            with mutant.applied():
                failed = {each for op in reached for each in usual.failures(op)} if verdict != SURVIVED else set()
            yield MutantResult(mutant.name, mutant.operator, verdict, sorted({rule for rule, *_ in failed - ignored}))


def table(results: Sequence[MutantResult]) -> str:
    known, counts = equivalents(), defaultdict[str, Counter[str]](Counter)
    for result in results:
        outcome = "fkverify" if result.verdict != SURVIVED else "equivalent" if result.name in known else "missed"
        for line in (result.operator, "~all"):
            counts[line].update(["mutants", outcome, *result.usual])
    columns = "mutants", "equivalent", "missed", "fkverify", *usual.RULES
    lines = [[name.lstrip("~"), *(str(counts[name][column]) for column in columns)] for name in sorted(counts)]
    return text.table(["mistake", *columns], lines, left=1)


def study(op: str | None, show: Show) -> bool:
    results, known = [], equivalents()
    with devices.load("cpu").active():
        for result in tried(MutantTrials(chosen_ops(op)), mutants()):
            results.append(result)
            excused = result.verdict == SURVIVED and result.name in known
            show(f"{'equivalent' if excused else result.verdict:16} {result.name}")
    show(f"\n{table(results)}")
    return all(result.verdict != SURVIVED or result.name in known for result in results)
