"""Traces a NaN or an infinity in an output back to the operation that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fkverify.analysis.explaining import numbered, source
from fkverify.analysis.explaining.numbered import NumberedFloat
from fkverify.analysis.explaining.steps import TapeStep
from fkverify.analysis.explaining.tape import Tape
from fkverify.emulation.arithmetic.formats import Array
from fkverify.records.lines import Line

OVERFLOW, INVALID, PASSED_ON = "overflow", "invalid operation", "not finite on entry"


def _worst_operands(step: TapeStep, number: int) -> Iterator[NumberedFloat]:
    """Each operand's worst element among those that this one was made from: a NaN, or else the largest."""
    index = tuple(map(int, np.unravel_index(number - step.start, step.result.shape)))
    for at, operand in enumerate(step.operands):
        values, numbers = (step.taken_for(index, at, x) for x in (operand.values, operand.numbers()))
        if values.size:
            worst = np.abs(values).argmax()
            yield NumberedFloat(float(values[worst]), int(numbers[worst]))


def _first_fault(tape: Tape, element: NumberedFloat) -> tuple[TapeStep, str, float, list[float]]:
    """The step, the kind of its fault, its result and its operands.

    Infinities that mask, and NaNs that are selected away, are harmless. So this follows one element back, and gives the
    earliest step on its way that made an infinity from finite operands or a NaN from others.
    """
    found = None
    while element.number:
        step, is_nan = tape.step_of(element.number), math.isnan(element.value)
        operands = list(_worst_operands(step, element.number))
        values = [operand.value for operand in operands]
        infinite = [operand for operand in operands if math.isinf(operand.value)]
        alike = [operand for operand in operands if math.isnan(operand.value)] if is_nan else infinite
        if not alike:
            found = step, INVALID if is_nan else OVERFLOW, element.value, values
        elif found is None or found[1] == PASSED_ON:
            found = step, PASSED_ON, element.value, values
        computed = [operand for operand in alike or infinite if operand.number]
        if not computed:
            break
        element = computed[0]
    assert found
    return found


def first_line(tape: Tape, name: str, output: Array) -> Line | None:
    """The line behind an output's first NaN, or else its first infinity. None if no step made or passed on any."""
    is_wrong, is_traced = ~np.isfinite(numbered.values(output)), numbered.is_computed(output)
    is_nan = np.isnan(numbered.values(output)) & is_traced
    candidates = np.flatnonzero(is_nan if is_nan.any() else is_wrong & is_traced)
    if not candidates.size:
        return None
    element = numbered.element(output, candidates[0])
    step, kind, result, operands = _first_fault(tape, element)
    if kind == OVERFLOW and 0 in operands and not step.origin.operation.startswith("dot"):
        kind = "division by zero"  # as IEEE 754 calls any exact infinity, such as log(0)
    index = [int(at) for at in np.unravel_index(candidates[0], output.shape)]
    made = f"gives {result} from {', '.join(f'{value:.9g}' for value in operands)}"
    count = f"{int(is_wrong.sum())} of {output.size} elements are not finite"
    place, *callers = step.origin.places
    return Line(
        file=place.file,
        line=place.line,
        text=source.text_at(place),
        output=name,
        error=math.inf,
        share=1.0,
        operation=f"{step.origin.operation} {made}",
        kind=kind,
        note=f"so {name}{index} is {element.value} ({count})" if index else "",
        callers=list(map(str, callers)),
    )
