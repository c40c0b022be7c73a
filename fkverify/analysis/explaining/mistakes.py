"""Finds the source of a result that is wrong even with roundings off.

The store that wrote it is known by its values, which in float64 are as good as fingerprints. Then each constant of the
kernels, and each line's result, is moved a little in a run of its own. One that moves the result straight toward the
reference is fitted, and is named if the fit closes the gap.
"""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fkverify.analysis.explaining import origins, source
from fkverify.analysis.explaining.steps import finite
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.sites import Site, SourceLine
from fkverify.emulation.unrounded import RoundingsOff
from fkverify.emulation.unrounded.torch_ops import TorchCall, is_float_tensor
from fkverify.emulation.unrounded.wide_mode import Values
from fkverify.records.lines import Line

STORE, CONSTANT, FACTOR = "wrote the wrong elements", "wrong constant", "wrong factor"
_FINGERPRINTS = 32  # of the elements that are furthest off
_STEP = 2.0**-24  # relative: far above float64's noise, and small enough to be linear
_PROMISING, _CLOSED = 0.5, 0.01  # the share of the gap's square that a step explains, and of the gap that a fit leaves
_FITS = 6  # steps of the secant method
_MOST_RUNS, _MOST_OPERATIONS = 150, 200_000  # of all runs together: a few seconds
_MOST_NAMED = 2
_FEW = 8  # wrong elements. Almost any change fits fewer, so there only one to a simple number counts
_FP32_NOISE = 2.0**-22  # what the other constants' roundings leave in a result
_UNLIKELY = 100  # a number is simple if so many tolerances lie between it and its like
_WELL_KNOWN = (
    *(math.log2(math.e), math.log(2), math.pi, math.e, math.sqrt(2)),
    *(math.sqrt(2 / math.pi), math.sqrt(8 / math.pi), 1 / math.sqrt(2 * math.pi), 2 / math.sqrt(math.pi), 0.044715),
)


class _Knob(NamedTuple):
    """What can be scaled: a constant on some lines, or with no constant the result of one operation."""

    sites: tuple[Site, ...]
    constant: float | None = None


class _Surveyed(RoundingsOff):
    """Lists the operations of a run, their constants, and who wrote the `fingerprints`."""

    def __init__(self, keeps: Collection[str], fingerprints: Array) -> None:
        super().__init__(keeps)
        self.operations = 0
        self.last_on_line: dict[tuple[SourceLine, ...], Site] = {}
        self.uses: dict[float, dict[Site, None]] = {}  # by constant, as an ordered set
        self.stores, self.torch_ops = (Counter[tuple[str, tuple[SourceLine, ...]]]() for _ in range(2))
        self._constants, self._fingerprints, self._root = set[float](), fingerprints, sys._getframe(1)

    def _noted_as_constant(self, x: Array) -> Array:
        if x.size == 1 and x.dtype.kind == "f":
            self._constants.add(x.item())
        return x

    def constant(self, x: Array, format: str, where: Callable[[], str]) -> Array:
        return self._noted_as_constant(super().constant(x, format, where))

    def scalar(self, value: Any, element: str) -> Array:
        return self._noted_as_constant(super().scalar(value, element))

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        result = super().compute(site, args, as_on_a_gpu)
        self.operations += 1
        constants = [x for x in args if x.size == 1 and (x.dtype.kind != "f" or x.item() in self._constants)]
        if len(constants) == len(args):
            return self._noted_as_constant(result)
        for x in constants:
            self.uses.setdefault(x.item(), {})[site] = None
        if site.formula and site.formula.name != "cast" and not site.is_in_reduction:
            self.last_on_line[site.lines] = site
        if site.is_atomic:
            self.note_store(site, result)
        return result

    def note_store(self, site: Site, values: Array) -> None:
        if count := int(np.isin(self._fingerprints, values).sum()):
            # The PTX machine knows only which store wrote to the tensor first, and not the kernel's own name.
            writer = f"a store of the kernel {site.kernel}" if site.kernel else "the kernel's first store to the tensor"
            self.stores[writer, site.lines] += count

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        for result in filter(is_float_tensor, exact):
            is_new = np.isin(self._fingerprints, result.numpy())
            for operand in args if is_new.any() else ():
                is_new &= ~np.isin(self._fingerprints, operand)
            if is_new.any():
                self.torch_ops[f"torch's {call.name}", origins.calling_places(self._root)] += int(is_new.sum())
        return super().settle(call, args, exact, returned)

    def knobs(self) -> Iterator[_Knob]:
        """What to change, in order: each constant wherever it is used, then at each of its uses, and then each line."""
        usable = {value: tuple(sites) for value, sites in self.uses.items() if value and math.isfinite(value)}
        yield from (_Knob(sites, value) for value, sites in usable.items())
        yield from (_Knob((site,), value) for value, sites in usable.items() if len(sites) > 1 for site in sites)
        yield from (_Knob((site,)) for site in self.last_on_line.values())


class _Turned(RoundingsOff):
    """A run in which one knob is scaled by `1 + change`."""

    def __init__(self, keeps: Collection[str], knob: _Knob, change: float) -> None:
        super().__init__(keeps)
        self._knob, self._factor = knob, 1 + change

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        if site not in self._knob.sites:
            return super().compute(site, args, as_on_a_gpu)
        if self._knob.constant is None:
            return super().compute(site, args, as_on_a_gpu) * self._factor
        args = [x * self._factor if x.size == 1 and x.item() == self._knob.constant else x for x in args]
        return super().compute(site, args, as_on_a_gpu)


class _Fit(NamedTuple):
    knob: _Knob
    value: float  # that the constant should have, or the line's factor
    is_simple: bool


