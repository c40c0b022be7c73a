"""Finds the value regimes that a budget cannot judge for an op, and the harshest form of each that it can.

Attention on inputs of 1e30 has no bound at all, so no such case could fail. Only the reference runs here, on the CPU.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from fkverify.checking.accuracy import reference_call
from fkverify.checking.judge import Judge
from fkverify.checking.measuring import Measuring
from fkverify.declaring.choice import AxisValues
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.numerics.inequality import Tolerance
from fkverify.records.budgets import MEASURED, Limit
from fkverify.records.dtypes import torch_dtype
from fkverify.references.model import Piece

_TOO_HARSH = 0.25  # the share of an output that is waived, from which a regime gets a milder form
_MILD_ENOUGH = 0.01  # at the usual size: longer rows have more chances to overflow


def _waived_share(judge: Judge, space: Space, settings: AxisValues) -> float:
    """The largest share of any output that the budget waives."""
    op, case, dtype = space.op, space.case(space.usual(settings)), space.dtype
    arithmetic = judge.budget.arithmetic(
        op.name, judge.target.name, op.meaning.output_names[0], dtype, dtype, judge.device.label
    )
    limit = Limit(max_ulp=0.5, cond=1, rms=0, bias=0, arithmetic=arithmetic)
    call = reference_call(op, case, materialise(op, case), arithmetic, bool(case.requires_grad), {})
    if arithmetic == MEASURED:
        return Measuring.of(op, call, torch.device("cpu")).lost_share()
    waived, elements = Counter[str](), Counter[str]()
    with torch.no_grad():
        for piece in op.meaning.reference(call):
            if isinstance(piece, Piece) and piece.exact.value.numel():
                tolerance = Tolerance(piece.exact, torch_dtype(dtype), limit)
                waived[piece.output] += int((tolerance.waived | tolerance.loose).sum())
                elements[piece.output] += tolerance.exact.numel()
    return max((waived[output] / count for output, count in elements.items()), default=0.0)


def _milder_form(judge: Judge, space: Space, name: str, milder: Sequence[Any]) -> Any:
    """The harshest form that is mild enough, or else the best. None if none is much use."""
    shares = {}
    for mild in milder:
        shares[mild] = _waived_share(judge, space, {name: mild})
        if shares[mild] <= _MILD_ENOUGH:
            break
    best = min(shares, key=shares.__getitem__)
    return best if shares[best] < _TOO_HARSH else None


def milder_values(judge: Judge, space: Space) -> dict[tuple[str, Any], Any]:
    """The form to use of each harsh regime. One that no form helps stays, and its elements count as waived."""
    found = {
        (name, harsh): _milder_form(judge, space, name, milder)
        for name, axis in space.axes.items()
        for harsh, milder in axis.milder.items()
        if _waived_share(judge, space, {name: harsh}) >= _TOO_HARSH
    }
    return {regime: mild for regime, mild in found.items() if mild is not None}
