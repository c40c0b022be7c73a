"""Holds the form of a target's results to the reference's: shapes, dtypes, gradients and shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring.op import Op
from fkverify.declaring.plain import under
from fkverify.errors import CannotVerify
from fkverify.numerics.yardstick.wide import Wide
from fkverify.records import contracts
from fkverify.records.cases import Case, Recipe
from fkverify.records.dtypes import short_name, torch_dtype
from fkverify.running.execution import Execution, shared_memory


def _is_wider(dtype: torch.dtype, names: tuple[str, ...]) -> bool:
    floats = [other for other in map(torch_dtype, names) if other.is_floating_point and other.itemsize > 1]
    return dtype.is_floating_point and any(dtype.itemsize > other.itemsize for other in floats)


def malformed(op: Op, case: Case, device: torch.device, name: str, got: Any, notes: dict[str, str]) -> Problem | None:
    """What is wrong with a result's type, shape, device or dtype. A wider dtype is only added to `notes`."""
    result = op.meaning.results[name]
    shape, allowed = result.shape_in(case), result.formats_in(case)
    if got is None and result.of:
        return Problem("shape", name, f"got None, not a tensor: it gives `{result.of}` no gradient")
    if not isinstance(got, Tensor):
        return Problem("shape", name, f"got {'None' if got is None else f'a {type(got).__name__}'}, not a tensor")
    if list(got.shape) != shape:
        return Problem("shape", name, f"shape {list(got.shape)}, expected {shape}")
    if got.device != device:
        return Problem("dtype", name, f"on {got.device}, expected {device}")
    if (dtype := short_name(got.dtype)) in allowed:
        return None
    if op.meaning.plain and _is_wider(got.dtype, allowed):
        notes[f"the dtype of `{name}`"] = f"it is {dtype}, wider than the reference's, and was measured as it is"
        return None
    return Problem("dtype", name, f"dtype {dtype}, expected {' or '.join(dict.fromkeys(allowed))}")


def with_its_own_shapes(op: Op, case: Case, values: dict[str, Tensor]) -> Case:
    """The case, with the shapes that the reference's outputs have on its values."""
    shapes = op.cases.output_shapes(case, values) or {}
    changed = {
        name: Recipe.of(shapes[name], recipe.dtype, recipe.values).laid_out(recipe.layout)
        for name, recipe in case.upstream.items()
        if shapes.get(name, recipe.shape) != recipe.shape
    }
    return replace(case, upstream=case.upstream | changed) if changed else case


class ReferenceForm(NamedTuple):
    """How the reference's outputs are tied to its inputs."""

    differentiable: set[str]
    sharing: set[str]  # the outputs that share memory with an input or with another output


def _of_the_reference(op: Op, case: Case, values: dict[str, Tensor]) -> ReferenceForm:
    """A cast copies in one dtype and not in another, so an output may share memory if it does in either run."""
    plain = op.plain
    assert plain is not None
    form, mode = ReferenceForm(set(), set()), Wide(next(iter(values.values())).device, torch_dtype(case.dtype))
    for take, context in ((mode.take, under(mode)), (Tensor.clone, torch.enable_grad())):
        tensors = {name: take(values[name]).requires_grad_(name in case.requires_grad) for name in case.tensors}
        try:
            with context:
                outputs = dict(zip(op.meaning.output_names, plain(op.bind(case, tensors)), strict=True))
        except (CannotVerify, RuntimeError):  # PyTorch lacks some ops in narrow dtypes
            continue
        form.differentiable.update(name for name, output in outputs.items() if output.requires_grad)
        form.sharing.update(shared_memory(tensors, outputs))
    return form


def judge(
    op: Op, case: Case, values: dict[str, Tensor], run: Execution, in_place: Sequence[str], outcome: Outcome
) -> None:
    """Adds to the outcome. A declared op's target may have no backward pass, but not half of one."""
    aliases = {
        name: other
        for name, other in run.aliases.items()
        if other not in run.modified and not contracts.covers(in_place, other)
    }
    has_a_backward_pass = any(op.meaning.results[name].of for name in run.results)
    detached = run.without_backward if case.example or (has_a_backward_pass and op.meaning.plain) else []
    if not (aliases or detached) or op.plain is None:
        return
    form = _of_the_reference(op, case, values)
    for name, other in aliases.items():
        if name not in form.sharing:
            message = f"it is the memory of `{other}`, where the reference's is new, so a write to one changes both"
            outcome.problems.append(Problem("alias", name, message))
    for name in detached:
        if name in form.differentiable:
            advice = "detach it in the reference too, or for the forward pass alone compare under torch.no_grad()"
            message = f"it has no grad_fn, and the reference's has, so its gradient is lost; if that is meant, {advice}"
            outcome.problems.append(Problem("shape", name, message, "detached"))
    if detached:
        outcome.without_backward = []
