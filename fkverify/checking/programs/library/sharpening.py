"""Runs a test again with the roundings off on both sides, and judges each of its comparisons.

A comparison at `atol=1e-2` so becomes a logic test at about 1e-6. One that seems to fail is repeated with fp32 steps
and nudged constants, which shows how much of its distance the formula's conditioning explains.
"""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.checking.programs import watching
from fkverify.checking.programs.agreement import Distance
from fkverify.checking.programs.library.comparisons import Claim, Key, Noticing
from fkverify.checking.programs.library.events import Sharpened, Sharpness
from fkverify.checking.programs.library.lineage import Lineage, Tracer
from fkverify.checking.programs.report import KernelId
from fkverify.emulation.unrounded import RoundingsOff
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.hooks import following
from fkverify.hooks.fake_device import dispatching

_NUDGES = 2  # as in the logic test of `compare`
_LOOSEST = 1e-3  # a limit past this is no sharper than a test in fp16, so a pass says nothing new
_GROSS = 1e-4  # without a measure of conditioning, only this is a finding: it leaves room for a factor of 400
# What a rounding of an input may cost: 64 epsilons, as the formula may enlarge it, and at most this.
_MOST_FROM_OLDER_INPUTS = 2.0**-5


@dataclass(frozen=True)
class Exercise:
    """A test, or a whole program."""

    name: str
    file: str
    run: Callable[[], str]  # gives what made it fail, or nothing
    helpers: Sequence[Callable[..., Any]] = ()


class _WithFp32Steps(RoundingsOff):
    """Kernels' constants are nudged, and each result of torch's ops is rounded to fp32."""

    def settle(self, call: TorchCall, args: Any, exact: list[Any], returned: Any) -> Any:
        def rounded(x: Any) -> Any:
            is_wide = isinstance(x, Tensor) and x.dtype == torch.float64
            return torch.where(x.float().isfinite(), x.float().double(), x) if is_wide else x

        return super().settle(call, args, list(map(rounded, exact)), returned)


@dataclass(frozen=True)
class _Sides:
    """A comparison, with the side that comes from the kernels first."""

    kernels: tuple[KernelId, ...]  # behind one side and not the other, or else those behind both
    lineages: tuple[Lineage, Lineage]
    is_swapped: bool
    is_with_itself: bool

    @staticmethod
    def of(claim: Claim, tracer: Tracer) -> _Sides | None:
        """None if no kernel is behind it."""
        first, second = map(tracer.of, claim.sides)
        left, right = first.kernels, second.kernels
        if not left ^ right:
            left, right = left | first.idle_kernels, right | second.idle_kernels
        if not (involved := left ^ right or first.kernels):
            return None
        is_swapped = len(right - left) > len(left - right)
        if claim.is_a_difference and left != right and tracer.was_an_input(claim.sides[not is_swapped]):
            return None  # such as an optimiser's step
        kernels = tuple(kernel for kernel in tracer.launched if kernel in involved)
        return _Sides(kernels, (second, first) if is_swapped else (first, second), is_swapped, left == right)


@dataclass
class Ordinary:
    """What a test did with a GPU's roundings."""

    tracer: Tracer = field(default_factory=Tracer)
    failure: str = ""
    held: dict[Key, bool] = field(default_factory=dict)
    claims: dict[Key, Sharpened] = field(default_factory=dict)  # of kernels' results, each with its verdict so far


