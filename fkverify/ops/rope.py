"""The cases of rotary position embedding, on `q` and `k` of shape [batch, heads, tokens, size]."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result
from fkverify.declaring.op import Op
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe
from fkverify.references import rope as reference
from fkverify.references.model import Piece

_VALUES = ("normal", "ties", "cancelling", "large", "tiny", "subnormal", "whole range", "not finite")


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    batch, (q_heads, k_heads), size = choice["batch"], choice["heads"], choice["size"]
    tokens = min(choice["tokens"], max(1, most // (batch * q_heads * size)))
    shapes = {"q": [batch, q_heads, tokens, size], "k": [batch, k_heads, tokens, size]}
    tensors = {name: Recipe.of(shape, dtype, choice["values"]) for name, shape in shapes.items()}
    table_shape = [batch if choice["tables"] == "one for each sequence" else 1, tokens, size]
    table = Recipe.of(table_shape, "fp32" if choice["tables"] == "fp32" else dtype, choice["tables"])
    return Draft(tensors | {"cos": table, "sin": table}, {f"{name}_out": shape for name, shape in shapes.items()}, {})


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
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


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, upstream=call.upstream, arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="rope",
        arguments=(
            Argument("q", differentiable=True),
            Argument("k", differentiable=True),
            Argument("cos"),
            Argument("sin"),
        ),
        outputs=(Result("q_out"), Result("k_out")),
        reference=_reference,
    ),
    cases=Cases(
        axes={
            "batch": Axis("size", (1, 2, 3), usual=2),
            "tokens": Axis("size", (1, 0, 2, 7, 33, 130), usual=7, any_size=True),
            "heads": Axis("feature", ((4, 2), (1, 1), (3, 3), (7, 1), (32, 8))),  # of q and of k
            "size": Axis("feature", (16, 2, 6, 64, 80, 128, 258, 1024)),  # always even
            "values": Axis("values", _VALUES),
            "tables": Axis("values", ("shared", "one for each sequence", "unequal halves", "fp32")),
        },
        draft=_draft,
        fill=_fill,
        crossings=[{"values": ("cancelling",), "tables": ("fp32",)}],
        samples=[{"tokens": 64, "size": 64}],
        large=[{"tokens": 130, "heads": (32, 8), "size": 128}, {"tokens": MANY_ROWS, "heads": (1, 1), "size": 2}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.kernels.rope:rope",
            "torch": "fkverify.targets.pytorch:rope",
            "torch-compile": "fkverify.targets.pytorch:rope_compiled",
            "liger": "fkverify.targets.liger:rope",
        },
        ours=("triton",),
    ),
)
