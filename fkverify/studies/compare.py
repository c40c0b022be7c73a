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
    verdict: Verdict
    passes_allclose: bool


def trial(entry: OutsideKernel, folder: Path, planted: Planted | None = None) -> Verdicts:
    try:
        with running.loaded(entry, folder, planted) as kernel:
            return Verdicts(running.compared(kernel, entry), running.passes_allclose(kernel, entry))
    except (CannotVerify, ImportError) as error:
        return Verdicts(Verdict(2, one_line(error)), passes_allclose=False)


def _is_right(entry: OutsideKernel, verdict: Verdict) -> bool:
    return verdict.exit_code == bool(entry.fault)


def _as_it_is(entry: OutsideKernel, verdict: Verdict) -> str:
    line = f"{entry.name}: {_WORDS[verdict.exit_code]} in {verdict.seconds:.1f} s  {verdict.remark}"
    if verdict.exit_code != 1:
        return f"{line} (MISSED: {entry.fault})" if entry.fault else line
    return f"{line} (real: {entry.fault})" if entry.fault else f"{line} (FALSE ALARM: {entry.false_alarm or 'new'})"


def _library_row(name: str, done: Sequence[tuple[OutsideKernel, Verdicts, list[Verdicts]]]) -> list[str]:
    """A bug is caught by a finding that the kernel does not have as it is."""
    bugs = [(honest, bug) for _, honest, planted in done for bug in planted]
    counts = (
        len(done),
        sum(_is_right(entry, honest.verdict) for entry, honest, _ in done),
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
        show(_as_it_is(entry, honest.verdict))
        for bug, (verdict, _) in zip(entry.planted, planted, strict=True):
            show(f"    {bug.what}: {'caught' if verdict.adds_to(honest.verdict) else 'MISSED'}  {verdict.remark}")

    libraries = dict.fromkeys(entry.library for entry in entries)
    rows = [_library_row(name, [one for one in done if one[0].library == name]) for name in libraries]
    total = _library_row("all", done)
    show("\n" + text.table(("", "kernels", "right", "allclose", "bugs", "caught", "allclose"), [*rows, total], left=1))
    show(f"\nThe median comparison took {statistics.median(one[1].verdict.seconds for one in done):.1f} s of CPU.")
    kernels, right, _, bugs, caught, _ = map(int, total[1:])
    return right >= _RIGHT * kernels and caught >= _CAUGHT * bugs
