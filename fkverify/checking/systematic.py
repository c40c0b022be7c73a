"""Tells a systematic error from rounding noise, where the roundings cannot be switched off.

Move every input by a few percent, and each rounding falls another way, while a wrong formula stays wrong in the same
direction. So the case runs on several such copies. What their errors have in common is no rounding.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Every copy's error must point the way of all the others. For noise in a single number that happens once in 2**20.
_COPIES = 20
_LEAST_COSINE = 0.05  # between two errors, which a systematic part of a quarter of the noise gives
# Each value moves by itself, by up to 4 ULPs of bf16 or more. All move together too, or a long sum would not move.
_APART, _TOGETHER = 2.0**-5, 2.0**-3
_WAVES = 1e6  # of the sine that moves a value, in one unit: neighbouring values move independently

Errors = Mapping[str, Tensor]


class Common(NamedTuple):
    """The part of a result's error that all copies have."""

    error: Tensor  # in each element, with some noise left
    norm: float  # free of that noise


def moved(values: Mapping[str, Tensor], copy: int) -> dict[str, Tensor]:
    """Floats that are equal stay equal, and zeros, signs and infinities stay. So do integers and codes."""
    scale, phase = np.random.default_rng(copy).uniform(-1, 1, 2)

    def move(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            return tensor
        wide = tensor.double()
        apart = torch.sin(wide.abs().log() * _WAVES * (2 + phase))
        result = (wide * (1 + _TOGETHER * scale + _APART * apart)).to(tensor.dtype)
        return torch.where(result.isfinite(), result, tensor)

    return {name: move(tensor) for name, tensor in values.items()}


def error_of(got: Tensor, exact: Tensor, dtype: torch.dtype) -> Tensor:
    """A result's error, or 0 where that is not finite.

    If the result was rounded to its `dtype`, so is the exact one: a value that hardly moves rounds alike each time.
    """
    got = got.double()
    is_stored = bool(((got.to(dtype) == got) | got.isnan()).all())
    return (got - (exact.to(dtype) if is_stored else exact)).nan_to_num_(0.0, 0.0, 0.0)


def _product(first: Tensor, second: Tensor) -> float:
    return float((first * second).sum())


def _points_alike(first: Tensor, second: Tensor) -> bool:
    return _product(first, second) > _LEAST_COSINE * float(first.norm()) * float(second.norm())


def common_errors(first: Errors, of_copy: Callable[[int], Errors]) -> dict[str, Common]:
    """The error that the copies of a case share, for each result that has one.

    `of_copy` runs a copy by its number, and noise seldom needs more than one.
    """
    errors = {name: [error] for name, error in first.items()}
    for copy in range(_COPIES):
        latest = of_copy(copy) if errors else {}
        errors = {
            name: [*earlier, latest[name]]
            for name, earlier in errors.items()
            if name in latest and all(_points_alike(latest[name], other) for other in earlier)
        }

    def common(copies: list[Tensor]) -> Common:
        products = [_product(*pair) for pair in itertools.combinations(copies, 2)]
        return Common(torch.stack(copies).mean(0), math.sqrt(sum(products) / len(products)))

    return {name: common(copies) for name, copies in errors.items()}
