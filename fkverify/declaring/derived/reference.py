"""A derived op's meaning: the user's function in float64, with a bound beside each element."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from fkverify.declaring import plain
from fkverify.declaring.derived.definition import Definition, require_known
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.numerics.bounds import Bounds, wide
from fkverify.records import dtypes
from fkverify.records.cases import Case
from fkverify.references.model import Arithmetic, Exact, Piece

# Products of four numbers of this size fit fp32. So a step that overflows is an `exp` or a division by what
# underflowed, and those have stable forms.
ORDINARY = 2.0**31


def _exact(result: Tensor, scale: Tensor, inputs: list[Tensor], arithmetic: Arithmetic) -> Exact:
    against = inputs[0] if inputs[0].shape == result.shape else None
    if not result.is_floating_point():
        return Exact(result, scale, against)
    value, nan_allowed = result.double(), None
    scale.masked_fill_(value.isnan(), math.inf)
    has_huge_input = any(((tensor.abs() > ORDINARY) & tensor.isfinite()).any() for tensor in inputs)
    if not (has_huge_input or arithmetic.stores_steps):
        is_ordinary = value.abs() < min(ORDINARY, torch.finfo(arithmetic.storage).max / 2)
        nan_allowed = scale.isinf() & ~is_ordinary
    if not any(tensor.isnan().any() for tensor in inputs):
        # A NaN is then the plain formula's, such as 0 / 0, and a kernel may do better.
        value = value.masked_fill(value.isnan(), 0.0)
    return Exact(value, scale, against, nan_allowed)


def bounded(meaning: Meaning, call: Call) -> Iterator[Piece]:
    """The reference of an op that has a plain form."""
    assert meaning.plain is not None
    inputs = [value.detach().double() for value in call.arguments.values() if isinstance(value, Tensor)]
    bounds = Bounds(call.arithmetic, inputs[0].device)
    results = plain.results_of(meaning, meaning.plain, call, wide, plain.under(bounds), call.results or None)
    for name, result in results.items():
        yield Piece(name, (), _exact(result, bounds.of(result), inputs, call.arithmetic))


def _formats(definition: Definition, position: int, case: Case) -> tuple[str, ...]:
    """The reference's own, which an option may decide. For indices either of the usual two will do."""
    options = {
        name: case.option(name, axis.values) for name, axis in definition.options.items() if name in case.options
    }
    dtype = definition.forms(options, case.dtype)[position].dtype
    return (*(() if dtype.is_floating_point else ("int64", "int32")), dtypes.short_name(dtype))


def meaning_of(definition: Definition, outputs: Sequence[str] | None, differentiable: Sequence[str] | None) -> Meaning:
    floats = [name for name in definition.shapes if name not in definition.integers]
    require_known("tensor", differentiable or (), list(definition.shapes))

    def tensor(name: str) -> Argument:
        role, format = (
            (Role.INPUT, definition.dtypes.get(name)) if name in floats else (Role.INDEX, definition.index_dtype(name))
        )
        return Argument(
            name, role, format=format, differentiable=name in (floats if differentiable is None else differentiable)
        )

    def output(position: int, name: str) -> Result:
        is_float = definition.forms({})[position].dtype.is_floating_point
        return Result(name, Role.OUTPUT if is_float else Role.INDEX, formats=partial(_formats, definition, position))

    options = (Argument(name, Role.OPTION, default=axis.base) for name, axis in definition.options.items())
    meaning: Meaning = Meaning(
        name=definition.name,
        arguments=(*map(tensor, definition.shapes), *options),
        outputs=tuple(output(*named) for named in enumerate(definition.output_names(outputs))),
        reference=lambda call: bounded(meaning, call),
        plain=definition.plain,
    )
    return meaning
