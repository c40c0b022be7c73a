"""Regimes: named kinds of values that hurt, for any op.

They use NumPy's frozen `RandomState` stream, so a seed means the same everywhere.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from fkverify.errors import CannotVerify, unknown
from fkverify.records.dtypes import torch_dtype

Array = np.ndarray[Any, Any]
Shape = Sequence[int]
Regime = Callable[[np.random.RandomState, Shape, torch.finfo], Array]


def spread(rng: np.random.RandomState, shape: Shape, low: float, high: float) -> Array:
    """Either sign, and every binade from `low` to `high` equally often."""
    exponents = rng.randint(np.frexp(low)[1], np.frexp(high)[1] + 1, shape)
    return np.clip(np.ldexp(rng.uniform(0.5, 1, shape), exponents), 0, high) * rng.choice([-1, 1], shape)


def sprinkle(rng: np.random.RandomState, values: Array, specials: Sequence[float], share: float) -> Array:
    """Replaces about that share of the values, each by one of `specials`."""
    return np.where(rng.uniform(size=np.shape(values)) < share, rng.choice(specials, np.shape(values)), values)


# `info` describes the tensor's dtype: `info.tiny * info.eps` is its smallest subnormal.
COMMON: dict[str, Regime] = {
    "ones": lambda rng, shape, info: np.ones(shape),
    "normal": lambda rng, shape, info: rng.standard_normal(shape),
    # Equal values, both zeros, and products and sums that are exact.
    "ties": lambda rng, shape, info: rng.choice([0.0, -0.0, 1.0, -1.0, 2.0, 0.5], shape),
    # Most are past 89 in size, where an fp32 `exp` overflows, and some products are past fp16's range.
    "large": lambda rng, shape, info: 200 * rng.standard_normal(shape),
    # Normal numbers, so near 0 that `exp(x) - 1` and its like cancel.
    "tiny": lambda rng, shape, info: spread(rng, shape, info.tiny, 2.0**-10),
    "subnormal": lambda rng, shape, info: spread(rng, shape, info.tiny * info.eps, info.tiny * 2),
    "whole range": lambda rng, shape, info: spread(rng, shape, info.tiny * info.eps, info.max),
    "not finite": lambda rng, shape, info: sprinkle(rng, rng.standard_normal(shape), [np.nan, np.inf, -np.inf], 0.1),
    # Upstream gradients as mixed-precision training scales them, up to fp16's last power of two.
    "loss scale": lambda rng, shape, info: rng.uniform(0.5, 1, shape) * 2.0**15,
    "loss scale to 256": lambda rng, shape, info: rng.uniform(0.5, 1, shape) * 256,
    # As from a mean over 4096 tokens. Products with these are subnormal in fp16.
    "small": lambda rng, shape, info: rng.standard_normal(shape) * 2.0**-12,
    # As from a mask on the loss.
    "with zeros": lambda rng, shape, info: sprinkle(rng, rng.standard_normal(shape), [0.0], 0.5),
}
# The regimes of upstream gradients, and stand-ins for one that is past what a budget can judge.
UPSTREAM = ("ones", "normal", "loss scale", "small", "with zeros")
MILDER_UPSTREAM = {"loss scale": ("loss scale to 256",)}


def as_tensor(values: Any, dtype: torch.dtype) -> torch.Tensor:
    """What is finite stays so."""
    tensor = torch.from_numpy(np.array(values))
    if dtype.is_floating_point:
        limit = torch.finfo(dtype).max
        tensor = torch.where(tensor.isfinite(), tensor.clamp(-limit, limit), tensor).float()
    return tensor.to(dtype)


def with_zero_rows(rng: np.random.RandomState, values: Array) -> Array:
    """As padding gives: the first row and a quarter of the others, and the first 128 elements of the last."""
    rows = np.array(values).reshape(-1, values.shape[-1]) if values.ndim and values.size else np.zeros((0, 0))
    if len(rows) > 1:
        rows[(rng.uniform(size=len(rows)) < 0.25) & (np.arange(len(rows)) < len(rows) - 1)] = rows[0] = 0
    rows[-1:, : min(128, (rows.shape[1] + 1) // 2)] = 0
    return rows.reshape(values.shape) if rows.size else values


def with_outliers(rng: np.random.RandomState, values: Array, factor: float) -> Array:
    """One element in a hundred, and at least one."""
    chances = np.asarray(rng.uniform(size=values.shape))
    return np.where((chances < 0.01) | (chances == chances.min(initial=1)), factor * values, values)


def draw(regime: str, rng: np.random.RandomState, shape: Shape, dtype: str) -> Array:
    if regime not in COMMON:
        raise CannotVerify(unknown("value regime", regime, COMMON))
    return COMMON[regime](rng, shape, torch.finfo(torch_dtype(dtype)))
