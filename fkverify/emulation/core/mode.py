"""How launches are executed: by default with a GPU's roundings."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from fkverify.emulation.arithmetic.formats import Array, held, is_float, round_to
from fkverify.emulation.core.memory import Memory


class Mode:
    """How a launch holds its floats, in memory and as arguments. A launcher picks its machine by the mode's class."""

    def memory(self) -> Memory:
        return Memory()

    def scalar(self, value: Any, element: str) -> Array:
        """An argument that is a number or an address."""
        if is_float(element):
            return round_to(np.array([value], np.float64), element)
        return np.array([int(value) % 2**64], np.uint64).astype(held(element))  # signed or not, its low bits


_modes = [Mode()]


def current() -> Mode:
    return _modes[-1]


@contextlib.contextmanager
def using(mode: Mode) -> Iterator[None]:
    _modes.append(mode)
    try:
        yield
    finally:
        _modes.pop()
