"""The limit of a large example is lowered here, so that small tensors pass it."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import fkverify
from fkverify import Contract
from fkverify.declaring.comparing import large_examples
from fkverify.records import profiles

FEW_CASES = Contract(strided=False, like_example=True, empty=False, huge=False)


@pytest.fixture
def large(monkeypatch, quick):
    monkeypatch.setattr(large_examples, "_LARGE", 1 << 12)
    monkeypatch.setitem(profiles.PROFILES, "quick", dataclasses.replace(profiles.PROFILES["quick"], elements=1 << 11))
    return lambda kernel, reference, *example: quick(kernel, reference, example, contract=FEW_CASES)


def test_labels_follow_the_smaller_example_and_the_verdict_says_what_ran(large):
    run = large(F.cross_entropy, F.cross_entropy, torch.randn(64, 256), torch.randint(256, (64,)))
    assert run.ok and "the example itself ran once, whole" in str(run).splitlines()[-1]


def test_a_kernel_that_is_wrong_only_at_the_examples_own_size(large):
    run = large(lambda x: x * (2.001 if x.shape == (64, 256) else 2), lambda x: x * 2, torch.randn(64, 256))
    (found,) = run.findings
    assert found.case.tensors["x"].shape == [64, 256] and fkverify.replay(run).findings


def test_a_width_that_the_kernel_insists_on_stays(large):
    def kernel(x):
        assert x.shape[1] == 256
        return x * 2

    run = large(kernel, lambda x: x * 2, torch.randn(64, 256))
    assert run.ok and "(x.shape[0] 64 to 16)" in str(run)


def test_an_example_past_the_limit_is_refused_before_it_is_computed(quick):
    column = torch.zeros(1 << 18, 1)
    with pytest.raises(fkverify.CannotVerify, match="68,719,476,736 elements in one tensor"):
        quick(torch.mul, torch.mul, (column, column.T))
