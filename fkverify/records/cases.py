"""A case is a recipe for one call, not its tensors: it prints in a line and replays anywhere to the same bits."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from fkverify.errors import CannotVerify
from fkverify.records.files import codec

LAYOUTS = ("contiguous", "sliced", "transposed", "stepped", "expanded", "misaligned")
GIVEN = "given"  # the strides of a user's example
FAR = "far"  # the last row starts past element 2**31
HUGE = "huge"  # contiguous, and only its last row has values: memory that is never touched costs nothing
MOST_ELEMENTS = 1 << 31
PERMUTED = "permuted"  # the two axes before the last are swapped, as a model's heads and tokens are
# How a case leaves its example behind. `SCORES` are values past any finite stand-in for an infinity.
SIZES, SCALARS, VALUES, SCORES = "sizes", "scalars", "values", "scores"
_NAMED = "named"
# Baselines hold the digests of cases. A field that is not listed here counts only where it is set, so it must default
# to None, and a case that run files of format 1 could hold keeps its digest.
_ALWAYS_DIGESTED = frozenset(
    {
        "op",
        "dtype",
        "tensors",
        "upstream",
        "options",
        "requires_grad",
        "seed",
        "aliases",
        "may_refuse",
        "sample",
        "file",
    }
)


def stored_option(value: Any) -> Any:
    """What JSON cannot hold, such as a `torch.dtype`, is stored by its name."""
    if value is None or isinstance(value, bool | int | float | str | list | tuple | dict):
        return value
    return {_NAMED: getattr(value, "__qualname__", None) or repr(value)}


def _is_named(stored: Any) -> bool:
    return isinstance(stored, dict) and stored.keys() == {_NAMED}


def _row_major(shape: list[int]) -> list[int]:
    return [math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape))]


@dataclass(frozen=True)
class Recipe:
    """One tensor. `values` names its regime, and `offset` is how many elements past an aligned address it starts."""

    shape: list[int]
    dtype: str
    values: str
    strides: list[int]
    offset: int = 0
    layout: str = "contiguous"

    def __post_init__(self) -> None:
        if len(self.strides) != len(self.shape) or min([*self.shape, *self.strides, self.offset]) < 0:
            raise ValueError("a tensor needs one stride for each dimension, and no negative size, stride or offset")
        if max(math.prod(self.filled_shape), self.span // 4) > MOST_ELEMENTS:
            raise ValueError(f"a generated tensor may have at most {MOST_ELEMENTS} elements")

    @classmethod
    def of(cls, shape: list[int], dtype: str, values: str = "normal", layout: str = "contiguous") -> Recipe:
        return cls(list(shape), dtype, values, _row_major(shape), layout=layout)

    @property
    def filled_shape(self) -> list[int]:
        return [1, *self.shape[1:]] if self.layout == HUGE else self.shape

    @property
    def span(self) -> int:
        """Elements from the start of its storage to its end."""
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + 1 if all(self.shape) else 0)

    def laid_out(self, layout: str) -> Recipe:
        shape, strides = self.shape, _row_major(self.shape)
        if self.layout == HUGE or layout == GIVEN:
            return self
        if layout == "misaligned":
            return replace(self, strides=strides, offset=1, layout=layout)
        if layout == "expanded" and shape:
            strides = [0, *strides[1:]]
        elif layout == "sliced" and len(shape) > 1:  # the leading columns of a wider matrix
            strides = _row_major([*shape[:-1], (shape[-1] // 16 + 2) * 16])
        elif layout == "transposed" and len(shape) > 1:
            *outer, columns, rows = _row_major([*shape[:-2], shape[-1], shape[-2]])
            strides = [*outer, rows, columns]
        elif layout == PERMUTED and len(shape) > 2:
            *outer, second, first, last = _row_major([*shape[:-3], shape[-2], shape[-3], shape[-1]])
            strides = [*outer, first, second, last]
        elif layout == FAR and len(shape) > 1 and shape[0] > 2:  # a stride that fits 32 bits, an offset that does not
            strides = [(2**31 // (shape[0] - 1) // 16 + 1) * 16, *strides[1:]]
        elif layout in ("stepped", "sliced", "transposed") and shape:
            strides, layout = [2 * stride for stride in strides], "stepped"
        else:
            layout = "contiguous"
        return replace(self, strides=strides, offset=0, layout=layout)

    def __str__(self) -> str:
        layout = "" if self.layout == "contiguous" else f", {self.layout} with strides {self.strides}"
        return f"{self.shape} ({self.values}{layout})"


@dataclass(frozen=True)
class Case:
    """One call of a target: its tensors' recipes, its options and a seed."""

    op: str
    dtype: str
    tensors: dict[str, Recipe]  # the inputs, and the options that are tensors
    upstream: dict[str, Recipe]  # for each output: its shape, and the gradient sent into it
    options: dict[str, Any] = field(default_factory=dict)
    requires_grad: list[str] = field(default_factory=list)
    seed: int = 0
    aliases: dict[str, str] = field(default_factory=dict)  # an input that is the same memory as another
    may_refuse: bool = False  # the shapes do not match, so an error is a right answer
    sample: bool = False  # enough independent errors for the limits on RMS and bias
    file: str | None = None  # where the values come from, if they are not generated
    between: Case | None = None  # another call, made after this one's forward pass and before its backward pass
    example: str | None = None  # the id of the comparison that it belongs to
    configuration: int | None = None  # which of its configurations each autotuned kernel runs, if not its own choice
    beyond: str | None = None  # how it leaves the example's sizes or range. Only its gross faults are then findings.
    before: Case | None = None  # an earlier call on the same tensors, which then get this one's values in place
    backward_twice: bool | None = None  # whether a second backward pass follows, through the same graph
    batched: list[str] | None = None  # tensors whose rows also run in smaller batches, which must give the same bits

    @property
    def elements(self) -> int:
        """The size of its largest tensor."""
        return max(math.prod(recipe.filled_shape) for recipe in self.tensors.values())

    @property
    def plain(self) -> bool:
        """Whether its tensors are contiguous, or laid out as in the example."""
        recipes = [*self.tensors.values(), *self.upstream.values()]
        return all(recipe.layout in ("contiguous", GIVEN, HUGE) for recipe in recipes)

    @property
    def is_resized(self) -> bool:
        """Whether it has other sizes than its plain example."""
        return self.beyond is not None and any(".shape[" in name for name in self.options if self.options[name])

    @property
    def is_one_call(self) -> bool:
        return not (self.between or self.before or self.backward_twice or self.batched)

    def option(self, name: str, candidates: Iterable[Any]) -> Any:
        """An option's value. One that is stored by name is found again among the op's `candidates`."""
        stored = self.options[name]
        if not _is_named(stored):
            return stored
        for value in candidates:
            if stored_option(value) == stored:
                return value
        raise CannotVerify(f"the case has {name}={stored[_NAMED]}, which is no longer among that option's values")

    def made_plain(self) -> Case:
        tensors, upstream = (
            {name: one if one.layout == GIVEN else one.laid_out("contiguous") for name, one in recipes.items()}
            for recipes in (self.tensors, self.upstream)
        )
        return replace(self, tensors=tensors, upstream=upstream)

    def digest(self) -> int:
        return self._digest

    @cached_property
    def _digest(self) -> int:
        """The case's digest, which is kept since a check asks for it a dozen times."""
        fields = codec.encode(self)
        counted = {name: value for name, value in fields.items() if name in _ALWAYS_DIGESTED or value is not None}
        return int(hashlib.sha256(json.dumps(counted, sort_keys=True).encode()).hexdigest()[:12], 16)

    def describe(self, defaults: dict[str, Any] | None = None, values: dict[str, str] | None = None) -> str:
        """`values` spells out the tensors that are small enough."""
        values, otherwise = values or {}, ["defaults otherwise"] if defaults is not None else []
        defaults = defaults or {}
        parts = []
        for name, recipe in self.tensors.items():
            layout = "" if recipe.layout == "contiguous" else f" ({recipe.layout}, strides {recipe.strides})"
            shown = values[name] + layout if name in values else recipe
            parts.append(f"{name} is {self.aliases[name]}" if name in self.aliases else f"{name} {shown}")
        for name, value in self.options.items():
            if name not in defaults or stored_option(defaults[name]) != value:
                parts.append(f"{name}={value[_NAMED] if _is_named(value) else repr(value)}")
        for name, recipe in self.upstream.items() if self.requires_grad else ():
            if (recipe.values, recipe.layout) != ("ones", "contiguous"):
                parts.append(f"d_{name} {recipe}")
        return ", ".join([*parts, *([] if self.requires_grad else ["no gradient"]), *otherwise])
