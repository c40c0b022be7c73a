"""Values that an H100 gives, and that the obvious model does not. On a GPU these run there."""

import math

import pytest
import torch

from fkverify.studies._trials.trial import Trial

EXPRESSIONS = {
    "x.to(tl.int8)": ([128, 200, -129, 1e6], torch.int8, [-128, -56, 127, -1]),
    "x.to(tl.int64)": ([math.nan, 3.9], torch.int64, [-(2**63), 3]),
    "libdevice.fast_powf(x, tl.abs(x))": ([-2, 2], torch.float32, [math.nan, 4]),
    "libdevice.exp(x)": ([-90, 0], torch.float32, [8.194e-40, 1]),
    "libdevice.log(x)": ([1e-40, 1], torch.float32, [-92.103, 0]),
    "tl.floor(-x) + tl.ceil(x) * 2": ([1e-40, 0.5], torch.float32, [0, 1]),
}


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_edge(device, expression):
    given, dtype, expected = EXPRESSIONS[expression]
    body = f"i = tl.arange(0, {len(given)})\nx = tl.load(xs + i)\ntl.store(out + i, {expression})"
    x, out = (
        torch.tensor(given, dtype=torch.float32, device=device),
        torch.zeros(len(given), dtype=dtype, device=device),
    )
    Trial(expression, body, (), "").kernel()[(1,)](x, x, x, out)
    torch.testing.assert_close(out.cpu(), torch.tensor(expected, dtype=dtype), rtol=1e-4, atol=0, equal_nan=True)
