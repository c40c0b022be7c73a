"""Explains a target on the cases of a declared op."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from fkverify import ops, targets
from fkverify.analysis.explaining import account
from fkverify.analysis.explaining.account import Account
from fkverify.declaring.choice import Extent
from fkverify.declaring.op import Op
from fkverify.declaring.target import Target
from fkverify.errors import CannotVerify, one_line, unknown
from fkverify.generating import captures
from fkverify.generating.space import Space
from fkverify.generating.tensors import materialise
from fkverify.hooks import autotuning
from fkverify.records import capture_file, dtypes, profiles
from fkverify.records.cases import FAR, HUGE, Case
from fkverify.running import devices
from fkverify.running.arena import POISONS
from fkverify.running.devices import Device
from fkverify.running.execution import execute


def call_of(op: Op, target: Target, case: Case, device: Device) -> Callable[[], dict[str, Any]]:
    """A function that runs the case on fresh copies, and gives its results. `device` is emulated, and active."""
    if unable := op.why_not_runnable(target.source, device.arch):
        raise CannotVerify(f"only what can be emulated can be explained, and {target.name} cannot: {unable}")
    if any(recipe.layout in (FAR, HUGE) for recipe in [*case.tensors.values(), *case.upstream.values()]):
        raise CannotVerify("this case is about offsets past 2**31, and its storage is too large to explain")
    values = materialise(op, case)

    def call() -> dict[str, Any]:
        with autotuning.choosing(case.configuration or 0):
            run = execute(op, target, case, values, device, POISONS[0])
        if run.error:
            raise CannotVerify(f"{target.name} fails on this case: {one_line(run.error)}")
        return run.results

    return call


def of_case(op: Op, target: Target, case: Case, device: Device) -> Account:
    call = call_of(op, target, case, device)
    return account.of(lambda: call)


def title(op: Op, target: Target, case: Case, device: Device) -> str:
    return f"{op.name}  {target.name}  {case.dtype}  emulated {device.arch}  {case.describe(dict(op.meaning.defaults))}"


def _typical_case(op: Op, target: Target, dtype: str | None) -> Case:
    """The first case on which a check measures RMS error."""
    known = op.catalogue.target_dtypes.get(target.source, op.meaning.dtypes)
    by_default = "bf16" if "bf16" in known else known[0]
    name = dtypes.parse(dtype) if dtype else by_default
    if name not in op.meaning.dtypes:
        raise CannotVerify(unknown(f"dtype of {op.name}", name, op.meaning.dtypes))
    space = Space(op, target.options, name, profiles.load("ci"), 0)
    return space.case(space.usual(op.cases.samples[0], Extent.SAMPLE) if op.cases.samples else space.usual())


def of_op(
    op_source: str, target_source: str | None, dtype: str | None, arch: str | None, inputs: Path | None
) -> Iterator[tuple[str, Account]]:
    """A title and an account: for a typical case, or for each call in the file `inputs`."""
    with (device := devices.load("cpu", arch)).active(), capture_file.read_once():
        op = ops.load(op_source)
        target = targets.load(op, target_source)
        if inputs:
            cases = captures.cases(op, inputs, [dtypes.parse(dtype)] if dtype else None, target.options)
        else:
            cases = [_typical_case(op, target, dtype)]
        for case in cases:
            yield title(op, target, case, device), of_case(op, target, case, device)
