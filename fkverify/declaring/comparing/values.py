"""The regimes that an example's float tensors get, in units of their own size."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring import regimes
from fkverify.declaring.comparing.domains import Domain
from fkverify.declaring.regimes import MASKED, NORMAL, UNUSED
from fkverify.records import dtypes

EXAMPLE = "as in the example"
TOGETHER = (NORMAL, "ties", "large", "small", "outliers", "zero rows", MASKED, UNUSED)  # for all tensors at once
# In all tensors at once these would leave no digit of a product, so they go to one at a time.
ALONE = ("huge", "vast", "one offset", "row offsets", "group offsets", "tiny")
ALL_BITS = "with all of fp64's bits"  # the others are numbers that fp32 holds
REGIMES = (EXAMPLE, *TOGETHER, *ALONE, ALL_BITS)
WITH_ZEROS = ("ties", "zero rows")  # a domain with a sign may not have 0 in it
WITHIN_RANGE = (EXAMPLE, NORMAL, "ties", "small", "zero rows", "tiny", ALL_BITS)  # those that `like_example` allows
# Beyond the example. `WIDE` has every binade up to past 88.7, where an fp32 `exp` overflows.
BOTH_SIGNS, WIDE = "both signs", regimes.at_size("wide", 120)
FAR_ABOVE, FAR_BELOW = "all large and positive", "all large and negative"  # their products are past -1e9
FARTHER_ABOVE, FARTHER_BELOW = "all vast and positive", "all vast and negative"  # they are so by themselves
FAR = (FAR_ABOVE, FAR_BELOW, FARTHER_ABOVE, FARTHER_BELOW)
UPSTREAM = (NORMAL, "ones", "with zeros", "small", "loss scale to 256")


def axis_of(tensor: str) -> str:
    return f"{tensor} values"


def draw(regime: str, domain: Domain, example: Tensor, dtype: torch.dtype, rng: np.random.RandomState) -> Tensor:
    """Values of the example's shape, within its domain."""
    values = domain.size * regimes.draw(regime, rng, example.shape, dtypes.short_name(dtype), relative=True)
    confined = domain.confine(torch.from_numpy(np.asarray(values)), example.double())
    if domain.sign and regime not in WITH_ZEROS:  # nor may a value underflow to 0
        least = torch.finfo(dtype).tiny
        confined = torch.where((confined != 0) & (confined.abs() < least), domain.sign * least, confined)
    return confined if (regime, dtype) == (ALL_BITS, torch.float64) else regimes.as_tensor(confined.numpy(), dtype)


def draw_beyond(regime: str, domain: Domain, example: Tensor, dtype: torch.dtype, rng: np.random.RandomState) -> Tensor:
    """Values of the regime's own size, and not the example's. fp64 gets all of its bits."""
    values = regimes.draw(regime, rng, example.shape, dtypes.short_name(dtype))
    scale = min(max(domain.size, 0.25), 16) if regime == BOTH_SIGNS else 1.0
    confined = domain.confine(torch.from_numpy(np.asarray(scale * values)), example.double())
    return confined if dtype == torch.float64 else regimes.as_tensor(confined.numpy(), dtype)
