"""Is it the right function? Runs a case with the target's roundings off, against the float64 reference."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from fkverify.checking import patterns, systematic
from fkverify.checking.accuracy import Accuracy
from fkverify.checking.measuring import is_quantised, relative_rms
from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring.target import Target
from fkverify.emulation.triton import as_ptx
from fkverify.emulation.unrounded import BY_BITS, roundings_off
from fkverify.errors import EmulationUnsupported, KernelFault, Rejected, one_line
from fkverify.numerics.inequality import Tolerance
from fkverify.numerics.yardstick.limits import MeasuredLimits
from fkverify.records.budgets import MEASURED, Limit
from fkverify.records.dtypes import torch_dtype
from fkverify.references.model import Arithmetic, Exact, Piece, U
from fkverify.running import devices
from fkverify.running.arena import POISONS
from fkverify.running.execution import Execution, execute

NOT_COVERED = "the logic test"
# A wrong formula shows on small cases with ordinary values. Past these, fp32's range would matter too.
_MOST_ELEMENTS, _LARGEST, _SMALLEST_RMS = 1 << 16, 2.0**12, 2.0**-12
_LONG, _MOST_ELEMENTS_IF_LONG = 4096, 1 << 22  # a size, and a tensor that then takes about a second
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
_NUDGES = 3
_NUDGED_MARGIN = 2  # a nudge is the most that a constant can be off, but two may cancel where their errors add up

# A tie that a cast to fp8 breaks the other way moves one term in some hundreds by a sixteenth, so all ties together
# move a sum by less than this. One bf16 constant may cost as much.
_LEAST_FACTOR, _ENOUGH_FOR_QUARTILES = 2.0**-8, 256
_NUDGES_WHEN_NARROW = 5  # a 16-bit constant's error is all there is, so two that cancel must not do so every time
# The least systematic error that counts, in steps of the case's dtype. With most roundings off, it is a quarter of one
# rounding's RMS, above what an approximate instruction leaves. With all on, it is the most that one constant is off.
_LEAST_SYSTEMATIC, _LEAST_WHEN_ROUNDED = 1 / 16, 1 / 2


@dataclass(frozen=True)
class Variation:
    """How one more run of a case differs from the first with its roundings off."""

    nudge: int | None = None  # as in `roundings_off`
    keeps_bits: bool = False  # whether roundings that are made by operations on bits stay
    values: dict[str, Tensor] | None = None  # in place of the case's own
    is_rounded: bool = False  # whether it is an ordinary run, on the case's own device


@dataclass
class Unrounded:
    """What came of a run with its roundings off."""

    results: dict[str, Tensor] = field(default_factory=dict)  # floats in float64; none if it did not end well
    unfollowed: str = ""  # if so, some roundings are left in the results
    fault: Problem | None = None  # one that the GPU did not notice
    has_undone_bits: bool = False  # as in `RoundingsOff`


Runner = Callable[[Variation | None], Unrounded]


def _largest(values: Tensor) -> float:
    return float(values.abs().max()) if values.numel() else 0.0


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether its values are of ordinary size, masks and elements that are not finite aside."""
    if not tensor.is_floating_point():
        return True
    values = tensor.double()
    if not (largest := _largest(values)) <= _LARGEST:
        largest = _largest(values := values[values.isfinite() & (values > -(_LARGEST**2))])
    return largest <= _LARGEST and (not largest or float(values.square().mean().sqrt()) >= _SMALLEST_RMS)


def _norm(tensor: Tensor) -> float:
    return float(tensor.nan_to_num(0.0, 0.0, 0.0).norm())


def _is_finite(tensor: Tensor) -> bool:
    return bool(tensor.double().isfinite().all())


def applies(accuracy: Accuracy, is_suspect: bool) -> bool:
    """Whether a case gets the logic test.

    A user's example does whatever its size and its values. So does a comparison's long row, for which a kernel may
    take another path, and a case beyond the example that has a problem, since only this test tells a gross rounding
    from a fault.
    """
    case = accuracy.case
    is_long = any(size > _LONG for recipe in case.tensors.values() for size in recipe.shape)
    is_of_interest = case.sample or (is_long and case.elements <= _MOST_ELEMENTS_IF_LONG)
    is_of_interest |= is_suspect and bool(case.beyond)
    is_small = case.elements <= _MOST_ELEMENTS or (case.example is not None and is_of_interest)
    return (
        is_small
        and case.plain
        and not (accuracy.results and accuracy.known_wrong.formulas.issuperset(accuracy.results))
        and not (case.between or case.may_refuse)
        and all(result.numel() for result in accuracy.results.values())
        and all(recipe.shape == recipe.filled_shape for recipe in case.tensors.values())
        and ((case.example is not None and case.sample) or all(map(_is_ordinary, accuracy.values.values())))
    )


