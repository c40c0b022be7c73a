"""Traces a NaN or an infinity in an output back to the operation that made it."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from fkverify.analysis.explaining import source
from fkverify.analysis.explaining.steps import Step
from fkverify.analysis.explaining.tape import Tape
from fkverify.emulation.arithmetic.formats import Array
from fkverify.records.lines import Line

OVERFLOW, INVALID, PASSED_ON = "overflow", "invalid operation", "not finite on entry"


def _worst_operands(step: Step, number: int) -> Iterator[complex]:
    """Of each operand, among the elements that this one was made from: a NaN, or else the largest. With its number."""
    index = tuple(map(int, np.unravel_index(number - step.start, step.result.shape)))
    for at, operand in enumerate(step.operands):
        values, numbers = (step.taken_for(index, at, x) for x in (operand.values, operand.numbers()))
        if values.size:
            worst = np.abs(values).argmax()
            yield complex(values[worst], numbers[worst])


def _made(tape: Tape, element: complex) -> tuple[Step, str, float, list[float]]:
    """The step, the kind of its fault, its result and its operands.

    Infinities that mask, and NaNs that are selected away, are harmless. So this follows one element back, and gives the
    earliest step on its way that made an infinity from finite operands or a NaN from others.
    """
    found = None
    while element.imag:
        step = tape.step_of(int(element.imag))
        operands = list(_worst_operands(step, int(element.imag)))
        values = [x.real for x in operands]
        alike = [x for x in operands if (math.isnan if math.isnan(element.real) else math.isinf)(x.real)]
        if not alike:
            found = step, INVALID if math.isnan(element.real) else OVERFLOW, element.real, values
        elif found is None or found[1] == PASSED_ON:
            found = step, PASSED_ON, element.real, values
        element = max(alike or [x for x in operands if math.isinf(x.real)], key=lambda x: x.imag > 0, default=0j)
    assert found
    return found


def first_line(tape: Tape, name: str, output: Array) -> Line | None:
    """For the first element that is a NaN, or else an infinity. None if no step made or passed on any."""
    is_wrong, is_traced = ~np.isfinite(output.real), output.imag != 0
    is_nan = np.isnan(output.real) & is_traced
    candidates = np.flatnonzero(is_nan if is_nan.any() else is_wrong & is_traced)
    if not candidates.size:
        return None
    element = complex(output.flat[candidates[0]])
    step, kind, result, operands = _made(tape, element)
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
        note=f"so {name}{index} is {element.real} ({count})" if index else "",
        callers=list(map(str, callers)),
    )
