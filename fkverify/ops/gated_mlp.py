"""The cases of the dense gated MLP."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.ops import _matrices
from fkverify.records.cases import Recipe
from fkverify.references import gated_mlp as reference
from fkverify.references.model import Piece


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    size, values = choice["hidden size"], choice["values"]
    inner = min(choice["intermediate size"], max(8, most // max(1, 8 * size)))
    tokens = min(choice["tokens"], max(3, 2 * most // max(1, size * max(inner, 8))))
    shapes = {"x": [tokens, size], "w_gate": [inner, size], "w_up": [inner, size]}
    tensors = {name: Recipe.of(shape, dtype, values) for name, shape in shapes.items()}
    tensors["w_down"] = Recipe.of([size, inner], dtype, values if values in ("positive", "ties") else "normal")
    return Draft(tensors, {"out": [tokens, size]}, {})


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, d_out=call.upstream.get("out"), arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="gated_mlp",
        arguments=(
            Argument("x", differentiable=True),
            *(Argument(name, Role.PARAMETER, differentiable=True) for name in ("w_gate", "w_up", "w_down")),
        ),
        outputs=(Result("out"),),
        reference=_reference,
    ),
    cases=Cases(
        axes={
            "tokens": Axis("size", (1, 0, 2, 7, 64, 65, 129, 200), usual=7, any_size=True),
            "hidden size": Axis("size", (1, 2, 7, 8, 31, 64, 72, 129, 264, 1024), usual=72),
            "intermediate size": Axis("size", (1, 0, 2, 7, 8, 24, 33, 64, 136, 264), usual=24),
            "values": Axis("values", _matrices.VALUES),
        },
        draft=_draft,
        fill=_matrices.fill,
        samples=[{"tokens": 128, "hidden size": 128, "intermediate size": 128}],
        large=[
            # More tiles than an emulated GPU has programs, in more than one band.
            {"tokens": 2100, "hidden size": 16, "intermediate size": 136},
            {"tokens": 3, "hidden size": 4096, "intermediate size": 64},
            {"tokens": MANY_ROWS, "hidden size": 8, "intermediate size": 8},
        ],
        gpu_only=[{"tokens": 2200, "hidden size": 1032, "intermediate size": 2056}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:gated_mlp_triton",
            "cute": "fkverify.targets.ours:gated_mlp_cute",
            "torch": "fkverify.targets.pytorch:gated_mlp",
            "torch-compile": "fkverify.targets.pytorch:gated_mlp_compiled",
            "liger": "fkverify.targets.liger:gated_mlp",
        },
        ours=("triton", "cute"),
        cute={"cute": "fkverify.targets.ours_cute:gated_mlp"},
        cute_architectures=("sm_90",),
        target_dtypes={"cute": ("bf16", "fp16")},
    ),
)
