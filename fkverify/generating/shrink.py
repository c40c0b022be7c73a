"""Shrinks a failing choice, one axis at a time.

Each attempt may compile a kernel, so this takes a few dozen where a general shrinker would take hundreds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from fkverify.declaring.cases import Axis
from fkverify.declaring.choice import AxisValues, Choice, Extent
from fkverify.generating.space import Space

_TRIED_FIRST = 3  # of the smallest sizes: most faults show on one of them, and the others are bisected


def _typical(axis: Axis) -> object:
    """What stands for "anything but the simplest": a failure that it shows needs no special value."""
    is_number = axis.kind == "option" and len(axis.values) > 1 and isinstance(axis.values[1], float)
    return axis.values[1] if is_number else axis.base


def shrink(space: Space, choice: Choice, fails: Callable[[Choice], bool]) -> Choice:
    """The simplest choice that was found to fail still."""
    if choice.extent is Extent.SAMPLE and fails(capped := replace(choice, extent=Extent.CAPPED)):
        choice = capped

    def attempt(name: str, value: object) -> bool:
        """Keeps the value if the case still fails with it. Says whether the choice now has it."""
        nonlocal choice
        if choice[name] != value and fails(choice | {name: value}):
            choice = choice | {name: value}
        return bool(choice[name] == value)

    def simplify_all_but_sizes() -> None:
        for name, axis in space.axes.items():
            if axis.kind != "size" and not attempt(name, axis.values[0]):
                attempt(name, _typical(axis))

    def shrink_size(name: str, axis: Axis) -> None:
        smaller = [size for size in axis.values if 0 < size < choice[name]]  # an empty tensor is another kind of case
        if any(attempt(name, size) for size in smaller[:_TRIED_FIRST]):
            return
        smaller = smaller[_TRIED_FIRST:]
        while smaller:
            middle = len(smaller) // 2
            smaller = smaller[:middle] if attempt(name, smaller[middle]) else smaller[middle + 1 :]

    simplify_all_but_sizes()
    if choice.extent is not Extent.SAMPLE:  # RMS error and bias need the whole sample
        for name, axis in space.axes.items():
            if axis.kind == "size":
                shrink_size(name, axis)
    simplify_all_but_sizes()  # what the large case needed, the small one may not
    return choice


def needs(space: Space, choice: Choice) -> AxisValues:
    """What a shrunk choice could not do without, sizes apart."""
    return {
        name: choice[name]
        for name, axis in space.axes.items()
        if axis.kind != "size" and choice[name] != axis.values[0]
    }


def contains(space: Space, choice: Choice, smallest: Choice, any_size: bool = False) -> bool:
    """Whether a choice has all that made `smallest` fail, so that its own failure is likely the same one."""
    for name, axis in space.axes.items():
        value, needed, simplest = choice[name], smallest[name], axis.values[0]
        if axis.kind == "size":
            has_it = (any_size or value >= needed) and (needed == 0) == (value == 0)
        elif axis.kind == "shape":
            has_it = needed == simplest or value != simplest
        else:
            has_it = needed in (simplest, value) or (needed == _typical(axis) and value != simplest)
        if not has_it:
            return False
    return True
