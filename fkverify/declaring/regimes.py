"""Regimes: the named kinds of values that hurt, for every op and every comparison.

They use NumPy's frozen `RandomState` stream, so a seed means the same everywhere. Stored cases name them, so what a
name draws must never change.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from fkverify.errors import CannotVerify, unknown
from fkverify.records.dtypes import torch_dtype

Array = np.ndarray[Any, Any]
Shape = Sequence[int]
Random = np.random.RandomState
Draw = Callable[[Random, Shape, torch.finfo, float], Any]  # for a tensor's shape and format, and a size
NORMAL, MASKED, UNUSED = "normal", "with -inf", "NaN where unused"
_AT_SIZE = " to "  # "large to 16" is the regime "large" at the size 16


def spread(rng: np.random.RandomState, shape: Shape, low: float, high: float) -> Array:
    """Either sign, and every binade from `low` to `high` equally often."""
    exponents = rng.randint(np.frexp(low)[1], np.frexp(high)[1] + 1, shape)
    return np.clip(np.ldexp(rng.uniform(0.5, 1, shape), exponents), 0, high) * rng.choice([-1, 1], shape)


def sprinkle(rng: np.random.RandomState, values: Array, specials: Sequence[float], share: float) -> Array:
    """Replaces about that share of the values, each by one of `specials`."""
    return np.where(rng.uniform(size=np.shape(values)) < share, rng.choice(specials, np.shape(values)), values)


def as_tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
    """The values in `dtype`, by way of fp32. Those that are finite stay so."""
    tensor = torch.from_numpy(np.array(values))
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max
        if not (tensor.numel() and -limit <= float(tensor.min()) <= float(tensor.max()) <= limit):
            tensor = torch.where(tensor.isfinite(), tensor.clamp(-limit, limit), tensor)
        tensor = tensor.float()
    return tensor.to(dtype)


def with_zero_rows(rng: np.random.RandomState, values: Array) -> Array:
    """Zeroes what padding would: the first row, a quarter of the others, and the first 128 elements of the last."""
    rows = np.array(values).reshape(-1, values.shape[-1]) if values.ndim and values.size else np.zeros((0, 0))
    if len(rows) > 1:
        rows[(rng.uniform(size=len(rows)) < 0.25) & (np.arange(len(rows)) < len(rows) - 1)] = rows[0] = 0
    rows[-1:, : min(128, (rows.shape[1] + 1) // 2)] = 0
    return rows.reshape(values.shape) if rows.size else values


def with_outliers(rng: np.random.RandomState, values: Array, factor: float) -> Array:
    """Multiplies one element in a hundred, and at least one."""
    chances = np.asarray(rng.uniform(size=values.shape))
    return np.where((chances < 0.01) | (chances == chances.min(initial=1)), factor * values, values)


def _noise(rng: Random, shape: Shape) -> Array:
    return np.asarray(rng.standard_normal(shape))


def _scaled(rng: Random, shape: Shape, info: torch.finfo, size: float) -> Array:
    return size * _noise(rng, shape)


def _with_offsets(varying_axes: Callable[[int], int], ratio: int) -> Draw:
    """Noise, plus an offset from `size / ratio` to `size` for each index of a tensor's first axes."""

    def drawn(rng: Random, shape: Shape, info: torch.finfo, size: float) -> Array:
        varying = max(0, varying_axes(len(shape)))
        return _noise(rng, shape) + spread(rng, [*shape[:varying], *[1] * (len(shape) - varying)], size / ratio, size)

    return drawn


def _just_under(rng: Random, shape: Shape, info: torch.finfo, size: float) -> Array:
    return np.asarray(np.clip(size, -info.max, info.max) * rng.uniform(0.8, 1, shape))


def _bearable_offset(info: torch.finfo) -> float:
    """A mean that leaves a third of the format's bits or more for what varies around it."""
    return {8: 2.0, 16: 8.0}.get(info.bits, 1000.0)


def _whole_range(rng: Random, shape: Shape, info: torch.finfo, size: float) -> Array:
    if not size:
        return spread(rng, shape, info.tiny * info.eps, info.max)
    return spread(rng, shape, min(1 / size, 2.0**-14), size)


@dataclass(frozen=True)
class Regime:
    """One kind of values.

    A declared op gets it at `size`. A comparison's tensor gets it in units of the example's own values, at
    `relative_size`. That is milder, since no derived bound says there which elements cannot be judged.
    """

    draw: Draw
    size: float = 1.0
    milder: tuple[float, ...] = ()  # the sizes to try, from the harshest down, if a budget cannot judge it
    relative_size: Callable[[torch.finfo], float] | None = None  # by default the same as `size`
    relative_draw: Draw | None = None  # by default the same as `draw`


