"""A budget of work bounds a comparison, and its run is the same on any number of cores."""

import dataclasses
import os
import re

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Contract
from fkverify.checking import checker
from fkverify.records import profiles
from fkverify.running import cores

SIZES_ALONE = Contract(strided=False, like_example=True, empty=False, huge=False)


@triton.jit
def _add_rows(X, Y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    tl.atomic_add(Y + columns, tl.load(X + tl.program_id(0) * n + columns, columns < n), columns < n)


def column_sums(x):
    """Its programs run one at a time, in a random order that shows in the result."""
    assert x.shape[1] <= 16
    y = x.new_zeros(x.shape[1])
    _add_rows[(len(x),)](x, y, x.shape[1], 16)
    return y


@pytest.fixture
def budget(monkeypatch):
    def give(name, work):
        monkeypatch.setitem(profiles.PROFILES, name, dataclasses.replace(profiles.PROFILES[name], work=work))

    return give


@pytest.fixture
def forks(monkeypatch):
    monkeypatch.setenv(cores.VARIABLE, "2")
    monkeypatch.setattr(checker, "_WORTH_FORKS", 0)


def test_forks_change_nothing_in_a_run(quick, budget, forks, monkeypatch, tmp_path):
    def noted(x):
        (tmp_path / str(os.getpid())).touch()
        return column_sums(x.contiguous()) * (1 if len(x) > 1 else 2)

    budget("quick", 0.1)
    x = torch.randn(6, 12)
    forked = quick(noted, lambda x: x.sum(0), (x,), contract=SIZES_ALONE, device="cpu")
    assert len(list(tmp_path.iterdir())) == 3
    monkeypatch.setenv(cores.VARIABLE, "1")
    alone = quick(noted, lambda x: x.sum(0), (x,), contract=SIZES_ALONE, device="cpu")
    assert forked.findings and (forked.rows, str(forked)) == (alone.rows, str(alone))


@pytest.mark.parametrize("fate", [lambda: os._exit(1), lambda: 1 / 0])
def test_a_case_that_fails_only_in_a_fork_runs_again(quick, forks, fate):
    parent, x = os.getpid(), torch.randn(9)
    run = quick(lambda x: x * 2 if os.getpid() == parent else fate(), lambda x: x * 2, (x,), contract=SIZES_ALONE)
    assert run.ok


def test_a_number_of_jobs_that_is_none(quick, monkeypatch):
    monkeypatch.setenv(cores.VARIABLE, "all")
    with pytest.raises(fkverify.CannotVerify, match="FKVERIFY_JOBS must be a number"):
        quick(torch.neg, torch.neg, (torch.randn(9),))


def test_a_size_grows_as_far_as_is_cheap(quick, budget):
    def longest(kernel):
        run = quick(kernel, lambda x: x.sum(0), (torch.randn(6, 12),), contract=SIZES_ALONE, device="cpu")
        (reason,) = (gap.reason for gap in run.not_covered if gap.what == "further sizes")
        return [int(size) for size in re.findall(r"up to (\d+)", reason)]

    budget("quick", 1)
    assert longest(lambda x: x.sum(0)) == [4514, 4516]
    assert longest(column_sums) == [258, 16]  # it declines wider rows


def test_long_rows_are_tried_beside_the_sizes_that_a_kernel_insists_on(quick):
    def kernel(x):
        assert x.shape[1] == 32 and len(x) % 12 == 0
        shapes.append(x.shape)
        return x * (2 if len(x) < 700 else 3)

    shapes = []
    run = quick(kernel, lambda x: x * 2, (torch.randn(12, 32),), contract=SIZES_ALONE)
    assert run.findings and max(shape.numel() for shape in shapes) == 768 * 32


def test_with_no_budget_one_case_of_each_kind_still_runs(budget):
    budget("ci", 0)
    contract = dataclasses.replace(SIZES_ALONE, like_example=False)
    run = fkverify.compare(lambda x: x + 0, torch.relu, (torch.rand(3, 5),), contract=contract)
    assert run.findings and any("spent its budget of work" in gap.reason for gap in run.not_covered)


def test_a_finding_is_shown_before_it_is_shrunk_which_has_its_own_share(quick, budget):
    def needs():
        example, stages = (torch.randn(4, 8), torch.randn(4, 8)), []
        run = quick(kernel, torch.add, example, progress=lambda what, done, total: stages.append(what))
        assert next(stage for stage in stages if "found" in stage).endswith("shrinking; found budget in out")
        return run.findings[0].needs

    def kernel(x, y):
        return x + y * (1 if x.abs().max() < 8 else 2)

    assert needs() == ["x values: large"]
    budget("quick", 0)
    assert needs() != ["x values: large"]
