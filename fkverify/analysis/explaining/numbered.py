"""Floats that carry their numbers on the tape. The number 0 stands for an input or a constant.

Each is stored as one complex number: the float in the real part, and its number in the imaginary one. So it keeps its
number through whatever merely moves it, such as a select, a transpose, a store or a load, with no help from a machine.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fkverify.emulation.arithmetic.formats import Array

DTYPE = np.complex128


class NumberedFloat(NamedTuple):
    """One element."""

    value: float
    number: int


def of(values: Array, numbers: Array) -> Array:
    floats = np.empty(values.shape, DTYPE)
    floats.real, floats.imag = values, numbers
    return floats


def has_numbers(x: Array) -> bool:
    """Whether an array is of such floats, and not of integers."""
    return x.dtype == DTYPE


def values(floats: Array) -> Array:
    return floats.real


def numbers(floats: Array) -> Array:
    return floats.imag.astype(np.int32)


def is_computed(floats: Array) -> Array:
    """Which elements a step made."""
    return floats.imag != 0


def element(floats: Array, at: int) -> NumberedFloat:
    """The float at a flat index, with its number."""
    return NumberedFloat(float(floats.flat[at].real), int(floats.flat[at].imag))
