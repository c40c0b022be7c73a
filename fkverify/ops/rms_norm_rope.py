"""The cases of RoPE after the RMSNorm of each head."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fkverify.declaring.cases import MANY_ROWS, Axis, Cases, Draft
from fkverify.declaring.catalogue import Catalogue
from fkverify.declaring.choice import Choice
from fkverify.declaring.meaning import Argument, Call, Meaning, Result, Role
from fkverify.declaring.op import Op
from fkverify.declaring.regimes import Array
from fkverify.ops import _heads, _norms
from fkverify.records.cases import Case
from fkverify.references import rms_norm_rope as reference
from fkverify.references.model import Piece

_VALUES = ("normal", "ties", "cancelling", "large", "tiny", "not finite")
_WEIGHTS = ("q_weight", "k_weight")


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    plain = _heads.draft(choice, dtype, most)
    tensors = {**plain.tensors, **dict.fromkeys(_WEIGHTS, _norms.weight_of(choice, dtype))}
    return Draft(tensors, plain.outputs, {"eps": choice["eps"]})


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, Array]:
    return _heads.fill(case, rng) | {name: _norms.draw_weight(case.tensors[name], rng) for name in _WEIGHTS}


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, upstream=call.upstream, arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="rms_norm_rope",
        arguments=(
            Argument("q", differentiable=True),
            Argument("k", differentiable=True),
            Argument("cos"),
            Argument("sin"),
            *(Argument(name, Role.PARAMETER, differentiable=True) for name in _WEIGHTS),
            Argument("eps", Role.OPTION, default=_norms.EPS),
        ),
        outputs=(Result("q_out"), Result("k_out")),
        reference=_reference,
    ),
    cases=Cases(
        axes={**_heads.AXES, "values": Axis("values", _VALUES), "tables": _heads.TABLES, **_norms.AXES},
        draft=_draft,
        fill=_fill,
        crossings=[{"values": ("tiny",), "eps": (0.0,)}],
        samples=[{"tokens": 64, "size": 64}, {"tokens": 7, "size": 1024}],
        large=[{"tokens": 130, "heads": (7, 1), "size": 128}, {"tokens": MANY_ROWS, "heads": (1, 1), "size": 2}],
        gpu_only=[{"tokens": 1100, "heads": (32, 8), "size": 128}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.kernels.rope:rms_norm_rope",
            "torch": "fkverify.targets.pytorch:rms_norm_rope",
            "torch-compile": "fkverify.targets.pytorch:rms_norm_rope_compiled",
        },
        ours=("triton",),
    ),
)
