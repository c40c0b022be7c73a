"""Runs one test, with a GPU's roundings and then without, and takes the two sides of each comparison."""

from __future__ import annotations

import contextlib
import random
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.checking.programs import agreement, watching
from fkverify.checking.programs.agreement import Distance
from fkverify.checking.programs.library.comparisons import Claim, Key, Noticing
from fkverify.checking.programs.library.events import Sharpened, Sharpness
from fkverify.checking.programs.library.lineage import Lineage, Tracer
from fkverify.checking.programs.library.losses import TellingLosses
from fkverify.checking.programs.report import KernelId
from fkverify.hooks import following
from fkverify.hooks.fake_device import dispatching


@dataclass(frozen=True)
class Exercise:
    """A test, or a whole program."""

    name: str
    file: str
    run: Callable[[], str]  # gives what made it fail, or nothing
    helpers: Sequence[Callable[..., Any]] = ()


@dataclass(frozen=True)
class Sides:
    """A comparison, with the side that comes from the kernels first."""

    kernels: tuple[KernelId, ...]  # behind one side and not the other, or else those behind both
    lineages: tuple[Lineage, Lineage]
    is_swapped: bool
    is_with_itself: bool

    def ordered(self, sides: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """Two sides in this order if they were in the test's, and the other way round."""
        return (sides[1], sides[0]) if self.is_swapped else sides

    @staticmethod
    def of(claim: Claim, tracer: Tracer) -> Sides | None:
        """A comparison's two sides, or None if no kernel is behind it."""
        first, second = map(tracer.of, claim.sides)
        left, right = first.kernels, second.kernels
        if not left ^ right:
            left, right = left | first.idle_kernels, right | second.idle_kernels
        if not (involved := left ^ right or first.kernels):
            return None
        is_swapped = len(right - left) > len(left - right)
        sides = (second, first) if is_swapped else (first, second)
        expected = claim.sides[0] if is_swapped else claim.sides[1]
        if claim.is_a_difference and left != right and tracer.was_an_input(expected):
            return None  # such as an optimiser's step
        kernels = tuple(kernel for kernel in tracer.launched if kernel in involved)
        return Sides(kernels, sides, is_swapped, left == right)


@dataclass(frozen=True)
class RoundedSides:
    """What is kept of a comparison's two sides as they were with a GPU's roundings."""

    apart: float  # the RMS of their difference
    has_stray_nans: bool  # on the kernels' side, where the other is finite
    failed: tuple[Tensor, Tensor] | None = None  # the sides themselves, if the comparison did not hold


@dataclass
class Ordinary:
    """What a test did with a GPU's roundings."""

    tracer: Tracer = field(default_factory=Tracer)
    failure: str = ""
    held: dict[Key, bool] = field(default_factory=dict)
    claims: dict[Key, Sharpened] = field(default_factory=dict)  # of kernels' results, each with its verdict so far
    rounded: dict[Key, RoundedSides] = field(default_factory=dict)


def _seed(exercise: Exercise) -> None:
    """Seeds the generators, so that each run of a test gets the same inputs, whichever tests came before it."""
    seed = zlib.crc32(exercise.name.encode())
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


def _real(sides: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Complex numbers as pairs of real ones, in the same memory where that can be."""
    if not any(side.is_complex() for side in sides):
        return sides
    with following.unwatched():
        first, second = (
            torch.view_as_real((x if x.is_complex() else x.to(torch.complex128)).detach().resolve_conj()) for x in sides
        )
    return first, second


def _in_float64(sides: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    first, second = (side.detach().to(torch.float64, copy=True) for side in _real(sides))
    return first, second


def run_ordinarily(exercise: Exercise) -> Ordinary:
    """A comparison of integers is as sharp as it can be already, so it is judged here."""
    ordinary, last_failed = Ordinary(), dict[Key, Sharpened]()

    def listen(claim: Claim) -> Callable[[bool], None]:
        if not (sides := Sides.of(claim, ordinary.tracer)):
            return lambda held: ordinary.held.update({claim.key: held})
        first, second = claim.sides
        with following.unwatched(), torch.no_grad():
            got, expected = _in_float64(sides.ordered(claim.sides))
            is_meant = claim.only_if_within is None or Distance(got, expected).relative <= claim.only_if_within
            is_exact = not any(x.is_floating_point() or x.is_complex() for x in claim.sides) and bool(
                (first == second).all()
            )
            apart = agreement.rms((got - expected).nan_to_num(0.0, 0.0, 0.0))
            has_stray_nans = bool((got.isnan() & expected.isfinite()).any())

        def finish(held: bool) -> None:
            ordinary.held[claim.key] = held
            if is_meant:
                result = Sharpness.WITH_ITSELF if sides.is_with_itself else Sharpness.AGREES
                verdict = Sharpened(
                    test=exercise.name,
                    where=claim.key[0],
                    kernels=sides.kernels,
                    result=result if is_exact else Sharpness.NOT_FOLLOWED,
                    elements=first.numel(),
                    held=held,
                    results=sides.lineages[0].results | sides.lineages[1].results,
                )
                for key in last_failed:
                    del ordinary.rounded[key]
                last_failed.clear()
                ordinary.rounded[claim.key] = RoundedSides(apart, has_stray_nans, None if held else (got, expected))
                (ordinary.claims if held else last_failed)[claim.key] = verdict

        return finish

    _seed(exercise)
    with ordinary.tracer.active(), Noticing(exercise.file, ordinary.tracer, listen).active(exercise.helpers):
        ordinary.failure = exercise.run()
    if ordinary.failure:  # in a test that passes, a comparison that fails is meant to
        ordinary.claims |= last_failed
    return ordinary


@dataclass(frozen=True)
class WideSides:
    """Both sides of a comparison in float64."""

    sides: Sides
    got: Tensor
    expected: Tensor
    passes_zeros: bool
    is_elementwise: bool
    in_fp32: str  # the first step before it that kept its roundings to fp32, if any did


@contextlib.contextmanager
def _aside(off: TellingLosses) -> Iterator[None]:
    """What is computed in this block is no part of the test."""
    known = len(off.losses)
    with dispatching.paused(), following.unwatched(), torch.no_grad():
        yield
    del off.losses[known:]


@contextlib.contextmanager
def _repeating(
    exercise: Exercise, ordinary: Ordinary, listen: Callable[[Claim, Sides], Callable[[bool], None]]
) -> Iterator[None]:
    """`listen` hears of the comparisons of kernels' results that the ordinary run made too."""
    tracer = Tracer()

    def listen_to_known(claim: Claim) -> Callable[[bool], None]:
        sides = Sides.of(claim, tracer) if claim.key in ordinary.claims else None
        return listen(claim, sides) if sides else lambda held: None

    _seed(exercise)
    noticing = Noticing(exercise.file, tracer, listen_to_known, earlier=ordinary.held)
    with watching.current().muted(), dispatching.as_on_cuda(), tracer.active(), noticing.active(exercise.helpers):
        yield


def _passes_zeros(claim: Claim, sides: Sides) -> bool:
    got, expected = sides.ordered(claim.sides)
    zeros_in_its_place = sides.ordered((torch.zeros_like(got), expected.detach().clone()))
    return bool(claim.holds_for and (expected != 0).any() and claim.holds_for(*zeros_in_its_place))


def rerun(exercise: Exercise, ordinary: Ordinary, off: TellingLosses, take: Callable[[Key, WideSides], None]) -> str:
    """Gives `take` each comparison that could be followed, and returns why any other could not."""

    def listen(claim: Claim, sides: Sides) -> Callable[[bool], None]:
        off.forgive(claim.sides if claim.is_of_arrays else ())
        for side in filter(torch.is_complex, claim.sides):
            off.lose("complex numbers", side)
        values = [] if off.coarse_loss else [off.value(side) for side in _real(sides.ordered(claim.sides))]
        if off.coarse_loss:
            return lambda held: None
        known, in_fp32 = len(off.losses), off.losses[0].what if off.losses else ""
        with _aside(off):
            passes_zeros = off.nudge is None and _passes_zeros(claim, sides)

        def finish(held: bool) -> None:
            del off.losses[known:]  # what the comparison did to judge, such as `tolist`, reaches no later one
            with _aside(off):
                take(claim.key, WideSides(sides, values[0], values[1], passes_zeros, claim.is_elementwise, in_fp32))

        return finish

    with off.active(), _repeating(exercise, ordinary, listen):
        failure = exercise.run()
    if off.coarse_loss:
        return f"emulation cannot follow {off.coarse_loss}"
    return f"with roundings off the test {f'ends early: {failure}' if failure else 'takes another path'}"


def kernels_side(exercise: Exercise, ordinary: Ordinary, key: Key) -> Tensor | None:
    """Runs the test in the present mode, and gives what one comparison had of the kernels."""
    found = []

    def listen(claim: Claim, sides: Sides) -> Callable[[bool], None]:
        if claim.key == key:
            found.append(sides.ordered(claim.sides)[0].detach().clone())
        return lambda held: None

    with _repeating(exercise, ordinary, listen):
        exercise.run()
    return found[0] if found else None
