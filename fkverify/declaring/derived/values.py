"""The values of a derived op's float tensors."""

from __future__ import annotations

import numpy as np
import torch

from fkverify.declaring import masking, regimes
from fkverify.declaring.cases import Axis
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Recipe
from fkverify.records.dtypes import torch_dtype

ON_LONG_ROWS = ("ties", "large", "offset", "tiny", "subnormal", "wide", "whole range", masking.MASKED)
REGIMES = ("normal", *ON_LONG_ROWS, "one offset", "outliers", "zero rows", masking.UNUSED)
# The sizes at which a harsh regime is tried again, if the budget cannot judge it as it is.
_MILDER = {
    "large": (64, 16, 4, 2),
    "offset": (256, 32, 8, 2),
    "one offset": (256, 32, 8, 2, 0.5),
    "outliers": (32, 8),
    "wide": (8, 2),
    "whole range": (2**48, 2**24, 2**12, 128, 16, 4),
}
_LIMITED = " to "
AXIS = Axis(
    "values", REGIMES, milder={name: [f"{name}{_LIMITED}{size}" for size in sizes] for name, sizes in _MILDER.items()}
)


def draw(recipe: Recipe, rng: np.random.RandomState) -> Array:
    (regime, _, limit), shape = recipe.values.partition(_LIMITED), recipe.shape
    size = min(float(limit or 0), torch.finfo(torch_dtype(recipe.dtype)).max)
    if regime == "offset":  # one large mean a row, which a one-pass variance or a softmax with no maximum loses
        noise, highest = rng.standard_normal(shape), size or 2048
        return noise + regimes.spread(rng, [*shape[:-1], 1][: len(shape)], highest / 128, highest)
    if regime == "one offset":  # for the whole tensor, and so for any group of rows
        return rng.standard_normal(shape) + (size or 1000)
    if regime == "outliers":
        return regimes.with_outliers(rng, np.asarray(rng.standard_normal(shape)), size or 1000)
    if regime == "zero rows":
        return regimes.with_zero_rows(rng, np.asarray(rng.standard_normal(shape)))
    if regime in (masking.MASKED, masking.UNUSED):  # `masking` puts those in
        return rng.standard_normal(shape)
    if regime == "wide":
        return regimes.spread(rng, shape, 2.0**-10, size or 32)
    if regime == "large" and size:
        return size * rng.standard_normal(shape)
    if regime == "whole range" and size:
        return regimes.spread(rng, shape, min(1 / size, 2.0**-14), size)
    return regimes.draw(recipe.values, rng, shape, recipe.dtype)
