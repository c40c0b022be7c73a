"""A user's declaration, checked and parsed: its tensors, its axes, and the function that it calls."""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring.arguments import returned_numbers, returned_tensors
from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues
from fkverify.declaring.derived import values
from fkverify.declaring.meaning import free_name
from fkverify.errors import CannotVerify, Rejected, unknown
from fkverify.records import dtypes as formats
from fkverify.records.cases import Recipe

# Rows, and the widths of rows: empty, odd, on both sides of a tile's edge, and those of real models.
_OUTER = Axis("size", (1, 0, 2, 3, 7, 16, 33, 64, 129, 257), usual=7, any_size=True)
_WIDTHS = (1, 2, 3, 7, 16, 31, 64, 65, 128, 129, 255, 431, 1024, 1025, 2049, 4096, 7168, 14336)
_INNER = Axis("size", _WIDTHS, usual=65, any_size=True)
_ROUND_SIZES = {_OUTER.usual: 16, _INNER.usual: 128}
_INDEX_FORMATS = ("int64", "int32", "int16", "int8", "uint8", "bool")
_DIMENSION = re.compile(r"(?P<fixed>\d+)|(?:(?P<factor>\d+)\*)?(?P<size>[A-Za-z_]\w*)")
_EXAMPLE_ELEMENTS = 1 << 16

Range = tuple[float, float] | Callable[[np.random.RandomState, Sequence[int]], Any]


class Dimension(NamedTuple):
    factor: int
    size: str | None  # None if it is fixed


class Form(NamedTuple):
    """The shape and dtype of a result."""

    shape: list[int]
    dtype: torch.dtype


@dataclass(kw_only=True)
class Definition:
    """What `Op.from_reference` was given, checked and parsed."""

    name: str
    function: Callable[..., Any]
    shapes: dict[str, list[Dimension]]  # of the tensors, in the order of the call
    sizes: dict[str, Axis]  # the outer ones first
    options: dict[str, Axis]  # each with its default first
    ranges: Mapping[str, Range]
    integers: Mapping[str, str | int]  # what each tensor of indices stays below
    dtypes: Mapping[str, str]
    _forms: dict[str, list[Form]] = field(default_factory=dict)

    @property
    def values_axis(self) -> str:
        return free_name("values", [*self.sizes, *self.options])

    @property
    def axes(self) -> dict[str, Axis]:
        return {**self.sizes, self.values_axis: values.AXIS, **self.options}

    def call(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> list[Tensor]:
        try:
            returned = self.function(*tensors, **options)
        except CannotVerify:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in zip(self.shapes, tensors, strict=True))
            raise Rejected(
                f"the reference of {self.name} raised {type(error).__name__} on {shapes}: {error}; "
                "if it takes only some sizes, list them in `sizes`"
            ) from error
        if not (results := list(returned_tensors(returned).values())) or returned_numbers(returned):
            raise CannotVerify(f"the reference of {self.name} must return a tensor, or a tuple of them")
        return results

    def plain(self, arguments: Mapping[str, Any]) -> list[Tensor]:
        return self.call([arguments[name] for name in self.shapes], self.chosen_options(arguments))

    def index_dtype(self, tensor: str) -> str:
        return self.dtypes.get(tensor, "int64")

    def _shape(self, tensor: str, sizes: Mapping[str, int]) -> list[int]:
        return [factor * (sizes[size] if size else 1) for factor, size in self.shapes[tensor]]

    def fitted(self, settings: AxisValues, most: int) -> dict[str, int]:
        """The sizes, which give way, the outer ones first, until no tensor has more than `most` elements."""
        sizes = {name: settings.get(name, axis.base) for name, axis in self.sizes.items()}
        for name, axis in self.sizes.items():
            for smaller in sorted((size for size in axis.values if 0 < size < sizes[name]), reverse=True):
                if max(math.prod(self._shape(tensor, sizes)) for tensor in self.shapes) > most:
                    sizes[name] = smaller
        return sizes

    def recipes(self, settings: AxisValues, dtype: str, most: int) -> dict[str, Recipe]:
        sizes = self.fitted(settings, most)

        def recipe(tensor: str) -> Recipe:
            if (limit := self.integers.get(tensor)) is not None:
                below = f"below {sizes[limit] if isinstance(limit, str) else limit}"
                return Recipe.of(
                    self._shape(tensor, sizes), self.index_dtype(tensor), "given" if tensor in self.ranges else below
                )
            regime = "given" if tensor in self.ranges else settings.get(self.values_axis, values.AXIS.base)
            return Recipe.of(self._shape(tensor, sizes), self.dtypes.get(tensor, dtype), regime)

        return {tensor: recipe(tensor) for tensor in self.shapes}

    def chosen_options(self, settings: AxisValues) -> dict[str, Any]:
        return {name: settings.get(name, axis.base) for name, axis in self.options.items()}

    def on_zeros(self, settings: AxisValues, dtype: str, most: int) -> list[Tensor]:
        recipes = self.recipes(settings, dtype, most).values()
        zeros = [torch.zeros(recipe.shape, dtype=formats.torch_dtype(recipe.dtype)) for recipe in recipes]
        return self.call(zeros, self.chosen_options(settings))

    def forms(self, settings: AxisValues, dtype: str = "fp32", most: int = _EXAMPLE_ELEMENTS) -> list[Form]:
        """The shapes and dtypes of the results.

        No dtype is tried that was not asked for: a mask of -1e30 is an error in fp16.
        """
        shapes = [recipe.shape for recipe in self.recipes(settings, dtype, most).values()]
        key = repr((shapes, dtype, self.chosen_options(settings)))
        if key not in self._forms:
            self._forms[key] = [Form([*result.shape], result.dtype) for result in self.on_zeros(settings, dtype, most)]
        return self._forms[key]

    def output_names(self, given: Sequence[str] | None) -> tuple[str, ...]:
        count = len(self.forms({}))
        names = tuple(given or (["out"] if count == 1 else [f"out{at}" for at in range(count)]))
        if len(set(names) - set(self.shapes)) != count:
            raise CannotVerify(
                f"the reference of {self.name} returns {count} tensors, and needs that many new names in `outputs`"
            )
        return names


