"""The exact results of one case, each element with the error that the yardstick usually has there."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from fkverify import work
from fkverify.checking.choices import Choices, WatchedRun
from fkverify.declaring import plain as plain_form
from fkverify.declaring.derived.reference import ORDINARY
from fkverify.declaring.meaning import Call, Meaning, Plain
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify
from fkverify.numerics.inequality import Tolerance
from fkverify.numerics.tally import GROSS_SHARE
from fkverify.numerics.yardstick.atomic_sums import ATOMIC_SUMS, AtomicSumWatch
from fkverify.numerics.yardstick.limits import MeasuredLimits, as_rows
from fkverify.numerics.yardstick.spread import Spread, least_usual, rms_of_rows
from fkverify.numerics.yardstick.steps import BY_POSITION, Rounded, Shaken
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records import dtypes
from fkverify.records.budgets import Limit
from fkverify.records.results import Relative
from fkverify.references.model import Exact, U
from fkverify.running import devices

# A result that fails is held against more draws, since a few may have been small by chance. Each entry is a number of
# draws, and the share of the elements that must be far over their limit for further draws to be pointless.
_ROUNDS = ((1, math.inf), (4, 0.25), (12, 0.01), (32, 0.0))
_FAR_OVER, _DRAWS_OF_A_SAMPLE = 2, 12
# A draw of a recurrence takes a second. Its errors are sums of many roundings, so that a few draws tell their size.
_LONG, _DRAWS_WHEN_LONG = 1000, 4
# Seconds of work for one exact run, from which it is as costly. Rows and columns then pool many errors in each draw.
_COSTLY, _VERY_COSTLY, _ROUND_WHEN_COSTLY = 0.067, 0.5, (2, 0.25)
_ONE_DIGIT = 12  # the built-in budget allows one element so many times the usual error
_MANY = 1 << 12  # elements, whose RMS no single tie decides
_FEW = 16  # so many elements may follow from one tie that no draw has broken yet
# By the number of draws: how many times their RMS one more error is once in a million times, by Student's t.
_PAST_ALL_CHANCE = {2: 1000, 4: 50, 12: 10}
_THRESHOLDS = frozenset({"floor", "ceil", "round", "trunc", "sign", "lt", "le", "gt", "ge", "eq", "ne", "max", "min"})
# A quantised element may go as far as any draw did, and half as far again: of tied indices, few may have been drawn.
_PAST_THE_FARTHEST = 1.5
# n equal terms lose up to the root of n times what random ones do. TF32 and bf16 lose thousands of times as much.
_TIMES_THE_YARDSTICK = 32
_NARROWER = {torch.float64: torch.float32, torch.float32: torch.bfloat16}
_ILL_CONDITIONED = 0.1  # the yardstick's relative error, from which a kernel's says nothing
# A small element is lost if it is off by a sixteenth, PyTorch is within 2 eps, and 7 draws are each 16 times nearer.
# Below 2**-40 an element is nothing beside 1 even in a sum of a million.
_LOST, _RIGHT_TO, _DRAWS_OF_SMALL, _PAST_THE_DRAWS, _LEAST_SMALL, _FEW_LOST = 2.0**-4, 2, 8, 16, 2.0**-40, 4
_CHOICES = frozenset({"topk", "sort", "argmax", "argmin"})
_STEPS_OF_A_FORMULA = 100  # forward and backward. More are a loop.


def is_quantised(result: Tensor) -> bool:
    return not result.is_floating_point() or dtypes.is_quantised(dtypes.short_name(result.dtype))


def _rms(values: Tensor) -> float:
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest * float((values / largest).square().mean().sqrt()) if largest else 0.0


def relative_rms(got: Tensor, exact: Tensor) -> float:
    """The relative RMS error, over the elements that are numbers on both sides."""
    both = got.double().isfinite() & exact.isfinite()
    size = _rms(exact[both])
    return _rms((got.double() - exact)[both]) / size if size else 0.0


def _shaped_as(exact: Mapping[str, Tensor], results: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A result whose shape a rounding has changed, as that of `unique` may, shows no error."""
    return {name: got if got.shape == exact[name].shape else exact[name] for name, got in results.items()}


