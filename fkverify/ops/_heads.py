"""The cases that RoPE has with a norm and without, on `q` and `k` of shape [batch, heads, tokens, size]."""

from __future__ import annotations

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.cases import Axis, Draft
from fkverify.declaring.choice import Choice
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe

AXES = {
    "batch": Axis("size", (1, 2, 3), usual=2),
    "tokens": Axis("size", (1, 0, 2, 7, 33, 130), usual=7, any_size=True),
    "heads": Axis("feature", ((4, 2), (1, 1), (3, 3), (7, 1), (32, 8))),  # of q and of k
    "size": Axis("feature", (16, 2, 6, 64, 80, 128, 258, 1024)),  # always even
}
TABLES = Axis("values", ("shared", "one for each sequence", "unequal halves", "fp32"))


def draft(choice: Choice, dtype: str, most: int) -> Draft:
    batch, (q_heads, k_heads), size = choice["batch"], choice["heads"], choice["size"]
    tokens = min(choice["tokens"], max(1, most // (batch * q_heads * size)))
    shapes = {"q": [batch, q_heads, tokens, size], "k": [batch, k_heads, tokens, size]}
    tensors = {name: Recipe.of(shape, dtype, choice["values"]) for name, shape in shapes.items()}
    table_shape = [batch if choice["tables"] == "one for each sequence" else 1, tokens, size]
    table = Recipe.of(table_shape, "fp32" if choice["tables"] == "fp32" else dtype, choice["tables"])
    return Draft(tensors | {"cos": table, "sin": table}, {f"{name}_out": shape for name, shape in shapes.items()}, {})


def fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    table, regime = case.tensors["cos"], case.tensors["q"].values
    angles, half = rng.uniform(-np.pi, np.pi, table.shape), table.shape[-1] // 2
    if table.values != "unequal halves":
        angles[..., half:] = angles[..., :half]
    values = {"cos": np.cos(angles), "sin": np.sin(angles)}
    for name in ("q", "k"):
        shape = case.tensors[name].shape
        values[name] = regimes.draw("normal" if regime == "cancelling" else regime, rng, shape, case.dtype)
        if regime == "cancelling":  # each pair is turned onto the second axis
            turned = np.concatenate([values["sin"][..., :half], values["cos"][..., :half]], -1)[:, None]
            values[name] = np.tile(values[name][..., :half], 2) * turned
    return values
