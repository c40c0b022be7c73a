"""The machine that finds 32-bit overflows on their way to an address."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.emulation.core import mode
from fkverify.emulation.core.wraps import WrapSearch

ROWS, STRIDE = 1 << 20, 5000  # the last row starts past 2**32, so its offset wraps to a positive one


@triton.jit
def _read(x, out, table, rows, stride, HOW: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, 4)
    if HOW == "product":
        value = tl.load(x + row * stride)
    elif HOW == "widened too late":
        value = tl.load(x + (row * stride).to(tl.int64))
    elif HOW == "unsigned":
        value = tl.load(x + (row.to(tl.uint32) * stride.to(tl.uint32)).to(tl.int64))
    elif HOW == "narrowed":
        value = tl.load(x + (row.to(tl.int64) * stride).to(tl.int32))
    elif HOW == "loaded":
        value = tl.load(x + tl.load(table) * stride)
    elif HOW == "divided":
        value = tl.load(x + (row * stride) // 8)
    elif HOW == "loop":
        value = 0.0
        for each in range(rows):
            value += tl.load(x + each * stride)
    elif HOW == "running sum":
        value, offset = 0.0, 0
        for _ in range(rows):
            value += tl.load(x + offset)
            offset += stride
    elif HOW == "while":
        value, tile = 0.0, 0
        while tile < rows:
            value += tl.load(x + tile * stride)
            tile += 1
    elif HOW == "widened":
        value = tl.load(x + row.to(tl.int64) * stride)
    elif HOW == "running pointer":
        value = 0.0
        for _ in range(rows):
            value += tl.load(x)
            x += stride
    elif HOW == "hash":
        value = tl.load(x + ((row * 1664525 + 1013904223) & 63))
    elif HOW == "random":
        value = tl.load(x + (tl.rand(7, row * stride) * 63).to(tl.int32))
    elif HOW == "masked":
        value = tl.sum(tl.load(x + lanes * row * stride, lanes == 0))
    elif HOW == "cancels":
        value = tl.load(x + (row * stride - row * (stride - 1) - row))
    tl.store(out, value)


def wraps(how):
    table = torch.tensor([ROWS - 1], dtype=torch.int32)
    x = torch.zeros(16 * STRIDE)
    with fkverify.emulate(), mode.using(search := WrapSearch()):
        _read[(ROWS,)](x, torch.zeros(1), table, ROWS, STRIDE, how)
    return search.wraps


@pytest.mark.parametrize(
    ("how", "text"),
    [
        ("product", "x + row * stride"),
        ("widened too late", "(row * stride).to"),
        ("unsigned", "tl.uint32"),
        ("narrowed", ".to(tl.int32)"),
        ("loaded", "tl.load(table)"),
        ("divided", "// 8"),
        ("loop", "each * stride"),
        ("while", "tile * stride"),
        ("running sum", "offset += stride"),
    ],
)
def test_an_overflow_that_reaches_an_address_is_found_with_its_line(how, text):
    first = wraps(how)[0]
    assert text in linecache.getline(*first.lines[0]) and first.kernel == "_read"
    assert (ROWS - 2) * STRIDE <= first.value < ROWS * STRIDE


@pytest.mark.parametrize("how", ["widened", "running pointer", "hash", "random", "masked", "cancels"])
def test_neither_is_any_other_overflow_nor_any_other_stray_access(how):
    assert not wraps(how)


def test_the_sample_has_the_corners_of_the_grid():
    sample = WrapSearch().sample((1000, 3, 1))
    assert {0, 999, 2000, 2999} < set(sample) and max(sample) == 2999
    assert WrapSearch().sample((0, 3, 1)) == []
