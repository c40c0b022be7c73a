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
from fkverify.declaring.cases import Axis, Listing
from fkverify.declaring.choice import AxisValues, Choice, Extent
from fkverify.declaring.meaning import Role, free_name
from fkverify.declaring.op import Op
from fkverify.errors import Rejected
from fkverify.records.cases import FAR, LAYOUTS, SCORES, Case, Recipe, stored_option
from fkverify.records.contracts import PROMISING, Contract
from fkverify.records.dtypes import torch_dtype
from fkverify.records.profiles import Profile

_NEVER_SHARED = 8  # a list as short as this runs in every dtype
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
    running_dtypes: tuple[str, ...] = ()  # the dtypes that will run, if not all of the op's
    # By axis and value: what takes the place of a value that the budget cannot judge, in all its cases but one.
    milder_values: Mapping[tuple[str, Any], Any] = field(default_factory=dict)
    contract: Contract = PROMISING  # other layouts and empty tensors are among its cases only if they are promised
    configurations: int = 1  # the most that one of the target's autotuned kernels has
    promises_strides: bool = False  # whether declining a layout is a finding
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
        """The sets of gradients to ask for, by the values of their axis.

        A user's op also gets each input frozen by itself.
        """
        names = list(self.op.meaning.gradients)
        alone = {name: [name] for name in names if len(names) > 1}
        frozen = names if len(names) > 2 and self.op.meaning.plain else ()
        all_but = {f"all but {name}": [other for other in names if other != name] for name in frozen}
        return {"all": names, **({"none": []} if names else {}), **alone, **all_but}

    def _upstream_axis(self, output: str) -> str:
        return free_name(self.op.meaning.name_of_gradient(output), self.op.cases.axes)

    @cached_property
    def axes(self) -> dict[str, Axis]:
        """The op's own, each tensor's layout, each upstream gradient's values, and which gradients are wanted."""
        meaning, cases, own = self.op.meaning, self.op.cases, self.op.cases.axes
        axes = {
            name: replace(axis, values=axis.values[:1], usual=...) if self._is_unnamed(name) else axis
            for name, axis in own.items()
        }
        sent = [output.name for output in meaning.outputs if output.role is Role.OUTPUT and meaning.gradients]
        upstream = [self._upstream_axis(output) for output in sent]
        optional = [name for name in meaning.optional_tensors if name in self.options]
        axes |= {layout_axis(name): Axis("layout", cases.layouts) for name in (*meaning.positional, *optional)}
        axes |= {layout_axis(name): Axis("layout", LAYOUTS) for name in upstream}
        milder = regimes.milder_forms(cases.upstream) if any(axis.milder for axis in own.values()) else {}
        axes |= {name: Axis("values", cases.upstream, usual=regimes.NORMAL, milder=milder) for name in upstream}
        axes[self._gradients_axis] = Axis("feature", tuple(self._wanted_gradients))
        if self.configurations > 1:  # None is the autotuner's own choice, which in emulation is the first
            numbers = range(0 if self.on_gpu else 1, self.configurations)
            axes[self._configuration_axis] = Axis("configuration", (None, *numbers))
        return axes

    def usual(self, settings: AxisValues | None = None, extent: Extent | None = None) -> Choice:
        """The usual choice but for `settings`. Those of options that the target lacks are dropped."""
        allowed = {name: value for name, value in (settings or {}).items() if not self._is_unnamed(name)}
        return Choice({name: axis.base for name, axis in self.axes.items()} | allowed, extent=extent or Extent.CAPPED)

    @cached_property
    def _added_axes(self) -> dict[str, Axis]:
        """The axes that the verifier adds to the op's own."""
        return {name: axis for name, axis in self.axes.items() if name not in self.op.cases.axes}

    def case(self, choice: Choice) -> Case:
        most = self.profile.elements if choice.extent is Extent.CAPPED else _UNCAPPED
        draft = self.op.cases.draft(choice, self.dtype, most)
        aliases = draft.aliases or {}

        def laid_out(name: str, recipe: Recipe) -> Recipe:
            return recipe.laid_out(choice.get(layout_axis(aliases.get(name, name)), "contiguous"))

        def upstream(output: str, shape: list[int]) -> Recipe:
            axis = self._upstream_axis(output)
            return laid_out(axis, Recipe.of(shape, self.dtype, choice.get(axis, "ones")))

        # A gradient through scores past 2**32 has no digit in any kernel.
        wanted = "none" if draft.may_refuse or draft.beyond == SCORES else choice[self._gradients_axis]
        is_typical = draft.is_typical and all(choice[name] == axis.base for name, axis in self._added_axes.items())
        return Case(
            op=self.op.name,
            dtype=self.dtype,
            tensors={name: laid_out(name, recipe) for name, recipe in draft.tensors.items()},
            upstream={name: upstream(name, shape) for name, shape in draft.outputs.items()},
            options={name: stored_option(value) for name, value in draft.options.items() if name in self.options},
            requires_grad=[name for name in self._wanted_gradients.get(wanted, ()) if name in draft.tensors],
            seed=(self.seed * len(_SEEDS) + choice.seed) % 2**32,
            aliases=aliases,
            may_refuse=draft.may_refuse,
            sample=is_typical or choice.extent is Extent.SAMPLE,
            example=self.op.cases.example,
            beyond=draft.beyond,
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
        """The combinations of the options, each off and on.

        An option that is a list of names, such as a reduction, takes each of them.
        """
        axes = {name: axis.values for name, axis in self.axes.items() if axis.kind == "option"}
        levels = [values if all(isinstance(value, str) for value in values) else values[:2] for values in axes.values()]
        return list(_product(dict(zip(axes, levels, strict=True))))

    @property
    def _running(self) -> tuple[str, ...]:
        return self.running_dtypes or self.op.meaning.dtypes

    def _share(self, settings: list[AxisValues], dtypes: Sequence[str]) -> list[AxisValues]:
        """This dtype's part of a long list, which `quick` shares out among `dtypes`."""
        if not self.profile.abridged or len(settings) <= _NEVER_SHARED:
            return settings
        count, mine = len(dtypes), dtypes.index(self.dtype)
        # The order rotates after each round, or a dtype would always get the same value of the last axis.
        return [one for index, one in enumerate(settings) if (index + index // count) % count == mine]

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
        if not self.profile.abridged or self.dtype == self._running[0]:
            yield from self._share(self.option_combinations(), self.op.meaning.dtypes)

    def _far(self) -> list[AxisValues]:
        """One 16-bit dtype gets these: they take 4 GiB of addresses, though hardly any memory on a CPU."""
        if self.dtype != ("bf16" if "bf16" in self._running else "fp16"):
            return []
        recipes = self.case(self.usual()).tensors
        fitting = (name for name in self.op.meaning.positional if recipes[name].laid_out(FAR).layout == FAR)
        return [{layout_axis(name): FAR} for name in fitting]

    def _of_added_axes(self) -> Iterator[AxisValues]:
        """The settings with each value of an added axis by itself.

        `quick` takes one upstream regime, no gradient, and each input frozen.
        """
        for name, axis in self._added_axes.items():
            others = axis.values[1:]
            if axis.kind == "values" and self.profile.abridged:
                others = others[:1]
            elif axis.kind == "feature" and self.profile.abridged:
                frozen = [value for value in others if value.startswith("all but")] or others[1:]
                others = [*others[:1], *frozen]
            if axis.kind != "configuration":
                yield from ({name: value} for value in others)

    def _listed(self, listing: Listing) -> Iterator[Choice]:
        self.left_out.update(listing.left_out)
        yield self.usual()
        yield from (replace(self.usual(choice), seed=choice.seed) for choice in listing.choices)
        yield from map(self.usual, self._of_added_axes() if self.profile.kinds_of_values is None else ())
        yield from map(self.usual, self.empty() if self.contract.empty else ())

    def _systematic(self) -> Iterator[Choice]:
        cases = self.op.cases
        yield from map(self.usual, self._small())
        yield from (self.usual(settings, Extent.LARGE) for settings in cases.essential)
        yield from (self.usual(settings, Extent.SAMPLE) for settings in cases.samples)
        yield from map(self.usual, self._far())
        if not self.profile.abridged:
            huge, gpu_only = cases.huge if self.dtype == "bf16" else (), cases.gpu_only if self.on_gpu else ()
            yield from (self.usual(settings, Extent.HUGE) for settings in huge)
            yield from (self.usual(settings, Extent.LARGE) for settings in (*cases.large, *gpu_only))

    def _with_options(self, choice: Choice, combination: AxisValues) -> Choice:
        """Where both say that an option is on, the drawn value stays."""
        return choice | {
            name: value
            for name, value in combination.items()
            if isinstance(value, str) or self.axes[name].values[0] in (value, choice[name])
        }

    def _drawn(self) -> list[Choice]:
        """The choices that Hypothesis draws.

        If there are enough, all combinations of options are among them. The first is Hypothesis's simplest.
        """
        drawn: list[Choice] = []
        self.explore(self.profile.drawn, drawn.append)
        combinations = self.option_combinations()
        for at, combination in enumerate(combinations, 1) if len(combinations) < len(drawn) else ():
            drawn[at] = self._with_options(drawn[at], combination)
        return drawn

    def softened(self, choice: Choice) -> Choice:
        """The choice with each value that the budget cannot judge replaced by its milder form."""
        return choice | {name: mild for (name, harsh), mild in self.milder_values.items() if choice[name] == harsh}

    def promised(self, choice: Choice) -> Choice:
        """The nearest choice that the contract covers."""
        for name, axis in self.axes.items():
            if (axis.kind == "layout" and not self.contract.strided) or (
                axis.kind == "size" and not choice[name] and not self.contract.empty
            ):
                choice |= {name: axis.base}
        return choice

    def strided_axes(self) -> list[str]:
        """The layout axes. On a GPU they leave out indices: a kernel that misreads one may take the GPU down."""
        recipes = self.case(self.usual()).tensors.items() if self.on_gpu else ()
        indices = [layout_axis(name) for name, recipe in recipes if not torch_dtype(recipe.dtype).is_floating_point]
        return [name for name, axis in self.axes.items() if axis.kind == "layout" and name not in indices]

    def empty(self) -> list[AxisValues]:
        if self.op.cases.empty is not None:
            return list(self.op.cases.empty)
        return [{name: 0} for name, axis in self.axes.items() if axis.kind == "size" and 0 in axis.values]

    def _configured(self, choices: list[Choice]) -> list[Choice]:
        """Every autotune configuration runs the usual case and a sample, and they take turns at the other cases.

        Each is a kernel to compile, so `quick` takes a few.
        """
        if self.configurations == 1:
            return choices
        axis = self._configuration_axis
        numbers = list(self.axes[axis].values)
        if self.profile.abridged:
            numbers = list(dict.fromkeys([numbers[0], numbers[len(numbers) // 2], numbers[-1]]))
        few = [choices[0], *[choice for choice in choices[1:] if choice.extent is Extent.SAMPLE][-1:]]
        turns = itertools.cycle(numbers[:1] if self.profile.abridged else numbers)
        return [
            *(choice | {axis: number} for choice in few for number in numbers),
            *(choice | {axis: next(turns)} for choice in choices[1:]),
        ]

    def _candidates(self) -> list[Choice]:
        if self.op.cases.listed:
            return list(self._listed(self.op.cases.listed(self.profile)))
        return [*self._systematic(), *self._drawn()]

    def choices(self) -> list[Choice]:
        """The same list for the same seed, with no case twice."""
        # A harsh value still has one small case, in which it may cause a NaN, a crash or a stray access.
        harsh = [self.usual({name: value}) for name, value in self.milder_values]
        unique: dict[int, Choice] = {}
        for choice in [*self._configured([self.promised(self.softened(one)) for one in self._candidates()]), *harsh]:
            try:
                unique.setdefault(self.case(choice).digest(), choice)
            except Rejected as error:
                if not unique:  # the usual case
                    raise
                self.left_out.setdefault("sizes that the reference rejects", str(error))
        return list(unique.values())


def _product(axes: Mapping[str, Sequence[Any]]) -> Iterator[AxisValues]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
