"""The cases of rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.meaning import Argument, Call, Meaning, Result
from fkverify.declaring.op import Op
from fkverify.ops import _heads
from fkverify.references import rope as reference
from fkverify.references.model import Piece

_VALUES = ("normal", "ties", "cancelling", "large", "tiny", "subnormal", "whole range", "not finite")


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
            **_heads.AXES,
            "values": Axis("values", _VALUES),
            "tables": _heads.TABLES,
        },
        draft=_heads.draft,
        fill=_heads.fill,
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
