"""What an op computes: its arguments and results, each with a role and a format, and its reference."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from fkverify.errors import CannotVerify
from fkverify.records.cases import Case
from fkverify.records.dtypes import FLOATS
from fkverify.references.model import Arithmetic, Piece, Wrong


class Role(Enum):
    """What an argument or a result is."""

    INPUT = "a float tensor that is only read"
    PARAMETER = "a float tensor that a model keeps from call to call"
    IN_PLACE = "a float tensor that the target may overwrite"
    INDEX = "a tensor of integers, whether an argument or an output"
    MASK = "a tensor of booleans"
    OPTION = "an argument that is no tensor"
    OUTPUT = "a float result of the forward pass"
    NUMBER = "a Python number that the forward pass returns"
    GRADIENT = "a result of the backward pass"


_MAY_HAVE_A_GRADIENT = (Role.INPUT, Role.PARAMETER)


@dataclass(frozen=True)
class Argument:
    """One argument of an op."""

    name: str
    role: Role = Role.INPUT
    _: KW_ONLY
    format: str | None = None  # None is the case's dtype
    differentiable: bool = False
    optional: bool = False  # a tensor that is passed by keyword, as every option is, and only if the target names it
    default: Any = None

    def __post_init__(self) -> None:
        if self.differentiable and self.role not in _MAY_HAVE_A_GRADIENT:
            raise CannotVerify(f"{self.name} cannot have a gradient: it is {self.role.value}")

    @property
    def by_keyword(self) -> bool:
        return self.optional or self.role is Role.OPTION


@dataclass(frozen=True)
class Result:
    """One output or gradient of an op."""

    name: str
    role: Role = Role.OUTPUT
    _: KW_ONLY
    # Those that it may have. None among them is the case's dtype.
    formats: tuple[str | None, ...] | Callable[[Case], tuple[str, ...]] = (None,)
    of: str | None = None  # the argument whose gradient it is
    is_constant: bool = False  # if it is the same for all inputs, as a module's count of its calls is

    def formats_in(self, case: Case) -> tuple[str, ...]:
        if self.of is not None:
            return (case.tensors[self.of].dtype,)
        return self.formats(case) if callable(self.formats) else tuple(name or case.dtype for name in self.formats)

    def shape_in(self, case: Case) -> list[int]:
        return (case.upstream[self.name] if self.of is None else case.tensors[self.of]).shape


class Call(NamedTuple):
    """What a reference is given."""

    arguments: dict[str, Any]  # tensors and options, by name
    upstream: dict[str, Tensor]  # by output; empty if no gradient is wanted
    arithmetic: Arithmetic
    results: dict[str, Tensor]  # the target's own, for an op with several right answers


Plain = Callable[[dict[str, Any]], Sequence[Tensor]]  # an op in plain PyTorch: from arguments by name to its outputs


def free_name(wanted: str, taken: Collection[str]) -> str:
    """A name that is not taken, for what the verifier makes up. So an op may use any name itself."""
    return free_name(f"{wanted}'", taken) if wanted in taken else wanted


@dataclass(frozen=True, kw_only=True)
class Meaning:
    """What an op computes."""

    name: str
    arguments: tuple[Argument, ...]  # in the order of the call
    outputs: tuple[Result, ...]
    reference: Callable[[Call], Iterator[Piece | Wrong]]
    dtypes: tuple[str, ...] = FLOATS
    # For an op with two elementwise inputs, whose every pair can be swept: one element of its output, in mpmath.
    pairwise: Callable[[Any, Any], Any] | None = None
    # Whether a target may be for inference. Gradients that it refuses or lacks are then not covered, and no finding.
    backward_optional: bool = False
    plain: Plain | None = None  # if the reference is made from one

    @cached_property
    def positional(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.arguments if not argument.by_keyword)

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        """The defaults of the options and the optional tensors."""
        return {argument.name: argument.default for argument in self.arguments if argument.by_keyword}

    @cached_property
    def optional_tensors(self) -> tuple[str, ...]:
        return tuple(argument.name for argument in self.arguments if argument.optional)

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(output.name for output in self.outputs)

    def with_role(self, role: Role) -> tuple[str, ...]:
        """The arguments that have it."""
        return tuple(argument.name for argument in self.arguments if argument.role is role)

    def name_of_gradient(self, tensor: str) -> str:
        """The name of a tensor's gradient in rows and findings. Of an output, it is the upstream gradient."""
        return free_name(f"d_{tensor}", [*(argument.name for argument in self.arguments), *self.output_names])

    @cached_property
    def gradients(self) -> Mapping[str, Result]:
        """The gradients as results, by argument."""
        names = (argument.name for argument in self.arguments if argument.differentiable)
        return {name: Result(self.name_of_gradient(name), Role.GRADIENT, of=name) for name in names}

    @cached_property
    def results(self) -> Mapping[str, Result]:
        """The outputs and the gradients, by their own names."""
        return {result.name: result for result in (*self.outputs, *self.gradients.values())}
