"""`Op.from_reference`: an op from a few lines of plain PyTorch and the names of its sizes."""

from __future__ import annotations

import contextlib
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify import dtypes as dtype_names
from fkverify import regimes, schema
from fkverify.cases import MOST_ELEMENTS, Case, Recipe
from fkverify.derived import values as derived_values
from fkverify.derived.bounds import Bounds, wide
from fkverify.derived.coverage import Coverage
from fkverify.errors import CannotVerify
from fkverify.op import Axis, Call, Choice, Draft, Op
from fkverify.references.model import Exact, Piece, Wrong
from fkverify.regimes import Array

_OUTER = Axis("size", (1, 0, 2, 3, 7, 16, 33, 64, 129, 257), usual=7, any_size=True)
_WIDTHS = (1, 2, 3, 7, 16, 31, 64, 65, 128, 129, 255, 431, 1024, 1025, 2049, 4096, 7168, 14336)
_INNER = Axis("size", _WIDTHS, usual=65, any_size=True)
# Products of four inputs of this size fit fp32. So a step that overflows is an `exp` or a division by what underflowed,
# and those have stable forms.
_ORDINARY_INPUT = 2.0**31
_DIMENSION = re.compile(r"(\d+)|(?:(\d+)\*)?([A-Za-z_]\w*)")
Range = tuple[float, float] | Callable[[np.random.RandomState, Sequence[int]], Any]


def _dimensions(name: str, shape: str) -> list[tuple[int, str | None]]:
    """(factor, size's name) of each."""
    matches = [_DIMENSION.fullmatch(word) for word in shape.split()] if isinstance(shape, str) else [None]
    if not all(matches):
        raise CannotVerify(f'the shape of {name} must look like "rows cols", "rows 2*cols" or "rows 3", not {shape!r}')
    return [(int(each[1] or each[2] or 1), each[3]) for each in matches if each]


