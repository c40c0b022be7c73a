"""A pytest plugin that plants faults in a library's Triton kernels, in memory, under `fkverify run --compare`.

A fault counts if a test that compares the kernel's results still passes with it, unless it is seen to change none.
"""

from __future__ import annotations

import ast
import inspect
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Any

from fkverify.checking.programs import watching
from fkverify.checking.programs.eventlog import EventLog
from fkverify.checking.programs.library import reruns
from fkverify.checking.programs.library.events import Sharpened, Sharpness
from fkverify.checking.programs.library.reruns import Exercise, Ordinary
from fkverify.checking.programs.library.sharpening import Sharpening
from fkverify.checking.programs.report import KernelId
from fkverify.hooks.rewriting import rewritten

FAULTS = 40
_TRIES = 3  # in one kernel
_UNCHANGED = 1e-12  # a relative distance that moves by less has moved by float64's own roundings


class Fate(Enum):
    CAUGHT = "caught"
    MISSED = "missed"
    NO_EFFECT = "changes no compared result"
    FAILS_THE_TEST = "fails the library's own test"


@dataclass(frozen=True)
class PlantedResult:
    kernel: str
    change: str
    test: str
    fate: Fate
    distance: float = 0.0


def _is_an_epsilon(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and "eps" in node.id.lower()


def _mistakes(node: ast.AST) -> Iterator[tuple[str, ast.expr, str]]:
    """Each kind of mistake that can be made here, with the expression that it replaces and the new text."""
    match node:
        case ast.Constant(float(value)) if value not in (0.0, 1.0) and abs(value) < 1e4:
            yield "a constant's fourth digit", node, repr(value * 1.0005)
        case ast.BinOp(left, ast.Add(), right) if _is_an_epsilon(right):
            yield "a tenfold epsilon", node, f"{ast.unparse(left)} + 10 * {ast.unparse(right)}"
        case ast.BinOp(_, ast.Div(), ast.Name(name) as right):
            yield "a divisor off by one", right, f"({name} - 1)"
        case ast.Compare(_, [ast.Lt()], [ast.Name(name) as right]):
            yield "a bound off by one", right, f"({name} - 1)"
        case ast.Call(ast.Attribute(_, "store"), [_, value, *_]):
            yield "a factor of 1.0002", value, f"tl.cast({ast.unparse(value)}, tl.float32) * 1.0002"
        case ast.Call(ast.Attribute(_, "sum" | "dot"), [value, *_]):
            yield "an offset of 1e-4 in a sum", node, f"({ast.unparse(node)} + 1e-4)"


def _mutants(function: Any, ran: set[tuple[str, int]]) -> list[tuple[str, str, str]]:
    """A function's mutants, each with its kind, a description and the new source. Only lines that ran are changed."""
    written, first = inspect.getsourcelines(function.fn)
    first += next(at for at, line in enumerate(written) if line.lstrip().startswith("def ")) - 1
    lines, mutants = function.src.encode().splitlines(keepends=True), []
    for kind, old, new in (each for node in ast.walk(ast.parse(function.src)) for each in _mistakes(node)):
        if (function.fn.__code__.co_filename, first + old.lineno) in ran and old.lineno == old.end_lineno:
            line = lines[old.lineno - 1]
            changed = line[: old.col_offset] + new.encode() + line[old.end_col_offset :]
            source = b"".join([*lines[: old.lineno - 1], changed, *lines[old.lineno :]]).decode()
            mutants.append((kind, f"{kind} in line {first + old.lineno}", source))
    return mutants


def _fate(exercise: Exercise, kernel: KernelId, before: list[Sharpened]) -> tuple[Fate, float]:
    with watching.current().muted():
        ordinary = reruns.run_ordinarily(exercise)
    if ordinary.failure:
        return Fate.FAILS_THE_TEST, 0.0
    after = Sharpening(exercise, ordinary, 0.0).verdicts()
    furthest = max((each.distance for each in after), default=0.0)
    if any(each.result is Sharpness.DISAGREES for each in after):
        return Fate.CAUGHT, furthest
    pairs = zip(before, after, strict=False)
    is_same = all(old.result is new.result and abs(old.distance - new.distance) < _UNCHANGED for old, new in pairs)
    is_seen = any(kernel in each.kernels and each.result is Sharpness.AGREES for each in after)
    return Fate.NO_EFFECT if is_seen and is_same and len(before) == len(after) else Fate.MISSED, furthest


def pytest_fkverify_examined(exercise: Exercise, ordinary: Ordinary, verdicts: list[Sharpened]) -> None:
    """One fault in each kernel, of the kind that has counted least so far."""
    log = watching.current().log
    planted = [event for event in EventLog(log.folder).unread() if isinstance(event, PlantedResult)]
    if ordinary.failure or any(each.result is Sharpness.DISAGREES for each in verdicts):
        return
    of_floats = (each for each in verdicts if each.result is Sharpness.NOT_FOLLOWED or each.limit)
    compared = {kernel for each in of_floats for kernel in each.kernels}
    for kernel, function in ordinary.tracer.launched.items():
        counted = [each for each in planted if each.fate in (Fate.CAUGHT, Fate.MISSED)]
        if len(counted) >= FAULTS or kernel not in compared or any(each.kernel == kernel.name for each in planted):
            continue
        mutants = _mutants(function, ordinary.tracer.lines) if function else []
        random.Random(kernel.name).shuffle(mutants)
        uses = Counter(each.change.rpartition(" in line")[0] for each in counted)
        one_of_each_kind = {kind: (change, source) for kind, change, source in mutants}
        for kind in sorted(one_of_each_kind, key=uses.__getitem__)[:_TRIES]:
            change, source = one_of_each_kind[kind]
            with rewritten(function, source, [], {}):
                planted.append(PlantedResult(kernel.name, change, exercise.name, *_fate(exercise, kernel, verdicts)))
            log.add(planted[-1])
            if planted[-1].fate in (Fate.CAUGHT, Fate.MISSED):
                break
