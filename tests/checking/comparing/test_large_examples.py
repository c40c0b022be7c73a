"""The limit of a large example is lowered here, so that small tensors pass it."""

import dataclasses

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import fkverify
from fkverify import Contract, work
from fkverify.checking import large_examples as whole_example
from fkverify.declaring.comparing import large_examples
from fkverify.emulation.core import chosen_blocks
from fkverify.emulation.triton import launcher, machine
from fkverify.records import profiles

FEW_CASES = Contract(strided=False, like_example=True, empty=False, huge=False)


@pytest.fixture
def large(monkeypatch, quick):
    monkeypatch.setattr(large_examples, "LARGE", 1 << 12)
    monkeypatch.setitem(profiles.PROFILES, "quick", dataclasses.replace(profiles.PROFILES["quick"], elements=1 << 11))
    return lambda kernel, reference, *example: quick(kernel, reference, example, contract=FEW_CASES)


def test_labels_follow_the_smaller_example_and_the_verdict_says_what_ran(large):
    run = large(F.cross_entropy, F.cross_entropy, torch.randn(64, 256), torch.randint(256, (64,)))
    assert run.ok and "the example itself ran once, whole" in str(run).splitlines()[-1]


def test_a_kernel_that_is_wrong_only_at_the_examples_own_size(large):
    run = large(lambda x: x * (2.001 if x.shape == (64, 256) else 2), lambda x: x * 2, torch.randn(64, 256))
    (found,) = run.findings
    assert found.case.tensors["x"].shape == [64, 256] and fkverify.replay(run).findings


@pytest.mark.parametrize(("part", "factor"), [(np.s_[-1], 1.003), (np.s_[:, 5], 1.003), (np.s_[9, 5], 1.02)])
def test_one_row_column_or_element_does_not_hide_in_a_large_example(large, part, factor):
    def kernel(x):
        result = x.float() * 3
        if x.shape == (256, 256):
            result[part] *= factor
        return result.to(x.dtype)

    assert large(kernel, lambda x: x * 3, torch.rand(256, 256).half() + 1).findings


def test_a_width_that_the_kernel_insists_on_stays(large):
    def kernel(x):
        assert x.shape[1] == 256
        return x * 2

    run = large(kernel, lambda x: x * 2, torch.randn(64, 256))
    assert run.ok and "(x.shape[0] 64 to 16)" in str(run)


def test_weights_that_stay_large_get_the_likeliest_cases(large, monkeypatch):
    class Unguarded(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x / x.square().mean(-1, keepdim=True).sqrt())

    class Normed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(F.rms_norm(x, [128], eps=1e-9))

    monkeypatch.setattr(work, "CASE_ELEMENT", 1e-3)
    run = large(Unguarded(128, 64), Normed(128, 64), torch.randn(8, 128))
    assert run.findings and run.checks[0].cases == 2 and "quick tried only these values: small;" in str(run)


@triton.jit
def _product(A, B, C, rows, most_rows):
    down, across = tl.program_id(0) * 16 + tl.arange(0, 16), tl.arange(0, 16)
    a = tl.load(A + (down % most_rows)[:, None] * 16 + across, down[:, None] < rows, 0)
    c = tl.dot(a, tl.load(B + across[:, None] * 16 + across))
    tl.store(C + down[:, None] * 16 + across, c, down[:, None] < rows)


@pytest.mark.parametrize(
    ("most_rows", "after", "fate"),
    [
        (1 << 20, lambda c: c, "ran on its first, last and a few other blocks"),
        (1000, lambda c: c, "ran once, whole"),  # the last block is wrong, and the whole launch confirms it
        (1 << 20, torch.nan_to_num, "ran once, whole"),  # which also clears a doubt
    ],
)
def test_a_costly_launch_runs_on_chosen_blocks(quick, large, monkeypatch, most_rows, after, fate):
    def kernel(a, b):
        assert b.shape == (16, 16)
        _product[(triton.cdiv(len(a), 16),)](a, b, c := torch.empty_like(a), len(a), most_rows)
        return after(c)

    monkeypatch.setattr(whole_example, "_PRODUCTS_PER_ELEMENT", 1)
    monkeypatch.setattr(chosen_blocks, "_CHEAP", 0)
    monkeypatch.setattr(machine, "_ELEMENTS_PER_BATCH", 1 << 10)
    monkeypatch.setattr(launcher, "_machines", {})
    example = torch.randn(1024, 16).half(), torch.randn(16, 16).half()
    run = quick(kernel, torch.mm, example, contract=FEW_CASES, device="cpu")
    assert f"the example itself {fate}" in str(run) and bool(run.findings) == (most_rows == 1000)


def test_an_example_past_the_limit_is_refused_before_it_is_computed(quick):
    column = torch.zeros(1 << 18, 1)
    with pytest.raises(fkverify.CannotVerify, match="68,719,476,736 elements in one tensor"):
        quick(torch.mul, torch.mul, (column, column.T))
