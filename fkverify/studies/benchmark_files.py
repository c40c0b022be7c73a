"""Does each problem of a benchmark pass against itself, and fail with a planted fault?

The folder holds KernelBench's problems, or definitions with their workloads. `FOLDER::word,word` picks some by name.
"""

from __future__ import annotations

import collections
import functools
import json
import tempfile
from pathlib import Path

import torch

from fkverify.checking.verify import compare
from fkverify.errors import CannotVerify, one_line
from fkverify.hooks import shape_rules
from fkverify.records import text
from fkverify.records.files import disk
from fkverify.records.runs import Run
from fkverify.studies import Show, _capped
from fkverify.studies._capped import CappedResult, Ending, Limits

_LIMITS = Limits(cpu_seconds=240, more_bytes=10 << 30)
_CLAIM = 0.95
_MARKS = {".py": b"def get_init_inputs", ".json": b'"reference":'}  # of a file that is a problem
_RIGHT = "passes, and fails with the fault"
# The fault: the first result is 1% too large, or 1 too large if it counts something or is all zeros.
_PLANT = """

def _planted(result):
    if isinstance(result, dict):
        return {name: _planted(value) if at == 0 else value for at, (name, value) in enumerate(result.items())}
    if isinstance(result, (tuple, list)):
        return [_planted(result[0]), *result[1:]]
    if result.dtype == torch.bool:
        return ~result
    if result.is_floating_point():
        return (result.float() * 1.01 + (not result.float().any())).to(result.dtype)
    return result + 1

"""
_MODEL = "class ModelNew(Model):\n    def forward(self, *inputs):\n        return {}(super().forward(*inputs))\n"
_FUNCTION = "def solve(*inputs):\n    return {}(run(*inputs))\n"


def _solution(problem: Path, folder: Path, wrapper: str) -> Path:
    """The problem's own code as a solution, with its result passed through `wrapper`."""
    if problem.suffix == ".py":
        disk.write_text(path := folder / "solution.py", problem.read_text() + _PLANT + _MODEL.format(wrapper))
        return path
    definition = disk.read_json(problem)
    source = f"import torch\n{definition['reference']}{_PLANT}{_FUNCTION.format(wrapper)}"
    spec = {"languages": ["pytorch"], "entry_point": "main.py::solve", "destination_passing_style": False}
    files = [{"path": "main.py", "content": source}]
    solution = {"name": "itself", "definition": definition["name"], "spec": spec, "sources": files}
    disk.write_text(path := folder / "solution.json", json.dumps(solution))
    return path


def _compared(problem: Path, wrapper: str) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        return compare(_solution(problem, Path(folder), wrapper), problem, profile="quick", device="cpu")


def _verdict(problem: Path) -> CappedResult:
    try:
        if (itself := _compared(problem, "")).findings:
            first = itself.findings[0]
            return CappedResult(Ending.FAULT, f"false alarm: {first.kind}: {first.message}; {'; '.join(first.needs)}")
        if not itself.ok:
            return CappedResult(Ending.LACKING, f"not verified: {itself.why_unverified()}")
        if not _compared(problem, "_planted").findings:
            return CappedResult(Ending.FAILED, "misses the fault")
    except CannotVerify as error:
        return CappedResult(Ending.LACKING, f"not verified: {one_line(error).partition(': ')[2]}")
    return CappedResult(Ending.PASSED, _RIGHT)


def _problems(subject: str | None) -> dict[str, Path]:
    folder, _, words = (subject or "").partition("::")
    files = [path for path in sorted(Path(folder).rglob("*")) if path.suffix in _MARKS] if folder else []
    named = {str(path.relative_to(folder)): path for path in files if _MARKS[path.suffix] in path.read_bytes()}
    chosen = {name: path for name, path in named.items() if any(word in name for word in words.split(","))}
    if not chosen:
        raise CannotVerify(f"this study needs a folder of a benchmark's problems, and was given {subject or 'none'}")
    return chosen


def study(folder: str | None, show: Show) -> bool:
    problems, counts = _problems(folder), collections.Counter[str]()
    _capped.warm_up()
    shape_rules.load()
    compare(torch.exp, torch.exp, (torch.ones(8),), profile="quick", device="cpu")  # imports what each fork would
    for name, problem in problems.items():
        result = _capped.run(functools.partial(_verdict, problem), _LIMITS)
        counts["too costly" if result.ending is Ending.TOO_LARGE else result.reason.partition(":")[0]] += 1
        show(text.printable(f"{name:<60} {result.seconds:5.1f} s  {result.reason}"))
    lines = [[outcome, str(count)] for outcome, count in counts.most_common()]
    show(text.table(("outcome", "problems"), lines, left=1))
    return counts[_RIGHT] >= _CLAIM * len(problems)
