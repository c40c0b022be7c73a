"""A call of a target whose sizes can be grown: a comparison's example, or a case of a declared op."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.comparing.declaration import Declaration
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.errors import Rejected
from fkverify.generating.tensors import materialise
from fkverify.records.cases import Case
from fkverify.records.dtypes import torch_dtype

Sizes = dict[str, int]
Prepared = tuple[dict[str, Tensor], Callable[[], Any]]  # a call's tensors by name, and the function that makes it


@dataclass(frozen=True)
class Growable:
    """A call that can grow: its sizes by name, and a way to prepare it at others."""

    usual: Sizes
    allowed: Sizes  # the largest of each that the user has listed, if any
    prepare: Callable[[Sizes], Prepared]  # sizes that are left out are as usual


def of_comparison(declaration: Declaration, dtype: str) -> Growable:
    inputs, gradients = declaration.inputs, declaration.op.meaning.gradients
    casts = {torch_dtype(declaration.dtype): torch_dtype(dtype)}
    usual = {name: axis.base for name, axis in inputs.size_axes.items()}
    for name, size in inputs.shapes.items():
        with contextlib.suppress(Rejected):  # it is fixed
            inputs.options({name: 2 * size})
            usual[name] = size

    def prepare(sizes: Sizes) -> Prepared:
        options = inputs.options(sizes)
        tensors = {
            name: tensor.detach().to(casts.get(tensor.dtype, tensor.dtype)).requires_grad_(name in gradients)
            for name, tensor in inputs.tensors(options).items()
        }
        return tensors, partial(declaration.target.function, *tensors.values(), **options)

    return Growable(usual, {name: max(axis.values) for name, axis in inputs.size_axes.items()}, prepare)


def of_case(op: Op, target: Target, case: Case) -> Growable:
    """The rows of its first tensor grow, and with them those of each tensor that has as many."""
    values = materialise(op, case)
    first, recipe = next(iter(case.tensors.items()))
    name, usual_rows = f"{first}.shape[0]", recipe.shape[:1]

    def with_rows(tensor: Tensor, rows: int) -> Tensor:
        has_rows = usual_rows and list(tensor.shape[:1]) == usual_rows
        return tensor.index_select(0, torch.arange(rows) % len(tensor)) if has_rows else tensor.detach()

    def prepare(sizes: Sizes) -> Prepared:
        rows = sizes.get(name, sum(usual_rows))
        tensors = {key: with_rows(values[key], rows).requires_grad_(key in case.requires_grad) for key in case.tensors}
        args, options = target.bind(op, case, tensors)
        return tensors, partial(target.function, *args, **options)

    return Growable(dict(zip([name], usual_rows, strict=False)), {}, prepare)
