"""Compares a folder of a benchmark's solutions, each in a process of its own, and gives one table."""

from __future__ import annotations

import os
import queue
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.records import runs, text
from fkverify.records.files import disk
from fkverify.records.results import NO_KERNEL, Gap
from fkverify.records.runs import Run
from fkverify.running import cores
from fkverify.running.storing.recording import recorded

_NUMBERED = re.compile(r"level_(\d+)_problem_(\d+)")  # as KernelBench names what a model wrote
_LONGEST_REMARK = 110


def _keys(path: Path) -> dict[str, Any]:
    """The top-level keys of a JSON file, with their values. One that cannot be read has none."""
    try:
        data = disk.read_json(path)
    except CannotVerify:
        return {}
    return data if isinstance(data, dict) else {}


def _solutions(folder: Path, problems: Path) -> list[Path]:
    """What may be a solution is one, so that a damaged file gets its row."""
    python = [path for path in folder.rglob("*.py") if b"ModelNew" in path.read_bytes()]
    stored = [path for path in folder.rglob("*.json") if "spec" in (keys := _keys(path)) or not keys]
    return sorted(path for path in (*python, *stored) if path.resolve() != problems.resolve())


def _problem(solution: Path, problems: Path) -> Path:
    if not problems.is_dir():
        return problems
    if solution.suffix == ".json":
        wanted = disk.read_json(solution) and _keys(solution).get("definition")
        found = [
            path for path in problems.rglob("*.json") if "axes" in (keys := _keys(path)) and keys.get("name") == wanted
        ]
    elif numbered := _NUMBERED.search(solution.name):
        found = list(problems.rglob(f"{numbered[2]}_*.py"))
        found = [path for path in found if path.parent.name == f"level{numbered[1]}"] or found
    else:
        found = [path for path in problems.rglob("*.py") if path.name == solution.name and not path.samefile(solution)]
    found = [path for path in found if path.parent.samefile(solution.parent)] or found
    if len(found) != 1:
        raise CannotVerify(f"{problems} holds {text.count(len(found), 'problem')} that it may solve")
    return found[0]


def _places(device: str | None, is_emulated: bool) -> list[str]:
    """One process for each GPU, or else for each core."""
    import torch

    if device in (None, "cuda") and not is_emulated and torch.cuda.device_count():
        return [f"cuda:{number}" for number in range(torch.cuda.device_count())]
    return [device] if device and device.startswith("cuda") else [device or "cpu"] * len(os.sched_getaffinity(0))


def _compared(solution: Path, problems: Path, flags: dict[str, Any]) -> Run:
    """A solution that cannot be judged has a blocking gap, which says why."""
    try:
        problem = _problem(solution, problems)
        listed = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
        words = [f"--{name}={value}" for name, values in listed.items() for value in values if value is not None]
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "fkverify", "compare", *words, f"--json={folder}/run.json"]
            command, one_core = [*command, "--", str(solution), str(problem)], os.environ | {cores.VARIABLE: "1"}
            done = subprocess.run(command, env=one_core, capture_output=True, text=True, errors="replace")
            if not (run := Run.load(f"{folder}/run.json")).complete and not run.findings:
                raise CannotVerify(done.stderr.strip().rpartition("\n")[2].removeprefix("fkverify: "))
            return run
    except CannotVerify as error:
        return Run(not_covered=[Gap(solution.stem, str(solution), "the solution", str(error), blocking=True)])


def _cells(run: Run) -> list[str]:
    worst = max((row.relative.times for row in run.rows if row.relative), default=None)
    only_pytorch = any(gap.what == NO_KERNEL and not gap.blocking for gap in run.not_covered)
    if run.findings:
        remark = f"{run.findings[0].kind}: {run.findings[0].message}"
    else:
        remark = run.why_unverified() or "; ".join(warning.message.partition(";")[0] for warning in run.warnings)
    verdict = ("VERIFIED", "FAILED", "NOT VERIFIED")[run.exit_code] + (", only calls PyTorch" if only_pytorch else "")
    return [verdict, "-" if worst is None else text.times(worst), remark[:_LONGEST_REMARK]]


def compare_all(folder: Path, problems: Path, flags: dict[str, Any], json: Path | None) -> int:
    """`flags` go to each `fkverify compare`. Returns the exit code."""
    whole, results, free = Run(), list[Run](), queue.SimpleQueue[str]()
    with recorded(whole, json) as checkpoint:
        if not problems.exists():
            raise CannotVerify(f"cannot read {problems}: there is no such file or folder")
        if not (solutions := _solutions(folder, problems)):
            raise CannotVerify(f"{folder} holds no solution: no .py file with ModelNew, and no .json file with a spec")
        for place in (places := _places(flags["device"], bool(flags["arch"]))):
            free.put(place)

        def compare(solution: Path) -> Run:
            place = free.get()
            try:
                return _compared(solution, problems, flags | {"device": place})
            finally:
                free.put(place)

        with ThreadPoolExecutor(len(places)) as pool:
            for solution, run in zip(solutions, pool.map(compare, solutions), strict=True):
                print(text.printable(f"{solution}: {_cells(run)[0]}"), file=sys.stderr)
                results.append(run)
                vars(whole).update(vars(runs.merge(results)), complete=False)
                checkpoint()
        lines = [[str(path.relative_to(folder)), *_cells(run)] for path, run in zip(solutions, results, strict=True)]
        print(text.table(("solution", "verdict", "vs PyTorch", ""), lines, left=4))
    codes = [run.exit_code for run in results]
    print(f"\n{codes.count(0)} verified, {codes.count(1)} failed, {codes.count(2)} not verified")
    return 1 if 1 in codes else max(codes)
