"""Values that hurt a matrix product: pairs of an input and a weight, both with K last."""

from __future__ import annotations

import numpy as np
import torch

from fkverify.declaring import regimes
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe

VALUES = (
    *("normal", "positive", "cancelling", "outliers", "ties", "wide", "large", "tiny"),
    *("subnormal weights", "huge weights", "not finite"),
)


def _info(recipe: Recipe) -> torch.finfo:
    return torch.finfo(regimes.torch_dtype(recipe.dtype))


def inputs(recipe: Recipe, rng: np.random.RandomState) -> Array:
    shape, info = recipe.shape, _info(recipe)
    values, half = rng.standard_normal(shape), shape[-1] // 2
    match recipe.values:
        case "positive":
            return abs(values)
        case "cancelling":  # the sum rises over the first half and falls back
            values = abs(values)
            values[..., half : 2 * half] = -values[..., :half]
            return values
        case "outliers":  # as in a trained model, a few channels are far larger than the rest
            return values * np.where(rng.uniform(size=shape[-1]) < 0.02, 100, 1)
        case "wide":
            return regimes.spread(rng, shape, 2.0**-14, 8)
        case "large":
            return 30 * values
        case "tiny":
            return values * info.tiny**0.25
        case "subnormal weights":
            return values * info.max / 16
        case "huge weights":
            return values * 4 / info.max**0.9
        case "not finite":
            return regimes.sprinkle(rng, values, [np.nan, np.inf, -np.inf], 0.3 / max(1, shape[-1]))
    return regimes.draw(recipe.values, rng, shape, recipe.dtype)


def weights(recipe: Recipe, rng: np.random.RandomState) -> Array:
    shape, info = recipe.filled_shape, _info(recipe)
    values, half = rng.standard_normal(shape) / max(1, shape[-1]) ** 0.5, shape[-1] // 2
    match recipe.values:
        case "positive":
            return abs(values)
        case "cancelling":
            values = abs(values)
            values[..., half : 2 * half] = values[..., :half] * (1 + rng.standard_normal(half) / 64)
            return values
        case "ties":
            return regimes.draw("ties", rng, shape, recipe.dtype) / 8
        case "wide":
            return regimes.spread(rng, shape, 2.0**-20, 1)
        case "subnormal weights":
            return regimes.spread(rng, shape, info.tiny * info.eps, info.tiny * 4)
        case "huge weights":
            return regimes.sprinkle(rng, values * info.max / 8, [info.max, -info.max], 1 / max(4, shape[-1]))
        case "not finite":
            return regimes.sprinkle(rng, values, [np.nan, np.inf, -np.inf], 0.1 / max(1, shape[-1]))
    return values


def fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    """The values of a case whose input is `x`, and whose other tensors are weights."""
    return {name: (inputs if name == "x" else weights)(recipe, rng) for name, recipe in case.tensors.items()}
