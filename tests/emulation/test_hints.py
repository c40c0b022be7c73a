"""Promises to the compiler: a false one is a fault where it matters, and only there."""

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.errors import FalseHint, OutOfBounds


@triton.jit
def _copy_rows(x, out, indices, n, k, HINT: tl.constexpr, BLOCK: tl.constexpr):
    start, columns = tl.program_id(0) * n, tl.arange(0, BLOCK)
    source = columns
    if HINT == "assume":
        tl.assume(k > 0)
    elif HINT == "multiple":
        start = tl.multiple_of(start, 16)
    elif HINT == "pointer":
        x = tl.multiple_of(x + k, 16)
    elif HINT == "loaded":
        source = tl.max_contiguous(tl.load(indices + columns, columns < n, other=-1), 8)
    elif HINT == "ring":
        source = tl.max_contiguous(tl.multiple_of((16 + columns) % k, 16), 16)
    elif HINT == "edge":
        source = tl.max_contiguous(tl.multiple_of(columns % n, BLOCK), BLOCK)
    elif HINT == "clamped":
        source = tl.multiple_of(tl.minimum(columns, n - 1), BLOCK)
    elif HINT == "constant":
        source = tl.max_constancy(columns // k, 4)
    tl.store(out + start + columns, tl.load(x + start + source, source >= 0), columns < n)


def copied(hint, n=32, k=1, indices=None, spare=64):
    x, out = torch.arange(3.0 * n + spare), torch.zeros(3 * n)
    indices = torch.arange(n) if indices is None else indices
    with fkverify.emulate():
        _copy_rows[(3,)](x, out, indices, n, k, hint, 64)
    return out


@pytest.mark.parametrize(
    ("hint", "settings", "words"),
    [
        ("assume", {"k": -3}, "`tl.assume` is given a condition that is false"),
        ("multiple", {"n": 33}, "a multiple of 16, and the value is 33"),
        ("pointer", {"k": 3}, "the address is 12 bytes past one"),
        ("loaded", {"indices": torch.arange(32).flip(0)}, "runs of 8, and lane 1 of one steps by -1"),
        ("ring", {"k": 20}, "runs of 16, and lane 4 of one steps by -19"),
        ("constant", {"k": 3}, "`tl.max_constancy` promises runs of 4"),
    ],
)
def test_a_false_promise_is_a_fault_with_its_line(hint, settings, words):
    with pytest.raises(FalseHint, match=r"kernel _copy_rows, .*test_hints.py:\d+") as fault:
        copied(hint, **settings)
    assert words in str(fault.value)


@pytest.mark.parametrize(
    ("hint", "settings"),
    [("assume", {"k": 3}), ("multiple", {}), ("loaded", {"n": 29}), ("edge", {"n": 37}), ("clamped", {"n": 37})],
)
def test_a_promise_that_holds_in_every_lane_that_matters_changes_nothing(hint, settings):
    out = copied(hint, **settings)
    assert torch.equal(out, torch.arange(float(len(out))))


def test_a_stray_access_beside_a_true_promise_is_still_one():
    with pytest.raises(OutOfBounds):
        copied("multiple", spare=0)


@triton.jit
def _add_tile(x, out, stride):
    offsets = tl.arange(0, 4)[:, None] * stride + tl.arange(0, 8)[None, :]
    tile = tl.load(tl.multiple_of(x + offsets, [16, 16]))
    tl.store(out + offsets, tl.load(out + offsets) + tile)


def test_of_a_tile_only_the_starts_of_its_rows_must_be_aligned():
    x, out = torch.arange(64.0), torch.ones(64)
    with fkverify.emulate():
        _add_tile[(1,)](x, out, 8)
        assert torch.equal(out[:32], x[:32] + 1)
        with pytest.raises(FalseHint, match="4 bytes past"):
            _add_tile[(1,)](x, out, 9)
