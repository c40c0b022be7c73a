"""`tl.dot` against 16 x 16 outputs recorded from this kernel on an H100 with Triton 3.6."""

from pathlib import Path

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from fkverify.declaring import regimes

RECORDED = np.load(Path(__file__).parents[1] / "data" / "h100_dot.npz")


@triton.jit
def _dot(a, b, out, K: tl.constexpr, PRECISION: tl.constexpr):
    i, total = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    for start in range(0, K, 32):
        k = start + tl.arange(0, 32)
        left, right = tl.load(a + i[:, None] * K + k[None]), tl.load(b + i[None] * K + k[:, None])
        total = tl.dot(left, right, total, input_precision=PRECISION)
    tl.store(out + i[:, None] * 64 + i[None], total)


def operands(regime, dtype):
    rng, info = np.random.RandomState(0), torch.finfo(dtype)
    if regime == "normal":
        return [rng.standard_normal((64, 6144)) for _ in "ab"]
    ranges = (
        [(2.0**-12, 2.0**12)] * 2 if regime == "wide" else [(info.tiny * info.eps, info.tiny * 64), (2.0**-8, 2.0**8)]
    )
    return [regimes.spread(rng, (64, 96), *bounds) for bounds in ranges]


@pytest.mark.parametrize("name", RECORDED)
def test_bit_exact(emulated, name):
    kind, regime = name.split()
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(kind, torch.float32)
    a, b = (torch.from_numpy(values).float().to(dtype) for values in operands(regime, dtype))
    out = torch.empty(64, 64)
    _dot[(1,)](a, b, out, a.shape[1], kind if dtype == torch.float32 else "tf32")
    assert np.array_equal(out[:16, :16].numpy(), RECORDED[name])


@triton.jit
def _square(x, out):
    i = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None]
    tl.store(out + i, tl.dot(tl.load(x + i), tl.load(x + i)))


def test_a_change_of_the_default_precision_is_not_lost_in_a_cache(emulated):
    x, out = torch.eye(32) * (1 + 2.0**-11), torch.empty(32, 32)
    for default, expected in (("tf32", 1), ("ieee", (1 + 2.0**-11) ** 2)):
        with triton.knobs.language.scope():
            triton.knobs.language.fp32_default = default
            _square[(1,)](x, out)
        assert out[0, 0] == expected
