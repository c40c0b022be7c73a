"""How an op is declared to the verifier, which knows no op of its own."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from fkverify import context, sources
from fkverify.cases import Case, Recipe
from fkverify.dtypes import FLOATS
from fkverify.references.model import Arithmetic, Piece, Wrong

Choice = dict[str, Any]  # a value for each axis
# A prime past the grids that kernels cap themselves at: 4096, or 32 programs on each of an H100's 132 processors.
MANY_ROWS = 4513


@dataclass(frozen=True)
class Axis:
    """One way in which cases differ. `values` starts with the simplest, which is what a failure shrinks toward.

    An `option` axis has the name of its option, and is left at its first value for a target that does not name it.
    """

    kind: Literal["size", "values", "option", "layout", "feature"]
    values: Sequence[Any]
    usual: Any = ...  # its value while other axes are explored, if that is not the first
    any_size: bool = False  # whether sizes that are not listed are valid too, for a target that declines these
    # For values that may be past what a budget can judge: stand-ins, from the harshest down.
    milder: Mapping[Any, Sequence[Any]] = field(default_factory=dict)

    @property
    def base(self) -> Any:
        return self.values[0] if self.usual is ... else self.usual


class Draft(NamedTuple):
    """What an op makes of a choice. The verifier adds layouts, upstream gradients and a seed."""

    tensors: dict[str, Recipe]
    outputs: dict[str, list[int]]
    options: dict[str, Any]
    aliases: dict[str, str] | None = None
    may_refuse: bool = False


class Call(NamedTuple):
    """What a reference is given."""

    arguments: dict[str, Any]  # tensors and options, by name
    upstream: dict[str, Tensor]  # empty if no gradient is wanted
    arithmetic: Arithmetic
    results: dict[str, Tensor]  # the target's own, for an op with several right answers


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    differentiable: tuple[str, ...]
    options: Mapping[str, Any]  # with their defaults
    axes: Mapping[str, Axis]
    draft: Callable[[Choice, str, int], Draft]  # of a choice, a dtype and the most elements a tensor should have
    fill: Callable[[Case, np.random.RandomState], dict[str, np.ndarray[Any, Any]]]
    reference: Callable[[Call], Iterator[Piece | Wrong]]
    output_dtypes: Callable[[str, str], tuple[str, ...]] = lambda output, dtype: (dtype,)
    tensor_options: tuple[str, ...] = ()
    discrete: tuple[str, ...] = ()  # outputs that are integers
    crossings: Sequence[Mapping[str, Sequence[Any]]] = ()  # axes whose every combination is a case
    samples: Sequence[Choice] = ()  # the cases on which RMS error and bias are limited
    large: Sequence[Choice] = ()  # cases of a real model's size, which `quick` leaves out
    gpu_only: Sequence[Choice] = ()  # more of those, which emulation would take minutes over
    huge: Sequence[Choice] = ()  # cases with a contiguous tensor past 2**31 elements
    targets: Mapping[str, str | Callable[..., Any]] = field(default_factory=dict)  # built-in name: "module:function"
    ours: tuple[str, ...] = ()  # which of those are our kernels; the first is the default target
    # Those that are in CuTe DSL, and so need a GPU: the "module:function" that compiles them for an architecture.
    cute: Mapping[str, str] = field(default_factory=dict)
    cute_architectures: tuple[str, ...] = ("sm_80", "sm_90", "sm_100", "sm_103", "sm_120")
    dtypes: tuple[str, ...] = FLOATS
    # For targets of ours that in the other dtypes run the same kernels as the default target.
    target_dtypes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # For an op with two elementwise inputs, whose every pair can be swept: one element of its output, in mpmath.
    pairwise: Callable[[Any, Any], Any] | None = None
    home: str = ""  # the module that made it, if it is not one of ours
    untried: Mapping[str, str] = field(default_factory=dict)  # what its cases leave out, and why
    # Whether a target may be for inference. Gradients that it refuses or lacks are then not covered, and no finding.
    backward_optional: bool = False

    def __post_init__(self) -> None:
        context.declared_ops.add(self.name)

    @staticmethod
    def from_reference(
        name: str,
        reference: Callable[..., Any],
        shapes: Mapping[str, str],
        options: Mapping[str, Sequence[Any]] | None = None,
        *,
        sizes: Mapping[str, Sequence[int]] | None = None,
        values: Mapping[str, Any] | None = None,
        integers: Mapping[str, str | int] | None = None,
        dtypes: Mapping[str, object] | None = None,
        outputs: Sequence[str] | None = None,
        differentiable: Sequence[str] | None = None,
    ) -> Op:
        """An op from a `reference` in plain PyTorch, which takes the tensors of `shapes` and then `options`.

        A shape names its sizes: "rows cols", "rows 2*cols", "rows 3". `options` and `sizes` list the values to try.
        `values` gives a tensor a range (low, high), or a function of a NumPy `RandomState` and the shape. A tensor in
        `integers` holds indices below a size or a number. `dtypes` fixes a tensor's dtype. `outputs` names the results.
        Every float tensor is `differentiable` by default. The reference's own steps give each element's scale.
        """
        from fkverify import derived

        home = sys._getframe(1).f_globals.get("__name__", "")
        given = options, sizes, values, integers, dtypes, outputs, differentiable
        return derived.from_reference(name, reference, shapes, *given, home)

    @property
    def results(self) -> tuple[str, ...]:
        """The outputs and the gradients."""
        return *self.outputs, *(f"d_{name}" for name in self.differentiable)

    @property
    def source(self) -> str:
        """What `ops.load` can find it by in another process, if anything."""
        return sources.global_name(self, self.home) or self.name

    def why_not_runnable(self, target: str, has_gpu: bool) -> str | None:
        if target in self.cute and not has_gpu:
            return "CuTe DSL kernels need a GPU"
        if target in self.cute and importlib.util.find_spec("cutlass") is None:
            return 'CuTe DSL is not installed (pip install ".[cute]")'
        return None
