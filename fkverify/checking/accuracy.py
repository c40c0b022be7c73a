"""Measures one case's results against the reference, under a budget."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fkverify.checking.measuring import Measuring, is_quantised
from fkverify.checking.problems import SMALL, Problem
from fkverify.declaring.meaning import Call, Role
from fkverify.declaring.op import Op
from fkverify.numerics import metrics
from fkverify.numerics.tally import Tally
from fkverify.records import budgets, dtypes, text
from fkverify.records.budgets import MEASURED, Budget, Limit
from fkverify.records.cases import VALUES, Case
from fkverify.records.dtypes import torch_dtype
from fkverify.records.results import Row, Worst
from fkverify.references.model import Arithmetic, Piece, Wrong

# An integer is equal, or one that a tie admits. The scale of such a tie already has its margin.
_INTEGER_LIMIT = Limit(max_ulp=0.51, cond=1, rms=0, bias=0, arithmetic="fp32")
_SMALL = 1 / 16  # of the median element. A larger one can hide only in the wide limits of a row whose scores tie.
_HOWEVER_TIES_BREAK = "it is far off whichever way the reference breaks its ties"


def reference_call(
    op: Op, case: Case, values: dict[str, Tensor], arithmetic: str, backward: bool, results: dict[str, Tensor]
) -> Call:
    return Call(
        arguments=op.bind(case, values),
        upstream={name: values[op.meaning.name_of_gradient(name)] for name in case.upstream} if backward else {},
        arithmetic=Arithmetic("fp32" if arithmetic == MEASURED else arithmetic, torch_dtype(case.dtype)),
        results=results,
    )


def _element(worst: Worst) -> str:
    return f"at {worst.index}: got {worst.got:.9g}, exact {worst.exact:.9g}"


def _over_budget(tally: Tally, share: float, worst: Worst) -> str:
    """The message. It counts in ULPs only while they mean something: near 0, a tiny error is very many."""
    row, error = tally.row(), abs(worst.got - worst.exact)
    if worst.ulp < text.MOST_ULPS and row.budget.arithmetic != MEASURED:
        size = f"{worst.ulp:.4g} ULP, budget {worst.ulp / share:.3g}"
    else:
        size = f"an error of {error:.3g}, budget {error / share:.3g}"
    return f"{size}, in {row.over_budget - tally.nonfinite} of {row.elements} elements; worst {_element(worst)}"


def error_problems(tally: Tally) -> list[Problem]:
    row, problems = tally.row(), []
    if tally.worst_finite and not torch_dtype(row.output_dtype).is_floating_point:
        message = f"{row.over_budget} of {row.elements} elements differ; worst {_element(tally.worst_finite[1])}"
        return [Problem("choice", row.output, message, is_gross=True)]
    if tally.first_nonfinite:
        message = f"a NaN or infinity is wrong or missing in {tally.nonfinite} of {row.elements} elements"
        first = tally.first_nonfinite
        problems.append(Problem("nonfinite", row.output, f"{message}; first {_element(first)}", element=first))
    variety = "gross" if tally.gross and row.budget.arithmetic != MEASURED else ""
    if (excess := tally.excess) and excess.share > 1 and row.worst:
        part, worst = f" in {excess.where}" if excess.where else "", (tally.worst_finite or (0, row.worst))[1]
        size = f"{text.times(excess.times)} PyTorch's error{part}, budget {text.times(excess.times / excess.share)}"
        element = worst if excess.where else None
        problems.append(
            Problem(
                "budget", row.output, f"{size}; worst {_element(worst)}", variety, element, tally.gross, excess.times
            )
        )
    elif tally.worst_finite:
        share, worst = tally.worst_finite
        problems.append(Problem("budget", row.output, _over_budget(tally, share, worst), variety, worst, tally.gross))
    if (sample := tally.sample_limits) and row.rms is not None and row.bias is not None:
        unit = f"over {row.sampled} elements, in units of ulp + 2**-24 * scale"
        if sample.rms_is_over(row.rms):
            problems.append(Problem("rms", row.output, f"RMS error {row.rms:.3g}, budget {row.budget.rms:g}, {unit}"))
        if sample.bias_is_over(row.bias):
            side = "away from" if row.bias > 0 else "toward"
            message = f"bias {abs(row.bias):.3g} {side} zero, budget {row.budget.bias:g}, {unit}"
            problems.append(Problem("bias", row.output, message))
    return problems


class KnownWrong(NamedTuple):
    """The results that have a finding on a comparison's example, and so get less work in its other cases."""

    formulas: frozenset[str] = frozenset()  # those that are another function
    over_budget: frozenset[str] = frozenset()  # those of them that are over their budget too