def _require_known(what: str, given: Sequence[str] | Mapping[str, Any], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise CannotVerify(schema.unknown(what, name, known))


@dataclass
class _Definition:
    name: str
    function: Callable[..., Any]
    shapes: dict[str, list[tuple[int, str | None]]]
    axes: dict[str, Axis]
    options: tuple[str, ...]
    values: Mapping[str, Range]
    integers: Mapping[str, str | int]
    dtypes: Mapping[str, str]
    outputs: Sequence[str] = ()
    differentiable: Sequence[str] = ()
    _result_shapes: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by the inputs' shapes and options

    def call(self, tensors: Sequence[Tensor], options: Mapping[str, Any]) -> list[Tensor]:
        try:
            returned = self.function(*tensors, **options)
        except CannotVerify:
            raise
        except Exception as error:
            shapes = ", ".join(f"{name} {list(each.shape)}" for name, each in zip(self.shapes, tensors, strict=True))
            raise CannotVerify(
                f"the reference of {self.name} raised {type(error).__name__} on {shapes}: {error}; "
                "if it takes only some sizes, list them in `sizes`"
            ) from error
        results = list(returned) if isinstance(returned, tuple | list) else [returned]
        if not results or not all(isinstance(each, Tensor) for each in results):
            raise CannotVerify(f"the reference of {self.name} must return a tensor, or a tuple of them")
        return results

    def _recipes(self, choice: Choice, dtype: str, most: int) -> dict[str, Recipe]:
        sizes = {name: choice[name] for name, axis in self.axes.items() if axis.kind == "size"}

        def shape(name: str) -> list[int]:
            return [factor * (sizes[size] if size else 1) for factor, size in self.shapes[name]]

        for size in sizes:  # the outer ones give way first
            for smaller in sorted((each for each in self.axes[size].values if 0 < each < sizes[size]), reverse=True):
                if max(math.prod(shape(name)) for name, dimensions in self.shapes.items()) > most:
                    sizes[size] = smaller
        recipes = {}
        for name in self.shapes:
            if name in self.integers:
                limit = self.integers[name]
                recipes[name] = Recipe.of(
                    shape(name), "int64", f"below {sizes[limit] if isinstance(limit, str) else limit}"
                )
            else:
                recipes[name] = Recipe.of(
                    shape(name), self.dtypes.get(name, dtype), "given" if name in self.values else choice["values"]
                )
        return recipes

    def example(self, choice: Choice, dtype: str, most: int) -> tuple[dict[str, Recipe], list[Tensor]]:
        """The inputs, and results that have the right shapes and dtypes."""
        recipes, options = self._recipes(choice, dtype, most), {name: choice[name] for name in self.options}
        zeros = [torch.zeros(each.shape, dtype=regimes.torch_dtype(each.dtype)) for each in recipes.values()]
        return recipes, self.call(zeros, options)

    def draft(self, choice: Choice, dtype: str, most: int) -> Draft:
        recipes, options = self._recipes(choice, dtype, most), {name: choice[name] for name in self.options}
        key = repr(([each.shape for each in recipes.values()], options))
        if key not in self._result_shapes:
            results = self.example(choice, "fp32", most)[1]
            self._result_shapes[key] = {name: [*each.shape] for name, each in zip(self.outputs, results, strict=True)}
        return Draft(recipes, self._result_shapes[key], options)

    def _fill_one(self, name: str, recipe: Recipe, rng: np.random.RandomState) -> Array:
        if name in self.integers:
            return rng.randint(0, max(1, int(recipe.values.split()[-1])), recipe.shape)
        if name in self.values:
            given = self.values[name]
            return np.broadcast_to(
                given(rng, recipe.shape) if callable(given) else rng.uniform(*given, recipe.shape), recipe.shape
            )
        return derived_values.draw(recipe, rng)

    def fill(self, case: Case, rng: np.random.RandomState) -> dict[str, Array]:
        return {name: self._fill_one(name, recipe, rng) for name, recipe in case.tensors.items()}

    def reference(self, call: Call) -> Iterator[Piece | Wrong]:
        tensors = wide({name: call.arguments[name] for name in self.shapes})
        leaves = [tensors[name].requires_grad_() for name in self.differentiable if call.upstream]
        upstream, options = wide(call.upstream), {name: call.arguments[name] for name in self.options}
        with torch.enable_grad(), _float64_by_default(), Bounds(call.arithmetic) as bounds:
            results = dict(zip(self.outputs, self.call(list(tensors.values()), options), strict=True))
            if sent := [name for name, result in results.items() if result.requires_grad]:
                gradients = torch.autograd.grad(
                    [results[name] for name in sent], leaves, [upstream[name] for name in sent], materialize_grads=True
                )
                results |= {f"d_{name}": each for name, each in zip(self.differentiable, gradients, strict=True)}
        first, inputs = next(iter(tensors.values())).detach(), [each.detach().double() for each in tensors.values()]
        has_nan = any(each.isnan().any() for each in inputs)
        is_ordinary = not any(((each.abs() > _ORDINARY_INPUT) & each.isfinite()).any() for each in inputs)
        for name, result in results.items():
            value, scale = result.detach(), bounds.of(result)
            against = first.double() if first.shape == result.shape else None
            if not result.is_floating_point():
                yield Piece(name, (), Exact(value, scale, against))
                continue
            value = value.double()
            # A NaN from finite inputs is the plain formula's, such as 0 / 0, and a kernel may do better.
            scale.masked_fill_(value.isnan(), math.inf)
            nan_allowed = None
            if is_ordinary and not call.arithmetic.step:
                largest = min(_ORDINARY_INPUT, torch.finfo(call.arithmetic.storage).max / 2)
                nan_allowed = scale.isinf() & ~(value.abs() < largest)
            value = value if has_nan else value.masked_fill(value.isnan(), 0.0)
            yield Piece(name, (), Exact(value, scale, against, nan_allowed))


@contextlib.contextmanager
def _float64_by_default() -> Iterator[None]:
    """For what a reference makes itself, such as `torch.zeros(n)` and `torch.arange(n) / n`."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


def from_reference(
    name: str,
    function: Callable[..., Any],
    shapes: Mapping[str, str],
    options: Mapping[str, Sequence[Any]] | None,
    sizes: Mapping[str, Sequence[int]] | None,
    values: Mapping[str, Range] | None,
    integers: Mapping[str, str | int] | None,
    dtypes: Mapping[str, object] | None,
    outputs: Sequence[str] | None,
    differentiable: Sequence[str] | None,
    home: str,
) -> Op:
    options, sizes, values, integers = options or {}, sizes or {}, values or {}, integers or {}
    parameters = inspect.signature(function).parameters
    _require_known(f"argument of {name}'s reference", [*shapes, *options], list(parameters))
    dimensions = {each: _dimensions(each, shapes[each]) for each in parameters if each in shapes}
    if not dimensions or list(dimensions) != list(parameters)[: len(dimensions)]:
        raise CannotVerify(f"the reference of {name} must take its tensors first, and `shapes` must name each of them")
    for given in (values, integers, dtypes or {}, differentiable or ()):
        _require_known("tensor", given, list(dimensions))
    for what, choices in {**options, **sizes}.items():
        if isinstance(choices, str) or not isinstance(choices, Sequence) or not choices:
            raise CannotVerify(f"{what} needs a list of values to try, such as [{choices!r}]")

    inner = {each[-1][1] for each in dimensions.values() if len(each) > 1 or (len(dimensions) == 1 and each)} | set(
        integers.values()
    )
    names = sorted(
        dict.fromkeys(size for each in dimensions.values() for _, size in each if size), key=inner.__contains__
    )
    _require_known("size", [*sizes, *(each for each in integers.values() if isinstance(each, str))], names)
    if clash := set(names) & {*options, "values", "seed", "gradients", "sample", "large", "huge"}:
        raise CannotVerify(f"a size cannot be called {clash.pop()!r}")
    axes = {size: _INNER if size in inner else _OUTER for size in names}
    axes |= {size: Axis("size", sorted(given), usual=given[0]) for size, given in sizes.items()}
    axes |= {"values": derived_values.AXIS}
    # A target that does not name an option is taken to use the reference's default, so that one goes first.
    defaults = {
        each: parameters[each].default for each in options if parameters[each].default is not inspect.Parameter.empty
    }
    for option, given in options.items():
        first = defaults.setdefault(option, given[0])
        axes[option] = Axis("option", [first, *(each for each in given if each != first)])

    fixed = {each: dtype_names.parse(dtype) for each, dtype in (dtypes or {}).items()}
    definition = _Definition(name, function, dimensions, axes, tuple(options), values, integers, fixed)
    usual = {each: axis.base for each, axis in axes.items()}

    @functools.cache
    def example(dtype: str) -> list[Tensor]:
        """Only in the dtypes that are asked for: a mask of -1e30 is an error in fp16."""
        return definition.example(usual, dtype, 1 << 16)[1]

    count = len(example("fp32"))
    definition.outputs = outputs = tuple(outputs or (["out"] if count == 1 else [f"out{at}" for at in range(count)]))
    if len(set(outputs) - set(dimensions)) != count:
        raise CannotVerify(
            f"the reference of {name} returns {count} tensors, and needs that many new names in `outputs`"
        )
    discrete = tuple(
        output for output, result in zip(outputs, example("fp32"), strict=True) if not result.is_floating_point()
    )

    def output_dtypes(output: str, dtype: str) -> tuple[str, ...]:
        own = dtype_names.short_name(example(dtype)[outputs.index(output)].dtype)
        return ("int64", "int32", own) if output in discrete else (own,)

    definition.differentiable = (
        [each for each in dimensions if each not in integers] if differentiable is None else differentiable
    )

    def nearest(**wanted: int) -> Choice:
        last = names[-1] if names else None
        return {
            size: min(
                axes[size].values,
                key=lambda each: abs(
                    each - wanted["last" if size == last else "second" if size in names[-2:] else "rest"]
                ),
            )
            for size in names
        }

    def alone(pins: Choice) -> dict[str, list[Any]]:
        return {axis: [value] for axis, value in pins.items()}

    coverage = Coverage(axes, lambda choice: definition.example(choice, "fp32", MOST_ELEMENTS))
    past_options = [alone({**pins, "large": True}) for pins in coverage.past_options()]
    many_rows = list(coverage.many_rows())
    return Op(
        name=name,
        inputs=tuple(dimensions),
        outputs=outputs,
        discrete=discrete,
        differentiable=tuple(definition.differentiable),
        options=defaults,
        axes=axes,
        draft=definition.draft,
        fill=definition.fill,
        reference=definition.reference,
        output_dtypes=output_dtypes,
        crossings=[
            {"values": derived_values.REGIMES[1:], **alone(nearest(last=1025, second=3, rest=2))},
            *past_options,
        ],
        samples=[nearest(last=255 if len(names) > 1 else 4096, second=64, rest=3)],
        large=[nearest(last=4096, second=64, rest=2), *many_rows],
        targets={"torch": function},
        home=home,
        untried=coverage.untried,
    )
