"""A derived op's cases."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
from torch import Tensor

from fkverify.declaring import masking, regimes
from fkverify.declaring.cases import Cases, Draft, Listing
from fkverify.declaring.choice import AxisValues, Choice, Extent
from fkverify.declaring.derived import values
from fkverify.declaring.derived.definition import Definition
from fkverify.declaring.derived.long_cases import LongCases
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype
from fkverify.records.profiles import Profile

_MOST_ELEMENTS = 1 << 21  # of an input, even in a large case: deriving bounds keeps some 30 float64 tensors like it


def _draft(definition: Definition, outputs: Sequence[str], choice: Choice, dtype: str, most: int) -> Draft:
    most = min(most, _MOST_ELEMENTS)
    forms = definition.forms(choice, most=most)
    return Draft(
        tensors=definition.recipes(choice, dtype, most),
        outputs={name: form.shape for name, form in zip(outputs, forms, strict=True)},
        options=definition.chosen_options(choice),
    )


def _fill(definition: Definition, case: Case, rng: np.random.RandomState) -> dict[str, Tensor]:
    def draw(name: str, recipe: Recipe) -> Array:
        given = definition.ranges.get(name)
        if name in definition.integers and isinstance(given, Sequence):
            return rng.randint(int(given[0]), int(given[1]), recipe.shape)
        if name in definition.integers and given is None:
            return rng.randint(0, max(1, int(recipe.values.removeprefix("below "))), recipe.shape)
        if given is None:
            return regimes.draw(recipe.values, rng, recipe.shape, recipe.dtype)
        drawn = given(rng, recipe.shape) if callable(given) else rng.uniform(*given, recipe.shape)
        return np.broadcast_to(drawn, recipe.shape)

    drawn = {
        name: regimes.as_tensor(draw(name, recipe), torch_dtype(recipe.dtype)) for name, recipe in case.tensors.items()
    }
    options = {name: case.option(name, definition.options[name].values) for name in case.options}
    return masking.as_the_case_says(case, lambda tensors: definition.plain({**options, **tensors}), drawn, rng)


def _nearest(definition: Definition, *, last: int, second: int, rest: int) -> AxisValues:
    """The sizes nearest to these, for the innermost size, the one before it and all others."""
    wanted = dict(zip(reversed(definition.sizes), (last, second), strict=False))
    return {
        name: min(axis.values, key=lambda size: abs(size - wanted.get(name, rest)))
        for name, axis in definition.sizes.items()
    }


def _listed_sizes(definition: Definition, profile: Profile) -> Listing:
    """A case for each size that the user listed and that gives way to the profile's limit."""
    choices, missed = [], {}
    least = {name: min(filter(None, axis.values), default=0) for name, axis in definition.sizes.items()}
    for name, axis in definition.sizes.items():
        for size in () if axis.any_size else axis.values:
            if definition.fitted({name: size}, profile.elements)[name] == size:
                continue
            if definition.fitted(settings := {**least, name: size}, _MOST_ELEMENTS)[name] == size:
                choices.append(Choice(settings, extent=Extent.LARGE))
            else:
                missed[f"the size {name} = {size}"] = (
                    f"an input may have {_MOST_ELEMENTS} elements; list only sizes that can run"
                )
    return Listing(choices, {}, missed)


def cases_of(definition: Definition, outputs: Sequence[str] | None) -> Cases:
    long_rows = {name: [size] for name, size in _nearest(definition, last=1025, second=3, rest=2).items()}
    sample_width = 255 if len(definition.sizes) > 1 else 4096  # so that there are thousands of elements either way
    long_cases = LongCases(definition)
    return Cases(
        axes=definition.axes,
        draft=partial(_draft, definition, definition.output_names(outputs)),
        fill=partial(_fill, definition),
        crossings=[{definition.values_axis: values.ON_LONG_ROWS, **long_rows}],
        samples=[_nearest(definition, last=sample_width, second=64, rest=3)],
        essential=list(long_cases.past_options()),
        large=[_nearest(definition, last=4096, second=64, rest=2), *long_cases.many_rows()],
        beyond=partial(_listed_sizes, definition),
        untried=long_cases.untried,
    )
