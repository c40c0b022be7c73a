"""The cases of the router's logits. Token counts lie on both sides of every change of kernel or tile."""

from __future__ import annotations

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.ops import _matrices
from fkverify.records.cases import Recipe
from fkverify.references import router_logits as reference

# A case is cut down to the profile's size, but not below these.
_FEWEST_EXPERTS = 2
_FEWEST_TOKENS = 17  # one more than a tensor core's tile has rows


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    # A product's cost is its multiplications, not its elements. The weight gets a quarter of `most`, and the
    # multiplications four times `most`, with fewer than 8 experts counted as 8.
    size = choice["hidden size"]
    experts = min(choice["experts"], max(_FEWEST_EXPERTS, most // max(1, 4 * size)))
    tokens = min(choice["tokens"], max(_FEWEST_TOKENS, 4 * most // max(1, size * max(experts, 8))))
    tensors = {
        "hidden": Recipe.of([tokens, size], dtype, choice["values"]),
        "weight": Recipe.of([experts, size], "fp32", choice["values"]),
    }
    return Draft(tensors=tensors, outputs={"logits": [tokens, experts]}, options={})


OP = Op(
    meaning=Meaning(
        name="router_logits",
        arguments=(
            Argument("hidden", differentiable=True),
            Argument("weight", Role.PARAMETER, format="fp32", differentiable=True),
        ),
        outputs=(Result("logits", formats=("fp32",)),),
        reference=lambda call: reference.evaluate(
            **call.arguments, d_logits=call.upstream.get("logits"), arithmetic=call.arithmetic
        ),
    ),
    cases=Cases(
        axes={
            "tokens": Axis("size", (1, 0, 2, 3, 4, 5, 8, 9, 16, 17, 64, 65, 129, 257), usual=17, any_size=True),
            "experts": Axis("size", (1, 0, 2, 3, 8, 10, 33, 60, 64, 128, 160, 257), usual=10),
            "hidden size": Axis("size", (1, 0, 2, 7, 8, 31, 64, 72, 255, 520, 1025, 2880, 4096, 6144, 7168), usual=72),
            "values": Axis("values", _matrices.VALUES),
        },
        draft=_draft,
        fill=lambda case, rng: {
            "hidden": _matrices.inputs(case.tensors["hidden"], rng),
            "weight": _matrices.weights(case.tensors["weight"], rng),
        },
        crossings=[
            # 3 tokens stand for decoding, which has a kernel of its own.
            {"values": _matrices.VALUES[1:], "tokens": (3,)},
            # The longest sums. Terms of one sign show an accumulator that truncates.
            {"values": ("normal", "positive"), "tokens": (1, 16, 17), "hidden size": (6144, 7168)},
            {"tokens": (3,), "hidden size": (7, 1025)},
            {"tokens": (3,), "hidden layout": ("transposed", "sliced")},
            {"tokens": (3,), "weight layout": ("transposed", "sliced")},
        ],
        samples=[
            {"tokens": 16, "experts": 128, "hidden size": 256},
            {"tokens": 64, "experts": 64, "hidden size": 256},
            {"tokens": 32, "experts": 32, "hidden size": 6144},
        ],
        large=[
            {"tokens": 17, "experts": 128, "hidden size": 6144},
            {"tokens": 4, "experts": 128, "hidden size": 6144},
            {"tokens": MANY_ROWS, "experts": 8, "hidden size": 8},
        ],
        gpu_only=[
            {"tokens": 1000, "experts": 128, "hidden size": 6144},
            {"tokens": 2100, "experts": 128, "hidden size": 6144},
            {"tokens": 16500, "experts": 130, "hidden size": 648, "values": "normal"},
            {"tokens": 16500, "experts": 130, "hidden size": 648, "values": "positive"},
        ],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:router_triton",
            "triton-2": "fkverify.targets.ours:router_triton_2",
            "cute": "fkverify.targets.ours:router_cute",
            "cute-2": "fkverify.targets.ours:router_cute_2",
            "torch": "fkverify.targets.pytorch:router_logits",
            "torch-compile": "fkverify.targets.pytorch:router_logits_compiled",
        },
        # "-2" holds the weight as two bf16 terms, and the others as three.
        ours=("triton", "triton-2", "cute", "cute-2"),
        cute={
            "cute": "fkverify.targets.ours_cute:router_three_terms",
            "cute-2": "fkverify.targets.ours_cute:router_two_terms",
        },
        cute_architectures=("sm_90",),
        target_dtypes={"triton-2": ("bf16", "fp16"), "cute": ("bf16",), "cute-2": ("bf16",)},
    ),
)
