"""Explains a target on the cases of a declared op."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from fkverify import ops, targets
from fkverify.declaring.choice import Extent
from fkverify.declaring.op import Op
from fkverify.errors import CannotVerify, one_line, unknown
from fkverify.explaining import account, source
from fkverify.explaining.account import Account
from fkverify.explaining.tape import MOST_ELEMENTS
from fkverify.generating import captures
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.records import dtypes, profiles
from fkverify.records.cases import FAR, HUGE, Case
from fkverify.records.lines import SMALLEST_SHOWN, Line
from fkverify.records.results import emulated_arch
from fkverify.records.runs import Run
from fkverify.running import devices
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


def _title(op: Op, target: Target, case: Case, device: Device) -> str:
    return f"{op.name}  {target.name}  {case.dtype}  emulated {device.arch}  {case.describe(dict(op.meaning.defaults))}"


def _require_emulable(op: Op, target: Target) -> None:
    if unable := op.why_not_runnable(target.source, has_gpu=False):
        raise CannotVerify(f"only what can be emulated can be explained, and {target.name} cannot: {unable}")


def _typical_case(op: Op, target: Target, dtype: str | None) -> Case:
    """The first on which a check measures RMS error."""
    known = op.catalogue.target_dtypes.get(target.source, op.meaning.dtypes)
    name = dtypes.parse(dtype) if dtype else "bf16" if "bf16" in known else known[0]
    if name not in op.meaning.dtypes:
        raise CannotVerify(unknown(f"dtype of {op.name}", name, op.meaning.dtypes))
    space = Space(op, target.options, name, profiles.load("ci"), 0)
    return space.case(space.usual(op.cases.samples[0], Extent.SAMPLE) if op.cases.samples else space.usual())


def of_op(
    op_source: str, target_source: str | None, dtype: str | None, arch: str | None, inputs: Path | None
) -> Iterator[tuple[str, Account]]:
    """A title and an account: for a typical case, or for each call in the file `inputs`."""
    with (device := devices.load("cpu", arch)).active(), captures.read_once():
        op = ops.load(op_source)
        target = targets.load(op, target_source)
        _require_emulable(op, target)
        if inputs:
            cases = captures.cases(op, inputs, [dtypes.parse(dtype)] if dtype else None, target.options)
        else:
            cases = [_typical_case(op, target, dtype)]
        for case in cases:
            yield _title(op, target, case, device), of_case(op, target, case, device)


def of_run(run: Run, only: str | None, target_source: str | None, arch: str | None) -> Iterator[tuple[str, Account]]:
    """For each case that `replay` would run. One that was emulated is so for the same GPU again."""
    ran_on = {found.case.digest(): found.device for found in run.findings if found.case and only in (None, found.id)}
    ran_on = {row.worst.case.digest(): row.device for row in run.rows if row.worst and row.worst.case} | ran_on
    for (op_name, target_name), cases in run.cases_to_replay(only).items():
        asked = next((one for one in run.checks if (one.op, one.target) == (op_name, target_name)), None)
        if asked is None or not (target_source or asked.target_source):
            raise CannotVerify(f"the run does not say where to import {target_name} from: name it after the file")
        for digest, case in cases.items():
            with (device := devices.load("cpu", arch or emulated_arch(ran_on[digest]))).active(), captures.read_once():
                op = ops.load(asked.op_source)
                target = targets.load(op, target_source or asked.target_source)
                _require_emulable(op, target)
                try:
                    found = of_case(op, target, case, device)
                except CannotVerify as error:  # a crash's case, say, among others that can be explained
                    found = Account(notes=[str(error)])
            yield _title(op, target, case, device), found
