"""Do the tile emulator and the PTX machine give the same bits? Each Triton kernel runs on both, and no GPU is needed.

The subject is a group of the differential study's trials, or a folder of programs. By default it is all the groups.
Trials and programs take NVIDIA's architectures in turn. With an ending such as `::sm_80,sm_100`, each runs on those.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from fkverify.checking.programs import executing
from fkverify.checking.programs.report import FaultKind
from fkverify.checking.programs.settings import RunSettings
from fkverify.emulation import emulate
from fkverify.emulation.triton import as_ptx
from fkverify.errors import CannotVerify, one_line, unknown
from fkverify.hooks import activity
from fkverify.records import architectures, text
from fkverify.studies import Show, _capped
from fkverify.studies._capped import CappedResult, Ending, Limits
from fkverify.studies._trials import GROUPS

_NVIDIA = [name for name, gpu in architectures.ARCHITECTURES.items() if not gpu.is_amd]
_LIMITS = Limits(cpu_seconds=20, more_bytes=8 << 30)
_CLAIM = 0.99  # of the results
_COLUMNS = "launches", "the same throughout", "results", "the same", "races", "not run as PTX"
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
Tally = tuple[Counter[str], str]  # by column, and what to say of it


def _same(left: Tensor, right: Tensor) -> Tensor:
    """With one NaN for all."""
    kind = _INTEGERS[left.element_size()]
    same = left.view(kind) == right.view(kind)
    return same | (left.double().isnan() & right.double().isnan()) if left.is_floating_point() else same


def _compared(rerun: as_ptx.Rerun) -> Tally:
    """Where the PTX machine ran only some blocks, their results alone count. Atomic sums have no order to agree on."""
    results, same, words = 0, 0, ""
    for name, by_ptx in rerun.by_ptx.items():
        by_tiles, before = rerun.by_tiles[name], rerun.before[name]
        is_result = ~_same(by_ptx, before) | (~_same(by_tiles, before) & (rerun.job.clusters is None))
        differs = is_result & ~_same(by_ptx, by_tiles)
        if differs.any() and rerun.job.program.has_atomics and rerun.job.geometry.grid != (1, 1, 1):
            return Counter(), ""
        results, same = results + int(is_result.sum()), same + int((is_result & ~differs).sum())
        if differs.any():
            first = by_tiles[differs][0].item(), by_ptx[differs][0].item()
            words = f"{rerun.job.name}: {int(differs.sum())} of `{name}` differ, the first as {first[0]} and {first[1]}"
    return Counter(dict(zip(_COLUMNS, (1, int(results == same), results, same), strict=False))), words


def _not_run(reasons: Sequence[str]) -> list[Tally]:
    return [(Counter({"not run as PTX": 1}), reason) for reason in reasons if reason]


def _of_a_group(group: str, chosen: Sequence[str]) -> Iterator[tuple[str, str, Tally]]:
    for trial, turn in zip(GROUPS[group](), itertools.cycle(_NVIDIA), strict=False):
        for arch in chosen or [turn]:
            reruns: list[as_ptx.Rerun] = []
            with emulate(arch), activity.observed() as seen, as_ptx.checking_threads(reruns.append):
                try:
                    trial.run("cpu")
                except Exception as error:  # such as a format that this GPU or this Triton lacks
                    yield trial.name, arch, (Counter(), f"left out: {one_line(error)[:200]}")
            tallies = [*map(_compared, reruns), *_not_run(list(seen.unchecked_threads.values()))]
            yield from ((trial.name, arch, tally) for tally in tallies)


def _run_program(path: Path, arch: str, log: Path) -> CappedResult:
    """It logs as it goes, since it may be stopped."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), log.open("w", buffering=1) as lines:
        with as_ptx.checking_threads(lambda rerun: print(json.dumps(_compared(rerun)), file=lines)):
            report = executing.run(str(path), settings=RunSettings(arch=arch, configuration=0))
        races = [each.message for each in report.faults.values() if each.kind in (FaultKind.RACE, FaultKind.DEADLOCK)]
        tallies = _not_run([use.unchecked_threads for use in report.kernels.values()])
        for tally in (*tallies, *((Counter(races=1), message) for message in races)):
            print(json.dumps(tally), file=lines)
    return CappedResult(Ending.PASSED)


def _of_a_folder(folder: Path, chosen: Sequence[str]) -> Iterator[tuple[str, str, Tally]]:
    _capped.warm_up()
    for path, turn in zip(sorted(folder.resolve().glob("*.py")), itertools.cycle(_NVIDIA), strict=False):
        for arch in chosen or [turn]:
            with tempfile.NamedTemporaryFile("r") as log:
                _capped.run(functools.partial(_run_program, path, arch, Path(log.name)), _LIMITS)
                yield from ((path.name, arch, (Counter(counts), words)) for counts, words in map(json.loads, log))


def study(subject: str | None, show: Show) -> bool:
    name, _, listed = (subject or "").partition("::")
    chosen = [architectures.load(each).name for each in listed.split(",") if each]
    if name and name not in GROUPS and not Path(name).is_dir():
        raise CannotVerify(f"{name} is no folder, and an {unknown('group', name, GROUPS)}")
    groups = [name] if name in GROUPS else [] if name else GROUPS
    parts = [_of_a_group(group, chosen) for group in groups] or [_of_a_folder(Path(name), chosen)]
    counts, compared = defaultdict[str, Counter[str]](Counter), set[str]()
    for title, arch, (count, words) in itertools.chain(*parts):
        counts[arch] += count
        compared.update([title] * count["launches"])
        if words:
            show(f"{title}, {arch}: {words}")
    total = sum(counts.values(), Counter[str]())
    rows = [*((arch, counts[arch]) for arch in _NVIDIA if arch in counts), ("all", total)]
    show(text.table(("", *_COLUMNS), [[arch, *(str(row[each]) for each in _COLUMNS)] for arch, row in rows], left=1))
    show(f"The launches are those of {len(compared)} trials or programs.")
    return total["the same"] >= _CLAIM * total["results"] > 0
