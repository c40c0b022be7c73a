"""Judges each comparison of a test by its two sides with the roundings off.

A comparison at `atol=1e-2` so becomes a logic test at about 1e-6. One that seems to fail is repeated with fp32 steps
and nudged constants, which shows how much of its distance the formula's conditioning explains.
"""

from __future__ import annotations

import functools
import itertools
import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from fkverify.checking.programs import agreement
from fkverify.checking.programs.agreement import Distance
from fkverify.checking.programs.library import reruns
from fkverify.checking.programs.library.comparisons import Key
from fkverify.checking.programs.library.events import Sharpened, Sharpness
from fkverify.checking.programs.library.losses import TellingLosses
from fkverify.checking.programs.library.reruns import Exercise, Ordinary, RoundedSides, WideSides
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.hooks import following
from fkverify.hooks.fake_device import dispatching
from fkverify.records.lines import Line

_NUDGES = (-1, 0, 1)  # as in the logic test of `compare`
_LOOSEST = 1e-3  # a limit past this is no sharper than a test in fp16, so a pass says nothing new
_GROSS = 1e-4  # without a measure of conditioning, only this is a finding: it leaves room for a factor of 400
# What a rounding of an input may cost: 64 epsilons, as the formula may enlarge it, and at most this.
_MOST_FROM_OLDER_INPUTS = 2.0**-5
# Where the exact result is 0, float64 leaves 2**-29 of what fp32's roundings left. This allows 32 times that.
_FLOAT64_NOISE = 2.0**-24
_COARSER = 4  # `compare` too allows a kernel about so many times the rounding errors of torch's ops
_SECONDS_TO_LOCATE = 10  # of CPU, in the search for a wrong constant


class _WithFp32Steps(TellingLosses):
    """Kernels' constants are nudged, and each result of torch's ops is rounded to fp32."""

    def settle(self, call: TorchCall, args: Any, exact: list[Any], returned: Any) -> Any:
        def rounded(x: Any) -> Any:
            is_wide = isinstance(x, Tensor) and x.dtype == torch.float64
            return torch.where(x.float().isfinite(), x.float().double(), x) if is_wide else x

        return super().settle(call, args, list(map(rounded, exact)), returned)


def _is_reference_as_coarse(rounded: RoundedSides, values: WideSides) -> bool:
    if rounded.failed is None or rounded.failed[0].shape != values.got.shape:
        return False
    errors = (side - exact for side, exact in zip(rounded.failed, (values.got, values.expected), strict=True))
    ours, theirs = (agreement.rms(error[values.expected.isfinite()]) for error in errors)
    return ours <= _COARSER * theirs


def _verdict(claim: Sharpened, rounded: RoundedSides, values: WideSides, distance: Distance) -> Sharpened:
    claim = replace(claim, kernels=values.sides.kernels, passes_zeros=values.passes_zeros, elements=distance.elements)
    ours, theirs = values.sides.lineages

    def undecided(why: str, off_by: float = 0.0) -> Sharpened:
        return replace(claim, result=Sharpness.NOT_FOLLOWED, message=why, distance=off_by)

    if nans := rounded.has_stray_nans and int((values.got.isnan() & values.expected.isfinite()).sum()):
        where = f"NaN in {nans} of {values.got.numel()} elements, where the other side is finite"
        if values.is_elementwise:
            return undecided(f"the test may leave out the {where}", math.inf)
        return replace(claim, result=Sharpness.DISAGREES, message=where, distance=math.inf)
    if not distance.is_within_limit:
        if values.in_fp32:
            return undecided(f"emulation cannot follow {values.in_fp32}", distance.relative)
        epsilon = max((epsilon for _, epsilon in ours.older ^ theirs.older), default=0.0)
        if distance.relative <= min(64 * epsilon, _MOST_FROM_OLDER_INPUTS):
            return undecided("its sides start from different tensors, rounded before the test began", distance.relative)
        if ours.is_quantised != theirs.is_quantised:
            return undecided("one side has been through 8-bit integers, and the other has not")
        return replace(claim, result=Sharpness.DISAGREES, message=str(distance), distance=distance.relative)
    if values.sides.is_with_itself:
        return replace(claim, result=Sharpness.WITH_ITSELF)
    if distance.is_of_a_constant:
        return undecided("both sides are one constant, or not finite")
    if distance.limit > _LOOSEST:
        return undecided("fp32's own roundings leave too few of its digits")
    claim = replace(claim, is_reference_as_coarse=_is_reference_as_coarse(rounded, values))
    return replace(claim, result=Sharpness.AGREES, distance=distance.relative, limit=distance.limit)


