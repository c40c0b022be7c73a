"""A result that is wrong with roundings off is traced to its store, and to the constant or line that would mend it."""

import linecache

import pytest
import torch
import triton
import triton.language as tl

from fkverify.analysis.explaining import mistakes, origins

pytestmark = pytest.mark.usefixtures("emulated")


@triton.jit
def _gated_norm(x_ptr, out_ptr, sizes_ptr, n, eps, MISTAKE: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 64)
    x = tl.load(x_ptr + row * n + at, at < n, 0.0).to(tl.float32)
    count = n - 1 if MISTAKE == "count" else n
    mean_square = tl.sum(x * x) / count
    tl.store(sizes_ptr + row, mean_square)
    y = x * tl.rsqrt(mean_square + eps)
    gate = tl.exp2(y * (1.4426 if MISTAKE == "constant" else 1.4426950408889634))
    shift = tl.sin(x)
    if MISTAKE == "factor":
        shift = shift + shift
    if MISTAKE == "function":
        shift = tl.cos(x)
    tl.store(out_ptr + row * n + at, gate + shift, at < n)


def reference(x):
    return (x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-3)).exp() + x.sin()


def located(mistake, eps=1e-3, shape=(6, 50), afterwards=lambda out: out):
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()

    def call():
        out = torch.empty_like(x)
        _gated_norm[(len(x),)](x, out, torch.empty(len(x)), x.shape[1], eps, mistake)
        return afterwards(out)

    return mistakes.locate(call, afterwards(reference(x.double())), "out")


@pytest.mark.parametrize("shape", [(6, 50), (1, 3)])
@pytest.mark.parametrize(
    ("mistake", "eps", "text", "change"),
    [
        ("constant", 1e-3, "tl.exp2", "1.4426 were 1.442695"),
        ("count", 1e-3, "/ count", "{before} were {n}"),
        ("", 1e-2, "+ eps", "0.01 were 0.001"),
    ],
)
def test_the_wrong_constant_is_named_with_its_right_value(mistake, eps, text, change, shape):
    constant, store = located(mistake, eps, shape)
    assert constant.kind == mistakes.CONSTANT and text in constant.text
    assert constant.operation.endswith(change.format(before=shape[1] - 1, n=shape[1]))
    assert store.kind == mistakes.STORE and "out_ptr" in store.text and "_gated_norm" in store.operation


def test_a_term_with_the_wrong_factor_is_named():
    *factors, _ = located("factor")
    assert [line.text for line in factors] == ["shift = tl.sin(x)", "shift = shift + shift"]
    assert all(line.operation.endswith("times 0.5") for line in factors)


def test_of_another_function_only_the_store_is_named():
    (store,) = located("function", afterwards=lambda out: out.T.contiguous())
    assert store.kind == mistakes.STORE and "out_ptr" in store.text


def test_a_result_that_torch_finishes_names_that_line():
    constant, writer = located("constant", afterwards=lambda out: out.sum(0))
    assert "tl.exp2" in constant.text and writer.operation == "torch's sum" and "out.sum(0)" in writer.text


@triton.jit
def _does_not_compile(out):
    value = 1.0
    tl.store(out + tl.arange(0, 3), value)


@pytest.mark.parametrize(
    ("call", "text"),
    [(lambda: _does_not_compile[(1,)](torch.ones(4)), "tl.arange(0, 3)"), (lambda: torch.ones(4).view(3), "view(3)")],
)
def test_a_crash_has_the_targets_innermost_line(call, text):
    with pytest.raises(Exception) as caught:
        call()
    assert text in linecache.getline(*origins.raised_at(caught.value))
