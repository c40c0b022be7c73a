"""The properties that every op must have, checked on one case."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.meaning import Call, Role
from fkverify.declaring.op import Op
from fkverify.errors import OutOfBounds
from fkverify.generating.tensors import materialise
from fkverify.hooks import activity
from fkverify.hooks.activity import Activity
from fkverify.numerics import metrics
from fkverify.numerics.tally import Tally
from fkverify.records import dtypes
from fkverify.records.budgets import Budget, Limit
from fkverify.records.cases import Case
from fkverify.records.dtypes import torch_dtype
from fkverify.records.results import Row, Worst
from fkverify.references.model import Arithmetic, Wrong
from fkverify.running import refusals
from fkverify.running.arena import POISONS, bits, is_poison
from fkverify.running.devices import Device
from fkverify.running.execution import Execution, execute
from fkverify.running.refusals import Cause, Failure
from fkverify.storing import journal
from fkverify.targets import Target

# An integer is equal, or one that a tie admits. The scale of such a tie already has its margin.
_INTEGER_LIMIT = Limit(max_ulp=0.51, cond=1, rms=0, bias=0, arithmetic="fp32")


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
    failure: Failure | None = None  # what the error meant
    fatal: bool = False  # whether the case cost the process or its GPU
    activity: Activity = field(default_factory=Activity)

    def plain(self) -> Outcome:
        """Without the exception, which keeps its frames' tensors alive and cannot be sent to another process."""
        return replace(self, error=None)


def _element(worst: Worst) -> str:
    return f"at {worst.index}: got {worst.got:.9g}, exact {worst.exact:.9g}"


def _first(mask: Tensor) -> str:
    index = metrics.locate(int(mask.flatten().byte().argmax()), mask.shape, ())
    return f"{int(mask.sum())} of {mask.numel()} elements, first at {index}"


def _differ(first: Tensor, second: Tensor) -> Tensor:
    return (bits(first) != bits(second)) & ~(first.isnan() & second.isnan())


def error_problems(tally: Tally) -> list[Problem]:
    row, problems = tally.row(), []
    if tally.worst_finite and not torch_dtype(row.output_dtype).is_floating_point:
        message = f"{row.over_budget} of {row.elements} elements differ; worst {_element(tally.worst_finite[1])}"
        return [Problem("choice", row.output, message)]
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
    if (sample := tally.sample_limits) and row.rms is not None and row.bias is not None:
        unit = f"over {row.sampled} elements, in units of ulp + 2**-24 * scale"
        if sample.rms_is_over(row.rms):
            problems.append(Problem("rms", row.output, f"RMS error {row.rms:.3g}, budget {row.budget.rms:g}, {unit}"))
        if sample.bias_is_over(row.bias):
            side = "away from" if row.bias > 0 else "toward"
            message = f"bias {abs(row.bias):.3g} {side} zero, budget {row.budget.bias:g}, {unit}"
            problems.append(Problem("bias", row.output, message))
    return problems


def reference_call(
    op: Op, case: Case, values: dict[str, Tensor], arithmetic: str, backward: bool, results: dict[str, Tensor]
) -> Call:
    return Call(
        arguments=op.bind(case, values),
        upstream={name: values[op.meaning.name_of_gradient(name)] for name in case.upstream} if backward else {},
        arithmetic=Arithmetic(arithmetic, torch_dtype(case.dtype)),
        results=results,
    )


