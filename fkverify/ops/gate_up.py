"""The cases of the fused gate and up projection."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.ops import _matrices
from fkverify.records.cases import Recipe
from fkverify.references import moe as reference
from fkverify.references import moe_gradients
from fkverify.references.model import Piece


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    size = choice["hidden size"]
    inner = min(choice["intermediate size"], max(8, most // max(1, 8 * size)))
    tokens = min(choice["tokens"], max(3, 2 * most // max(1, size * max(inner, 8))))
    shapes = {"x": [tokens, size], "w_gate": [inner, size], "w_up": [inner, size]}
    tensors = {name: Recipe.of(shape, dtype, choice["values"]) for name, shape in shapes.items()}
    return Draft(tensors, {"out": [tokens, inner]}, {})


def _reference(call: Call) -> Iterator[Piece]:
    yield from reference.gate_up(**call.arguments, arithmetic=call.arithmetic)
    if call.upstream:
        yield from moe_gradients.gate_up(**call.arguments, d_out=call.upstream["out"], arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="gate_up",
        arguments=(
            Argument("x", differentiable=True),
            Argument("w_gate", Role.PARAMETER, differentiable=True),
            Argument("w_up", Role.PARAMETER, differentiable=True),
        ),
        outputs=(Result("out"),),
        reference=_reference,
        backward_optional=True,
    ),
    cases=Cases(
        axes={
            "tokens": Axis("size", (1, 0, 2, 7, 16, 17, 33, 64, 65, 129, 200), usual=7, any_size=True),
            "hidden size": Axis("size", (1, 0, 2, 7, 8, 31, 64, 72, 129, 264, 1024, 4096), usual=72),
            "intermediate size": Axis("size", (1, 0, 2, 7, 8, 24, 33, 64, 136, 264, 1408), usual=24),
            "values": Axis("values", _matrices.VALUES),
        },
        draft=_draft,
        fill=_matrices.fill,
        crossings=[{"values": ("positive",), "hidden size": (4096,)}, {"tokens": (129,), "hidden size": (31,)}],
        samples=[{"tokens": 128, "hidden size": 128, "intermediate size": 128}],
        large=[
            {"tokens": 2100, "hidden size": 16, "intermediate size": 136},
            {"tokens": 3, "hidden size": 7168, "intermediate size": 64},
            {"tokens": MANY_ROWS, "hidden size": 8, "intermediate size": 8},
        ],
        gpu_only=[{"tokens": 300, "hidden size": 4096, "intermediate size": 1408}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.kernels.moe:gate_up",
            "torch": "fkverify.targets.pytorch:gate_up",
            "torch-compile": "fkverify.targets.pytorch:gate_up_compiled",
            "liger": "fkverify.targets.liger:gate_up",
        },
        ours=("triton",),
    ),
)
