"""Makes a case's tensors from its recipes, to the same bits on every machine."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring import regimes
from fkverify.declaring.op import Op
from fkverify.generating import captures
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype


def _rounded(values: Any, recipe: Recipe) -> Tensor:
    """The values in the recipe's dtype, with the repeats that a stride of 0 implies."""
    dtype = torch_dtype(recipe.dtype)
    tensor = values if isinstance(values, Tensor) else regimes.as_tensor(values, dtype)
    first = tuple(slice(None) if stride else slice(1) for stride in recipe.strides)
    return tensor.to(dtype)[first].expand(recipe.filled_shape).contiguous()


def materialise(op: Op, case: Case) -> dict[str, Tensor]:
    """The case's tensors and its upstream gradients, by name. They are made on the CPU, for every device."""
    rng = np.random.RandomState(case.seed % 2**32)
    if case.file is not None:
        values = captures.values(case)
    else:
        values = {name: _rounded(array, case.tensors[name]) for name, array in op.cases.fill(case, rng).items()}
    values |= {name: values[other] for name, other in case.aliases.items()}
    for name, recipe in case.upstream.items():
        if recipe.values == "ones":  # with no float64 array, since it may be large
            shape = recipe.shape if case.requires_grad else []  # or else nothing reads it
            upstream = torch.ones(shape, dtype=torch_dtype(recipe.dtype)).expand(recipe.shape)
        else:
            upstream = _rounded(regimes.draw(recipe.values, rng, recipe.shape, recipe.dtype), recipe)
        values[op.meaning.name_of_gradient(name)] = upstream
    return values