def kept_formats(accuracy: Accuracy) -> frozenset[str]:
    """The casts that are the reference's meaning, and so stay when roundings are off."""
    return accuracy.measuring.casts() if accuracy.op.meaning.plain else frozenset()


def _of_the_same_form(accuracy: Accuracy, run: Execution, widened: Callable[[Tensor], Tensor]) -> Unrounded:
    if run.error:
        return Unrounded(unfollowed=f"a run that raised {one_line(run.error)}")
    results = {}
    for name, nominal in accuracy.results.items():
        if not isinstance(got := run.results.get(name), Tensor) or got.shape != nominal.shape:
            return Unrounded(unfollowed=f"a run in which `{name}` has another form")
        results[name] = (got if is_quantised(got) else widened(got)).to(nominal.device)
    return Unrounded(results)


def run_unrounded(
    accuracy: Accuracy, target: Target, device: devices.Device, variation: Variation | None = None
) -> Unrounded:
    """Runs a case with its roundings off. On a host with a GPU too, this is emulated."""
    op, case, how = accuracy.op, accuracy.case, variation or Variation()
    values = how.values or accuracy.values
    if how.is_rounded:
        return _of_the_same_form(accuracy, execute(op, target, case, values, device, POISONS[0]), Tensor.double)
    keeps = kept_formats(accuracy) | ({BY_BITS} if how.keeps_bits else set())
    emulated = device if device.emulated else devices.load("cpu")
    call = partial(execute, op, target, case, {name: x.cpu() for name, x in values.items()}, emulated, POISONS[0])
    try:
        with contextlib.nullcontext() if device.emulated else emulated.active():
            with roundings_off(keeps, how.nudge) as off:
                run = call()
            # An index may depend on a rounding, so a fault must show with them on too. Only then are hints and
            # threads checked.
            is_first_emulation = case.sample and not (device.emulated or variation)
            if isinstance(run.error, KernelFault) or is_first_emulation:
                with as_ptx.checking_threads():
                    fault = call().error
                if isinstance(fault, KernelFault):
                    return Unrounded(fault=Problem(fault.kind, op.meaning.output_names[0], f"in emulation, {fault}"))
    except EmulationUnsupported as error:
        return Unrounded(unfollowed=str(error))
    found = _of_the_same_form(accuracy, run, off.value)
    return replace(found, unfollowed=next(iter(off.unfollowed), found.unfollowed), has_undone_bits=off.has_undone_bits)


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


def exact_values(accuracy: Accuracy, results: dict[str, Tensor]) -> dict[str, Tensor]:
    """The reference's results in float64, for a run that gave `results`."""
    if accuracy.op.meaning.plain:
        return accuracy.measuring.for_unrounded(results).exact
    return {name: exact.value for name, exact in _by_hand(accuracy, results, 0.0).items()}


def _usual_error(tolerance: Tolerance, limit: Limit, is_measured: bool) -> Tensor:
    """What a right kernel's error is within, in most elements."""
    return tolerance.allowed.masked_fill(~tolerance.bounded, 0.0) * (limit.rms / limit.cond if is_measured else 1)


