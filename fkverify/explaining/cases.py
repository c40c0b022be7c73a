"""Explains a target on the cases of a declared op."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, one_line
from fkverify.explaining import account, source
from fkverify.explaining.account import Account
from fkverify.explaining.tape import MOST_ELEMENTS
from fkverify.generating.tensors import materialise
from fkverify.records.cases import FAR, HUGE, Case
from fkverify.records.lines import SMALLEST_SHOWN, Line
from fkverify.running.arena import POISONS
from fkverify.running.devices import Device
from fkverify.running.execution import execute
from fkverify.targets import Target

_LINES_OF_A_FINDING = 5
_ELEMENTS_FOR_A_FINDING = 1 << 24  # on the tape: half a GiB and a few seconds, beside a check's other workers


def of_case(
    op: Op, target: Target, case: Case, device: Device, only: Collection[str] | None = None, most: int = MOST_ELEMENTS
) -> Account:
    """`device` is an emulated one, and active."""
    if any(recipe.layout in (FAR, HUGE) for recipe in [*case.tensors.values(), *case.upstream.values()]):
        raise CannotVerify("this case is about offsets past 2**31, and its storage is too large to explain")
    values = materialise(op, case)

    def call() -> dict[str, Any]:
        run = execute(op, target, case, values, device, POISONS[0])
        if run.error:
            raise CannotVerify(f"{target.name} fails on this case: {one_line(run.error)}")
        return run.results

    return account.of(lambda: call, only, most)


def lines_of_case(op: Op, target: Target, case: Case, device: Device, output: str) -> list[Line]:
    """The costliest, for a finding. There are none on a GPU, or if the case cannot be explained."""
    if not device.emulated:
        return []
    try:
        lines = of_case(op, target, case, device, {output}, _ELEMENTS_FOR_A_FINDING).lines
    except CannotVerify:
        return []
    return source.with_functions([line for line in lines[:_LINES_OF_A_FINDING] if line.share >= SMALLEST_SHOWN])
