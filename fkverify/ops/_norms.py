"""The cases that RMSNorm has with a residual and without."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Call
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe
from fkverify.references import rms_norm
from fkverify.references.model import Piece

EPS = 1e-6
# Heads, models' hidden sizes, each side of what a warp and a program hold, and some that fit nothing.
_SIZES = (1, 2, 7, 64, 128, 129, 256, 257, 1000, 1024, 4096, 5120, 8200, 16384, 16385)
_VALUES = ("normal", "ties", "large", "tiny", "near eps", "outliers", "zero rows", "one sign", "not finite")
AXES = {"weights": Axis("values", ("near 1", "any", "fp32")), "eps": Axis("option", (EPS, 1e-5, 0.3, 0.0))}


def weight_of(choice: Choice, dtype: str) -> Recipe:
    return Recipe.of([choice["size"]], "fp32" if choice["weights"] == "fp32" else dtype, choice["weights"])


def _draft(has_residual: bool, choice: Choice, dtype: str, most: int) -> Draft:
    size = choice["size"]
    shape = [min(choice["rows"], max(2, most // size)), size]
    inputs, outputs = (("input", "residual"), ("out", "total")) if has_residual else (("input",), ("out",))
    tensors = {name: Recipe.of(shape, dtype, choice["values"]) for name in inputs}
    tensors["weight"] = weight_of(choice, dtype)
    return Draft(tensors, dict.fromkeys(outputs, shape), {"eps": choice["eps"]})


def _rows(recipe: Recipe, rng: np.random.RandomState) -> Array:
    values = rng.standard_normal(recipe.shape)
    match recipe.values:
        case "near eps":  # so that it matters on which side of the root eps is added
            return values * EPS**0.5
        case "outliers":
            return regimes.with_outliers(rng, values, 1000)
        case "zero rows":
            return regimes.with_zero_rows(rng, values)
        case "one sign":  # so that the mean of g * n is not small
            return 3 + values
        case "not finite":
            return regimes.sprinkle(rng, values, [np.nan, np.inf, -np.inf], 0.2 / recipe.shape[-1])
    return regimes.draw(recipe.values, rng, recipe.shape, recipe.dtype)


def draw_weight(recipe: Recipe, rng: np.random.RandomState) -> Array:
    noise = rng.standard_normal(recipe.shape)
    return regimes.sprinkle(rng, 3 * noise, [0.0], 0.2) if recipe.values == "any" else 1 + noise / 4


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    weights = draw_weight(case.tensors["weight"], rng)
    return {name: weights if name == "weight" else _rows(recipe, rng) for name, recipe in case.tensors.items()}


def reference(call: Call) -> Iterator[Piece]:
    d_out, d_total = call.upstream.get("out"), call.upstream.get("total")
    return rms_norm.evaluate(**call.arguments, d_out=d_out, d_total=d_total, arithmetic=call.arithmetic)


def cases(has_residual: bool) -> Cases:
    return Cases(
        axes={
            "rows": Axis("size", (1, 0, 2, 7, 17, 33, 257), usual=7, any_size=True),
            "size": Axis("size", _SIZES, usual=129, any_size=True),
            "values": Axis("values", _VALUES),
            **AXES,
        },
        draft=partial(_draft, has_residual),
        fill=_fill,
        crossings=[{"values": ("tiny", "zero rows"), "eps": (0.0,)}],
        samples=[{"rows": 32, "size": 1024}],
        large=[{"rows": 64, "size": 4096}, {"rows": MANY_ROWS, "size": 16}],
        gpu_only=[{"rows": 2100, "size": 5120}, {"rows": 40000, "size": 128}, {"rows": 300, "size": 16384}],
    )
