"""The cases of the choice of experts."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch

from fkverify.declaring import regimes
from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.declaring.regimes import Array
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype
from fkverify.references import route as reference
from fkverify.references.model import Piece, Wrong

_VALUES = (
    *("normal", "ties", "near ties", "zeros", "large", "very negative", "offset", "tiny", "masked"),
    *("whole range", "a NaN", "a NaN row", "not finite"),
)
_BIAS_DEVIATIONS = {"small": 0.1, "large": 10}  # scores lie between 0 and 1: one reorders a few, the other decides


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    experts = choice["experts"]
    tokens, top_k = min(choice["tokens"], max(1, most // experts)), min(choice["top_k"], experts)
    tensors = {"logits": Recipe.of([tokens, experts], dtype, choice["values"])}
    if choice["bias"]:
        tensors["bias"] = Recipe.of([experts], "fp32", choice["bias"])
    options = {"top_k": top_k, "scoring": choice["scoring"], "renormalize": choice["renormalize"]}
    return Draft(tensors=tensors, outputs={"weights": [tokens, top_k], "indices": [tokens, top_k]}, options=options)


def _logits(recipe: Recipe, rng: np.random.RandomState) -> Array:
    shape, logits = recipe.shape, 2 * rng.standard_normal(recipe.shape)
    match recipe.values:
        case "normal":
            return logits
        case "near ties":  # a row is one value, give or take 3 eps
            return logits[:, :1] * (1 + rng.randint(-3, 4, shape) * torch.finfo(torch_dtype(recipe.dtype)).eps)
        case "zeros":
            return 0 * logits
        case "very negative":  # sigmoids that are tiny, or underflow
            return logits - rng.uniform(20, 200, (shape[0], 1))
        case "offset":  # far enough for a plain `exp` to overflow, and within fp16's range
            return logits + regimes.spread(rng, (shape[0], 1), 100, 3e4)
        case "masked":  # a row's share may pass 1, so some rows have fewer experts left than are asked for
            masked = rng.uniform(size=shape) < rng.uniform(0.5, 1.2, (shape[0], 1))
            always_left = np.arange(shape[1]) == shape[1] // 2
            return np.where(masked & ~always_left, -np.inf, logits)
        case "a NaN":
            logits[:1, rng.randint(shape[1])] = np.nan
            return logits
        case "a NaN row":
            logits[:1] = np.nan
            return logits
    return regimes.draw(recipe.values, rng, shape, recipe.dtype)


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    values = {"logits": _logits(case.tensors["logits"], rng)}
    if bias := case.tensors.get("bias"):
        if bias.values in _BIAS_DEVIATIONS:
            values["bias"] = _BIAS_DEVIATIONS[bias.values] * rng.standard_normal(bias.shape)
        else:  # two values, so that equal logits still tie
            values["bias"] = rng.choice([0.0, 0.25], bias.shape)
    return values


def _reference(call: Call) -> Iterator[Piece | Wrong]:
    if "indices" in call.results:  # otherwise they are malformed, which is a finding of its own
        yield from reference.evaluate(
            **call.arguments,
            indices=call.results["indices"],
            d_weights=call.upstream.get("weights"),
            arithmetic=call.arithmetic,
        )


_SAMPLE = {"tokens": 512, "experts": 16, "top_k": 8}  # 4096 weights

OP = Op(
    meaning=Meaning(
        name="route",
        arguments=(
            Argument("logits", differentiable=True),
            Argument("top_k", Role.OPTION, default=1),
            Argument("scoring", Role.OPTION, default="softmax"),
            Argument("renormalize", Role.OPTION, default=True),
            Argument("bias", Role.PARAMETER, format="fp32", optional=True),
        ),
        outputs=(
            Result("weights", formats=("fp32",)),
            Result("indices", Role.INDEX, formats=("int64", "int32")),
        ),
        reference=_reference,
    ),
    cases=Cases(
        axes={
            "tokens": Axis("size", (1, 0, 2, 7, 33, 129), usual=7, any_size=True),
            # Those of real models, and one past the powers of two that tiles have.
            "experts": Axis("size", (1, 2, 3, 8, 33, 60, 64, 65, 128, 160, 256, 257, 384, 1025), usual=33),
            "values": Axis("values", _VALUES),
            "top_k": Axis("option", (1, 2, 3, 6, 8, 33), usual=3),
            "scoring": Axis("option", ("softmax", "sigmoid")),
            "renormalize": Axis("option", (True, False)),
            "bias": Axis("option", (None, "small", "large", "two values")),
        },
        draft=_draft,
        fill=_fill,
        crossings=[
            {"values": _VALUES[1:], "scoring": ("sigmoid",)},
            {"values": ("ties", "large", "a NaN row"), "bias": ("two values",)},
            {"values": ("large", "offset"), "renormalize": (False,), "scoring": ("softmax", "sigmoid")},
            {"bias": ("small",), "bias layout": ("stepped", "expanded")},
        ],
        samples=[{**_SAMPLE, "renormalize": False}, {**_SAMPLE, "scoring": "sigmoid", "bias": "small"}],
        large=[{"tokens": 512, "experts": 256, "top_k": 8}, {"tokens": MANY_ROWS, "experts": 8}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.kernels.router:route",
            "torch": "fkverify.targets.pytorch:route",
            "torch-compile": "fkverify.targets.pytorch:route_compiled",
        },
        ours=("triton",),
    ),
)