@dataclass
class Accuracy:
    """Measures `results`, which a target gave for `values`."""

    op: Op
    target: str
    budget: Budget
    device: str
    case: Case
    values: dict[str, Tensor]
    results: dict[str, Tensor]
    narrow: bool = False  # as in the contract
    known_wrong: KnownWrong = KnownWrong()  # noqa: RUF009

    def call(self, arithmetic: str, names: Collection[str]) -> Call:
        backward = any(name not in self.op.meaning.output_names for name in names)
        return reference_call(self.op, self.case, self.values, arithmetic, backward, self.results)

    @cached_property
    def measuring(self) -> Measuring:
        device = next(iter(self.values.values())).device
        measuring = Measuring.of(self.op, self.call(MEASURED, self.results), device, self.narrow)
        measuring.hopeless = self.known_wrong.over_budget
        measuring.counts_only_gross = self.case.beyond == VALUES
        return measuring

    def _empty_row(self, name: str, got: Tensor) -> Row:
        output_dtype = dtypes.short_name(got.dtype)
        subject = self.op.name, self.target, name, self.case.dtype
        # No bound can be derived through a Python number. A budget has no limits for fp64, which gets those of fp32.
        budget = budgets.load(MEASURED) if self.op.meaning.results[name].role is Role.NUMBER else self.budget
        dtype, as_listed = ("fp32" if one == "fp64" else one for one in (self.case.dtype, output_dtype))
        if got.is_floating_point():
            limit = budget.limit(*subject[:3], dtype, as_listed, self.device)
        else:
            limit = replace(_INTEGER_LIMIT, arithmetic=budget.arithmetic(*subject[:3], dtype, dtype, self.device))
        return Row(*subject, device=self.device, budget=limit, output_dtype=output_dtype)

    def _pieces(self, arithmetic: str, limits: Mapping[str, Limit]) -> Iterable[Piece | Wrong]:
        if arithmetic == MEASURED:
            exacts = self.measuring.of_rounding(limits, self.case.sample)
            return (Piece(name, (), exact) for name, exact in exacts.items())
        return self.op.meaning.reference(self.call(arithmetic, limits))

    def tallies(self) -> tuple[list[Tally], list[Problem]]:
        """A tally for each result, and the reference's objections to choices. A built-in op comes in chunks."""
        wrong: list[Problem] = []
        rows: dict[str, dict[str, Row]] = {}  # by arithmetic, for each of which the reference runs once
        for name, got in self.results.items():
            row = self._empty_row(name, got)
            rows.setdefault(row.budget.arithmetic, {})[name] = row
        everything: list[Tally] = []
        for arithmetic, group in rows.items():
            tallies = {name: Tally(row, self.results[name], self.case.sample) for name, row in group.items()}
            for piece in self._pieces(arithmetic, {name: row.budget for name, row in group.items()}):
                if isinstance(piece, Wrong):
                    wrong = [Problem("choice", *piece)]
                elif piece.output in tallies:
                    tallies[piece.output].add(piece)
            everything += tallies.values()
        # A reference that judges a choice itself gives no numbers for it.
        return [tally for tally in everything if tally.is_measured], wrong

    def judged(self) -> tuple[list[Row], list[Problem]]:
        with torch.no_grad():
            tallies, problems = self.tallies()
            for tally in tallies:
                problems += error_problems(tally)
                if (row := tally.row()).worst:
                    row.worst.case = self.case
                if self.op.meaning.results[row.output].is_constant:  # its bound is still that of its rounding
                    row.worth, row.loose = None, 0
                if self.case.sample and self.op.plain:
                    row.relative = self.measuring.relative(row.output)
        # A replay would give other figures for these.
        cut_short = self.measuring.cut_short if self.known_wrong.over_budget else ()
        return [tally.row() for tally in tallies if tally.row().output not in cut_short], problems

    @torch.no_grad()
    def of_small_elements(self) -> list[Problem]:
        """The `measured` budget holds an element to the error of its row, which a small one may lose itself in."""
        problems = []
        for name, got in self.results.items():
            if not is_quantised(got) and (lost := self.measuring.lost_small_elements(name)) is not None:
                exact = self.measuring.exact[name]
                index = metrics.locate(int(exact.abs().masked_fill(~lost, 0.0).argmax()), lost.shape, ())
                worst = Worst(index, float(got[tuple(index)]), float(exact[tuple(index)]), math.inf)
                count = f"{int(lost.sum())} of {lost.numel()} elements"
                is_of_a_tie = self.measuring.has_rankings() and abs(worst.exact) > _SMALL * exact.abs().nanmedian()
                what = _HOWEVER_TIES_BREAK if is_of_a_tie else f"{SMALL} lose their digits where PyTorch keeps them"
                message = f"{what}, in {count}; largest {_element(worst)}"
                problems.append(Problem("budget", name, message, SMALL, worst, is_gross=True))
        return problems
