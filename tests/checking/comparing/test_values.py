"""Each kernel here is right on `randn`."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from fkverify.declaring.comparing import values
from fkverify.declaring.comparing.domains import Domain


def one_pass_norm(x):
    mean = x.mean((1, 2), keepdim=True)
    return (x - mean) * (x.square().mean((1, 2), keepdim=True) - mean.square() + 1e-5).rsqrt()


def two_chunk_logsumexp(x):
    tops = [chunk.amax(-1, keepdim=True) for chunk in x.split(1, -1)[:1]] + [x.amax(-1, keepdim=True)]
    first = (x[..., :1] - tops[0]).exp() * (tops[0] - tops[1]).exp()
    return ((first + (x[..., 1:] - tops[1]).exp().sum(-1, keepdim=True)).log() + tops[1])[..., 0]


FAULTS = {
    "offset": (one_pass_norm, lambda x: F.group_norm(x, 1)),
    "large": (lambda x: (8 * x).exp() / (8 * x).exp().sum(-1, keepdim=True), lambda x: (8 * x).softmax(-1)),
    "with -inf": (two_chunk_logsumexp, lambda x: x.logsumexp(-1)),
    "zero rows": (lambda x: x / x.norm(dim=-1, keepdim=True), lambda x: F.normalize(x, dim=-1)),
}


@pytest.mark.parametrize("regime", FAULTS)
def test_values_that_hurt(quick, regime):
    kernel, reference = FAULTS[regime]
    x = torch.randn(3, 4, 16)
    torch.testing.assert_close(kernel(x), reference(x))
    (found,) = quick(kernel, reference, (x,)).findings
    assert regime in found.needs[0]


def test_slots_that_the_reference_ignores_hold_nan(quick):
    def reference(cache, length):
        return cache[: int(length)].sum(0)

    def by_multiplying(cache, length):
        return (cache * (torch.arange(len(cache), device=cache.device) < length)[:, None]).sum(0)

    example = torch.randn(16, 8), torch.tensor(11)
    assert quick(reference, reference, example).ok
    (found,) = quick(by_multiplying, reference, example).findings
    assert found.kind == "nonfinite" and found.needs == ["cache values: NaN where unused"]


def test_a_finding_says_which_input_is_frozen(quick):
    def lazy(x, weight):
        return x * (weight if x.requires_grad else weight.detach() + 0 * weight)

    (found,) = quick(lazy, torch.mul, [torch.randn(32, requires_grad=True) for _ in "xw"]).findings
    assert found.output == "d_weight" and "it fails when x is frozen" in found.notes


@pytest.mark.parametrize(
    ("make", "holds"),
    [
        (torch.exp, lambda x: (x >= 0).all()),
        (F.logsigmoid, lambda x: (x <= 0).all()),
        (torch.tanh, lambda x: (x.abs() <= 1).all()),
        (lambda x: x.softmax(-1), lambda x: torch.allclose(x.sum(-1), torch.ones(16))),
        (lambda x: F.normalize(x, dim=-1), lambda x: torch.allclose(x.norm(dim=-1), torch.ones(16))),
        (torch.tril, lambda x: not x.triu(1).any()),
        (lambda x: x.masked_fill(torch.arange(16) > 9, -torch.inf), lambda x: x[:, 10:].isneginf().all()),
    ],
)
def test_every_regime_stays_in_the_examples_domain(make, holds):
    example = make(torch.randn(16, 16))
    for regime in values.REGIMES[1:]:
        drawn = values.draw(regime, Domain.of(example), example, torch.float32, np.random.RandomState(0))
        assert holds(drawn) and not torch.equal(drawn, example), regime


@pytest.mark.parametrize(
    "example",
    [torch.arange(32), torch.arange(32.0).cos().repeat(2), torch.eye(8), -torch.rand(8, 32).cumsum(1)],
    ids=["integers", "a table of angles", "a mask", "a running sum"],
)
def test_a_pattern_is_kept(example):
    assert Domain.of(example) is None


def test_values_pass_fp16s_range(quick):
    run = quick(torch.clone, lambda x: x.clamp(-65504, 65504), (torch.randn(8, 100),))
    assert [found.needs for found in run.findings] == [["x values: vast"]]


def test_quick_has_a_long_size_of_whole_tiles(quick):
    def drops_a_whole_last_tile(x):
        return (x if len(x) % 128 else x[:-128]).double().sum().to(x.dtype)

    run = quick(drops_a_whole_last_tile, torch.sum, lambda n: (torch.randn(n),), sizes={"n": range(1, 2000)})
    assert run.findings
