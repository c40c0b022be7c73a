"""The cases of the mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fkverify.declaring import regimes
from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice, Extent
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.declaring.regimes import Array
from fkverify.ops import _matrices
from fkverify.records.cases import HUGE, Case, Recipe
from fkverify.references import moe as reference
from fkverify.references import moe_gradients
from fkverify.references.model import Piece


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    size, top_k, values = choice["hidden size"], choice["top_k"], choice["values"]
    huge = choice.extent is Extent.HUGE
    inner = min(choice["intermediate size"], max(8, most // max(1, 32 * size)))
    experts = choice["experts"] if huge else min(choice["experts"], max(3, most // max(1, 4 * size * inner)))
    tokens = min(choice["tokens"], max(3, 2 * most // max(1, max(size, 16) * max(inner, 16) * top_k)))
    weights_dtype = dtype if choice["weights"] != "fp32" else "fp32"
    layout = HUGE if huge else "contiguous"  # weights past 2**31 elements, of which only the last expert's are used
    tensors = {
        "x": Recipe.of([tokens, size], dtype, values),
        "gate_up_proj": Recipe.of([experts, 2 * inner, size], dtype, values, layout),
        "down_proj": Recipe.of(
            [experts, size, inner], dtype, values if values in ("positive", "ties") else "normal", layout
        ),
        "top_k_index": Recipe.of([tokens, top_k], "int64", choice["routing"]),
        "top_k_weights": Recipe.of([tokens, top_k], weights_dtype, choice["weights"]),
    }
    return Draft(tensors, {"out": [tokens, size]}, {})


def _routing(recipe: Recipe, experts: int, rng: np.random.RandomState) -> Array:
    tokens, top_k = recipe.shape
    match recipe.values:
        case "all on the last":
            return np.full(recipe.shape, experts - 1)
        case "repeated":
            return rng.randint(0, experts, (tokens, 1 + top_k // 2))[:, np.arange(top_k) // 2]
    popularity = {"skewed": -3 * np.log(1 + rng.permutation(experts)), "every other empty": np.arange(experts) % 2 * 50}
    ranking = np.argsort(-rng.gumbel(size=(tokens, experts)) - popularity.get(recipe.values, 0), axis=1, kind="stable")
    return ranking[:, np.arange(top_k) % experts]


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    tensors = case.tensors
    weights = rng.uniform(0.05, 1, tensors["top_k_weights"].shape)
    return {
        "x": _matrices.inputs(tensors["x"], rng),
        "gate_up_proj": _matrices.weights(tensors["gate_up_proj"], rng),
        "down_proj": _matrices.weights(tensors["down_proj"], rng),
        "top_k_index": _routing(tensors["top_k_index"], tensors["down_proj"].shape[0], rng),
        "top_k_weights": regimes.sprinkle(rng, weights, [0.0, -1.5], 0.5 * (tensors["top_k_weights"].values == "any")),
    }


def _reference(call: Call) -> Iterator[Piece]:
    yield from reference.moe(**call.arguments, arithmetic=call.arithmetic)
    if call.upstream:
        wanted = call.results or moe_gradients.MOE_GRADIENTS
        yield from moe_gradients.moe(
            **call.arguments, d_out=call.upstream["out"], wanted=wanted, arithmetic=call.arithmetic
        )


OP = Op(
    meaning=Meaning(
        name="moe",
        arguments=(
            Argument("x", differentiable=True),
            Argument("gate_up_proj", Role.PARAMETER, differentiable=True),
            Argument("down_proj", Role.PARAMETER, differentiable=True),
            Argument("top_k_index", Role.INDEX, format="int64"),
            Argument("top_k_weights", differentiable=True),
        ),
        outputs=(Result("out"),),
        reference=_reference,
        backward_optional=True,
    ),
    cases=Cases(
        axes={
            "tokens": Axis("size", (1, 0, 2, 7, 16, 17, 33, 65, 129, 200), usual=7, any_size=True),
            "hidden size": Axis("size", (1, 2, 7, 8, 31, 40, 64, 136, 264), usual=40),
            "intermediate size": Axis("size", (1, 2, 7, 8, 24, 33, 64, 136), usual=24),
            "experts": Axis("size", (1, 2, 3, 8, 60, 257), usual=3),
            "top_k": Axis("size", (1, 2, 3, 8), usual=2),
            "values": Axis("values", _matrices.VALUES),
            "routing": Axis("values", ("uniform", "skewed", "all on the last", "every other empty", "repeated")),
            "weights": Axis("values", ("positive", "any", "fp32")),
        },
        draft=_draft,
        fill=_fill,
        crossings=[{"routing": ("skewed", "all on the last"), "tokens": (33, 200), "experts": (8,)}],
        samples=[{"tokens": 128, "hidden size": 128, "intermediate size": 64, "top_k": 1}],
        large=[
            {"tokens": 1100, "hidden size": 16, "intermediate size": 16, "routing": "all on the last"},
            {"tokens": 600, "hidden size": 8, "intermediate size": 8, "experts": 300, "top_k": 8, "routing": "skewed"},
            {"tokens": 2, "hidden size": 1024, "intermediate size": 512, "experts": 2, "values": "positive"},
            # The least that takes Hopper's tiles for training: over 256 rows an expert, and both sizes from 128 up.
            {"tokens": 520, "hidden size": 136, "intermediate size": 128, "experts": 2, "top_k": 1},
            {"tokens": MANY_ROWS, "hidden size": 8, "intermediate size": 8, "top_k": 1},
        ],
        gpu_only=[{"tokens": 700, "hidden size": 1024, "intermediate size": 704, "experts": 8, "routing": "skewed"}],
        huge=[
            {
                "tokens": 1,
                "hidden size": 1024,
                "intermediate size": 512,
                "experts": 2049,
                "top_k": 1,
                "routing": "all on the last",
                "gradients": "x",  # those of the weights would be 6 GiB of zeros
            }
        ],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.kernels.moe:moe",
            "torch": "fkverify.targets.pytorch:moe",
            "liger": "fkverify.targets.liger:moe",
        },
        ours=("triton",),
    ),
)
