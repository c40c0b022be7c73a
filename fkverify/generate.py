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

from fkverify import regimes
from fkverify.cases import FAR, LAYOUTS, Case, Recipe
from fkverify.op import Axis, Choice, Op
from fkverify.profiles import Profile

_NEVER_DEALT = 8
_SEEDS = range(64)  # Hypothesis mixes constants from the user's source into wider ranges, which would change the cases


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

    @cached_property
    def axes(self) -> dict[str, Axis]:
        op = self.op
        axes = {
            name: replace(axis, values=axis.values[:1], usual=...)
            if name in op.options and name not in self.options
            else axis
            for name, axis in op.axes.items()
        }
        upstream = [f"d_{output}" for output in op.outputs if output not in op.discrete] if op.differentiable else []
        tensors = [*op.inputs, *(name for name in op.tensor_options if name in self.options), *upstream]
        axes |= {f"{name} layout": Axis("layout", LAYOUTS) for name in tensors}
        milder = regimes.MILDER_UPSTREAM if any(axis.milder for axis in op.axes.values()) else {}
        axes |= {name: Axis("values", regimes.UPSTREAM, usual="normal", milder=milder) for name in upstream}
        alone = op.differentiable if len(op.differentiable) > 1 else ()
        axes["gradients"] = Axis("feature", ("all", "none", *alone) if op.differentiable else ("all",))
        return axes

    def usual(self, pins: Mapping[str, Any] | None = None) -> Choice:
        """Pins on options that the target lacks are dropped."""
        axes = self.axes
        allowed = {
            name: value for name, value in (pins or {}).items() if name not in self.op.options or name in self.options
        }
        return {**{name: axis.base for name, axis in axes.items()}, "seed": 0, **allowed}

    def case(self, choice: Choice) -> Case:
        whole = choice.get("sample") or choice.get("large")
        draft = self.op.draft(choice, self.dtype, 1 << 30 if whole else self.profile.elements)
        aliases = draft.aliases or {}

        def laid_out(name: str, recipe: Recipe) -> Recipe:
            return recipe.laid_out(choice.get(f"{aliases.get(name, name)} layout", "contiguous"))

        wanted = {"all": self.op.differentiable, "none": ()}.get(choice["gradients"], (choice["gradients"],))
        return Case(
            self.op.name,
            self.dtype,
            {name: laid_out(name, recipe) for name, recipe in draft.tensors.items()},
            {
                name: laid_out(f"d_{name}", Recipe.of(shape, self.dtype, choice.get(f"d_{name}", "ones")))
                for name, shape in draft.outputs.items()
            },
            {name: value for name, value in draft.options.items() if name in self.options},
            [] if draft.may_refuse else list(wanted),
            (self.seed * len(_SEEDS) + choice["seed"]) % 2**32,
            aliases,
            draft.may_refuse,
            sample=bool(choice.get("sample")),
        )

    def strategy(self) -> strategies.SearchStrategy[Choice]:
        def of(axis: Axis) -> strategies.SearchStrategy[Any]:
            anything = strategies.sampled_from(axis.values)
            return strategies.just(axis.base) | anything if axis.kind in ("layout", "feature") else anything

        each = {name: of(axis) for name, axis in self.axes.items()}
        return strategies.fixed_dictionaries({**each, "seed": strategies.sampled_from(_SEEDS)})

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
        def search(choice: Choice) -> None:
            try:
                score = None if stopped else visit(choice)
            except Exception as error:  # Hypothesis would take it for a failing example, and run it again
                stopped.append(error)
            else:
                if score is not None:
                    hypothesis.target(min(score, 1e30))

        stopped: list[Exception] = []
        search()
        if stopped:
            raise stopped[0]

    def option_combinations(self) -> list[Choice]:
        """Each option off and on. An option that is a list of names, such as a reduction, takes each of them."""
        axes = {name: axis.values for name, axis in self.axes.items() if axis.kind == "option"}
        levels = [values if all(isinstance(value, str) for value in values) else values[:2] for values in axes.values()]
        return list(_product(dict(zip(axes, levels, strict=True))))

    def _share(self, choices: list[Choice], dtypes: Sequence[str] = ()) -> list[Choice]:
        """`quick` deals long lists out among the dtypes that run."""
        if not self.profile.deals or len(choices) <= _NEVER_DEALT:
            return choices
        dtypes = dtypes or self.dealt_among or self.op.dtypes
        hands, hand = len(dtypes), dtypes.index(self.dtype)
        # The hands rotate after each round, or each would always get the same value of the last axis.
        return [choice for index, choice in enumerate(choices) if (index + index // hands) % hands == hand]

    def _systematic(self) -> Iterator[Choice]:
        def one_at_a_time(*kinds: str) -> list[Choice]:
            return [{name: value} for name, axis in self.axes.items() if axis.kind in kinds for value in axis.values]

        yield {}
        yield from one_at_a_time("values", "feature")
        yield from self._share(one_at_a_time("option"))
        yield from self._share(one_at_a_time("size", "layout"))
        for crossing in self.op.crossings:
            yield from self._share(list(_product(crossing)))
        # Each combination may be a kernel to compile, so `quick` takes one share of them, in one dtype.
        if not self.profile.deals or self.dtype == (self.dealt_among or self.op.dtypes)[0]:
            yield from self._share(self.option_combinations(), self.op.dtypes)
        yield from ({**pins, "sample": True} for pins in self.op.samples)
        # One 16-bit dtype gets these: they take 4 GiB of addresses, though hardly any memory on a CPU.
        if self.dtype == ("bf16" if "bf16" in (self.dealt_among or self.op.dtypes) else "fp16"):
            shapes = self.case(self.usual()).tensors
            yield from ({f"{name} layout": FAR} for name in self.op.inputs if shapes[name].laid_out(FAR).layout == FAR)
        if not self.profile.deals:
            huge = self.op.huge if self.dtype == "bf16" else ()
            gpu_only = self.op.gpu_only if self.on_gpu else ()
            yield from ({**pins, "large": True, "huge": True} for pins in huge)
            yield from ({**pins, "large": True} for pins in (*self.op.large, *gpu_only))

    def tempered(self, choice: Choice) -> Choice:
        return choice | {name: mild for (name, harsh), mild in self.stand_ins.items() if choice[name] == harsh}

    def choices(self) -> list[Choice]:
        """The same list for the same seed, with no case twice."""
        drawn: list[Choice] = []
        self.explore(self.profile.drawn, drawn.append)
        combinations = self.option_combinations()
        for choice, pins in zip(drawn[1:], combinations, strict=False) if len(combinations) < len(drawn) else ():
            for name, value in pins.items():  # where both say "on", the drawn value stays
                if isinstance(value, str) or self.axes[name].values[0] in (value, choice[name]):
                    choice[name] = value
        unique: dict[int, Choice] = {}
        # A harsh value still has one small case, in which it may cause a NaN, a crash or a stray access.
        harsh = [self.usual({name: value}) for name, value in self.stand_ins]
        for choice in [*map(self.tempered, [*map(self.usual, self._systematic()), *drawn]), *harsh]:
            unique.setdefault(self.case(choice).digest(), choice)
        return list(unique.values())


def _product(axes: Mapping[str, Sequence[Any]]) -> Iterator[Choice]:
    return (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