def require_known(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise CannotVerify(unknown(what, name, known))


def _dimensions(tensor: str, shape: str) -> list[Dimension]:
    matches = [_DIMENSION.fullmatch(word) for word in shape.split()] if isinstance(shape, str) else [None]
    if not all(matches):
        raise CannotVerify(
            f'the shape of {tensor} must look like "rows cols", "rows 2*cols" or "rows 3", not {shape!r}'
        )
    return [Dimension(int(match["fixed"] or match["factor"] or 1), match["size"]) for match in matches if match]


def _size_axes(
    shapes: dict[str, list[Dimension]], listed: Mapping[str, Sequence[int]], integers: Mapping[str, str | int]
) -> dict[str, Axis]:
    """A size is an inner one if it is the last of a matrix or of the only tensor, or is what indices choose among."""
    rows = (shape for shape in shapes.values() if len(shape) > 1 or (shape and len(shapes) == 1))
    inner = {*(shape[-1].size for shape in rows), *integers.values()}
    named = dict.fromkeys(size for shape in shapes.values() for _, size in shape if size)
    names = sorted(named, key=inner.__contains__)
    require_known("size", [*listed, *(limit for limit in integers.values() if isinstance(limit, str))], names)
    axes = {name: _INNER if name in inner else _OUTER for name in names}
    return axes | {name: Axis("size", sorted(sizes), usual=sizes[0]) for name, sizes in listed.items()}


def _option_axis(parameter: inspect.Parameter, listed: Sequence[Any]) -> Axis:
    """A target that does not name an option is taken to use the reference's default, so that one goes first."""
    first = listed[0] if parameter.default is inspect.Parameter.empty else parameter.default
    return Axis("option", [first, *(value for value in listed if value != first)])


def _format(dtype: object, is_index: bool) -> str:
    name = formats.short_name(dtype)
    known = _INDEX_FORMATS if is_index else (*formats.FLOATS, "float8_e4m3fn", "float8_e5m2")
    if name not in known:
        raise CannotVerify(unknown("dtype of integers" if is_index else "dtype", str(dtype), known))
    return name


def _with_usual_sizes_that_it_takes(definition: Definition) -> Definition:
    """The usual sizes are odd. A reference that rejects them gets round ones, the inner sizes first."""
    candidates, sizes = [definition], dict(definition.sizes)
    for name, axis in reversed(definition.sizes.items()):
        if axis.any_size:
            sizes[name] = replace(axis, usual=_ROUND_SIZES[axis.usual])
            candidates.append(replace(definition, sizes=dict(sizes)))
    for candidate in candidates:
        with contextlib.suppress(Rejected):
            candidate.forms({})
            return candidate
    return definition


def define(
    name: str,
    function: Callable[..., Any],
    shapes: Mapping[str, str],
    *,
    options: Mapping[str, Sequence[Any]],
    sizes: Mapping[str, Sequence[int]],
    ranges: Mapping[str, Range],
    integers: Mapping[str, str | int],
    dtypes: Mapping[str, object],
) -> Definition:
    parameters = inspect.signature(function).parameters
    require_known(f"argument of {name}'s reference", [*shapes, *options], list(parameters))
    tensors = {tensor: _dimensions(tensor, shapes[tensor]) for tensor in parameters if tensor in shapes}
    if not tensors or list(tensors) != list(parameters)[: len(tensors)]:
        raise CannotVerify(f"the reference of {name} must take its tensors first, and `shapes` must name each of them")
    require_known("tensor", [*ranges, *integers, *dtypes], list(tensors))
    for what, listed in {**options, **sizes}.items():
        if isinstance(listed, str) or not isinstance(listed, Sequence) or not listed:
            raise CannotVerify(f"{what} needs a list of values to try, such as [{listed!r}]")
    size_axes = _size_axes(tensors, sizes, integers)
    if clash := size_axes.keys() & options.keys():
        raise CannotVerify(f"a size cannot be called {clash.pop()!r}, since an option is")
    definition = Definition(
        name=name,
        function=function,
        shapes=tensors,
        sizes=size_axes,
        options={option: _option_axis(parameters[option], listed) for option, listed in options.items()},
        ranges=ranges,
        integers=integers,
        dtypes={tensor: _format(dtype, tensor in integers) for tensor, dtype in dtypes.items()},
    )
    return _with_usual_sizes_that_it_takes(definition)
