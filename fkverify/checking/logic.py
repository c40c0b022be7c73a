"""Is it the right function? Runs a case with the target's roundings off, against the float64 reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fkverify.checking import patterns
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.measuring import is_quantised, relative_rms
from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring.target import Target
from fkverify.emulation.unrounded import roundings_off
from fkverify.errors import EmulationUnsupported, OutOfBounds, one_line
from fkverify.numerics.inequality import Tolerance
from fkverify.numerics.yardstick.limits import MeasuredLimits
from fkverify.records.budgets import MEASURED, Limit
from fkverify.references.model import Arithmetic, Exact, Piece, U
from fkverify.running import devices
from fkverify.running.arena import POISONS
from fkverify.running.execution import execute

NOT_COVERED = "the logic test"
# A wrong formula shows on small cases with ordinary values. Past these, fp32's range would matter too.
_MOST_ELEMENTS, _LARGEST, _SMALLEST_RMS = 1 << 16, 2.0**12, 2.0**-12
# An fp32 constant is wrong by up to 1 u, the same in every element, where a rounding is random with an RMS of 0.42 u.
# So one constant may cost 2.4 roundings, and 10 times the error of fp32 steps admits four of them in a row.
_BESIDE_FP32_STEPS = Limit(max_ulp=0.51, rms=10, cond=40, bias=0, arithmetic=MEASURED)
# A hand-derived scale is the worst case of an fp32 kernel's roundings, its constants among them. As in `strict`.
_BESIDE_A_SCALE = Limit(max_ulp=0.51, rms=0, cond=2, bias=0, arithmetic="fp32")
# Such a scale is a stable formula's. One that cancels is the same function, and loses 32 roundings of its largest
# input even in float64.
_FLOAT64_ERROR = 2.0**-48
# A kernel's formula may make more of a constant's rounding than the reference's does, as one that computes a softmax
# again from a saved log-sum-exp. So a result that fails is run with its constants nudged, in this many ways.
_NUDGES = 2
_NUDGED_MARGIN = 2  # a nudge is the most that a constant can be off, but two may cancel where their errors add up


@dataclass
class Unrounded:
    results: dict[str, Tensor] = field(default_factory=dict)  # floats in float64
    unfollowed: str = ""  # if so, nothing follows from the results
    stray_access: str = ""  # one that the GPU did not notice


def _is_ordinary(tensor: Tensor) -> bool:
    """Masks and elements that are not finite aside."""
    if not tensor.is_floating_point():
        return True
    values = tensor.double()
    values = values[values.isfinite() & (values > -(_LARGEST**2))]
    largest = float(values.abs().max()) if values.numel() else 0.0
    return largest <= _LARGEST and (not largest or float(values.square().mean().sqrt()) >= _SMALLEST_RMS)


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.double().isfinite().all())


def applies(accuracy: Accuracy, target: Target) -> bool:
    """A user's example is tested whatever its size."""
    case, op = accuracy.case, accuracy.op
    is_small = case.elements <= _MOST_ELEMENTS or (case.example is not None and case.sample)
    return (
        is_small
        and case.plain
        and not (case.between or case.may_refuse or op.why_not_runnable(target.source, has_gpu=False))
        and all(result.numel() for result in accuracy.results.values())
        and all(recipe.shape == recipe.filled_shape for recipe in case.tensors.values())
        and all(map(_is_ordinary, accuracy.values.values()))
    )


def run_unrounded(accuracy: Accuracy, target: Target, device: devices.Device, nudge: int | None = None) -> Unrounded:
    """On a host with a GPU too, this is emulated."""
    op, case = accuracy.op, accuracy.case
    keeps = accuracy.measuring.casts() if op.meaning.plain else frozenset()
    values = {name: tensor.cpu() for name, tensor in accuracy.values.items()}
    emulated = device if device.emulated else devices.load("cpu")
    call = partial(execute, op, target, case, values, emulated, POISONS[0])
    try:
        with contextlib.nullcontext() if device.emulated else emulated.active():
            with roundings_off(keeps, nudge) as off:
                run = call()
            # An index may depend on a rounding, so the access must stray with them on too.
            if isinstance(run.error, OutOfBounds) and isinstance(again := call().error, OutOfBounds):
                return Unrounded(stray_access=f"in emulation, {again}")
    except EmulationUnsupported as error:
        return Unrounded(unfollowed=str(error))
    if off.unfollowed or run.error:
        return Unrounded(unfollowed=off.unfollowed[0] if off.unfollowed else f"a run that raised {one_line(run.error)}")  # type: ignore[arg-type]
    results = {}
    for name, nominal in accuracy.results.items():
        if not isinstance(got := run.results.get(name), Tensor) or got.shape != nominal.shape:
            return Unrounded(unfollowed=f"a run in which `{name}` has another form")
        results[name] = (got if is_quantised(got) else off.value(got)).to(nominal.device)
    return Unrounded(results)