def _simplest(value: float, tolerance: float) -> float | None:
    """A number within the tolerance that someone would write, if it is unlikely to be there by chance."""
    size = abs(value)
    if size <= tolerance:
        return 0.0
    decade = 10.0 ** math.floor(math.log10(size))
    spaced = [(float(f"{size:.{digits}g}"), decade * 10.0 ** (1 - digits)) for digits in range(1, 7)]
    spaced += [(known, size) for known in _WELL_KNOWN]
    if size < 1:
        spaced += [(1 / round(1 / size), size**2), (round(size**-2) ** -0.5, size**3 / 2)]
    near = (simple for simple, spacing in spaced if abs(simple - size) <= tolerance <= spacing / _UNLIKELY)
    return next((math.copysign(simple, value) for simple in near), None)


class _GapFitter:
    """Fits knobs to the gap between one result of one call and its reference."""

    def __init__(self, call: Callable[[], Tensor | None], exact: Array, keeps: Collection[str]) -> None:
        self._call, self._exact, self._keeps = call, exact, keeps
        self.got = self.run(RoundingsOff(keeps))
        self.gap = finite(exact - self.got)

    def run(self, mode: RoundingsOff) -> Array:
        with mode.active():
            result = self._call()
        if result is None or result.numel() != self._exact.size:
            return np.full(self._exact.shape, np.nan)
        return mode.value(result).numpy().ravel()

    def _moved(self, knob: _Knob, change: float) -> Array:
        return finite(self.run(_Turned(self._keeps, knob, change)) - self.got)

    def fit(self, knob: _Knob) -> _Fit | None:
        change, moved = _STEP, self._moved(knob, _STEP)
        slope, size = moved / _STEP, float(np.linalg.norm(self.gap))
        if (slope @ self.gap) ** 2 <= _PROMISING * (slope @ slope) * size**2:
            return None
        noise = _FP32_NOISE * float(np.linalg.norm(finite(self._exact)))
        left = size
        for _ in range(_FITS):
            step = float(slope @ (self.gap - moved) / (slope @ slope))
            change, before, left_before = change + step, moved, left
            moved = self._moved(knob, change)
            left = float(np.linalg.norm(self.gap - moved))
            if left <= noise or left > 0.9 * left_before or not step:
                break
            slope = (moved - before) / step
        if left > _CLOSED * size + noise:
            return None
        was = 1.0 if knob.constant is None else knob.constant
        simple = _simplest(was * (1 + change), abs(was) * (2 * left + noise) / float(np.linalg.norm(slope)))
        return _Fit(knob, was * (1 + change) if simple is None else simple, simple is not None)


def _line(name: str, places: tuple[SourceLine, ...], error: float, kind: str, operation: str) -> Line:
    place, *callers = places or [origins.IN_TORCH]
    return Line(
        file=place.file,
        line=place.line,
        text=source.text_at(place),
        output=name,
        error=error,
        share=1.0,
        kind=kind,
        operation=operation,
        callers=list(map(str, callers)),
    )


def _best_fits(fitter: _GapFitter, survey: _Surveyed, is_few: bool) -> list[_Fit]:
    """The changes that close the gap: constants before lines, and simple numbers before others.

    There are none if many fit alike, as every factor on the way does for a result that is off by one.
    """
    runs = min(_MOST_RUNS, _MOST_OPERATIONS // max(survey.operations, 1))
    fits: list[_Fit] = []
    for knob in list(survey.knobs())[:runs]:
        mended = {fit.knob.constant for fit in fits if fit.is_simple} - {None}
        if knob.constant in mended or (knob.constant is None and mended):
            continue
        if (fit := fitter.fit(knob)) and (fit.is_simple or not is_few):
            fits.append(fit)
    constants = [fit for fit in fits if fit.knob.constant is not None]
    best = [fit for fit in constants if fit.is_simple] or [fit for fit in fits if fit.is_simple] or constants or fits
    return best if len(best) <= _MOST_NAMED else []


def locate(call: Callable[[], Tensor | None], exact: Tensor, name: str, keeps: Collection[str] = ()) -> list[Line]:
    """The lines behind a wrong result: any whose change would close the gap, and then the one that wrote it.

    Inside `emulate`, `call` computes the result `name` from fresh inputs. It is called many times, for a few seconds at
    most. `exact` is what it should give, and `keeps` is as in `roundings_off`.
    """
    right = exact.detach().cpu().double().numpy().ravel()
    with np.errstate(all="ignore"):
        fitter = _GapFitter(call, right, keeps)
        off = np.abs(fitter.gap)
        if not off.any():
            return []
        wrong = np.flatnonzero(off > _CLOSED * off.max())
        fingerprints = fitter.got[wrong[np.argsort(-off[wrong])[:_FINGERPRINTS]]]
        fitter.run(survey := _Surveyed(keeps, fingerprints[fingerprints != 0] if fingerprints.any() else fingerprints))
        fits = _best_fits(fitter, survey, is_few=wrong.size < _FEW)
        error = float(np.linalg.norm(off) / (np.linalg.norm(right[np.isfinite(right)]) or 1.0))
    lines = []
    for (sites, constant), value, _ in fits:
        change = f"{constant:.8g} were {value:.8g}" if constant is not None else f"its result were times {value:.8g}"
        kind = FACTOR if constant is None else CONSTANT
        lines.append(_line(name, sites[0].lines, error, kind, f"the gap would close if {change}"))
    writers = survey.stores or survey.torch_ops
    if len(writers) == 1 or (writers and fingerprints.any()):  # many stores write zeros
        (writer, places), _ = writers.most_common(1)[0]
        lines.append(_line(name, places, error, STORE, writer))
    return lines
