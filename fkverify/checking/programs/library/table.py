"""The closing table of `fkverify run --compare`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator

from fkverify.checking.programs.library import verdicts
from fkverify.checking.programs.library.events import RunStatus, Sharpness
from fkverify.checking.programs.library.verdicts import KernelVerdict, LibraryVerdicts
from fkverify.records import text
from fkverify.records.results import Gap
from fkverify.records.runs import Run

_LONGEST_PATH = 40  # of a kernel outside the project, as in a cache of generated code
_MOST_LINES = 40  # of one list. The run file has them all.
_LISTED_APART = (verdicts.NO_VERDICT, verdicts.UNCOMPARED, verdicts.NEVER_LAUNCHED, verdicts.NEVER_RAN, verdicts.LEFT)


def _cells(kernel: KernelVerdict) -> list[str]:
    how = []
    if agreeing := kernel.agreeing:
        furthest = max(each.distance for each in agreeing)
        how.append(f"{text.count(len(agreeing), 'sharpened comparison')} within {f'{furthest:.0e}' if furthest else 0}")
    if kernel.paired:
        how.append(f"compare of {', '.join(dict.fromkeys(kernel.paired))}")
    if kernel.failures:
        verdict, how = "FAILED", [", ".join(dict.fromkeys(kernel.failures))]
    elif kernel.is_suspect:
        verdict, how = "SUSPECT", ["it is one of the kernels behind a logic finding"]
    elif kernel.has_verdict:
        lost = sum(each.result is Sharpness.NOT_FOLLOWED for each in kernel.comparisons)
        verdict, how = "verified", how + [f"{lost} could not be followed or judged"] * bool(lost)
        how += [f"never compared: {', '.join(kernel.uncompared)}"] * bool(kernel.uncompared)
    else:
        verdict, how = "no verdict", [kernel.why_none]
    source = f"...{kernel.source[-_LONGEST_PATH:]}" if kernel.home == verdicts.ELSEWHERE else kernel.source
    return [kernel.name, source, verdict, "; ".join(how)]


def _listed(title: str, lines: list[str]) -> str:
    more = [f"and {len(lines) - _MOST_LINES} more, which --json lists"] if len(lines) > _MOST_LINES else []
    return "\n  ".join(map(text.printable, [title, *lines[:_MOST_LINES], *more])) if lines else ""


def _never_launched(gaps: list[Gap]) -> str:
    by_file = defaultdict(list)
    for gap in gaps:
        by_file[gap.target].append(gap.op)
    lines = [f"{file}: {', '.join(names)}" for file, names in by_file.items()]
    return _listed(f"Defined and never launched: {text.count(len(gaps), 'kernel')}", lines)


def _counts(gathered: LibraryVerdicts) -> Iterator[str]:
    statuses, left = Counter(each.status for each in gathered.ran), Counter(each.reason for each in gathered.left)
    skipped = statuses[RunStatus.SKIPPED]
    yield f"{text.count(len(gathered.ran) - skipped, 'test')} ran, and {skipped} skipped themselves."
    yield from (f"{number} left: {reason.value}." for reason, number in left.items())
    if results := Counter(each.result for each in gathered.sharpened):
        parts = ", ".join(f"{results[result]} {result.value}" for result in Sharpness if results[result])
        yield f"Of {text.count(results.total(), 'comparison')}, {parts}."


def _verdict(run: Run, kernels: list[KernelVerdict]) -> str:
    with_one = sum(each.has_verdict for each in kernels)
    judged = f"a verdict on {with_one} of {text.count(len(kernels), 'launched kernel')}"
    if run.findings:
        return f"{text.verdict(run)}; {judged}"
    if run.ok:
        return f"VERIFIED: {judged}, and no finding"
    is_for_a_kernel = any(gap.blocking and gap.what == verdicts.NO_VERDICT for gap in run.not_covered)
    advice = (
        "\nTo accept a kernel that has no verdict, name it in `unverified` under [tool.fkverify]." * is_for_a_kernel
    )
    return f"{text.verdict(run)}; {judged}{advice}"


def closing_text(gathered: LibraryVerdicts, kernels: list[KernelVerdict], run: Run, path: str | None) -> str:
    gaps = defaultdict(list)
    overrides = (pair.run for pair in gathered.paired.values() if pair.run is not None and not pair.is_named)
    of_overrides = {(gap.op, gap.target) for each in overrides for gap in each.not_covered}
    for gap in run.not_covered:
        if gap.blocking or (gap.op, gap.target) not in of_overrides:  # there are hundreds, and the run file has them
            gaps[gap.what if gap.what in _LISTED_APART else ""].append(gap)
    cells = [_cells(kernel) for kernel in kernels]
    sections = [
        *text.findings(run.findings, path),
        "\n".join([*text.warnings(run.warnings), *map(text.printable, gathered.report.notes())]),
        _listed(
            "Not covered",
            [
                line.removeprefix("not covered").strip()
                for line in text.gaps(sorted(gaps[""], key=lambda gap: not gap.blocking))
            ],
        ),
        _listed("Tests that were left", [f"{gap.target}: {gap.reason}" for gap in gaps[verdicts.LEFT]]),
        text.table(("kernel", "source", "verdict", "how"), cells, left=4) if cells else "",
        _never_launched(gaps[verdicts.NEVER_LAUNCHED]),
        _listed(
            "Lines that never ran",
            [f"{gap.target}, {gap.op}: {gap.reason.removesuffix(' never ran')}" for gap in gaps[verdicts.NEVER_RAN]],
        ),
        "\n".join([*_counts(gathered), _verdict(run, kernels)]),
    ]
    return "\n\n".join(filter(None, sections))