def _seed(exercise: Exercise) -> None:
    """Each run of a test gets the same inputs, whichever tests came before it."""
    seed = zlib.crc32(exercise.name.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _is_near(first: Tensor, second: Tensor, within: float | None) -> bool:
    return within is None or first.is_complex() or Distance(first.double(), second.double()).relative <= within


def run_ordinarily(exercise: Exercise) -> Ordinary:
    """A comparison of integers is as sharp as it can be already, so it is judged here."""
    ordinary, last_failed = Ordinary(), dict[Key, Sharpened]()

    def listen(claim: Claim) -> Callable[[bool], None]:
        sides, first, second = _Sides.of(claim, ordinary.tracer), *claim.sides
        with following.unwatched(), torch.no_grad():
            is_meant = _is_near(first, second, claim.only_if_within)
            is_exact = not any(x.is_floating_point() or x.is_complex() for x in claim.sides) and bool(
                (first == second).all()
            )

        def finish(held: bool) -> None:
            ordinary.held[claim.key] = held
            if sides and is_meant:
                result = Sharpness.WITH_ITSELF if sides.is_with_itself else Sharpness.AGREES
                verdict = Sharpened(
                    test=exercise.name,
                    where=claim.key[0],
                    kernels=sides.kernels,
                    result=result if is_exact else Sharpness.NOT_FOLLOWED,
                    elements=first.numel(),
                )
                last_failed.clear()
                (ordinary.claims if held else last_failed)[claim.key] = verdict

        return finish

    _seed(exercise)
    with ordinary.tracer.active(), Noticing(exercise.file, ordinary.tracer, listen).active(exercise.helpers):
        ordinary.failure = exercise.run()
    if ordinary.failure:  # in a test that passes, a comparison that fails is meant to
        ordinary.claims |= last_failed
    return ordinary


@dataclass(frozen=True)
class _WideSides:
    """Both sides of a comparison in float64."""

    sides: _Sides
    got: Tensor
    expected: Tensor
    passes_zeros: bool


@contextlib.contextmanager
def _aside(off: RoundingsOff) -> Iterator[None]:
    """What is computed in this block is no part of the test."""
    known = len(off.unfollowed)
    with dispatching.paused(), following.unwatched(), torch.no_grad():
        yield
    del off.unfollowed[known:]


def _rerun(exercise: Exercise, ordinary: Ordinary, off: RoundingsOff, take: Callable[[Key, _WideSides], None]) -> str:
    """Gives `take` each comparison that could be followed, and returns why the others could not."""
    tracer = Tracer()

    def listen(claim: Claim) -> Callable[[bool], None]:
        if claim.key not in ordinary.claims:
            return lambda held: None
        sides = _Sides.of(claim, tracer)
        if any(side.is_complex() for side in claim.sides):
            off.lose("complex numbers")
        values = [off.value(side) for side in claim.sides] if sides and not off.unfollowed else []
        if not sides or off.unfollowed:
            return lambda held: None
        with _aside(off):
            given, other = claim.sides[:: -1 if sides.is_swapped else 1]
            blank = [torch.zeros_like(given), other.detach().clone()][:: -1 if sides.is_swapped else 1]
            passes_zeros = bool(
                claim.holds_for and off.nudge is None and (other != 0).any() and claim.holds_for(*blank)
            )
        got, expected = values[:: -1 if sides.is_swapped else 1]
        is_a_helpers = claim.holds_for is not None

        def finish(held: bool) -> None:
            if is_a_helpers:  # what it did to judge, such as `tolist`, reaches no later comparison
                off.unfollowed.clear()
            with _aside(off):
                take(claim.key, _WideSides(sides, got, expected, passes_zeros))

        return finish

    _seed(exercise)
    noticing = Noticing(exercise.file, tracer, listen, earlier=ordinary.held)
    with (
        watching.current().muted(),
        off.active(),
        dispatching.as_on_cuda(),
        tracer.active(),
        noticing.active(exercise.helpers),
    ):
        failure = exercise.run()
    if off.unfollowed:
        return f"emulation cannot follow {off.unfollowed[0]}"
    return (
        f"the test ends early with roundings off: {failure}"
        if failure
        else "the test takes another path with roundings off"
    )


def _values(exercise: Exercise, ordinary: Ordinary, off: RoundingsOff, keys: Any) -> dict[Key, _WideSides]:
    found: dict[Key, _WideSides] = {}
    _rerun(exercise, ordinary, off, lambda key, values: found.update({key: values} if key in keys else {}))
    return found


def _verdict(claim: Sharpened, values: _WideSides, distance: Distance) -> Sharpened:
    claim = replace(claim, kernels=values.sides.kernels, passes_zeros=values.passes_zeros, elements=distance.elements)
    ours, theirs = values.sides.lineages

    def undecided(why: str) -> Sharpened:
        return replace(claim, result=Sharpness.NOT_FOLLOWED, message=why)

    if not distance.is_within_limit:
        epsilon = max((epsilon for _, epsilon in ours.older ^ theirs.older), default=0.0)
        if distance.relative <= min(64 * epsilon, _MOST_FROM_OLDER_INPUTS):
            return undecided("its two sides start from different tensors that were rounded before the test began")
        if ours.is_quantised != theirs.is_quantised:
            return undecided("one side has been through 8-bit integers, and the other has not")
        return replace(claim, result=Sharpness.DISAGREES, message=str(distance), distance=distance.relative)
    if values.sides.is_with_itself:
        return replace(claim, result=Sharpness.WITH_ITSELF)
    if distance.is_all_zeros:
        return undecided("both sides are all zeros, or not finite")
    if distance.limit > _LOOSEST:
        return undecided("fp32's own roundings leave too few of its digits")
    return replace(claim, result=Sharpness.AGREES, distance=distance.relative, limit=distance.limit)


def sharpened(exercise: Exercise, ordinary: Ordinary, approximates: float = 0.0) -> list[Sharpened]:
    """A verdict on each comparison of a kernel's result. `approximates` is a relative error that is allowed."""
    verdicts, doubtful = dict(ordinary.claims), dict[Key, _WideSides]()
    waiting = {key for key, claim in verdicts.items() if claim.result is Sharpness.NOT_FOLLOWED}

    def judge(key: Key, values: _WideSides, shifts: Sequence[Tensor] = (), allowed: float = approximates) -> bool:
        distance = Distance(values.got, values.expected, shifts, allowed=allowed)
        verdicts[key] = _verdict(verdicts[key], values, distance)
        return distance.is_within_limit

    def take(key: Key, values: _WideSides) -> None:
        if key in waiting and not judge(key, values):
            doubtful[key] = values
        waiting.discard(key)

    why = _rerun(exercise, ordinary, RoundingsOff(()), take) if waiting else ""
    verdicts |= {key: replace(verdicts[key], message=why) for key in waiting}
    nudged = [
        _values(exercise, ordinary, _WithFp32Steps((), nudge), doubtful) for nudge in range(_NUDGES if doubtful else 0)
    ]
    again: dict[Key, _WideSides] | None = None
    for key, values in doubtful.items():
        others = [run[key] for run in nudged if key in run and run[key].got.shape == values.got.shape]
        with following.unwatched():
            has_moved = not others or any(Distance(x.expected, values.expected).relative > _LOOSEST for x in others)
        if has_moved and again is None:  # the formula is ill conditioned, or the test draws other inputs each time
            again = _values(exercise, ordinary, RoundingsOff(()), doubtful)
        with following.unwatched():
            repeated = again.get(key) if has_moved and again else None
            is_repeatable = repeated is not None and torch.equal(
                repeated.expected.nan_to_num(), values.expected.nan_to_num()
            )
            if others and (is_repeatable or not has_moved):
                judge(key, values, [(x.got - x.expected) - (values.got - values.expected) for x in others])
            elif judge(key, values, allowed=max(approximates, _GROSS)):
                why = (
                    "it is a little off, and the test does not repeat its inputs, by which to tell whether that matters"
                )
                verdicts[key] = replace(verdicts[key], result=Sharpness.NOT_FOLLOWED, message=why)
    return list(verdicts.values())
