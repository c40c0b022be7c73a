"""Values that hurt, in units of an example's own size."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fkverify.declaring import masking, regimes
from fkverify.declaring.comparing.domains import Domain
from fkverify.declaring.regimes import Array

EXAMPLE, NORMAL = "as in the example", "normal"
# By bytes in an element. A mean that leaves a third of the format's bits or more for what varies around it.
_OFFSET = {1: 2.0, 2: 8.0, 4: 1000.0, 8: 1000.0}
_Draw = Callable[[np.random.RandomState, Array, torch.dtype], Array]


def _offsets(rng: np.random.RandomState, noise: Array, dtype: torch.dtype, varying: int) -> Array:
    """One for each index of the first `varying` axes."""
    highest, shape = _OFFSET[dtype.itemsize], [*noise.shape[:varying], *[1] * (noise.ndim - varying)]
    return noise + regimes.spread(rng, shape, highest / 4, highest)


# From standard normal noise.
_DRAWS: dict[str, _Draw] = {
    NORMAL: lambda rng, noise, dtype: noise,
    "ties": lambda rng, noise, dtype: rng.choice([0.0, 1.0, -1.0, 2.0, 0.5], noise.shape),
    "large": lambda rng, noise, dtype: 8 * noise,  # sums of products pass 89, where an fp32 `exp` overflows
    "small": lambda rng, noise, dtype: 2.0**-9 * noise,  # squares are near a usual epsilon
    "outliers": lambda rng, noise, dtype: regimes.with_outliers(rng, noise, 64),
    "zero rows": lambda rng, noise, dtype: regimes.with_zero_rows(rng, noise),
    masking.MASKED: lambda rng, noise, dtype: noise,
    masking.UNUSED: lambda rng, noise, dtype: noise,
    "huge": lambda rng, noise, dtype: 256 * noise,  # squares pass fp16's range
    "vast": lambda rng, noise, dtype: min(2.0**15, torch.finfo(dtype).max / 16) * noise,  # and here the values do
    "one offset": lambda rng, noise, dtype: noise + _OFFSET[dtype.itemsize],
    "row offsets": lambda rng, noise, dtype: _offsets(rng, noise, dtype, max(0, noise.ndim - 1)),
    "group offsets": lambda rng, noise, dtype: _offsets(rng, noise, dtype, min(1, max(0, noise.ndim - 1))),
    "tiny": lambda rng, noise, dtype: max(torch.finfo(dtype).tiny, 2.0**-24) * noise,
}
REGIMES = (EXAMPLE, *_DRAWS)
# The first are for all tensors at once. The others would then leave no digit of a product, so they go to one at a time.
TOGETHER, ALONE = REGIMES[1 : REGIMES.index("huge")], REGIMES[REGIMES.index("huge") :]
WITH_ZEROS = ("ties", "zero rows")  # a domain with a sign may not have 0 in it


def draw(regime: str, domain: Domain, example: Tensor, dtype: torch.dtype, rng: np.random.RandomState) -> Tensor:
    values = domain.size * np.asarray(_DRAWS[regime](rng, np.asarray(rng.standard_normal(example.shape)), dtype))
    confined = domain.confine(torch.from_numpy(np.asarray(values)), example.double())
    if domain.sign and regime not in WITH_ZEROS:  # nor may a value underflow to 0
        least = torch.finfo(dtype).tiny
        confined = torch.where((confined != 0) & (confined.abs() < least), domain.sign * least, confined)
    return regimes.as_tensor(confined.numpy(), dtype)