# `info.tiny * info.eps` is a format's smallest subnormal.
REGIMES: dict[str, Regime] = {
    "ones": Regime(lambda rng, shape, info, size: np.ones(shape)),
    NORMAL: Regime(_scaled),
    MASKED: Regime(_scaled),  # `masking` then puts the -inf in,
    UNUSED: Regime(_scaled),  # and the NaN
    # Equal values, zeros, and products and sums that are exact.
    "ties": Regime(
        lambda rng, shape, info, size: rng.choice([0.0, -0.0, 1.0, -1.0, 2.0, 0.5], shape),
        relative_draw=lambda rng, shape, info, size: rng.choice([0.0, 1.0, -1.0, 2.0, 0.5], _noise(rng, shape).shape),
    ),
    # At 200 most values are past 89, where an fp32 `exp` overflows. At 8, sums of their products are.
    "large": Regime(_scaled, size=200, milder=(64, 16, 4, 2), relative_size=lambda info: 8),
    "huge": Regime(_scaled, size=256),  # squares pass fp16's range
    "vast": Regime(_scaled, size=2.0**15, relative_size=lambda info: min(2.0**15, info.max / 16)),  # the values do
    # At 2**-12 it is the gradient of a mean over 4096 tokens. At 2**-9, squares are near a usual epsilon.
    "small": Regime(_scaled, size=2.0**-12, relative_size=lambda info: 2.0**-9),
    # Normal numbers, so near 0 that `exp(x) - 1` and its like cancel.
    "tiny": Regime(
        lambda rng, shape, info, size: spread(rng, shape, info.tiny, 2.0**-10),
        relative_size=lambda info: max(info.tiny, 2.0**-24),
        relative_draw=_scaled,
    ),
    "subnormal": Regime(lambda rng, shape, info, size: spread(rng, shape, info.tiny * info.eps, info.tiny * 2)),
    "wide": Regime(lambda rng, shape, info, size: spread(rng, shape, 2.0**-10, size), size=32, milder=(8, 2)),
    "whole range": Regime(_whole_range, size=0, milder=(2**48, 2**24, 2**12, 128, 16, 4)),
    "not finite": Regime(
        lambda rng, shape, info, size: sprinkle(rng, _noise(rng, shape), [np.nan, np.inf, -np.inf], 0.1)
    ),
    "outliers": Regime(
        lambda rng, shape, info, size: with_outliers(rng, _noise(rng, shape), size),
        size=1000,
        milder=(32, 8),
        relative_size=lambda info: 64,
    ),
    "zero rows": Regime(lambda rng, shape, info, size: with_zero_rows(rng, _noise(rng, shape))),
    # Large means, which a one-pass variance or a softmax with no maximum loses.
    "offset": Regime(_with_offsets(lambda rank: rank - 1, 128), size=2048, milder=(256, 32, 8, 2)),
    "row offsets": Regime(_with_offsets(lambda rank: rank - 1, 4), size=1000, relative_size=_bearable_offset),
    "group offsets": Regime(_with_offsets(lambda rank: min(1, rank - 1), 4), size=1000, relative_size=_bearable_offset),
    "one offset": Regime(
        lambda rng, shape, info, size: _noise(rng, shape) + size,
        size=1000,
        milder=(256, 32, 8, 2, 0.5),
        relative_size=_bearable_offset,
    ),
    "both signs": Regime(_scaled),  # in a comparison, whatever the example's sign and range
    # Scores of these, or of a product of the two, lie past any finite stand-in for an infinity.
    "all large and positive": Regime(_just_under, size=2.0**15),
    "all large and negative": Regime(_just_under, size=-(2.0**15)),
    "all vast and positive": Regime(_just_under, size=2.0**32),
    "all vast and negative": Regime(_just_under, size=-(2.0**32)),
    "with all of fp64's bits": Regime(_scaled),  # in a comparison, which does not round them to fp32
    # Upstream gradients as mixed-precision training scales them, up to fp16's last power of two.
    "loss scale": Regime(lambda rng, shape, info, size: rng.uniform(0.5, 1, shape) * size, size=2.0**15, milder=(256,)),
    # As from a mask on the loss.
    "with zeros": Regime(lambda rng, shape, info, size: sprinkle(rng, _noise(rng, shape), [0.0], 0.5)),
}
UPSTREAM = ("ones", NORMAL, "loss scale", "small", "with zeros")


def at_size(name: str, size: float) -> str:
    return f"{name}{_AT_SIZE}{size}"


def milder_forms(names: Sequence[str]) -> dict[str, list[str]]:
    """The milder forms of each regime, for `Axis.milder`."""
    milder = {name: REGIMES[name].milder for name in names if name in REGIMES}
    return {name: [at_size(name, size) for size in sizes] for name, sizes in milder.items() if sizes}


def draw(regime: str, rng: Random, shape: Shape, dtype: str, relative: bool = False) -> Array:
    """Values for a tensor of `dtype`. With `relative` they are in units of an example's."""
    (name, _, given_size), info = regime.partition(_AT_SIZE), torch.finfo(torch_dtype(dtype))
    if name not in REGIMES:
        raise CannotVerify(unknown("value regime", regime, REGIMES))
    kind = REGIMES[name]
    if given_size:
        size = min(float(given_size), info.max)
    else:
        size = kind.relative_size(info) if relative and kind.relative_size else kind.size
    function = kind.relative_draw if relative and kind.relative_draw else kind.draw
    return np.asarray(function(rng, shape, info, size))
