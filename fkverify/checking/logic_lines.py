"""The lines of source behind a `logic` finding."""

from __future__ import annotations

import contextlib

import torch
from torch import Tensor

from fkverify.analysis.explaining import cases, mistakes, source
from fkverify.checking import logic
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.judge import Judge
from fkverify.generating.tensors import materialise
from fkverify.records.cases import Case
from fkverify.records.lines import Line
from fkverify.running import devices


def of(judge: Judge, case: Case, output: str) -> list[Line]:
    """The lines at fault in a case whose `output` fails the logic test. On a host with a GPU too, this is emulated."""
    device = judge.device if judge.device.emulated else devices.load("cpu")
    with contextlib.nullcontext() if judge.device.emulated else device.active():
        call = cases.call_of(judge.op, judge.target, case, device)
        results = {name: result for name, result in call().items() if isinstance(result, Tensor)}
        values = materialise(judge.op, case)
        accuracy = Accuracy(judge.op, judge.target.name, judge.budget, device.label, case, values, results)
        with torch.no_grad():
            exact = logic.exact_values(accuracy, results).get(output)
        if exact is None or not results[output].is_floating_point():
            return []
        lines = mistakes.locate(lambda: call().get(output), exact, output, logic.kept_formats(accuracy))
    return source.with_functions(lines)