class Measuring:
    """The reference's runs on one case: exact, rounded and shaken. None is made until it is needed.

    `call.results` are the target's. With `narrow`, an fp32 or fp64 case is held to steps in the next narrower format.
    """

    def __init__(self, meaning: Meaning, plain: Plain, call: Call, device: torch.device, narrow: bool) -> None:
        self._meaning, self._plain, self._call, self._device = meaning, plain, call, device
        self._dtype = call.arithmetic.storage
        self._steps = _NARROWER.get(self._dtype, self._dtype) if narrow else self._dtype
        self._wide = Wide(device, self._dtype)
        self._choices = Choices()
        self.hopeless = frozenset[str]()  # no further draw would excuse these results
        self.counts_only_gross = False  # if so, a very costly reference is not drawn again to excuse a smaller error
        self.cut_short: set[str] = set()  # those of them that have had fewer draws for it

    @staticmethod
    def of(op: Op, call: Call, device: torch.device, narrow: bool = False) -> Measuring:
        if (plain := op.plain) is None:
            raise CannotVerify(f"the budget `measured` needs {op.name} in plain PyTorch: give it a target `torch`")
        return Measuring(op.meaning, plain, call, device, narrow)

    def _ran(self, mode: Wide) -> WatchedRun:
        mode.guides = self._choices.guides
        results = plain_form.in_float64(self._meaning, self._plain, self._call, mode, self._call.results or None)
        work.spend(work.of_a_reference(mode.steps, mode.elements, mode.products, is_rounded=mode is not self._wide))
        devices.free_garbage(mode.elements)
        return WatchedRun(results, mode)

    def _run_exactly(self) -> WatchedRun:
        self._wide = Wide(self._device, self._dtype)
        return self._ran(self._wide)

    def _run(self, mode: Wide) -> dict[str, Tensor]:
        exact = self.exact  # first, since it settles the choices
        return _shaped_as(exact, self._ran(mode).results)

    @cached_property
    def exact(self) -> dict[str, Tensor]:
        return self._choices.following(
            self._call.results, self._run_exactly, lambda number: self._ran(self._shaken(number)).mode
        )

    def for_unrounded(self, results: Mapping[str, Tensor]) -> Measuring:
        """The same runs, unless the target may have chosen otherwise with its roundings off."""
        if not (self.exact and self._choices.are_open_to(results)):
            return self
        call = self._call._replace(results=dict(results))
        other = Measuring(self._meaning, self._plain, call, self._device, narrow=False)
        other._steps, other.hopeless = torch.float32, self.hopeless
        return other

    def casts(self) -> frozenset[str]:
        """The quantised formats that are the reference's meaning."""
        names = map(dtypes.short_name, [*(result.dtype for result in self.exact.values()), *self._wide.casts])
        return frozenset(filter(dtypes.is_quantised, names))

    def _can_jump(self) -> bool:
        """Whether the reference chooses or quantises, so that a tie may move a result far."""
        return bool(self.casts() or self._wide.names & _CHOICES)

    @cached_property
    def _rounded(self) -> dict[str, Tensor]:
        """float64 has nothing to round to, so there it is a draw."""
        return (
            self._draw(0)
            if self._steps == torch.float64
            else self._run(Rounded(self._device, self._dtype, self._steps))
        )

    @cached_property
    def _has_narrow_atomics(self) -> bool:
        """Whether the reference, as it is written, makes a sum at indices in 16 bits. The exact run has been made."""
        if self._steps.itemsize > 2 or self._wide.names.isdisjoint(ATOMIC_SUMS):
            return False
        with contextlib.suppress(RuntimeError), (watch := AtomicSumWatch()):
            plain_form.as_written(self._meaning, self._plain, self._call, self._call.results)
        return bool(watch.saw_16_bits)

    def _shaken(self, number: int) -> Shaken:
        return Shaken(
            self._device, self._dtype, self._steps, number, as_hardware=True, narrow_atomics=self._has_narrow_atomics
        )

    def _draw(self, number: int) -> dict[str, Tensor]:
        return self._run(self._shaken(number))

    @cached_property
    def as_written(self) -> dict[str, Tensor]:
        try:
            results = plain_form.as_written(self._meaning, self._plain, self._call, self._call.results)
            return _shaped_as(self.exact, results)
        except RuntimeError:  # PyTorch lacks some ops in narrow dtypes
            return self._rounded

    def _inputs(self) -> Iterator[Tensor]:
        return (value.double() for value in self._call.arguments.values() if isinstance(value, Tensor))

    @cached_property
    def _has_a_nan(self) -> bool:
        return any(bool(tensor.isnan().any()) for tensor in self._inputs())

    @cached_property
    def _may_overflow(self) -> bool:
        """Whether a product of inputs may, if a kernel takes them in another order. A mask is no factor."""
        return any(bool(((tensor > ORDINARY) & tensor.isfinite()).any()) for tensor in self._inputs())

    def relative(self, name: str) -> Relative | None:
        """The target's error beside the yardstick's, which is at least that of storing the result."""
        got, exact = self._call.results[name], self.exact[name].double()
        if is_quantised(got) or not got.numel():
            return None
        yardstick = max(relative_rms(result, exact) for result in (self._rounded[name], exact.to(got.dtype)))
        return Relative(error=relative_rms(got, exact), yardstick=yardstick)

    def lost_share(self) -> float:
        """The largest share of any float result in which the yardstick has no digit left."""
        shares = [0.0]
        for name, exact in self.exact.items():
            if exact.dtype == torch.float64 and exact.numel():
                (spread := Spread(exact)).add(self._rounded[name])
                largest = exact.abs().nan_to_num(0.0, 0.0).max().clamp_min(torch.finfo(self._dtype).tiny)
                is_lost = (spread.usual(self._dtype) * _ONE_DIGIT > largest) & (exact != 0) | exact.isnan()
                shares.append(float(is_lost.double().mean()))
        return max(shares)

    def is_well_conditioned(self) -> bool:
        """Whether every result is a number that its format holds, and the yardstick keeps most of it."""
        for name, got in self._call.results.items():
            if got.is_floating_point() and got.numel():
                exact, rounded = self.exact[name].double(), self._rounded[name].double()
                if not bool((exact.abs() <= torch.finfo(got.dtype).max).all() and rounded.isfinite().all()):
                    return False
                if relative_rms(rounded, exact) > _ILL_CONDITIONED:
                    return False
        return True

    def has_rankings(self) -> bool:
        return bool(self.exact and self._wide.rankings)

    def lost_small_elements(self, name: str) -> Tensor | None:
        """Where the target is far off in an element that PyTorch gets right, however small it is beside its row.

        A sum that cancels by chance loses its digits in the yardstick too. So only what every draw keeps counts. A
        gradient through products or a recurrence is left out: kernels rightly take it as a difference of sums.
        """
        got, exact = self._call.results[name], self.exact[name].double()
        if self._meaning.results[name].of and (self._wide.has_product or self._wide.steps > _STEPS_OF_A_FORMULA):
            return None
        size = exact.abs()
        is_normal = (size >= max(torch.finfo(got.dtype).tiny, _LEAST_SMALL)) & size.isfinite()
        error, eps = (got.double() - exact).abs(), max(torch.finfo(one).eps for one in (got.dtype, self._steps))
        if int((lost := is_normal & (error > _LOST * size)).sum()) < _FEW_LOST:
            return None
        kept = lost & ((self._rounded[name] - exact).abs() <= _RIGHT_TO * eps * size)
        if 2 * int(kept.sum()) < int(lost.sum()):
            return None
        kept &= (self.as_written[name].double() - exact).abs() <= _RIGHT_TO * eps * size
        # A draw's errors part equal scores at random. With no errors, a tie goes to either end, as in a kernel.
        ends = BY_POSITION if self.has_rankings() else ()
        tied = (Shaken(self._device, self._dtype, torch.float64, number, as_hardware=False) for number in ends)
        for mode in (*tied, *map(self._shaken, range(1, _DRAWS_OF_SMALL))):
            if int(kept.sum()) >= _FEW_LOST:
                kept &= _PAST_THE_DRAWS * (self._run(mode)[name] - exact).abs() < error
        return kept if int(kept.sum()) >= _FEW_LOST else None

    def _exact(self, name: str, got: Tensor, scale: Tensor) -> Exact:
        """Where the reference gives no number, exactly or as it is written, a kernel may give anything."""
        if not got.is_floating_point():
            return Exact(self.exact[name], self._choices.unless_refuted(name, scale))
        value = self.exact[name].double()
        undefined = value.isnan()
        if not self._has_a_nan:  # it is then the plain formula's, such as 0 / 0
            value = value.masked_fill(undefined, 0.0)
        if bool((~got.double().isfinite() & value.isfinite() & ~undefined).any()):
            excused = self._may_overflow or ~self.as_written[name].double().isfinite()
            undefined |= ~got.double().isfinite() & excused
        return Exact(value, scale.masked_fill(undefined, math.inf), nan_allowed=undefined)

    def _is_past_all_chance(self, name: str, exact: Exact, got: Tensor, limit: Limit, draws: int) -> bool:
        """Whether some part of a continuous output is so far off that no further draw could excuse it."""
        if is_quantised(got) or self._meaning.results[name].of or self._can_jump() or self._wide.names & _THRESHOLDS:
            return False
        tolerance, times = Tolerance(exact, got.dtype, limit), _PAST_ALL_CHANCE.get(draws, math.inf)
        return MeasuredLimits(tolerance, limit).worst(tolerance.error(got)).times > times

    def _refined(
        self,
        results: Mapping[str, Tensor],
        limits: Mapping[str, Limit],
        draw: Callable[[int], dict[str, Tensor]],
        usual: Callable[[Spread, Tensor, Limit], Tensor],
        rounds: tuple[tuple[int, float], ...],
        fewest_draws: int = 0,
    ) -> dict[str, Exact]:
        spreads, found, drawn = {name: Spread(self.exact[name]) for name in results}, {}, 0
        seconds = work.of_a_reference(0, self._wide.elements + self._wide.taken, self._wide.products)
        if self._wide.steps > _LONG:
            rounds = tuple(each for each in rounds if each[0] <= _DRAWS_WHEN_LONG)
        if is_costly := seconds > _COSTLY:
            rounds = tuple(sorted([*rounds, _ROUND_WHEN_COSTLY]))
            fewest_draws = min(fewest_draws, _ROUND_WHEN_COSTLY[0] if seconds > _VERY_COSTLY else _DRAWS_WHEN_LONG)
        fewest_draws = min(fewest_draws, rounds[-1][0])
        for draws, pointless in rounds:
            if draws < fewest_draws and self.hopeless.isdisjoint(results):
                continue
            for number in range(drawn, draws):
                drawn_results = draw(number)
                for name, spread in spreads.items():
                    spread.add(drawn_results[name])
            drawn = draws
            for name, spread in list(spreads.items()):
                got, limit = results[name], limits[name]
                if is_quantised(got):
                    scale = spread.largest() * (_PAST_THE_FARTHEST / (U * max(limit.cond, 1)))
                else:
                    scale = usual(spread, got, limit) / U
                found[name] = self._exact(name, got, scale)
                if self.counts_only_gross and seconds > _VERY_COSTLY:
                    limit = replace(limit, cond=GROSS_SHARE * limit.cond, rms=GROSS_SHARE * limit.rms)
                if draws >= fewest_draws and (
                    _is_settled(found[name], got, limit, pointless, is_costly and draws > 1)
                    or (is_costly and self._is_past_all_chance(name, found[name], got, limit, draws))
                ):
                    del spreads[name]
                elif name in self.hopeless:
                    self.cut_short.add(name)
                    del spreads[name]
            if not spreads:
                break
        return found

    def of_rounding(self, limits: Mapping[str, Limit], is_sample: bool) -> dict[str, Exact]:
        """The exact results that `limits` names, with their scales under the `measured` budget.

        A sample says what a pass is worth, so it gets the further draws that a perturbed result would.
        """

        def draw(number: int) -> dict[str, Tensor]:
            return self._draw(number) if number else self._rounded

        def usual(spread: Spread, got: Tensor, limit: Limit) -> Tensor:
            errors = spread.usual(got.dtype)
            return spread.with_rare_jumps(errors, got, limit.rms) if self._can_jump() else errors

        results = {name: self._call.results[name] for name in limits}
        fewest = _DRAWS_OF_A_SAMPLE if is_sample else 0
        found = self._refined(results, limits, draw, usual, _ROUNDS, fewest)
        return {name: self._with_pytorchs_own(name, exact, limits[name]) for name, exact in found.items()}

    def _with_pytorchs_own(self, name: str, exact: Exact, limit: Limit) -> Exact:
        """torch's own fused ops may lose more than any draw does, as where a sum of equal terms rounds one way.

        So an fp32 result that fails may have the error of the reference as written, if that is near the yardstick's.
        So may a narrower one with a sum at indices, where torch rounds after each addition.
        """
        got = self._call.results[name]
        if not got.is_floating_point():
            return self._with_pytorchs_choice(name, exact, limit)
        may_lose_more = self._steps == torch.float32 or self._has_narrow_atomics
        if (
            got.dtype != self._steps
            or not may_lose_more
            or name in self.hopeless
            or _is_settled(exact, got, limit, pointless=math.inf)
        ):
            return exact
        (spread := Spread(self.exact[name])).add(self.as_written[name])
        own = spread.usual(got.dtype).nan_to_num_(0.0, 0.0) / U
        is_near = own <= _TIMES_THE_YARDSTICK * exact.scale
        return exact._replace(scale=torch.where(is_near, torch.maximum(own, exact.scale), exact.scale))

    def _with_pytorchs_choice(self, name: str, exact: Exact, limit: Limit) -> Exact:
        """An index that the reference as written gives too is one side of a tie, even if no draw came to it."""
        got = self._call.results[name]
        if not self._wide.names & _CHOICES or name in self.hopeless or _is_settled(exact, got, limit, math.inf):
            return exact
        distance = (got.double() - exact.value.double()).abs_() / (U * max(limit.cond, 1))
        is_pytorchs = got == self.as_written[name]
        return self._exact(name, got, torch.where(is_pytorchs, torch.maximum(distance, exact.scale), exact.scale))

    def is_within_one_rounding(self, unrounded: Mapping[str, Tensor], limit: Limit) -> bool:
        """Whether results with their roundings off pass even the least limits that `of_constants` could give."""

        def is_within(got: Tensor, exact: Tensor) -> bool:
            if is_quantised(got) or not got.numel():
                return False
            allowed = limit.rms * least_usual(exact.double(), torch.float32)
            return bool(((as_rows(got - exact).abs_() <= allowed) & (allowed < ORDINARY)).all())

        return all(is_within(got, self.exact[name]) for name, got in unrounded.items())

    def of_constants(self, unrounded: Mapping[str, Tensor], limit: Limit, approximates: float) -> dict[str, Exact]:
        """The limits on results with their roundings off. What fp32 steps would lose bounds what fp32 constants do."""

        def draw(number: int) -> dict[str, Tensor]:
            shaken = Shaken(self._device, self._dtype, torch.float32, number, False, approximates / limit.rms)
            return self._run(shaken)

        def usual(spread: Spread, got: Tensor, limit: Limit) -> Tensor:
            size = spread.exact.abs().nan_to_num(0.0, 0.0)
            if size.numel():
                size = torch.maximum(as_rows(size), rms_of_rows(size)).reshape(size.shape)
            return spread.usual(torch.float32) + size * (approximates / limit.rms)

        return self._refined(unrounded, dict.fromkeys(unrounded, limit), draw, usual, ((0, math.inf), *_ROUNDS))


def _is_settled(exact: Exact, got: Tensor, limit: Limit, pointless: float, has_many_elements: bool = False) -> bool:
    """Whether it passes, or fails too widely for chance. With many elements, failing as a whole is no chance."""
    if not got.numel():
        return True
    tolerance = Tolerance(exact, got.dtype, limit)
    error = tolerance.error(got)
    shares = (error.abs() / tolerance.allowed).masked_fill_(~error.isfinite(), 0.0)  # no draw excuses a NaN
    if not bool((shares > 1).any()) and (is_quantised(got) or not MeasuredLimits(tolerance, limit).fail(error)):
        return True
    if has_many_elements and not is_quantised(got) and got.numel() > _MANY:
        worst = MeasuredLimits(tolerance, limit).worst(error)
        if worst.share > _FAR_OVER and not worst.where:
            return True
    return not is_quantised(got) and int((shares > _FAR_OVER).sum()) > max(pointless * got.numel(), _FEW)
