import math

import ml_dtypes
import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fkverify
from fkverify.numerics import metrics
from fkverify.numerics.tally import _bin
from fkverify.records.histogram import ERRORS, percentile

NUMPY = {torch.bfloat16: ml_dtypes.bfloat16, torch.float16: np.float16, torch.float32: np.float32}


def error(got, exact, dtype):
    return fkverify.ulp_error(torch.tensor([got], dtype=dtype), torch.tensor([exact], dtype=torch.float64)).item()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ulp_is_the_gap_to_the_next_value_everywhere(dtype):
    largest = int(np.array(ml_dtypes.finfo(NUMPY[dtype]).max).view(np.uint16))
    values = np.arange(largest + 1, dtype=np.uint16).view(NUMPY[dtype]).astype(np.float64)
    assert np.array_equal(metrics.ulp(torch.from_numpy(values[:-1]), dtype).numpy(), np.diff(values))


@pytest.mark.parametrize("dtype", NUMPY)
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.floats(0.5, 1), st.floats(0, 1), st.sampled_from([-1, 1]), st.integers(0, 5))
def test_agrees_with_mpmath(dtype, mantissa, height, sign, steps):
    info = ml_dtypes.finfo(NUMPY[dtype])
    lowest = info.minexp - info.nmant - 2
    exact = sign * math.ldexp(mantissa, round(lowest + height * (info.maxexp - 2 - lowest)))
    got = np.array(exact).astype(NUMPY[dtype])
    assert error(float(got), exact, dtype) <= 0.5 + 2**-16  # some ml_dtypes releases round through fp32
    for _ in range(steps):
        got = np.nextafter(got, np.array(np.inf, got.dtype))
    with mpmath.workprec(200):
        spacing = mpmath.ldexp(1, max(mpmath.frexp(exact)[1] - 1, info.minexp) - info.nmant)
        assert error(float(got), exact, dtype) == pytest.approx(float(abs(float(got) - mpmath.mpf(exact)) / spacing))


@pytest.mark.parametrize(
    ("got", "exact", "ulps"),
    [
        (0.0, -0.0, 0),
        (0.0, 2.0**-15, 512),  # flushed
        (1.0, 1 - 2.0**-11, 1),  # the ULP is the exact value's
        (math.inf, 65520.0, 0.5),
        (math.inf, 1e9, 0),
        (math.inf, 65504.0, 1),
        (65504.0, 131072.0, 2049),
        (-math.inf, -math.inf, 0),
        (math.inf, -math.inf, math.inf),
        (65504.0, math.inf, math.inf),
        (math.nan, math.nan, 0),
        (math.nan, 1.0, math.inf),
        (1.0, math.nan, math.inf),
        (math.inf, math.nan, math.inf),
    ],
)
def test_edge_rules(got, exact, ulps):
    assert error(got, exact, torch.float16) == ulps


def test_assert_ulp_names_the_worst_element_across_chunks():
    exact = torch.ones(3, 100_000, dtype=torch.float64)
    got = exact.float()
    fkverify.assert_ulp(got, exact, max_ulp=0)
    got[0, 1], got[2, 99_999] = 1 + 2**-22, 1 + 2**-21
    fkverify.assert_ulp(got, exact, max_ulp=4)
    with pytest.raises(AssertionError, match=r"4 ULP, limit 1, in 2 of 300000 elements; worst at \[2, 99999\]"):
        fkverify.assert_ulp(got, exact)


def test_assert_ulp_refuses_what_it_cannot_judge():
    one = torch.ones(2)
    with pytest.raises(TypeError, match="must be float64"):
        fkverify.assert_ulp(one, one)
    with pytest.raises(AssertionError, match="shape"):
        fkverify.assert_ulp(one, torch.ones(1, dtype=torch.float64))
    with pytest.raises(ValueError, match="max_ulp"):
        fkverify.assert_ulp(one, one.double(), math.nan)


def test_each_error_falls_below_its_bins_edge():
    values = torch.tensor([0.0, 0.06, 0.0625, -0.49, 0.5, 7.9, -1000.0, 1e30, math.inf], dtype=torch.float64)
    for value, index in zip(values.tolist(), (_bin(values, ERRORS) - ERRORS.last).tolist(), strict=True):
        assert (ERRORS.upper_edge(abs(index) - 1) if index else 0) <= abs(value) <= ERRORS.upper_edge(index)
        assert index * value >= 0 or index == 0
    assert percentile({"0": 998, "-25": 1, "40": 1}, 0.999) == ERRORS.upper_edge(25)