def _is_not_pytests(place: str) -> bool:
    return "_pytest" not in PurePath(place).parts


class Sharpening:
    """The work on one test after its ordinary run. `approximates` is a relative error that is allowed."""

    def __init__(self, exercise: Exercise, ordinary: Ordinary, approximates: float) -> None:
        self._exercise, self._ordinary, self._approximates = exercise, ordinary, approximates
        self._verdicts = dict(ordinary.claims)
        self._doubtful: dict[Key, WideSides] = {}  # past the limit of a well-conditioned formula

    def _judge(self, key: Key, values: WideSides, shifts: Sequence[Tensor] = (), allowed: float = 0.0) -> bool:
        with following.unwatched():
            rounded, allowed = self._ordinary.rounded[key], max(allowed, self._approximates)
            distance = Distance(values.got, values.expected, shifts, _FLOAT64_NOISE * rounded.apart, allowed)
            self._verdicts[key] = _verdict(self._ordinary.claims[key], rounded, values, distance)
            return distance.is_within_limit

    def _doubtful_in(self, off: TellingLosses) -> dict[Key, WideSides]:
        found: dict[Key, WideSides] = {}

        def take(key: Key, values: WideSides) -> None:
            if key in self._doubtful and values.got.shape == self._doubtful[key].got.shape:
                found[key] = values

        reruns.rerun(self._exercise, self._ordinary, off, take)
        return found

    def _judge_all_at_first_sight(self) -> None:
        waiting = {key for key, claim in self._verdicts.items() if claim.result is Sharpness.NOT_FOLLOWED}

        def take(key: Key, values: WideSides) -> None:
            if key in waiting and not self._judge(key, values):
                self._doubtful[key] = values
            waiting.discard(key)

        why = reruns.rerun(self._exercise, self._ordinary, TellingLosses(), take) if waiting else ""
        self._verdicts |= {key: replace(self._verdicts[key], message=why) for key in waiting}

    def _allow_for_conditioning(self) -> None:
        nudged = [self._doubtful_in(_WithFp32Steps(nudge)) for nudge in _NUDGES]
        repeated = functools.cache(lambda: self._doubtful_in(TellingLosses()))

        def is_within(limit: float, other: WideSides | None, values: WideSides) -> bool:
            with following.unwatched():
                return other is not None and Distance(other.expected, values.expected).relative <= limit

        for key, values in self._doubtful.items():
            others = [run[key] for run in nudged if key in run]
            # If it has moved far, the formula is ill conditioned, or else the test draws other inputs each time.
            has_stayed = all(is_within(_LOOSEST, other, values) for other in others)
            if others and (has_stayed or is_within(0.0, repeated().get(key), values)):
                with following.unwatched():
                    shifts = [(other.got - other.expected) - (values.got - values.expected) for other in others]
                self._judge(key, values, shifts)
            elif self._judge(key, values, allowed=_GROSS):
                why = "the test does not repeat its inputs, so its conditioning is not known"
                self._verdicts[key] = replace(self._verdicts[key], result=Sharpness.NOT_FOLLOWED, message=why)

    def verdicts(self) -> list[Sharpened]:
        """One on each comparison of a kernel's result."""
        self._judge_all_at_first_sight()
        if self._doubtful:
            self._allow_for_conditioning()
        return list(self._verdicts.values())

    def locate(self, wrong: Sharpened) -> list[Line]:
        """The lines behind one of the verdicts: a constant that would close the gap, and the store."""
        from fkverify.analysis.explaining import mistakes  # it loads Hypothesis, which pytest must load first

        key = next(key for key, verdict in self._verdicts.items() if verdict is wrong)
        if key not in self._doubtful:  # only its NaNs are wrong
            return []
        calls, deadline = itertools.count(), time.process_time() + _SECONDS_TO_LOCATE

        def call() -> Tensor | None:
            is_for_the_store = next(calls) < 2
            has_time = is_for_the_store or time.process_time() < deadline
            return reruns.kernels_side(self._exercise, self._ordinary, key) if has_time else None

        with dispatching.paused():
            lines = mistakes.locate(call, self._doubtful[key].expected, "")
        return [replace(line, callers=list(itertools.takewhile(_is_not_pytests, line.callers))) for line in lines]