def _by_hand(accuracy: Accuracy, results: dict[str, Tensor], approximates: float) -> dict[str, Exact]:
    """The op's own reference, with the scales of an fp32 kernel. It gets the choices that were made unrounded."""
    call = accuracy.call("fp32", results)._replace(arithmetic=Arithmetic(), results=results)
    whole = {
        name: Exact(torch.zeros_like(got), torch.full_like(got, torch.inf))
        for name, got in results.items()
        if not is_quantised(got)
    }
    floats = [value.double() for value in accuracy.values.values() if value.is_floating_point() and value.numel()]
    unseen = _FLOAT64_ERROR / U * max(float(value.nan_to_num(0.0, 0.0, 0.0).abs().max()) for value in floats)
    for piece in accuracy.op.meaning.reference(call):
        if isinstance(piece, Piece) and piece.output in whole:
            value = whole[piece.output].value[piece.where] = piece.exact.value.double()
            whole[piece.output].scale[piece.where] = piece.exact.scale + value.abs() * (approximates / U) + unseen
    return whole


def _problem(name: str, got: Tensor, exact: Exact, limit: Limit) -> Problem | None:
    """A wrong NaN is left to the ordinary run, which sees it too."""
    tolerance = Tolerance(exact, got.dtype if is_quantised(got) else torch.float32, limit)
    error = tolerance.error(got).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(~tolerance.bounded, 0.0)
    over = error.abs() > tolerance.allowed
    is_measured = limit.arithmetic == MEASURED and not is_quantised(got)
    if not bool(over.any()) and not (is_measured and MeasuredLimits(tolerance, limit).fail(error)):
        return None
    right = tolerance.exact.masked_fill(~tolerance.bounded, 0.0)
    wrong = torch.where(error == 0, right, got.double())
    usual = tolerance.allowed.masked_fill(~tolerance.bounded, 0.0) * (limit.rms / limit.cond if is_measured else 1)
    distance, within = relative_rms(wrong, right), relative_rms(right + usual, right)
    if distance > 2 * within:
        size = f"{distance:.1e} from the reference, where a right kernel is within {within:.0e}"
    else:  # the fault is in a few elements, or the reference is 0
        at = (error.abs() / usual).nan_to_num_(0.0).argmax()
        off, allowed = (float(values.flatten()[at]) for values in (error.abs(), usual))
        size = f"off by {off:.1e} in one element, where a right kernel is within {allowed:.1e}"
    return Problem(
        "logic", name, f"with roundings off it is {size}; {patterns.describe(wrong, right, error.abs() > usual)}"
    )


def _less_its_constants(got: Tensor, exact: Exact, nudged: list[Tensor]) -> Tensor:
    """Moved toward the exact result, by what the rounding of the kernel's constants explains."""
    if is_quantised(got) or not nudged:
        return got
    explained = _NUDGED_MARGIN * torch.stack([(other - got).abs() for other in nudged]).amax(0)
    return got - (got - exact.value).clamp(-explained, explained).nan_to_num_(0.0, 0.0, 0.0)


def judge(accuracy: Accuracy, run: Callable[[int | None], Unrounded], approximates: float, outcome: Outcome) -> None:
    """`run` is `run_unrounded`, and takes its `nudge`."""
    unrounded = run(None)
    if unrounded.stray_access:
        outcome.problems.append(Problem("out-of-bounds", accuracy.op.meaning.output_names[0], unrounded.stray_access))
        return
    if unrounded.unfollowed:
        outcome.notes[NOT_COVERED] = f"with roundings off, emulation cannot follow {unrounded.unfollowed}"
        return
    outcome.had_logic_test = True
    with torch.no_grad():
        if accuracy.op.meaning.plain:
            limit = _BESIDE_FP32_STEPS
            exacts = accuracy.measuring.of_constants(unrounded.results, limit, approximates)
        else:
            limit, exacts = _BESIDE_A_SCALE, _by_hand(accuracy, unrounded.results, approximates)
        # A formula that overflows even in float64 has its finding already, and near that it loses all its digits.
        overflowed = {problem.output for problem in outcome.problems if problem.kind == "nonfinite"}
        judged = [name for name in exacts if name not in overflowed or _is_finite(unrounded.results[name])]
        found = (_problem(name, unrounded.results[name], exacts[name], limit) for name in judged)
        problems = [problem for problem in found if problem]
    nudged = [run(nudge).results for nudge in range(_NUDGES if problems else 0)]

    def is_unexplained(name: str) -> bool:
        others = [results[name] for results in nudged if results]
        got = _less_its_constants(unrounded.results[name], exacts[name], others)
        return _problem(name, got, exacts[name], limit) is not None

    problems = [problem for problem in problems if is_unexplained(problem.output)]
    meaning = accuracy.op.meaning
    if len(problems) == 1 and meaning.results[problems[0].output].of and len(exacts) > len(meaning.outputs) + 1:
        problems[0] = replace(problems[0], message=f"{problems[0].message}; the other gradients are right")
    outcome.problems += problems