@dataclass(frozen=True)
class Judge:
    op: Op
    target: Target
    budget: Budget
    device: Device

    def tally(self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]) -> list[Tally]:
        """Measures results against the reference. Its extra memory does not grow with the tensors."""
        return self._compare(case, values, results)[0]

    def _empty_row(self, case: Case, name: str, got: Tensor) -> Row:
        output_dtype = dtypes.short_name(got.dtype)
        subject = self.op.name, self.target.name, name, case.dtype
        if got.is_floating_point():
            limit = self.budget.limit(*subject, output_dtype, self.device.label)
        else:
            limit = replace(_INTEGER_LIMIT, arithmetic=self.budget.arithmetic(*subject, case.dtype, self.device.label))
        return Row(*subject, device=self.device.label, budget=limit, output_dtype=output_dtype)

    def _compare(
        self, case: Case, values: dict[str, Tensor], results: dict[str, Tensor]
    ) -> tuple[list[Tally], list[Problem]]:
        wrong: list[Problem] = []
        tallies: dict[str, dict[str, Tally]] = {}  # by arithmetic, for each of which the reference runs once
        for name, got in results.items():
            row = self._empty_row(case, name, got)
            tallies.setdefault(row.budget.arithmetic, {})[name] = Tally(row, got, case.sample)
        for arithmetic, group in tallies.items():
            backward = any(name not in self.op.meaning.output_names for name in group)
            for piece in self.op.meaning.reference(
                reference_call(self.op, case, values, arithmetic, backward, results)
            ):
                if isinstance(piece, Wrong):
                    wrong = [Problem("choice", *piece)]
                elif piece.output in group:
                    group[piece.output].add(piece)
        # A reference that judges a choice itself gives no numbers for it.
        everything = (tally for group in tallies.values() for tally in group.values())
        return [tally for tally in everything if tally.is_measured], wrong

    def _malformed(self, case: Case, name: str, got: Any) -> Problem | None:
        result = self.op.meaning.results[name]
        shape, allowed = result.shape_in(case), result.formats_in(case)
        if not isinstance(got, Tensor):
            return Problem("shape", name, f"got {'None' if got is None else f'a {type(got).__name__}'}, not a tensor")
        if list(got.shape) != shape:
            return Problem("shape", name, f"shape {list(got.shape)}, expected {shape}")
        if got.device != self.device.torch:
            return Problem("dtype", name, f"on {got.device}, expected {self.device.torch}")
        if dtypes.short_name(got.dtype) not in allowed:
            return Problem(
                "dtype", name, f"dtype {dtypes.short_name(got.dtype)}, expected {' or '.join(dict.fromkeys(allowed))}"
            )
        return None

    def _crash(self, case: Case, run: Execution) -> list[Problem]:
        output = (
            self.op.meaning.output_names[0]
            if run.stage == "forward"
            else self.op.meaning.name_of_gradient(case.requires_grad[0])
        )
        if isinstance(run.error, OutOfBounds):
            return [Problem("out-of-bounds", output, str(run.error))]
        if run.error is None or (case.may_refuse and not self.device.lost()):
            return []
        name, lines = type(run.error).__name__, str(run.error).strip().splitlines() or [""]
        text = " ... ".join(dict.fromkeys([lines[0], lines[-1].strip()]))[:500]
        return [Problem("crash", output, f"the {run.stage} pass raised {name}: {text}", name)]

    def __call__(self, case: Case, values: dict[str, Tensor] | None = None) -> Outcome:
        """`values` take the place of the case's own."""
        key = self.op.name, self.target.name, self.budget.name, case.digest(), values is None
        known = journal.current().recall(key)
        if isinstance(known, journal.Death):
            problem = Problem("crash", self.op.meaning.output_names[0], known.message, known.variety)
            return Outcome([problem], failure=Failure(Cause.CRASH, known.message), fatal=True)
        if known is not None:
            activity.report(known.activity)
            return known
        with activity.observed() as seen:
            outcome = self._judge(key, case, self._on_device(case, values))
        outcome.activity = seen
        journal.current().note(key, outcome.plain(), start_afresh=outcome.fatal)
        return outcome

    def _on_device(self, case: Case, values: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        values = {name: each.to(self.device.torch) for name, each in (values or materialise(self.op, case)).items()}
        return values | {name: values[name].expand(recipe.shape) for name, recipe in case.tensors.items()}

    def _judge(self, key: journal.Key, case: Case, values: dict[str, Tensor]) -> Outcome:
        """The case runs twice, with two poisons. An interleaved case has its other call in the second run."""
        between = (case.between, self._on_device(case.between)) if case.between else None
        with journal.current().calling_target(key):
            first = second = execute(self.op, self.target, case, values, self.device, POISONS[0])
            if not first.error:
                second = execute(self.op, self.target, case, values, self.device, POISONS[1], between)
            fatal = second.error is not None and self.device.lost()
        outcome = Outcome(self._crash(case, second), without_backward=first.without_backward, fatal=fatal)
        if second.error:
            outcome.error = second.error
            outcome.failure = refusals.classify(second.error, self.device.emulated, second.raised_after_a_launch)
        if fatal:
            outcome.failure = Failure(Cause.CRASH, outcome.problems[0].message)
            return outcome
        outcome.problems += self._memory_problems(case, first, second)
        if not first.error and not first.results.keys() >= set(self.op.meaning.output_names):
            outcome.problems.append(
                Problem(
                    "shape",
                    self.op.meaning.output_names[0],
                    f"it must return ({', '.join(self.op.meaning.output_names)})",
                )
            )
            return outcome

        measurable = {}
        for name, got in first.results.items():
            again = got if second.error else second.results.get(name)
            problem = self._malformed(case, name, got) or self._malformed(case, name, again)
            if problem := problem or self._unwritten(name, got, again):
                outcome.problems.append(problem)
            else:
                outcome.problems += self._unrepeatable(case, name, got, again)
                measurable[name] = got
        with torch.no_grad():
            tallies, wrong = self._compare(case, values, measurable)
            outcome.problems += wrong
            for tally in tallies:
                outcome.problems += error_problems(tally)
                outcome.rows.append(row := tally.row())
                if row.worst:
                    row.worst.case = case
        return outcome

    def _memory_problems(self, case: Case, first: Execution, second: Execution) -> list[Problem]:
        problems = []
        for name, stage in first.modified.items():
            if name in self.op.meaning.with_role(Role.IN_PLACE):
                continue
            message = f"the {stage} pass overwrote `{name}`"
            if self.op.meaning.gradients and not case.requires_grad:
                message += ", though no gradient was wanted"
            problems.append(Problem("input-modified", name, message, message))
        for what in (first.spilled or second.spilled)[:1]:
            problems.append(Problem("out-of-bounds", self.op.meaning.output_names[0], f"it wrote outside {what}"))
        return problems

    @staticmethod
    def _unwritten(name: str, got: Tensor, again: Any) -> Problem | None:
        unwritten = is_poison(got, POISONS[0]) & is_poison(again, POISONS[1])
        return (
            Problem("unwritten", name, f"{_first(unwritten)}, hold uninitialised memory") if unwritten.any() else None
        )

    @staticmethod
    def _unrepeatable(case: Case, name: str, got: Tensor, again: Any) -> list[Problem]:
        differ = _differ(got, again)
        if not differ.any() or (got.isnan() & differ).any():  # a NaN from the first poison is over its budget
            return []
        if case.between:
            message = f"another call before its backward pass changes {_first(differ)}: it shares a buffer or state"
            return [Problem("interleaved", name, message)]
        return [Problem("nondeterministic", name, f"two runs differ in {_first(differ)}")]
