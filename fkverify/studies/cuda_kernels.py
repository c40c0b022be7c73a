"""Is `compare` right about other people's CUDA C++ and CuTe DSL kernels with no GPU? Does it catch planted bugs?"""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from pathlib import Path

from fkverify.records import text
from fkverify.studies import Show
from fkverify.studies._cuda import processes
from fkverify.studies._cuda.entry import CudaKernel
from fkverify.studies._cuda.trial import LocatedVerdict
from fkverify.studies._outside.running import Verdict

_RIGHT, _CAUGHT = 0.9, 0.95  # the shares that it claims
_WORDS = "verified", "failed", "not verified"


def _verdict(folder: Path, kernel: CudaKernel, bug: int | None) -> LocatedVerdict:
    result = processes.tried(folder, kernel, bug, "compare")[1]
    return result if isinstance(result, LocatedVerdict) else LocatedVerdict(Verdict(2, result))


def _is_right(kernel: CudaKernel, found: LocatedVerdict) -> bool:
    """It must fail for its fault or its limit, and pass under its contract."""
    is_settled = found.settled is None or found.settled.exit_code == 0
    return found.verdict.exit_code == bool(kernel.fault or kernel.limit) and is_settled


def _as_it_is(kernel: CudaKernel, found: LocatedVerdict) -> str:
    verdict, real = found.verdict, kernel.fault or kernel.limit
    line = f"{kernel.name}: {_WORDS[verdict.exit_code]} in {verdict.seconds:.1f} s  {verdict.remark}"
    if verdict.exit_code != 1:
        return f"{line} (MISSED: {real})" if real else line
    line += f" (real: {real})" if real else f" (FALSE ALARM) {kernel.false_alarm}"
    if kernel.contract and (settled := found.settled):
        line += f"\n    under {kernel.contract.spelled()}: {_WORDS[settled.exit_code]} in {settled.seconds:.1f} s"
    return line


def _counts(done: Sequence[tuple[CudaKernel, LocatedVerdict, list[LocatedVerdict]]]) -> dict[str, int]:
    """A bug is caught by a finding that the kernel does not have as it is."""
    bugs = [(bug, honest, one) for kernel, honest, tried in done for bug, one in zip(kernel.bugs, tried, strict=True)]
    caught = {bug: one.names_the_line for bug, honest, one in bugs if one.verdict.adds_to(honest.verdict)}
    return {
        "kernels": len(done),
        "right": sum(_is_right(kernel, honest) for kernel, honest, _ in done),
        "bugs": len(bugs),
        "caught": len(caught),
        "races": sum(bug.is_a_race for bug, *_ in bugs),
        "races caught": sum(bug.is_a_race for bug in caught),
        "in pipelines": sum(bool(bug.blames) for bug, *_ in bugs),
        "with the line": sum(caught.values()),
    }


def study(subject: str | None, show: Show) -> bool:
    folder, kernels = processes.chosen(subject)
    jobs = [(kernel, bug) for kernel in kernels for bug in (None, *range(len(kernel.bugs)))]
    done = []
    with processes.pool() as pool:
        verdicts = pool.map(lambda job: _verdict(folder, *job), jobs)
        for kernel in kernels:
            honest, tried = next(verdicts), [next(verdicts) for _ in kernel.bugs]
            done.append((kernel, honest, tried))
            show(_as_it_is(kernel, honest))
            for bug, (one, names_the_line, _) in zip(kernel.bugs, tried, strict=True):
                caught = "caught at ANOTHER LINE" if bug.blames and not names_the_line else "caught"
                show(f"    {bug.what}: {caught if one.adds_to(honest.verdict) else 'MISSED'}  {one.remark}")

    libraries = dict.fromkeys(kernel.library for kernel in kernels)
    parts = {name: [one for one in done if one[0].library == name] for name in libraries} | {"all": done}
    total = _counts(done)
    rows = [[name, *map(str, _counts(part).values())] for name, part in parts.items()]
    show("\n" + text.table(("", *total), rows, left=1))
    seconds = statistics.median(honest.verdict.seconds for _, honest, _ in done)
    show(f"\nThe median comparison took {seconds:.1f} s of CPU.")
    claims = ("right", _RIGHT, "kernels"), ("caught", _CAUGHT, "bugs"), ("with the line", _CAUGHT, "in pipelines")
    return all(total[part] >= share * total[whole] for part, share, whole in claims)
