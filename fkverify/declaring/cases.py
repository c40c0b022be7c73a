"""How an op is tested: the axes along which its cases differ, and how a choice of them becomes tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.records.cases import LAYOUTS, Case, Recipe
from fkverify.records.profiles import Profile

# A prime past the grids that kernels cap themselves at: 4096, or 32 programs on each of an H100's 132 processors.
MANY_ROWS = 4513


@dataclass(frozen=True)
class Axis:
    """One way in which cases differ. `values` starts with the simplest, which is what a failure shrinks toward.

    An `option` axis has the name of its option, and is left at its first value for a target that does not name it.
    A `shape` or a `scalar` of an example lists only the example's value: others come from `Cases.beyond`.
    """

    kind: Literal["size", "values", "option", "layout", "feature", "configuration", "shape", "scalar"]
    values: Sequence[Any]
    usual: Any = ...  # its value while other axes are explored, if that is not the first
    any_size: bool = False  # whether sizes that are not listed are valid too, for a target that declines these
    # For values that may be past what a budget can judge: their milder forms, from the harshest down.
    milder: Mapping[Any, Sequence[Any]] = field(default_factory=dict)
    required: Sequence[int] = ()  # sizes that the user listed, each of which must run

    @property
    def base(self) -> Any:
        return self.values[0] if self.usual is ... else self.usual


class Draft(NamedTuple):
    """What an op makes of a choice. The verifier adds layouts, upstream gradients and a seed, and has a case."""

    tensors: dict[str, Recipe]
    outputs: dict[str, list[int]]  # their shapes
    options: dict[str, Any]
    aliases: dict[str, str] | None = None  # an input that is the same memory as another
    may_refuse: bool = False  # the shapes do not match, so an error is a right answer
    is_typical: bool = False  # it is an example or its like, and so a sample unless the verifier changes it
    beyond: str | None = None  # as in `Case`


class Listing(NamedTuple):
    """The cases that an op picks itself for one profile."""

    choices: list[Choice]  # each with only the axes that are not usual
    left_out: Mapping[str, str]  # what, and why
    missed: Mapping[str, str] = {}  # the same, of what the user asked for, so that the run cannot pass
    smallest: Choice = Choice({})  # each size at its least, which is among the choices
    # These two run as far as the profile's budget of work goes. The first gives each size's long values, beside others.
    long_sizes: Callable[[AxisValues], Mapping[str, Sequence[int]]] = lambda others: {}
    further: Sequence[Choice] = ()
    left_out_by: Callable[[Sequence[Choice]], Mapping[str, str]] = lambda ran: {}  # the choices that ran


@dataclass(frozen=True, kw_only=True)
class Cases:
    """The cases of an op.

    Every value of every axis is tried by itself. The lists below add to that; axes that they leave out are usual.
    """

    axes: Mapping[str, Axis]
    draft: Callable[[Choice, str, int], Draft]  # of a choice, a dtype and the most elements a tensor should have
    fill: Callable[
        [Case, np.random.RandomState], Mapping[str, Any]
    ]  # the values of a case's tensors: arrays or tensors
    crossings: Sequence[Mapping[str, Sequence[Any]]] = ()  # axes whose every combination is a case
    samples: Sequence[AxisValues] = ()  # the cases on which RMS error and bias are limited
    essential: Sequence[
        AxisValues
    ] = ()  # large cases that every profile runs, since an option has no effect without them
    large: Sequence[AxisValues] = ()  # cases of a real model's size, which `quick` leaves out
    gpu_only: Sequence[AxisValues] = ()  # more of those, which emulation would take minutes over
    huge: Sequence[AxisValues] = ()  # cases with a contiguous tensor past 2**31 elements
    untried: Mapping[str, str] = field(default_factory=dict)  # what all of these leave out, and why
    # For an op whose axes cannot all be afforded: its cases, in place of each value of each axis and of random ones.
    listed: Callable[[Profile], Listing] | None = None
    # Cases that add no rows: sizes that the profile cannot afford, and calls that leave an example behind.
    beyond: Callable[[Profile], Listing] | None = None
    other_values: Callable[[], AxisValues] | None = None  # for the same shapes; by default, those of another seed
    # The outputs' shapes for a case's values, or None if they are the draft's for all values.
    output_shapes: Callable[[Case, Mapping[str, Any]], Mapping[str, list[int]] | None] = lambda case, values: None
    empty: Sequence[AxisValues] | None = None  # cases with no elements; by default each size of 0
    layouts: Sequence[str] = LAYOUTS  # of the inputs, the usual one first
    has_new_inputs: bool = False  # whether each call gets new tensors, which may have the addresses of the last
    varies_layouts: bool = True  # whether an example's other layouts are tried where no contract speaks of them
    upstream: Sequence[str] = regimes.UPSTREAM  # the regimes of upstream gradients, the simplest first
    example: str | None = None  # the id of the comparison, for an op that is made of one
