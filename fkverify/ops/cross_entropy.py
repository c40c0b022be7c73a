"""Cross-entropy's cases. Logits are always [rows, classes]: libraries disagree on what more dimensions mean."""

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
from fkverify.ops import _targets
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype
from fkverify.references import cross_entropy as reference
from fkverify.references.model import Piece

# Counts of classes at and beside the powers of two that tiles have, and some primes between them.
_EDGES = (1, 2, 3, 7, 8, 17, 61, 128, 129, 257, 1000, 1024, 2048, 2049, 4099, 8192, 16385, 32770)
# Those of Llama 2, GPT-2, Llama 3, Qwen 2 and Gemma 3.
_VOCABULARIES = (32000, 50257, 128256, 151936, 262144)
# How far the target's logit leads. The loss is then subnormal in fp16; lost beside 1 in fp32; near or below fp32's
# smallest numbers.
_MARGINS = {"confident": (11.5, 12.5), "very confident": (17, 45), "certain": (80, 110)}
# What is added to a whole row. In fp32, lse - x then loses some digits; all of them; and lse**2 may overflow.
_OFFSETS = {"offset": (500.0, 6e4), "far offset": (6e7, 2e8), "huge offset": (1e12, 1e37)}
_VALUES = (
    *("normal", "zeros", "ties", *_MARGINS, "confidently wrong", *_OFFSETS, "rising", "large", "tiny", "subnormal"),
    *("masked", "masked start", "masked end", "masked with the lowest", "whole range", "a NaN"),
)
_LN_2 = 0.7  # roughly: from a count of bits to a natural logarithm
_SPREAD = 3  # the deviation of ordinary logits
_MASKED_SHARE = 0.7  # of the classes other than the target


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    classes = choice["classes"]
    rows = min(choice["rows"], max(1, most // classes))
    return _targets.draft(choice, dtype, {"logits": Recipe.of([rows, classes], dtype, choice["values"])}, rows)


def _logits(regime: str, rng: np.random.RandomState, target: Array, classes: int, dtype: str) -> Array:
    rows, info = len(target), torch.finfo(torch_dtype(dtype))
    logits, column = _SPREAD * rng.standard_normal((rows, classes)), np.arange(classes)
    is_target = column == target[:, None]
    if regime in _MARGINS:  # over the others together, so that the loss is about exp(-margin) at any vocabulary
        rivals, log_of_rivals = logits / _SPREAD, _LN_2 * (classes - 1).bit_length()
        return np.where(is_target, rng.uniform(*_MARGINS[regime], (rows, 1)) + log_of_rivals, rivals)
    if regime in _OFFSETS:  # fp16 stops short of the larger ones, and takes the top of its own range
        low, high = _OFFSETS[regime]
        return logits + regimes.spread(rng, (rows, 1), min(low, info.max * 0.4), min(high, info.max * 0.9))
    match regime:
        case "normal":
            return logits
        case "zeros":
            return 0 * logits
        case "confidently wrong":  # the next class leads, often so far that p[target] underflows
            return logits + (column == (target[:, None] + 1) % classes) * rng.uniform(20, 200, (rows, 1))
        case "rising":  # every tile moves the running maximum
            return column * rng.uniform(1, 100, (rows, 1)) / classes
        case "masked":
            return np.where(is_target, logits, regimes.sprinkle(rng, logits, [-np.inf], _MASKED_SHARE))
        case "masked with the lowest":
            return np.where(is_target, logits, regimes.sprinkle(rng, logits, [info.min], _MASKED_SHARE))
        case "masked start":  # whole tiles of -inf come before the first number
            return np.where(column < classes - 2, -np.inf, logits)
        case "masked end":
            return np.where(column >= 2, -np.inf, logits)
        case "a NaN":
            logits[:1, rng.randint(classes)] = np.nan
            return logits
    return regimes.draw(regime, rng, (rows, classes), dtype)


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    classes, regime = case.tensors["logits"].shape[1], case.tensors["logits"].values
    not_masked = {"masked start": "last", "masked end": "first"}.get(regime)
    target = _targets.draw(case, rng, classes, not_masked)
    return {"logits": _logits(regime, rng, target, classes, case.dtype), **_targets.fill(case, rng, target, classes)}


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, d_loss=call.upstream.get("loss"), arithmetic=call.arithmetic)


# 1024 losses are the fewest on which RMS error and bias are limited.
_SAMPLE = {"rows": 1024, "classes": 61, "reduction": "none"}
_ALL_OPTIONS = {"weight": "positive", "label_smoothing": 0.1, "softcap": 30.0, "lse_square_scale": 1e-4}

OP = Op(
    meaning=Meaning(
        name="cross_entropy",
        arguments=(
            Argument("logits", differentiable=True),
            Argument("target", Role.INDEX, format="int64"),
            *_targets.OPTIONS,
        ),
        outputs=(Result("loss", formats=("fp32", None)),),
        reference=_reference,
    ),
    cases=Cases(
        axes={
            "rows": Axis("size", (1, 0, 2, 3, 7, 33, 129, 256, 2053), usual=7, any_size=True),
            "classes": Axis("size", sorted(_EDGES + _VOCABULARIES), usual=257, any_size=True),
            "values": Axis("values", _VALUES),
            **_targets.AXES,
        },
        draft=_draft,
        fill=_fill,
        crossings=[
            {"values": _VALUES[1:], "reduction": ("none",), "classes": (3,)},
            # Rows of many tiles, over which an online softmax must carry its maximum.
            {
                "values": ("masked start", "masked end", "rising", "far offset", "zeros"),
                "classes": (32770,),
                "rows": (2,),
            },
            # Each row's share of the mean underflows in fp16.
            {"values": ("confident",), "rows": (256,), "classes": (2,)},
            # A cap makes -inf finite, whether it is a mask or a kernel's own padding.
            {"softcap": (1.0,), "values": ("zeros", "masked"), "classes": (3,)},
            # p and the smoothing's share cancel, and a loss scale magnifies what is left.
            {"label_smoothing": (1.0,), "values": ("zeros", "tiny"), "d_loss": ("loss scale",), "reduction": ("sum",)},
            # Only without a reduction has each row an upstream gradient of its own.
            {"reduction": ("none",), "d_loss": ("with zeros", "loss scale")},
            {"reduction": ("none",), "d_loss layout": ("stepped", "expanded")},
            {"weight": ("positive",), "weight layout": ("stepped", "expanded", "misaligned")},
        ],
        samples=[_SAMPLE, {**_SAMPLE, **_ALL_OPTIONS}],
        large=[
            {"rows": 256, "classes": 32000, "d_loss": "loss scale"},
            {"rows": 8, "classes": 128256, "reduction": "none"},
            {"rows": MANY_ROWS, "classes": 8, "reduction": "none"},
        ],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:cross_entropy_triton",
            "cute": "fkverify.targets.ours:cross_entropy_cute",
            "fused": "fkverify.targets.ours:cross_entropy_fused",
            "fused-cute": "fkverify.targets.ours:cross_entropy_fused_cute",
            "torch": "fkverify.targets.pytorch:cross_entropy",
            "torch-compile": "fkverify.targets.pytorch:cross_entropy_compiled",
            "liger": "fkverify.targets.liger:cross_entropy",
            "quack": "fkverify.targets.quack:cross_entropy",
        },
        ours=("triton", "fused", "cute", "fused-cute"),
        cute=dict.fromkeys(("cute", "fused-cute"), "fkverify.targets.ours_cute:cross_entropy"),
        cute_architectures=("sm_90",),
    ),
)
