"""Passes most of a comparison's further cases after one run, where judging them in full would take several.

A glance never makes a finding: a case that it does not pass is judged in full. It gives no rows either.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fkverify.checking.accuracy import Accuracy, KnownWrong
from fkverify.checking.measuring import is_quantised
from fkverify.checking.problems import Problem
from fkverify.numerics.yardstick.limits import as_rows, with_chance
from fkverify.records.cases import SCALARS, SIZES, Case
from fkverify.records.contracts import Contract
from fkverify.records.dtypes import torch_dtype
from fkverify.running.arena import POISONS, differing_bits, is_poison

_GROSS = 2.0**-4  # of an element, or of the RMS of its result: no gross error is smaller
# The relative RMS error of an output, in epsilons, up to which its budget is not worked out. A wider dtype gets more
# for its long sums and approximate instructions.
_USUAL_IN_16_BITS, _USUAL = 2, 64
_AS_ONE_ELEMENT = 9  # an element gets the chance of so many, or twice the usual error: 4 epsilons in 16 bits
_CHUNK = 1 << 18  # elements, so that a large result is never held in float64


def _as_one_plain_call(case: Case) -> int:
    return replace(case.made_plain(), between=None, before=None, backward_twice=None, sample=False).digest()


def _is_near(got: Tensor, exact: Tensor, most_error: float, leaves_out_nans: bool) -> bool:
    """`most_error` limits the relative RMS error of each chunk."""
    typical = float(exact.double().norm()) / math.sqrt(max(exact.numel(), 1))
    for part, right in zip(got.flatten().split(_CHUNK), exact.flatten().split(_CHUNK), strict=True):
        if leaves_out_nans:
            part, right = part[is_known := ~part.isnan()], right[is_known]
        error = (part.double() - right.double()).abs()
        allowed = 0.0 if is_quantised(got) else _GROSS * right.abs().clamp_min(typical)
        if not bool((error <= allowed).all()) or (got.element_size() > 1 and bool(is_poison(part, POISONS[0]).any())):
            return False
        if error.any() and float(error.norm()) > most_error * float(right.double().norm()):
            return False
    return True


def _is_near_in_each_part(got: Tensor, exact: Tensor, most_error: float) -> bool:
    """Whether no element, row or column stands out. One among thousands hardly moves the error of the whole.

    Each is measured against its own size, and at least the typical one. NaNs are left out.
    """
    typical = float(exact.double().norm()) ** 2 / max(exact.numel(), 1)
    width = as_rows(exact).shape[1] if exact.numel() else 1
    width = width if width <= _CHUNK else math.gcd(width, _CHUNK)
    rows, in_columns = exact.numel() // width, torch.zeros(2, width, dtype=torch.float64, device=exact.device)

    def are_within(errors: Tensor, sizes: Tensor, count: int) -> bool:
        return bool((errors <= (most_error * with_chance(count)) ** 2 * sizes.clamp_min(typical)).all())

    for part, right in zip(*(each.reshape(-1, width).split(_CHUNK // width) for each in (got, exact)), strict=True):
        errors, sizes = (part.double() - right).square_().nan_to_num_(0.0), right.double().square()
        of_rows = sizes.mean(1, keepdim=True)
        in_columns += torch.stack([errors.sum(0), sizes.sum(0)]) / rows
        if not are_within(errors.mean(1, keepdim=True), of_rows, width):
            return False
        if not are_within(errors, torch.maximum(sizes, of_rows), _AS_ONE_ELEMENT):
            return False
    return are_within(in_columns[0], in_columns[1], max(rows, 1))


class Glance:
    """Remembers the example's results, which the same values must give again in other layouts and other calls."""

    def __init__(self, contract: Contract, is_for_every_case: bool = False) -> None:
        self._contract, self.is_for_every_case = contract, is_for_every_case
        self._examples: dict[tuple[str, int], dict[str, Tensor]] = {}
        self._wrong: dict[tuple[str, str], KnownWrong] = {}  # by device and dtype

    def note_wrong(self, device: str, case: Case, problems: Sequence[Problem]) -> None:
        """Takes the problems of the example itself. Later cases need not prove them again."""
        wrong = frozenset(problem.output for problem in problems if problem.kind in ("logic", "choice"))
        over_budget = {problem.output for problem in problems if problem.kind in ("budget", "choice")}
        self._wrong[device, case.dtype] = KnownWrong(wrong, wrong & over_budget)

    def known_wrong(self, device: str, case: Case) -> KnownWrong:
        return self._wrong.get((device, case.dtype), KnownWrong())

    def applies(self, case: Case) -> bool:
        """Whether a case may be passed after one run, as those that add no rows may."""
        is_unpromised_layout = not case.plain and self._contract.strided is None
        adds_no_rows = bool(case.beyond) or not case.is_one_call or is_unpromised_layout
        return self.is_for_every_case or (adds_no_rows and not case.batched)

    def remember(self, device: str, case: Case, results: dict[str, Tensor]) -> None:
        self._examples.setdefault((device, _as_one_plain_call(case)), results)

    def repeats_the_example(self, device: str, case: Case, results: dict[str, Any]) -> bool:
        known = self._examples.get((device, _as_one_plain_call(case)))
        return (
            known is not None
            and known.keys() == results.keys()
            and not any(differing_bits(known[name], results[name]).any() for name in known)
        )

    @staticmethod
    @torch.no_grad()
    def is_near(accuracy: Accuracy, leaves_out_nans: bool = False) -> bool:
        """Whether every element is written and has no gross error, and on ordinary values has its usual digits."""
        info = torch.finfo(torch_dtype(accuracy.case.dtype))
        usual = info.eps * (_USUAL_IN_16_BITS if info.bits <= 16 else _USUAL)
        beyond, outputs = accuracy.case.beyond, accuracy.op.meaning.output_names
        for name, got in accuracy.results.items():
            has_its_digits = beyond is None or (beyond in (SIZES, SCALARS) and name in outputs)
            most_error = usual if has_its_digits else math.inf
            if not _is_near(got, exact := accuracy.measuring.exact[name], most_error, leaves_out_nans):
                return False
            if beyond is None and not is_quantised(got) and not _is_near_in_each_part(got, exact, usual):
                return False
        return True
