"""Is `compare` right about other people's kernels, with no tuning? And does it catch bugs planted in them?"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from fkverify.errors import CannotVerify, one_line
from fkverify.records import text
from fkverify.studies import Show
from fkverify.studies._outside import running
from fkverify.studies._outside.entry import OutsideKernel, Planted
from fkverify.studies._outside.running import Verdict

_RIGHT, _CAUGHT = 0.9, 0.95  # the shares that it claims
_WORDS = "verified", "failed", "not verified"


class Verdicts(NamedTuple):
    """What each method says of one kernel."""

    verdict: Verdict  # with no contract
    passes_allclose: bool
    settled: Verdict | None = None  # under the contract that allows its limit, if it has one


def trial(entry: OutsideKernel, folder: Path, planted: Planted | None = None) -> Verdicts:
    try:
        with running.loaded(entry, folder, planted) as kernel:
            verdict = running.compared(kernel, entry)
            settled = running.compared(kernel, entry, entry.contract) if entry.contract and not planted else None
            return Verdicts(verdict, running.passes_allclose(kernel, entry), settled)
    except (CannotVerify, ImportError) as error:
        return Verdicts(Verdict(2, one_line(error)), passes_allclose=False)


def _is_right(entry: OutsideKernel, found: Verdicts) -> bool:
    """Whether the verdict is right.

    It must fail for its fault or its limit, and under the limit's contract only for its fault.
    """
    is_settled = found.settled is None or found.settled.exit_code == bool(entry.fault)
    return found.verdict.exit_code == bool(entry.fault or entry.limit) and is_settled


def _as_it_is(entry: OutsideKernel, found: Verdicts) -> str:
    verdict, real = found.verdict, "; ".join(filter(None, [entry.fault, entry.limit]))
    line = f"{entry.name}: {_WORDS[verdict.exit_code]} in {verdict.seconds:.1f} s  {verdict.remark}"
    if verdict.exit_code != 1:
        return f"{line} (MISSED: {real})" if real else line
    line += f" (real: {real})" if real else f" (FALSE ALARM: {entry.false_alarm or 'new'})"
    if entry.contract and (settled := found.settled):
        line += f"\n    under {entry.contract.spelled()}: {_WORDS[settled.exit_code]}  {settled.remark}"
    return line


def _library_row(name: str, done: Sequence[tuple[OutsideKernel, Verdicts, list[Verdicts]]]) -> list[str]:
    """A bug is caught by a finding that the kernel does not have as it is."""
    bugs = [(honest, bug) for _, honest, planted in done for bug in planted]
    counts = (
        len(done),
        sum(_is_right(entry, honest) for entry, honest, _ in done),
        sum(honest.passes_allclose != bool(entry.fault) for entry, honest, _ in done),
        len(bugs),
        sum(bug.verdict.adds_to(honest.verdict) for honest, bug in bugs),
        sum(honest.passes_allclose and not bug.passes_allclose for honest, bug in bugs),
    )
    return [name, *map(str, counts)]


def study(subject: str | None, show: Show) -> bool:
    folder, entries = running.chosen(subject)
    trials = running.in_forks([partial(trial, e, folder, bug) for e in entries for bug in (None, *e.planted)])
    done = []
    for entry in entries:
        honest, planted = next(trials), [next(trials) for _ in entry.planted]
        done.append((entry, honest, planted))
        show(_as_it_is(entry, honest))
        for bug, (verdict, *_) in zip(entry.planted, planted, strict=True):
            show(f"    {bug.what}: {'caught' if verdict.adds_to(honest.verdict) else 'MISSED'}  {verdict.remark}")

    libraries = dict.fromkeys(entry.library for entry in entries)
    rows = [_library_row(name, [one for one in done if one[0].library == name]) for name in libraries]
    total = _library_row("all", done)
    show("\n" + text.table(("", "kernels", "right", "allclose", "bugs", "caught", "allclose"), [*rows, total], left=1))
    show(f"\nThe median comparison took {statistics.median(one[1].verdict.seconds for one in done):.1f} s of CPU.")
    kernels, right, _, bugs, caught, _ = map(int, total[1:])
    return right >= _RIGHT * kernels and caught >= _CAUGHT * bugs
