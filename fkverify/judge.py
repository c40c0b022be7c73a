"""The properties that every op must have, checked on one case."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fkverify import dtypes, metrics, regimes
from fkverify.arena import POISONS, bits, is_poison
from fkverify.budgets import Budget
from fkverify.cases import Case
from fkverify.devices import Device
from fkverify.errors import OutOfBounds
from fkverify.execution import Execution, execute, materialise
from fkverify.measure import Tally
from fkverify.op import Call, Op
from fkverify.references.model import Arithmetic, Wrong
from fkverify.runs import Row, Worst
from fkverify.targets import Target

SMALLEST_SAMPLE = 1024


@dataclass(frozen=True)
class Problem:
    kind: str
    output: str
    message: str = field(compare=False)
    variety: str = ""  # tells apart problems of one kind that are unlikely to have one cause


@dataclass
class Outcome:
    problems: list[Problem] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    without_backward: list[str] = field(default_factory=list)
    error: BaseException | None = None


def _element(worst: Worst) -> str:
    return f"at {worst.index}: got {worst.got:.9g}, exact {worst.exact:.9g}"


def _first(mask: Tensor) -> str:
    index = metrics.locate(int(mask.flatten().byte().argmax()), mask.shape, ())
    return f"{int(mask.sum())} of {mask.numel()} elements, first at {index}"


def error_problems(tally: Tally) -> list[Problem]:
    row, problems = tally.row(), []
    if tally.first_nonfinite:
        message = f"a NaN or infinity is wrong or missing in {tally.nonfinite} of {row.elements} elements"
        problems.append(Problem("nonfinite", row.output, f"{message}; first {_element(tally.first_nonfinite)}"))
    if tally.worst_finite:
        share, worst = tally.worst_finite
        message = (
            f"{worst.ulp:.4g} ULP, budget {worst.ulp / share:.3g}, "
            f"in {row.over_budget - tally.nonfinite} of {row.elements} elements; worst {_element(worst)}"
        )
        problems.append(Problem("budget", row.output, message, "gross" if tally.gross else ""))
    if row.sampled >= SMALLEST_SAMPLE and row.rms is not None and row.bias is not None:
        unit = f"over {row.sampled} elements, in units of ulp + 2**-24 * scale"
        if row.rms > row.budget.rms:
            problems.append(Problem("rms", row.output, f"RMS error {row.rms:.3g}, budget {row.budget.rms:g}, {unit}"))
        if abs(row.bias) > row.budget.bias:
            side = "away from" if row.bias > 0 else "toward"
            message = f"bias {abs(row.bias):.3g} {side} zero, budget {row.budget.bias:g}, {unit}"
            problems.append(Problem("bias", row.output, message))
    return problems


@dataclass(frozen=True)
class Judge:
    op: Op
    target: Target
    budget: Budget
    device: Device

    def tally(self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]) -> list[Tally]:
        """Measures results against the reference. Its extra memory does not grow with the tensors."""
        return self._compare(case, values, results)[0]

    def _compare(
        self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]
    ) -> tuple[list[Tally], list[Problem]]:
        wrong: list[Problem] = []
        tallies: dict[str, dict[str, Tally]] = {}
        for name, got in results.items():
            if got.is_floating_point():
                key = self.op.name, self.target.name, name, case.dtype
                output_dtype = dtypes.short_name(got.dtype)
                limit = self.budget.limit(*key, output_dtype, self.device.label)
                row = Row(*key, self.device.label, limit, output_dtype)
                tallies.setdefault(limit.arithmetic, {})[name] = Tally(row, got, case.sample)
        arguments = {**self.op.options, **case.options, **{name: values[name] for name in case.tensors}}
        for arithmetic, group in tallies.items():
            backward = any(name not in self.op.outputs for name in group)
            upstream = {name: values[f"d_{name}"] for name in case.upstream} if backward else {}
            call = Call(arguments, upstream, Arithmetic(arithmetic, regimes.torch_dtype(case.dtype)), results)
            for piece in self.op.reference(call):
                if isinstance(piece, Wrong):
                    wrong = [Problem("choice", *piece)]
                elif piece.output in group:
                    group[piece.output].add(piece)
        return [tally for group in tallies.values() for tally in group.values()], wrong

    def _malformed(self, case: Case, name: str, got: Any) -> Problem | None:
        is_output = name in self.op.outputs
        recipe = case.upstream[name] if is_output else case.tensors[name.removeprefix("d_")]
        allowed = self.op.output_dtypes(name, case.dtype) if is_output else (recipe.dtype,)
        if not isinstance(got, Tensor):
            return Problem("shape", name, f"got {'None' if got is None else f'a {type(got).__name__}'}, not a tensor")
        if list(got.shape) != recipe.shape:
            return Problem("shape", name, f"shape {list(got.shape)}, expected {recipe.shape}")
        if got.device != self.device.torch:
            return Problem("dtype", name, f"on {got.device}, expected {self.device.torch}")
        if dtypes.short_name(got.dtype) not in allowed:
            return Problem(
                "dtype", name, f"dtype {dtypes.short_name(got.dtype)}, expected {' or '.join(dict.fromkeys(allowed))}"
            )
        return None

    def _crash(self, case: Case, run: Execution) -> list[Problem]:
        output = self.op.outputs[0] if run.stage == "forward" else f"d_{case.requires_grad[0]}"
        if isinstance(run.error, OutOfBounds):
            return [Problem("out-of-bounds", output, str(run.error))]
        if run.error is None or (case.may_refuse and not self.device.lost()):
            return []
        name, lines = type(run.error).__name__, str(run.error).strip().splitlines() or [""]
        text = " ... ".join(dict.fromkeys([lines[0], lines[-1].strip()]))[:500]
        return [Problem("crash", output, f"the {run.stage} pass raised {name}: {text}", name)]

    def __call__(self, case: Case, values: dict[str, Tensor] | None = None) -> Outcome:
        values = {name: each.to(self.device.torch) for name, each in (values or materialise(self.op, case)).items()}
        values |= {name: values[name].expand(recipe.shape) for name, recipe in case.tensors.items()}
        first = execute(self.op, self.target, case, values, self.device, POISONS[0])
        second = first if first.error else execute(self.op, self.target, case, values, self.device, POISONS[1])
        outcome = Outcome(self._crash(case, second), without_backward=first.without_backward, error=second.error)
        if second.error and self.device.lost():
            return outcome
        problems = outcome.problems
        for name, stage in first.modified.items():
            message = f"the {stage} pass overwrote `{name}`"
            if self.op.differentiable and not case.requires_grad:
                message += ", though no gradient was wanted"
            problems.append(Problem("input-modified", name, message, message))
        for what in (first.spilled or second.spilled)[:1]:
            problems.append(Problem("out-of-bounds", self.op.outputs[0], f"it wrote outside {what}"))

        measurable = {}
        if not first.error and len(first.results.keys() & set(self.op.outputs)) < len(self.op.outputs):
            problems.append(Problem("shape", self.op.outputs[0], f"it must return ({', '.join(self.op.outputs)})"))
            return outcome
        for name, got in first.results.items():
            again = got if second.error else second.results.get(name)
            if malformed := self._malformed(case, name, got) or self._malformed(case, name, again):
                problems.append(malformed)
                continue
            assert isinstance(again, Tensor)
            unwritten = is_poison(got, POISONS[0]) & is_poison(again, POISONS[1])
            if unwritten.any():
                problems.append(Problem("unwritten", name, f"{_first(unwritten)}, hold uninitialised memory"))
                continue
            differ = (bits(got) != bits(again)) & ~(got.isnan() & again.isnan())
            if differ.any() and not (got.isnan() & differ).any():
                problems.append(Problem("nondeterministic", name, f"two runs differ in {_first(differ)}"))
            measurable[name] = got

        with torch.no_grad():
            tallies, wrong = self._compare(case, values, measurable)
            problems += wrong
            for tally in tallies:
                problems += error_problems(tally)
                outcome.rows.append(tally.row())
                if outcome.rows[-1].worst:
                    outcome.rows[-1].worst.case = case
        return outcome
