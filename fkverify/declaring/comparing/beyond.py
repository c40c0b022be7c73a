"""The cases that leave an example behind. The reference defines the domain, and only a contract narrows it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from fkverify.declaring import regimes
from fkverify.declaring.cases import MANY_ROWS, Listing
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.declaring.comparing import integers, usage, values
from fkverify.declaring.comparing.calls import CPU, Calls
from fkverify.declaring.comparing.domains import Domain
from fkverify.declaring.comparing.filling import Filling
from fkverify.declaring.comparing.inputs import Cost, ExampleInputs
from fkverify.declaring.comparing.scalars import MOST_SCALARS, is_an_epsilon
from fkverify.declaring.comparing.survey import ReferenceSurvey
from fkverify.errors import Rejected
from fkverify.numerics.yardstick.wide import Wide, name_of
from fkverify.records import contracts, dtypes
from fkverify.records.contracts import Contract
from fkverify.records.profiles import Profile

_SMALLEST_TILE = 16
# Past a usual block, past the largest one of threads, past the grids that kernels cap themselves at, and past the
# largest block that they allow themselves. `quick` stops at the third.
_LONG = (256, 1024, MANY_ROWS, 65536)
_LOGIC_ELEMENTS = 1 << 16  # the logic test takes no larger input, and it is what sees most in these cases
_STEP_COST, _STEPS, _STEPS_WHEN_ABRIDGED = 8, 2048, 256
_MOST_TENSORS, _MOST_TENSORS_WHEN_ABRIDGED = 8, 3  # that get wide values by themselves
_PAST_A_LIMIT, _ORDINARY_LIMIT = 4, 30  # `values.WIDE` passes any limit up to the second by the first's factor
# How many other values are tried, under `quick` and otherwise. Each value of an integer may be a kernel to compile.
_VALUES_OF_A_SCALAR = {bool: (1, 1), int: (2, 4), float: (5, 7), str: (3, 3)}
_MOST_PAIRS_WHEN_ABRIDGED = 3
_FEW = 2  # cases that even a costly example gets. If its sizes are free, they are the least and those past a tile.
_FAR_ENOUGH = 2e4


class _ScoreWatch(Wide):
    """Notes whether some row's largest score lies far below 0, or its smallest far above."""

    are_far = False

    def step(self, op: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = name_of(op)
        if name in (*usage.SEEK_THE_LARGEST, *usage.SEEK_THE_SMALLEST) and args[0].is_floating_point():
            scores = args[0] if name in usage.SEEK_THE_LARGEST else -args[0]
            self.are_far |= bool(scores.isfinite().any()) and bool(scores.max() < -_FAR_ENOUGH)
        return op(*args, **kwargs)


def _aligned(size: int, step: int) -> int:
    """The first multiple of `step` past `size`."""
    return (size // step + 1) * step


def _tile(size: int) -> int:
    """The least that holds it. Counts of batches and heads have none, and would only cost."""
    return 1 << (size - 1).bit_length() if size >= _SMALLEST_TILE // 2 else 0


class Beyond:
    """Picks other sizes, values, scalars, indices and masks."""

    def __init__(
        self,
        calls: Calls,
        survey: ReferenceSurvey,
        filling: Filling,
        inputs: ExampleInputs,
        contract: Contract,
        is_benchmark: bool,
    ) -> None:
        self._calls, self._survey, self._filling, self._inputs = calls, survey, filling, inputs
        self._contract, self._is_benchmark = contract, is_benchmark

    def _free_sizes(self) -> dict[str, int]:
        return {name: size for name, size in self._inputs.shapes.items() if size not in self._survey.resizing.fixed}

    def _limit(self, profile: Profile, elements: int) -> Cost:
        steps = _STEPS_WHEN_ABRIDGED if profile.abridged else _STEPS
        return Cost(elements, _STEP_COST * elements, steps).at_least(self._inputs.run({}).cost, 1)

    def _at_once(self, sizes: dict[str, int], limit: Cost) -> AxisValues:
        """The settings with as many of the sizes as the reference takes together."""
        sizes = {name: size for name, size in sizes.items() if size != self._inputs.shapes[name]}
        if self._inputs.accepts(sizes, limit):
            return sizes
        taken: dict[str, int] = {}
        for name, size in sizes.items():
            taken |= {name: size} if self._inputs.accepts(taken | {name: size}, limit) else {}
        return taken

    def _long(self, name: str, others: AxisValues, profile: Profile) -> list[int]:
        """The long values of one size, as far as the reference is cheap beside the others."""
        size, step = self._inputs.shapes[name], integers.alignment(self._inputs.shapes[name])
        limit = self._limit(profile, _LOGIC_ELEMENTS if profile.abridged else profile.elements * 4)
        longer = (_aligned(length, step) for length in (_LONG[:3] if profile.abridged else _LONG) if length > size)
        return list(itertools.takewhile(lambda long: self._inputs.accepts({**others, name: long}, limit), longer))

    def _limit_of_sizes(self, profile: Profile) -> Cost:
        times = 4 if self._survey.resizing.inner_ones else 2
        return self._limit(profile, _LOGIC_ELEMENTS).at_least(self._inputs.run({}).cost, times)

    def _least(self) -> dict[str, int]:
        return {name: self._survey.resizing.least(size) for name, size in self._free_sizes().items()}

    def _past_a_tile(self) -> dict[str, int]:
        free = self._free_sizes()
        past = {
            name: _aligned(_tile(size) or size + (size == 1), integers.alignment(size)) for name, size in free.items()
        }
        # One batch and one head grow together, so 2 of each are enough.
        return past | {name: 2 for name, size in free.items() if size == 1 and self._survey.resizing.inner_ones}

    def _of_sizes(self, profile: Profile) -> Iterator[AxisValues]:
        """The least, and each side of a tile. `quick` changes all sizes at once."""
        free, past = self._free_sizes(), self._past_a_tile()
        steps = {name: integers.alignment(size) for name, size in free.items()}
        tiles = {name: _tile(size) for name, size in free.items()}
        whole = {name: 2 * tile if tile == free[name] else tile for name, tile in tiles.items() if tile}
        short = {name: tile - steps[name] for name, tile in tiles.items() if tile > steps[name]}
        least, limit = self._least(), self._limit_of_sizes(profile)
        yield from (self._at_once(sizes, limit) for sizes in (least, past, whole))
        for name in () if profile.abridged else free:
            alone = ({name: sizes[name]} for sizes in (least, steps, past, whole, short) if name in sizes)
            yield from (self._at_once(sizes, limit) for sizes in alone)

    def _both_signs(self) -> AxisValues:
        """The settings that give every tensor both signs, or none if the example's own cases have such values."""
        filling = self._filling

        def is_new(name: str, domain: Domain) -> bool:
            is_fp64 = self._calls.tensors[name].dtype == torch.float64
            return is_fp64 or domain != filling.domains.get(name) or not 2**-8 <= domain.size <= 2**8

        if not any(is_new(*named) for named in filling.wider.items()):
            return {}
        return {values.axis_of(name): values.BOTH_SIGNS for name in filling.wider}

    def _wide(self, profile: Profile) -> Iterator[AxisValues]:
        """One tensor at a time, among those that meet a function that is not linear."""
        uses, wider = self._survey.usage.of, self._filling.wider
        names = [name for name, domain in wider.items() if not (domain.norm or domain.within_one)]
        curved = [name for name in names if uses[name].is_curved] or names[:1]
        for name in curved[:_MOST_TENSORS_WHEN_ABRIDGED] if profile.abridged else names[:_MOST_TENSORS]:
            yield {values.axis_of(name): values.WIDE}
            if (limit := uses[name].largest_limit) > _ORDINARY_LIMIT:
                yield {values.axis_of(name): regimes.at_size("wide", float(f"{_PAST_A_LIMIT * limit:.3g}"))}

    def _gives_far_scores(self, chosen: dict[str, str]) -> bool:
        rng, examples = np.random.RandomState(0), self._calls.tensors
        drawn = {
            name: values.draw_beyond(regime, self._filling.wider[name], examples[name], examples[name].dtype, rng)
            for name, regime in chosen.items()
        }
        try:
            outputs = self._calls.in_float64(drawn, scores := _ScoreWatch(CPU, dtypes.torch_dtype(self._calls.dtype)))
        except Rejected:
            return False
        return scores.are_far and all(bool(output.double().isfinite().all()) for output in outputs)

    @cached_property
    def _far_scores(self) -> AxisValues:
        """Scores that all lie past a finite stand-in for an infinity: one tensor's values, or the products of two."""
        uses, wider = self._survey.usage.of, self._filling.wider
        names = [
            name for name, domain in wider.items() if uses[name].is_score and not (domain.norm or domain.within_one)
        ]
        candidates = [
            *({name: values.FARTHER_BELOW} for name in names[:4]),
            *({one: values.FAR_ABOVE, other: values.FAR_BELOW} for one, other in itertools.combinations(names[:3], 2)),
            *({name: values.FARTHER_ABOVE} for name in names[:1]),
        ]
        chosen = next(filter(self._gives_far_scores, candidates), {})
        return {values.axis_of(name): regime for name, regime in chosen.items()}

    def _with_padding(self, far_scores: AxisValues, profile: Profile) -> AxisValues:
        """The same scores at sizes that leave part of a tile over, since a stand-in often fills that part alone."""
        free = self._free_sizes() if far_scores else {}
        whole = {name: size for name, size in free.items() if size % _SMALLEST_TILE == 0}
        past = {name: _aligned(size, integers.alignment(size)) for name, size in whole.items()}
        limit = self._limit(profile, _LOGIC_ELEMENTS).at_least(self._inputs.run({}).cost, 2)
        return {**far_scores, **sizes} if (sizes := self._at_once(past, limit)) else {}

    def _of_structures(self) -> Iterator[AxisValues]:
        for name, structure in self._survey.structures.items():
            if name in self._filling.free and name not in self._calls.written:
                allowed = integers.WITHIN_RANGE if self._contract.like_example else integers.REGIMES
                yield from ({values.axis_of(name): regime} for regime in structure.regimes if regime in allowed)

    def _of_scalars(self, profile: Profile) -> Iterator[AxisValues]:
        names = [name for name in self._inputs.scalars if not contracts.covers(self._contract.keep, name)]
        for name in (name for name in names[:MOST_SCALARS] if name in self._inputs.axes):
            when_abridged, otherwise = _VALUES_OF_A_SCALAR[type(self._inputs.scalars[name])]
            others = itertools.islice(
                self._survey.scalars.others(name), when_abridged if profile.abridged else otherwise
            )
            yield from ({name: value} for value in others)

    def _of_pairs(self, profile: Profile) -> Iterator[AxisValues]:
        """A flag's other branch with part of a tile over, and a number's other value among large values."""
        others: dict[str, Any] = {}
        for changed in self._of_scalars(profile):
            others |= {name: value for name, value in changed.items() if name not in others}
        wide = next(self._wide(profile), {})
        is_curved = any(use.is_curved for use in self._survey.usage.of.values())
        for name, value in list(others.items())[: _MOST_PAIRS_WHEN_ABRIDGED if profile.abridged else None]:
            if not isinstance(value, float):
                past = self._at_once(self._past_a_tile(), self._limit_of_sizes(profile)) if self._inputs.shapes else {}
                yield {name: value, **past}
            elif is_curved and not is_an_epsilon(self._inputs.scalars[name]):
                yield {name: value, **wide}

    def other_values(self) -> AxisValues:
        """Settings with the example's shapes, in which each tensor that may vary does."""
        settings: dict[str, Any] = {}
        for structured in self._of_structures():
            settings = {**structured, **settings}
        if not self._contract.like_example:
            settings |= {values.axis_of(name): values.BOTH_SIGNS for name in self._filling.wider}
        return settings | {values.axis_of(name): values.NORMAL for name in self._filling.domains}

    def _tied_axes(self) -> str:
        """Two axes of the first tensor that have one free size, so that a kernel may mistake one for the other."""
        name, tensor = next(iter(self._calls.tensors.items()))
        free = set(self._free_sizes().values()) - {1}
        pairs = itertools.combinations(enumerate(tensor.shape), 2)
        tied = ((one, other) for (one, size), (other, same) in pairs if size == same and size in free)
        return " and ".join(f"{name}.shape[{axis}]" for axis in next(tied, ()))

    def _sizes_left_out(self, found: Sequence[Choice]) -> dict[str, str]:
        """How far each free size of a plain example went, and the multiple that it kept."""
        told = []
        for name, size in self._free_sizes().items() if self._inputs.shapes else ():
            largest, step = max([size, *(settings.get(name, 0) for settings in found)]), integers.alignment(size)
            told.append(f"{name} was tried up to {largest}" + (f" in multiples of {step}" if step > 1 else ""))
        return {"further sizes": f"{', '.join(told)}; for others, give a function and `sizes`"} if told else {}

    def _left_out(self) -> dict[str, str]:
        left_out, contract = {}, self._contract
        if not contract.other_sizes:
            left_out["other sizes"] = "the contract says other_sizes=False"
        elif fixed := [name for name in self._inputs.shapes if name not in self._free_sizes()]:
            why = "the reference splits, slices or reshapes it, or a parameter, a table or a pattern fixes it"
            why += ", or a tensor that the contract keeps has it" if contract.keep else ""
            left_out[f"other values of {', '.join(fixed)}"] = f"{why}; to try it, give a function and `sizes`"
        if self._inputs.shapes and (tied := self._tied_axes()):
            left_out[f"{tied} apart"] = "they are equal in the example, and so stay equal; give one where they differ"
        if contract.like_example:
            left_out["values outside the example's range"] = "the contract says like_example=True"
            return left_out
        varied = {*self._filling.wider, *(name for name, one in self._survey.structures.items() if one.regimes)}
        unvaried = (name for name, tensor in self._filling.free.items() if name not in varied and tensor.numel())
        if stay := [name for name in unvaried if name not in (*self._calls.written, *self._calls.modules.counters)]:
            left_out[f"other values of {', '.join(stay)}"] = (
                "patterns, and integers of unknown use, stay as in the example"
            )
        for name, structure in self._survey.structures.items():
            if isinstance(structure, integers.Mask) and self._calls.tensors[name].is_floating_point():
                what = f"other values of {name} than {structure.low:g} and {structure.high:g}"
                left_out[what] = "it is taken for a mask; to try others, give them in the example"
        return left_out

    def _choices(self, profile: Profile) -> dict[str, Choice]:
        found = [*(self._of_sizes(profile) if self._inputs.shapes else ()), *self._of_structures()]
        if not self._contract.like_example:
            found += [self._both_signs(), *self._wide(profile), self._far_scores]
            found += [self._with_padding(self._far_scores, profile)]
            found += [] if self._is_benchmark else [*self._of_scalars(profile), *self._of_pairs(profile)]
        return {repr(settings): Choice(settings) for settings in found if settings}

    def listing(self, profile: Profile, costly: Listing) -> Listing:
        """The cases beyond the example. `costly` has the user's own sizes that the profile left out.

        One of each kind always runs, as under `quick`, unless the example is costly.
        """
        first = self._choices(replace(profile, abridged=True))
        others = first if profile.abridged else self._choices(profile)
        first = first if profile.kinds_of_values is None else dict(itertools.islice(first.items(), _FEW))
        return Listing(
            [*costly.choices, *first.values()],
            {**costly.left_out, **self._left_out()},
            smallest=Choice(self._at_once(self._least(), self._limit_of_sizes(profile))),
            long_sizes=lambda others: {name: self._long(name, others, profile) for name in self._free_sizes()},
            further=[choice for key, choice in others.items() if key not in first],
            left_out_by=self._sizes_left_out,
        )
