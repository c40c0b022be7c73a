"""The cases of the last layer and cross-entropy in one."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.declaring.regimes import Array
from fkverify.ops import _matrices, _targets
from fkverify.records.cases import Case, Recipe
from fkverify.references import linear_cross_entropy as reference
from fkverify.references.model import Piece

_VALUES = ("normal", "positive", "cancelling", "outliers", "ties", "wide", "large", "tiny", "confident")
_MARGIN = 14  # by which a confident row's target leads: its loss is then subnormal in fp16


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    classes = choice["classes"]
    size = min(choice["hidden size"], max(8, most // classes))
    rows = min(choice["rows"], max(2, most // max(classes, size)))
    tensors = {
        "input": Recipe.of([rows, size], dtype, choice["values"]),
        "linear_weight": Recipe.of([classes, size], dtype, choice["values"]),
    }
    if choice["linear_bias"]:
        tensors["linear_bias"] = Recipe.of([classes], dtype, choice["linear_bias"])
    return _targets.draft(choice, dtype, tensors, rows)


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    x, weight, bias = (case.tensors.get(name) for name in ("input", "linear_weight", "linear_bias"))
    assert x is not None and weight is not None
    classes = weight.shape[0]
    target = _targets.draw(case, rng, classes)
    values = {"linear_weight": 2 * _matrices.weights(weight, rng)}
    if x.values == "confident":
        own = values["linear_weight"][target]
        values["input"] = own * _MARGIN / (own**2).sum(1, keepdims=True).clip(0.1)
    else:
        values["input"] = _matrices.inputs(x, rng)
    if bias is not None:
        values["linear_bias"] = rng.standard_normal(classes) + 300 * (bias.values == "offset")
        if bias.values == "masked":  # whole tiles of -inf, in classes that are no row's target
            values["linear_bias"][~np.isin(np.arange(classes), target) & (np.arange(classes) < 0.7 * classes)] = -np.inf
    return values | _targets.fill(case, rng, target, classes)


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, d_loss=call.upstream.get("loss"), arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="linear_cross_entropy",
        arguments=(
            Argument("input", differentiable=True),
            Argument("linear_weight", Role.PARAMETER, differentiable=True),
            Argument("target", Role.INDEX, format="int64"),
            Argument("linear_bias", Role.PARAMETER, differentiable=True, optional=True),
            *_targets.OPTIONS,
        ),
        outputs=(Result("loss", formats=("fp32", None)),),
        reference=_reference,
    ),
    cases=Cases(
        axes={
            "rows": Axis("size", (1, 0, 2, 7, 64, 65, 129, 300), usual=7, any_size=True),
            "classes": Axis("size", (1, 2, 7, 61, 64, 256, 257, 1000, 2049), usual=61, any_size=True),
            "hidden size": Axis("size", (1, 2, 7, 8, 31, 40, 64, 136, 264), usual=40),
            "values": Axis("values", _VALUES),
            "linear_bias": Axis("option", (None, "normal", "offset", "masked")),
            **_targets.AXES,
        },
        draft=_draft,
        fill=_fill,
        crossings=[
            # More rows than features, so that a kernel cannot keep all logits in the memory of the weight's gradient.
            {"rows": (40,), "classes": (1600,), "hidden size": (16,), "ignore_index": ((-100, ""), (-100, "some"))},
            {"linear_bias": ("masked",), "classes": (1000,)},
            {"reduction": ("none",), "d_loss": ("with zeros", "loss scale")},
            {"reduction": ("none",), "d_loss layout": ("stepped", "expanded")},
        ],
        samples=[{"rows": 128, "classes": 512, "hidden size": 64}],
        large=[
            {"rows": 300, "classes": 4100, "hidden size": 72, "ignore_index": (-100, "some")},
            {"rows": 3, "classes": 50257, "hidden size": 16, "reduction": "none"},
            {"rows": MANY_ROWS, "classes": 8, "hidden size": 8, "reduction": "none", "ignore_index": (-100, "some")},
        ],
        gpu_only=[{"rows": 1100, "classes": 32000, "hidden size": 264, "ignore_index": (-100, "some")}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:linear_cross_entropy_triton",
            "cute": "fkverify.targets.ours:linear_cross_entropy_cute",
            "torch": "fkverify.targets.pytorch:linear_cross_entropy",
            "torch-compile": "fkverify.targets.pytorch:linear_cross_entropy_compiled",
            "liger": "fkverify.targets.liger:linear_cross_entropy",
        },
        ours=("triton", "cute"),
        cute={"cute": "fkverify.targets.ours_cute:linear_cross_entropy"},
        cute_architectures=("sm_90",),
        target_dtypes={"cute": ("bf16", "fp16")},
    ),
)
