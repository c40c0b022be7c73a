"""SwiGLU's cases."""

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
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import torch_dtype
from fkverify.references import swiglu as reference
from fkverify.references.model import Piece

# Widths on both sides of the powers of two that vectors and tiles have, and some that fit neither.
_EDGES = (1, 2, 3, 7, 16, 31, 64, 65, 127, 128, 129, 255, 257, 431, 512, 1023, 1024, 1025, 2047, 2049, 4096, 4097)
# The inner widths of real models' MLPs and experts.
_MODEL_WIDTHS = (1408, 2048, 2560, 11008, 14336, 18944, 28672)
_VALUES = ("normal", "ties", "large", "tiny", "subnormal", "root", "tail", "whole range", "not finite")
_ROOT = -1.2784645427610738  # of silu'
_OUTER_SIZES = {1: [], 2: [], 3: [2], 4: [2, 3]}  # by rank: the dimensions before rows and columns
_LN_2 = 0.7  # roughly: from a count of binades to the argument of `exp`


def _draft(choice: Choice, dtype: str, most: int) -> Draft:
    columns, outer = choice["columns"], _OUTER_SIZES[choice["rank"]]
    rows = min(choice["rows"], max(1, most // max(1, columns * int(np.prod(outer)))))
    shape = [columns] if choice["rank"] == 1 else [*outer, rows, columns]
    # A kernel may broadcast a smaller `up` or refuse it, but must not read past its end.
    mismatched = choice["up"] == "one row" and choice["rank"] > 1 and rows > 1
    up_shape = [*shape[:-2], 1, columns] if mismatched else shape
    return Draft(
        tensors={"gate": Recipe.of(shape, dtype, choice["values"]), "up": Recipe.of(up_shape, dtype, choice["values"])},
        outputs={"out": shape},
        options={name: choice[name] for name in ("gate_multiplier", "down_multiplier")},
        aliases={"up": "gate"} if choice["up"] == "is gate" else None,
        may_refuse=mismatched,
    )


def _fill(case: Case, rng: np.random.RandomState) -> dict[str, regimes.Array]:
    gate, up = case.tensors["gate"], case.tensors["up"]
    # `root` and `tail` aim at x = gate * gate_multiplier, which a multiplier of 0 leaves no way to reach.
    multiplier, info = case.options.get("gate_multiplier") or 1.0, torch.finfo(torch_dtype(case.dtype))
    if gate.values == "root":  # from within fp32's spacing of it, out to where little cancels
        x = _ROOT + regimes.spread(rng, gate.shape, 2.0**-24, 0.25)
        return {"gate": x / multiplier, "up": rng.standard_normal(up.shape)}
    if gate.values == "tail":  # the sigmoid is far below the dtype's range, and `up` brings the product back
        # exp(x) goes from near 1 to a little below 1 / max**2, where no `up` can bring it back.
        x = -rng.uniform(0.05, 2.2, gate.shape) * np.frexp(info.max)[1] * _LN_2
        return {"gate": x / multiplier, "up": regimes.spread(rng, up.shape, 1.0, info.max)}
    values = {name: regimes.draw(recipe.values, rng, recipe.shape, case.dtype) for name, recipe in case.tensors.items()}
    # An ordinary gate is 3 times as wide, to reach both flat ends of the sigmoid.
    return {**values, "gate": values["gate"] * (3 if gate.values == "normal" else 1)}


def _reference(call: Call) -> Iterator[Piece]:
    return reference.evaluate(**call.arguments, d_out=call.upstream.get("out"), arithmetic=call.arithmetic)


OP = Op(
    meaning=Meaning(
        name="swiglu",
        arguments=(
            Argument("gate", differentiable=True),
            Argument("up", differentiable=True),
            Argument("gate_multiplier", Role.OPTION, default=1.0),
            Argument("down_multiplier", Role.OPTION, default=1.0),
        ),
        outputs=(Result("out"),),
        reference=_reference,
        pairwise=lambda gate, up: reference.twin(gate, up)["out"],
    ),
    cases=Cases(
        axes={
            "rows": Axis("size", (1, 0, 2, 3, 7, 16, 33, 64, 257), usual=7, any_size=True),
            "columns": Axis("size", (1, 0, *sorted(_EDGES[1:] + _MODEL_WIDTHS)), usual=129, any_size=True),
            "rank": Axis("layout", (2, 1, 3, 4)),
            "values": Axis("values", _VALUES),
            # After the default: inexact in fp32, negative, a power of two, large, and zero.
            "gate_multiplier": Axis("option", (1.0, 0.7, -1.3, 2.0, 37.1, 0.0)),
            "down_multiplier": Axis("option", (1.0, 0.01, -1.7, 0.5, 300.3, 0.0)),
            "up": Axis("feature", ("its own", "is gate", "one row")),
        },
        draft=_draft,
        fill=_fill,
        crossings=[
            {"values": _VALUES[2:], "gate_multiplier": (-1.3,), "down_multiplier": (0.01,)},
            # In fp16 the product overflows, and the result does not.
            {"values": ("large",), "down_multiplier": (0.01,)},
            {"values": ("tail", "whole range"), "d_out": ("loss scale",), "rows": (33,)},
            # The smallest case in which the shapes differ.
            {"up": ("one row",), "rows": (2,), "columns": (2,)},
        ],
        samples=[
            {"rows": 64, "columns": 512},
            {"rows": 64, "columns": 512, "gate_multiplier": 0.7, "down_multiplier": -1.7},
        ],
        large=[{"rows": 64, "columns": 14336}, {"rows": MANY_ROWS, "columns": 16}],
    ),
    catalogue=Catalogue(
        targets={
            "triton": "fkverify.targets.ours:swiglu_triton",
            "cute": "fkverify.targets.ours:swiglu_cute",
            "torch": "fkverify.targets.pytorch:swiglu",
            "torch-compile": "fkverify.targets.pytorch:swiglu_compiled",
            "liger": "fkverify.targets.liger:swiglu",
        },
        ours=("triton", "cute"),
        cute={"cute": "fkverify.targets.ours_cute:swiglu"},
    ),
)
