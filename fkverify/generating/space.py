"""Turns an op's axes into cases.

Every value of every axis is tried with the others left as usual, which makes findings specific and coverage certain.
Hypothesis then varies all axes at once, under each combination of options.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import hypothesis
from hypothesis import strategies

from fkverify.declaring import regimes
from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues, Choice, Extent
from fkverify.declaring.meaning import Role, free_name
from fkverify.declaring.op import Op
from fkverify.errors import Rejected
from fkverify.records.cases import FAR, LAYOUTS, Case, Recipe, stored_option
from fkverify.records.contracts import PROMISING, Contract
from fkverify.records.dtypes import torch_dtype
from fkverify.records.profiles import Profile

_NEVER_DEALT = 8  # a list as short as this runs in every dtype
_UNCAPPED = 1 << 30  # elements
_SEEDS = range(64)  # Hypothesis mixes constants from the user's source into wider ranges, which would change the cases


def layout_axis(tensor: str) -> str:
    return f"{tensor} layout"  # no argument's name has a space


@dataclass(frozen=True)
class Space:
    """The cases of one op and dtype, for a target that names `options`."""

    op: Op
    options: tuple[str, ...]
    dtype: str
    profile: Profile
    seed: int
    on_gpu: bool = False
    dealt_among: tuple[str, ...] = ()  # the dtypes that will run, if not all of the op's
    # By axis and value: what takes the place of a value that the budget cannot judge, in all its cases but one.
    stand_ins: Mapping[tuple[str, Any], Any] = field(default_factory=dict)
    contract: Contract = PROMISING  # other layouts and empty tensors are among its cases only if they are promised
    configurations: int = 1  # the most that one of the target's autotuned kernels has
    left_out: dict[str, str] = field(default_factory=dict, compare=False)  # by `choices`: what, and why

    def _is_unnamed(self, name: str) -> bool:
        return name in self.op.meaning.defaults and name not in self.options

    @cached_property
    def _gradients_axis(self) -> str:
        return free_name("gradients", self.op.cases.axes)

    @cached_property
    def _configuration_axis(self) -> str:
        return free_name("autotune configuration", self.op.cases.axes)

    @cached_property
    def _wanted_gradients(self) -> dict[str, list[str]]:
        """By the values of their axis. A user's op also gets each input frozen by itself."""
        names = list(self.op.meaning.gradients)
        alone = {name: [name] for name in names if len(names) > 1}
        frozen = names if len(names) > 2 and self.op.meaning.plain else ()
        all_but = {f"all but {name}": [other for other in names if other != name] for name in frozen}
        return {"all": names, **({"none": []} if names else {}), **alone, **all_but}

    def _upstream_axis(self, output: str) -> str:
        return free_name(self.op.meaning.name_of_gradient(output), self.op.cases.axes)

    @cached_property
    def axes(self) -> dict[str, Axis]:
        return self._axes()

    def _axes(self) -> dict[str, Axis]:
        """The op's own, each tensor's layout, each upstream gradient's values, and which gradients are wanted."""
        meaning, own = self.op.meaning, self.op.cases.axes
        axes = {
            name: replace(axis, values=axis.values[:1], usual=...) if self._is_unnamed(name) else axis
            for name, axis in own.items()
        }
        sent = [output.name for output in meaning.outputs if output.role is Role.OUTPUT and meaning.gradients]
        upstream = [self._upstream_axis(output) for output in sent]
        optional = [name for name in meaning.optional_tensors if name in self.options]
        axes |= {layout_axis(name): Axis("layout", LAYOUTS) for name in (*meaning.positional, *optional, *upstream)}
        milder = regimes.MILDER_UPSTREAM if any(axis.milder for axis in own.values()) else {}
        axes |= {name: Axis("values", regimes.UPSTREAM, usual="normal", milder=milder) for name in upstream}
        axes[self._gradients_axis] = Axis("feature", tuple(self._wanted_gradients))
        if self.configurations > 1:  # None is the autotuner's own choice, which in emulation is the first
            numbers = range(0 if self.on_gpu else 1, self.configurations)
            axes[self._configuration_axis] = Axis("configuration", (None, *numbers))
        return axes

    def usual(self, pins: AxisValues | None = None, extent: Extent | None = None) -> Choice:
        """AxisValues on options that the target lacks are dropped."""
        allowed = {name: value for name, value in (pins or {}).items() if not self._is_unnamed(name)}
        choice = Choice.of({name: axis.base for name, axis in self.axes.items()} | allowed, self.axes)
        return replace(choice, extent=extent or choice.extent)

    def case(self, chosen: AxisValues) -> Case:
        choice = Choice.of(chosen, self.axes)
        most = self.profile.elements if choice.extent is Extent.CAPPED else _UNCAPPED
        draft = self.op.cases.draft(choice, self.dtype, most)
        aliases = draft.aliases or {}

        def laid_out(name: str, recipe: Recipe) -> Recipe:
            return recipe.laid_out(choice.get(layout_axis(aliases.get(name, name)), "contiguous"))

        def upstream(output: str, shape: list[int]) -> Recipe:
            axis = self._upstream_axis(output)
            return laid_out(axis, Recipe.of(shape, self.dtype, choice.get(axis, "ones")))

        wanted = "none" if draft.may_refuse else choice[self._gradients_axis]
        return Case(
            op=self.op.name,
            dtype=self.dtype,
            tensors={name: laid_out(name, recipe) for name, recipe in draft.tensors.items()},
            upstream={name: upstream(name, shape) for name, shape in draft.outputs.items()},
            options={name: stored_option(value) for name, value in draft.options.items() if name in self.options},
            requires_grad=list(self._wanted_gradients.get(wanted, ())),
            seed=(self.seed * len(_SEEDS) + choice.seed) % 2**32,
            aliases=aliases,
            may_refuse=draft.may_refuse,
            sample=choice.extent is Extent.SAMPLE,
            configuration=choice.get(self._configuration_axis),
        )

    @cached_property
    def _seed_key(self) -> str:
        return free_name("seed", self.axes)

    def strategy(self) -> strategies.SearchStrategy[dict[str, Any]]:
        """A value for each axis, and a seed. Layouts and features are usual half of the time."""

        def of(axis: Axis) -> strategies.SearchStrategy[Any]:
            anything = strategies.sampled_from(axis.values)
            return strategies.just(axis.base) | anything if axis.kind in ("layout", "feature") else anything

        by_axis = {name: of(axis) for name, axis in self.axes.items()}
        return strategies.fixed_dictionaries({**by_axis, self._seed_key: strategies.sampled_from(_SEEDS)})

    def explore(self, examples: int, visit: Callable[[Choice], float | None]) -> None:
        """Has Hypothesis call `visit`, and steer toward the choices for which it returns most."""

        @hypothesis.seed(f"{self.op.name} {self.dtype} {self.seed}")
        @hypothesis.settings(
            max_examples=examples,
            database=None,
            deadline=None,
            derandomize=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.target],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(self.strategy())
        def search(drawn: dict[str, Any]) -> None:
            choice = Choice({name: drawn[name] for name in self.axes}, seed=drawn[self._seed_key])
            try:
                score = None if stopped else visit(choice)
            except Exception as error:  # Hypothesis would take it for a failing example, and run it again
                stopped.append(error)
            else:
                if score is not None:
                    hypothesis.target(min(score, 1e30))  # it takes no infinity

        stopped: list[Exception] = []
        search()
        if stopped:
            raise stopped[0]

    def option_combinations(self) -> list[AxisValues]:
        """Each option off and on. An option that is a list of names, such as a reduction, takes each of them."""
        axes = {name: axis.values for name, axis in self.axes.items() if axis.kind == "option"}
        levels = [values if all(isinstance(value, str) for value in values) else values[:2] for values in axes.values()]
        return list(_product(dict(zip(axes, levels, strict=True))))

    @property
    def _running(self) -> tuple[str, ...]:
        return self.dealt_among or self.op.meaning.dtypes

    def _share(self, pins: list[AxisValues], dtypes: Sequence[str]) -> list[AxisValues]:
        """This dtype's part of a long list, which `quick` shares out among `dtypes`."""
        if not self.profile.deals or len(pins) <= _NEVER_DEALT:
            return pins
        count, mine = len(dtypes), dtypes.index(self.dtype)
        # The order rotates after each round, or a dtype would always get the same value of the last axis.
        return [one for index, one in enumerate(pins) if (index + index // count) % count == mine]

    def _small(self) -> Iterator[AxisValues]:
        def one_at_a_time(*kinds: str) -> list[AxisValues]:
            return [{name: value} for name, axis in self.axes.items() if axis.kind in kinds for value in axis.values]

        yield {}
        yield from one_at_a_time("values", "feature")
        yield from self._share(one_at_a_time("option"), self._running)
        yield from self._share(one_at_a_time("size", "layout"), self._running)
        for crossing in self.op.cases.crossings:
            yield from self._share(list(_product(crossing)), self._running)
        # Each combination may be a kernel to compile, so `quick` takes one share of them, in one dtype.
        if not self.profile.deals or self.dtype == self._running[0]:
            yield from self._share(self.option_combinations(), self.op.meaning.dtypes)

    def _far(self) -> list[AxisValues]:
        """One 16-bit dtype gets these: they take 4 GiB of addresses, though hardly any memory on a CPU."""
        if self.dtype != ("bf16" if "bf16" in self._running else "fp16"):
            return []
        recipes = self.case(self.usual()).tensors
        fitting = (name for name in self.op.meaning.positional if recipes[name].laid_out(FAR).layout == FAR)
        return [{layout_axis(name): FAR} for name in fitting]

    def _systematic(self) -> Iterator[Choice]:
        cases = self.op.cases
        yield from map(self.usual, self._small())
        yield from (self.usual(pins, Extent.LARGE) for pins in cases.essential)
        yield from (self.usual(pins, Extent.SAMPLE) for pins in cases.samples)
        yield from map(self.usual, self._far())
        if not self.profile.deals:
            huge, gpu_only = cases.huge if self.dtype == "bf16" else (), cases.gpu_only if self.on_gpu else ()
            yield from (self.usual(pins, Extent.HUGE) for pins in huge)
            yield from (self.usual(pins, Extent.LARGE) for pins in (*cases.large, *gpu_only))

    def _with_options(self, choice: Choice, combination: AxisValues) -> Choice:
        """Where both say that an option is on, the drawn value stays."""
        return choice | {
            name: value
            for name, value in combination.items()
            if isinstance(value, str) or self.axes[name].values[0] in (value, choice[name])
        }

    def _drawn(self) -> list[Choice]:
        """If there are enough, all combinations of options are among them. The first is Hypothesis's simplest."""
        drawn: list[Choice] = []
        self.explore(self.profile.drawn, drawn.append)
        combinations = self.option_combinations()
        for at, combination in enumerate(combinations, 1) if len(combinations) < len(drawn) else ():
            drawn[at] = self._with_options(drawn[at], combination)
        return drawn

    def tempered(self, choice: Choice) -> Choice:
        return choice | {name: mild for (name, harsh), mild in self.stand_ins.items() if choice[name] == harsh}

    def promised(self, choice: Choice) -> Choice:
        """The nearest choice that the contract covers."""
        for name, axis in self.axes.items():
            if (axis.kind == "layout" and not self.contract.strided) or (
                axis.kind == "size" and not choice[name] and not self.contract.empty
            ):
                choice |= {name: axis.base}
        return choice

    def strided_axes(self) -> list[str]:
        """The layout axes of float tensors. A kernel that misreads an index may take its GPU down."""
        recipes = self.case(self.usual()).tensors.items()
        indices = [layout_axis(name) for name, recipe in recipes if not torch_dtype(recipe.dtype).is_floating_point]
        return [name for name, axis in self.axes.items() if axis.kind == "layout" and name not in indices]

    def empty(self) -> list[AxisValues]:
        return [{name: 0} for name, axis in self.axes.items() if axis.kind == "size" and 0 in axis.values]

    def _configured(self, choices: list[Choice]) -> list[Choice]:
        """Every autotune configuration runs the usual case and a sample, and they take turns at the other cases.

        Each is a kernel to compile, so `quick` takes a few.
        """
        if self.configurations == 1:
            return choices
        axis = self._configuration_axis
        numbers = list(self.axes[axis].values)
        if self.profile.deals:
            numbers = list(dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1]]))
        few = [choices[0], *[choice for choice in choices[1:] if choice.extent is Extent.SAMPLE][-1:]]
        turns = itertools.cycle(numbers[:1] if self.profile.deals else numbers)
        return [
            *(choice | {axis: number} for choice in few for number in numbers),
            *(choice | {axis: next(turns)} for choice in choices[1:]),
        ]

    def _candidates(self) -> list[Choice]:
        return [*self._systematic(), *self._drawn()]

    def choices(self) -> list[Choice]:
        """The same list for the same seed, with no case twice."""
        # A harsh value still has one small case, in which it may cause a NaN, a crash or a stray access.
        harsh = [self.usual({name: value}) for name, value in self.stand_ins]
        unique: dict[int, Choice] = {}
        for choice in [*self._configured([self.promised(self.tempered(one)) for one in self._candidates()]), *harsh]:
            try:
                unique.setdefault(self.case(choice).digest(), choice)
            except Rejected as error:
                if not unique:  # the usual case
                    raise
                self.left_out.setdefault("sizes that the reference rejects", str(error))
        return list(unique.values())


def _product(axes: Mapping[str, Sequence[Any]]) -> Iterator[AxisValues]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