def _quartiles_of_the_factor(got: Tensor, exact: Tensor) -> tuple[float, float] | None:
    """Those of its relative errors. None if too few elements have one."""
    errors = (got.double() / exact - 1).flatten()
    if is_quantised(got) or len(errors := errors[errors.isfinite()]) < _ENOUGH_FOR_QUARTILES:
        return None
    low, high = (float(errors.kthvalue(len(errors) * quarter // 4).values) for quarter in (1, 3))
    return low, high


def _of_a_factor(name: str, got: Tensor, exact: Tensor) -> Problem | None:
    """Ties in a cast to fp8 or fp4 may go either way. That hides a small error in each element, but not in most."""
    low, high = _quartiles_of_the_factor(got, exact) or (0.0, 0.0)
    if low <= _LEAST_FACTOR and high >= -_LEAST_FACTOR:
        return None
    factors = " to ".join(dict.fromkeys(f"{1 + error:.4g}" for error in (low, high)))
    return Problem(
        "logic", name, f"with roundings off, the middle half of its elements are the reference times {factors}"
    )


def _problem(name: str, got: Tensor, exact: Exact, limit: Limit) -> Problem | None:
    """What is wrong with one unrounded result. A wrong NaN is left to the ordinary run, which sees it too."""
    tolerance = Tolerance(exact, got.dtype if is_quantised(got) else torch.float32, limit)
    error = tolerance.error(got).nan_to_num_(0.0, 0.0, 0.0).masked_fill_(~tolerance.bounded, 0.0)
    over = error.abs() > tolerance.allowed
    is_measured = limit.arithmetic == MEASURED and not is_quantised(got)
    if not bool(over.any()) and not (is_measured and MeasuredLimits(tolerance, limit).fail(error)):
        return None
    right = tolerance.exact.masked_fill(~tolerance.bounded, 0.0)
    wrong = torch.where(error == 0, right, got.double())
    usual = _usual_error(tolerance, limit, is_measured)
    distance, within = relative_rms(wrong, right), relative_rms(right + usual, right)
    if not got.is_floating_point():
        at = over.flatten().byte().argmax()
        size = f"{int(got.flatten()[at])} in place of {int(exact.value.flatten()[at])} in one element"
    elif distance > 2 * within:
        size = f"{distance:.1e} from the reference, where a right kernel is within {within:.0e}"
    else:  # the fault is in a few elements, or the reference is 0
        at = (error.abs() / usual).nan_to_num_(0.0).argmax()
        off, allowed = (float(values.flatten()[at]) for values in (error.abs(), usual))
        size = f"off by {off:.1e} in one element, where a right kernel is within {allowed:.1e}"
    return Problem(
        "logic", name, f"with roundings off it is {size}; {patterns.describe(wrong, right, error.abs() > usual)}"
    )


def _less_its_constants(got: Tensor, exact: Exact, nudged: list[Tensor]) -> Tensor:
    """The result, moved toward the exact one by what the rounding of the kernel's constants explains."""
    if is_quantised(got) or not nudged:
        return got
    explained = _NUDGED_MARGIN * torch.stack([(other - got).abs() for other in nudged]).amax(0)
    return got - (got - exact.value).clamp(-explained, explained).nan_to_num_(0.0, 0.0, 0.0)


class _LogicTest:
    """The logic test of one case."""

    def __init__(self, accuracy: Accuracy, run: Runner, approximates: float, known: list[Problem]) -> None:
        self._accuracy, self._run, self._approximates, self._known = accuracy, run, approximates, known
        self._limit = _BESIDE_FP32_STEPS if accuracy.op.meaning.plain else _BESIDE_A_SCALE
        self._exacts: dict[str, Exact] = {}  # for the latest results

    @torch.no_grad()
    def disagreements(self, results: dict[str, Tensor]) -> list[Problem]:
        """The results that differ from the reference by more than fp32 steps would make them."""
        if self._accuracy.op.meaning.plain:
            measuring = self._accuracy.measuring.for_unrounded(results)
            results = {name: got for name, got in results.items() if name not in self._accuracy.known_wrong.formulas}
            if measuring.is_within_one_rounding(results, self._limit):
                return []
            self._exacts = measuring.of_constants(results, self._limit, self._approximates)
        else:
            self._exacts = _by_hand(self._accuracy, results, self._approximates)
        # A formula that overflows even in float64 has its finding already, and near that it loses all its digits.
        overflowed = {problem.output for problem in self._known if problem.kind == "nonfinite"}
        judged = [name for name in self._exacts if name not in overflowed or _is_finite(results[name])]
        found = (_problem(name, results[name], self._exacts[name], self._limit) for name in judged)
        return [problem for problem in found if problem]

    def _nudged(self, count: int, unmoved: dict[str, Tensor]) -> list[dict[str, Tensor]]:
        """If the first way changes no bit, the kernel has no constant to nudge."""
        found = []
        for nudge in range(-1, count - 1):
            found.append(results := self._run(Variation(nudge=nudge)).results)
            if nudge < 0 and results and all(torch.equal(results[name], unmoved[name]) for name in results):
                break
        return list(filter(None, found))

    def unexplained(self, problems: list[Problem], unrounded: Unrounded) -> list[Problem]:
        """The problems that are due neither to the kernel's constants nor to a rounding by bits that is meant."""
        nudged = self._nudged(_NUDGES if problems else 0, unrounded.results)

        def is_unexplained(name: str) -> bool:
            exact = self._exacts[name]
            got = _less_its_constants(unrounded.results[name], exact, [results[name] for results in nudged])
            return _problem(name, got, exact, self._limit) is not None

        problems = [problem for problem in problems if is_unexplained(problem.output)]
        if problems and unrounded.has_undone_bits and (kept := self._run(Variation(keeps_bits=True)).results):
            still_wrong = self.disagreements(kept)
            problems = [problem for problem in problems if problem in still_wrong]
        meaning = self._accuracy.op.meaning
        has_other_gradients = len(self._exacts) > len(meaning.outputs) + 1 and not self._accuracy.known_wrong.formulas
        if len(problems) == 1 and meaning.results[problems[0].output].of and has_other_gradients:
            return [replace(problems[0], message=f"{problems[0].message}; the other gradients are right")]
        return problems

    def of_factors(self, results: dict[str, Tensor], outcome: Outcome) -> None:
        """Adds a factor that the ties of a reference's own casts hide, or else says which one would have shown."""
        accuracy = self._accuracy
        if not (accuracy.case.sample and kept_formats(accuracy)) or self._approximates:
            return
        judged = {problem.output for problem in outcome.problems if problem.kind == "logic"}
        for row in (row for row in outcome.rows if row.output not in judged | accuracy.known_wrong.formulas):
            got, exact = results[row.output], accuracy.measuring.exact[row.output].double()
            if problem := _of_a_factor(row.output, got, exact):
                outcome.problems.append(problem)
            elif row.worth and (quartiles := _quartiles_of_the_factor(got, exact)):
                row.worth = replace(
                    row.worth, caught=min(row.worth.caught, 2 * _LEAST_FACTOR + max(map(abs, quartiles)))
                )

    def _errors(self, accuracy: Accuracy, results: dict[str, Tensor], names: list[str]) -> dict[str, Tensor]:
        with torch.no_grad():
            exact = exact_values(accuracy, results) if results else {}
        return {
            name: systematic.error_of(results[name], exact[name], accuracy.results[name].dtype).masked_fill_(
                ~self._exacts[name].scale.isfinite(), 0.0
            )
            for name in names
            if name in exact
        }

    def systematic(self, suspects: list[Problem], results: dict[str, Tensor], is_rounded: bool) -> list[Problem]:
        """The disagreements that no rounding explains, in `results` that still have some or all of theirs."""
        accuracy, failing = self._accuracy, {problem.output for problem in self._known}
        names = [each.output for each in suspects if each.output not in failing]
        names = [name for name in names if not is_quantised(results[name])]

        def of_copy(copy: int) -> dict[str, Tensor]:
            values = systematic.moved(accuracy.values, copy)
            theirs = self._run(Variation(values=values, is_rounded=is_rounded)).results
            try:
                return self._errors(replace(accuracy, values=values), theirs, names)
            except Rejected:
                return {}

        commons = systematic.common_errors(self._errors(accuracy, results, names), of_copy)
        nudged = self._nudged(_NUDGES_WHEN_NARROW if commons and not is_rounded else 0, results)
        least = torch.finfo(torch_dtype(accuracy.case.dtype)).eps
        least *= _LEAST_WHEN_ROUNDED if is_rounded else _LEAST_SYSTEMATIC
        problems = []
        for name, common in commons.items():
            tolerance = Tolerance(self._exacts[name], torch.float32, self._limit)
            right = tolerance.exact.masked_fill(~tolerance.bounded, 0.0).nan_to_num_(0.0, 0.0, 0.0)
            usual = _usual_error(tolerance, self._limit, self._limit.arithmetic == MEASURED)
            of_constants = max((_norm(other[name] - results[name]) for other in nudged), default=0.0)
            if common.norm > least * _norm(right) + _norm(usual) + _NUDGED_MARGIN * of_constants:
                pattern = patterns.describe(right + common.error, right, common.error.abs() > least * right.abs())
                size = f"{common.norm / (_norm(right) or 1.0):.1e}"
                message = f"it has a systematic error of {size}, the same when its inputs move, which no rounding is"
                problems.append(Problem("logic", name, f"{message}; {pattern}"))
        return problems


def judge(accuracy: Accuracy, run: Runner, approximates: float, outcome: Outcome) -> None:
    """Adds the logic test of one case to its outcome. `run` is `run_unrounded`, and takes its variation.

    A result that meets the reference is right, even if some roundings could not be followed: they did not matter.
    """
    unrounded, test = run(None), _LogicTest(accuracy, run, approximates, outcome.problems)
    if unrounded.fault:
        outcome.problems.append(unrounded.fault)
        return
    results = unrounded.results or {name: x if is_quantised(x) else x.double() for name, x in accuracy.results.items()}
    problems = test.disagreements(results)
    if unrounded.results and not (problems and unrounded.unfollowed):
        outcome.had_logic_test = True
        outcome.problems += test.unexplained(problems, unrounded)
        test.of_factors(unrounded.results, outcome)
        return
    outcome.notes[NOT_COVERED] = (
        f"with roundings off, emulation cannot follow {unrounded.unfollowed}; only a systematic error was looked for"
    )
    outcome.problems += test.systematic(problems, results, is_rounded=not unrounded.results)
