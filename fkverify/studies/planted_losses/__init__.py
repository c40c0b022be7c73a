"""Does `explain` put a planted loss of precision first?

Every line that computes in fp32 gets each loss that can be made there. Whether one counts is decided without `explain`:
against a float64 reference, it must add more to a result's squared error than all the other lines have together.
"""

from __future__ import annotations

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from fkverify.analysis.explaining import examples, explain
from fkverify.emulation.core import launches
from fkverify.emulation.ir import ttir
from fkverify.kernels.cross_entropy import cross_entropy
from fkverify.kernels.swiglu import swiglu
from fkverify.records import dtypes, text
from fkverify.running import devices
from fkverify.studies import Show
from fkverify.studies.mutants import operators
from fkverify.studies.planted_losses import kernels, plants
from fkverify.studies.planted_losses.plants import Plant

_GROWTH = 1.5  # of an error. At sqrt(2) the planted line costs as much as the rest, and may tie with one of them.
_LEAST_FIRST, _FEWEST = 19 / 20, 20


@dataclass(frozen=True)
class StudiedKernel:
    name: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    example: Callable[[Callable[..., Tensor]], tuple[Tensor, ...]]  # from a function like `torch.randn`
    differentiable: bool = False

    def arguments(self, dtype: str) -> list[Tensor]:
        example = self.example(partial(torch.randn, generator=torch.Generator().manual_seed(1)))
        wanted = dtypes.torch_dtype(dtype)
        return [x.to(wanted).requires_grad_(self.differentiable) if x.is_floating_point() else x for x in example]


SUBJECTS = (
    StudiedKernel(
        "attention", kernels.attention, kernels.attention_reference, lambda r: (r(64, 32), r(512, 32), r(512, 32))
    ),
    StudiedKernel("GEMM", kernels.gemm, kernels.gemm_reference, lambda r: (r(64, 1024), r(1024, 32))),
    StudiedKernel("layer norm", kernels.norm, kernels.norm_reference, lambda r: (r(64, 256) + 30, r(256)), True),
    StudiedKernel(
        "linear attention", kernels.linear_attention, kernels.linear_attention_reference, lambda r: (*r(3, 256, 32),)
    ),
    StudiedKernel("our SwiGLU", swiglu, lambda gate, up: F.silu(gate) * up, lambda r: (r(16, 256), r(16, 256)), True),
    StudiedKernel(
        "our cross-entropy",
        partial(cross_entropy, reduction="none"),
        partial(F.cross_entropy, reduction="none"),
        lambda r: (r(64, 300) * 3, torch.arange(64)),
        True,
    ),
)


@dataclass(frozen=True)
class PlantedTrial:
    plant: Plant
    growth: float  # of the error, in the result that it harms most
    first: str  # the line that `explain` puts first there
    is_first: bool
    estimate: float  # the first line's error, over the error that the plant was measured to add


def _results(function: Callable[..., Any], arguments: Sequence[Tensor], sent: torch.dtype | None) -> list[Tensor]:
    """The results in an account's order, with the gradient that `explain` sends."""
    out = function(*arguments)
    if not (leaves := [x for x in arguments if x.requires_grad]):
        return [out]
    (upstream,) = examples.upstream([out.to(sent)])
    return [out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))]


def _errors(subject: StudiedKernel, arguments: Sequence[Tensor]) -> list[float]:
    got = _results(subject.kernel, arguments, None)
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in arguments]
    exact = _results(subject.reference, wide, got[0].dtype)
    return [float((one - right).norm() / right.norm()) for one, right in zip(got, exact, strict=True)]


def _plants(subject: StudiedKernel, arguments: Sequence[Tensor], functions: Sequence[Any]) -> list[Plant]:
    modules = []
    with launches.observed(lambda kernel, memory: modules.append(ttir.parse(kernel.triton.ttir()))):
        _results(subject.kernel, arguments, None)
    in_fp32 = ((m, op) for m in modules for op in m.operations() if any(kind.element == "f32" for kind in op.types))
    places = {place for module, op in in_fp32 for place in module.source_lines(op)}
    return [plant for function in functions for plant in plants.of(function) if (plant.file, plant.line) in places]


def trials(subject: StudiedKernel, dtype: str) -> Iterator[PlantedTrial]:
    """A trial of each plant that raises an error enough to count. Call it inside `emulate`."""
    arguments, functions = subject.arguments(dtype), [*kernels.FUNCTIONS, *operators.functions().values()]
    honest = _errors(subject, arguments)
    for plant in _plants(subject, arguments, functions):
        with plant.applied(functions):
            try:
                errors = _errors(subject, arguments)
            except triton.CompilationError:  # the value is a tuple or a constant
                continue
            at = max(range(len(errors)), key=lambda at: errors[at] / honest[at])
            if not all(map(math.isfinite, errors)) or errors[at] < _GROWTH * honest[at]:
                continue
            account = explain(subject.kernel, arguments)
        first = next(iter(account.of(list(account.errors)[at])), None)
        yield PlantedTrial(
            plant=plant,
            growth=errors[at] / honest[at],
            first=first.where if first else "none",
            is_first=bool(first and (first.file, first.line) == (plant.file, plant.line)),
            estimate=first.error / math.sqrt(errors[at] ** 2 - honest[at] ** 2) if first else 0.0,
        )


def _cost_in_runs(subject: StudiedKernel) -> float:
    def seconds(work: Callable[[], object]) -> float:
        start = time.process_time()
        work()
        return time.process_time() - start

    arguments = subject.arguments("bf16")
    run, account = partial(_results, subject.kernel, arguments, None), partial(explain, subject.kernel, arguments)
    return min(seconds(account) for _ in range(4)) / min(seconds(run) for _ in range(4))


def _summary(name: str, done: Sequence[PlantedTrial]) -> list[str]:
    close = sum(1 / 1.25 < trial.estimate < 1.25 for trial in done)
    median = statistics.median(trial.growth for trial in done) if done else math.nan
    return [name, str(len(done)), str(sum(trial.is_first for trial in done)), str(close), f"{median:.3g}x"]


def study(show: Show) -> bool:
    by_kind, by_subject, costs = (
        defaultdict[str, list[PlantedTrial]](list),
        defaultdict[str, list[PlantedTrial]](list),
        [],
    )
    with devices.load("cpu").active():
        for subject in SUBJECTS:
            costs.append(f"{subject.name} {_cost_in_runs(subject):.1f}")
            for dtype in ("bf16", "fp16", "fp32"):
                for trial in trials(subject, dtype):
                    by_kind[trial.plant.name].append(trial)
                    by_subject[f"{subject.name}, {dtype}"].append(trial)
                    verdict = "first" if trial.is_first else f"BEHIND {trial.first}"
                    figures = f"{trial.growth:.3g}x the error, estimated at {trial.estimate:.0%}"
                    show(f"{verdict}  {subject.name}, {dtype}, {trial.plant.name}: {figures}: {trial.plant.text}")
    every = [trial for done in by_kind.values() for trial in done]
    lines = [_summary(name, done) for name, done in [*by_subject.items(), *by_kind.items(), ("all", every)]]
    show("\n" + text.table(("", "planted", "first", "its error within 25%", "median growth"), lines, left=1))
    show(f"\nAn account's CPU time, in emulated runs: {', '.join(costs)}")
    return len(every) >= _FEWEST and sum(trial.is_first for trial in every) >= _LEAST_FIRST * len(every)
