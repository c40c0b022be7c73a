"""An account names the line that rounds, with what it costs."""

import collections
import dataclasses
import inspect
import math

import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify.analysis import explaining
from fkverify.emulation.core import launches

ROWS, N = 64, 64


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@triton.jit
def row_kernel(x, out, FUNCTION: tl.constexpr):
    at = tl.program_id(0) * 64 + tl.arange(0, 64)
    tl.store(out + at, FUNCTION(tl.load(x + at)))


def by_rows(function):
    def launch(x):
        out = torch.empty_like(x)
        row_kernel[(len(x),)](x, out, function)
        return out

    return launch


@triton.jit
def narrowed(x):
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def two_casts(x):
    first = narrowed(x * 3)
    second = (x * 5).to(tl.float16)
    return first + second


@triton.jit
def one_pass_norm(x):
    mean = tl.sum(x) / 64
    squares = tl.sum(x * x) / 64
    variance = squares - mean * mean
    return (x - mean) / tl.sqrt(variance)


@triton.jit
def compensated(x):
    high = x.to(tl.bfloat16).to(tl.float32)
    low = x - high
    return (high + low) * 0.3


@triton.jit
def masked_softmax(x):
    s = tl.where(tl.arange(0, 64) < 60, x, -float("inf"))
    e = tl.exp(s)
    return e / tl.sum(e)


@triton.jit
def tiny_half(x):
    return (x * 1e-7).to(tl.float16).to(tl.float32)


@triton.jit
def dot_kernel(a, out):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)
    product = tl.dot(tl.load(a + at), tl.load(a + at))
    tl.atomic_add(out + at, product)


def summed_products(a, dtype):
    out = torch.zeros(16, 16, dtype=dtype)
    dot_kernel[(8,)](a, out)
    return out


def test_each_lines_error_is_what_it_alone_would_cost_and_a_helper_names_its_caller():
    x, launched = randn(ROWS, N), []
    with launches.observed(lambda kernel, memory: launched.append(kernel.name)):
        first, second, *_ = (account := fkverify.explain(by_rows(two_casts), (x,))).lines
    assert launched.count("row_kernel") == 2
    exact = (8 * x.double()).norm()
    assert first.error == pytest.approx(float(((x * 3).bfloat16() - 3 * x.double()).norm() / exact), rel=0.05)
    assert second.error == pytest.approx(float(((x * 5).half() - 5 * x.double()).norm() / exact), rel=0.3)
    source, start = inspect.getsourcelines(two_casts.fn)
    assert (first.file, first.kind, first.operation) == (__file__, "narrowing cast", "fp32 to bf16")
    assert first.text == "return x.to(tl.bfloat16).to(tl.float32)" and first.callers[0] == f"{__file__}:{start + 2}"
    assert (second.line, second.text) == (start + 3, source[3].strip())
    assert sum(line.share for line in account.lines) == pytest.approx(1) and second.text in str(account)


@pytest.mark.parametrize(
    ("target", "args", "text", "kind"),
    [
        (by_rows(one_pass_norm), (randn(8, N) + 100,), "variance =", "cancellation"),
        (by_rows(compensated), (randn(8, N),), "* 0.3", "rounding"),
        (by_rows(tiny_half), (randn(8, N),), "float16", "underflow"),
        (by_rows(masked_softmax), (randn(8, N) + 40,), "tl.exp", "approximate instruction"),
        (summed_products, (randn(16, 16), torch.float32), "tl.dot", "TF32"),
        (summed_products, (randn(16, 16).half(), torch.float16), "atomic_add", "narrow accumulator"),
    ],
)
def test_the_kind_of_loss(target, args, text, kind):
    first = fkverify.explain(target, args).lines[0]
    assert text in first.text and first.kind == kind and first.share > 0.5


@triton.jit
def loop_kernel(x, out, rows):
    total = tl.zeros([64], tl.float32)
    for row in range(rows):
        total = (total + tl.load(x + row * 64 + tl.arange(0, 64))).to(tl.bfloat16).to(tl.float32)
    for row in range(rows):
        tl.store(out + row * 64 + tl.arange(0, 64), total / (row + 3))


def test_a_cast_in_a_loop_is_an_accumulator_only_if_it_goes_round():
    def launch(x):
        loop_kernel[(1,)](x, out := torch.empty_like(x), len(x))
        return out

    lines = fkverify.explain(launch, (randn(ROWS, N, dtype=torch.bfloat16),)).lines
    assert [(line.text[:5], line.kind) for line in lines] == [
        ("total", "narrow accumulator"),
        ("tl.st", "narrowing cast"),
    ]


@triton.jit
def decay_kernel(x, beta):
    rate = 1 - beta
    tl.store(x + tl.arange(0, 64), tl.load(x + tl.arange(0, 64)) * rate)


def test_a_float_arguments_rounding_counts_also_in_inference_mode():
    @torch.inference_mode()
    def launch(x):
        decay_kernel[(1,)](x, 0.999)
        return x[x > 0]

    account = fkverify.explain(launch, (randn(N),))
    assert (account.lines[0].text, account.lines[0].kind, account.notes) == ("rate = 1 - beta", "cancellation", [])


def test_a_nan_is_traced_past_the_masks_infinities_to_the_overflow():
    x = randn(2, N)
    x[1, 3] = 100
    first = fkverify.explain(by_rows(masked_softmax), (x,)).lines[0]
    assert (first.text, first.kind, first.error) == ("e = tl.exp(s)", "overflow", math.inf)
    assert "gives inf from 100" in first.operation and "out[1, 3] is nan" in first.note


class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(N))

    def forward(self, x):
        narrow = (x * self.weight).bfloat16()
        return narrow.float().sin()


def test_torchs_ops_and_their_gradients_are_charged_to_the_forward_line():
    account = fkverify.explain(Scaled(), (randn(ROWS, N).requires_grad_(),))
    assert list(account.errors) == ["out", "d_x", "d_weight"] and not account.notes
    assert account.of("out")[0].text.startswith("narrow =")
    backward = next(line for line in account.of("d_x") if "Backward" in line.operation)
    assert backward.text == "return narrow.float().sin()" and backward.share > 0.2


def test_errors_pass_a_product_that_overwrites_a_computed_tensor():
    def product(a):
        narrow = (a / 3).half().float()
        return torch.mm(narrow, a, out=a * 0.3)

    account = fkverify.explain(product, (randn(16, 16),))
    assert account.lines[0].text.startswith("narrow =") and not account.notes


def test_the_gradient_that_is_sent_back_is_not_the_example():
    x = torch.randn(8, N, generator=torch.Generator().manual_seed(0)).requires_grad_()
    assert fkverify.explain(lambda x: x / x.norm(dim=1, keepdim=True), (x,)).errors["d_x"] < 1e-6


def test_a_kernel_that_works_in_place_is_explained_on_a_copy():
    def in_place(x):
        row_kernel[(len(x),)](x, x, two_casts)

    x = randn(4, N)
    assert list(fkverify.explain(in_place, (x,)).errors) == ["x"] and torch.equal(x, randn(4, N))


def test_an_error_that_is_not_followed_is_said_to_be():
    account = fkverify.explain(lambda x: torch.from_numpy((x / 3).half().numpy() + 0), (randn(N),))
    assert "not followed: values that leave torch through `numpy`" in account.notes


@pytest.mark.parametrize(
    ("kernel", "args", "message"),
    [
        (row_kernel, (), "function that launches it"),
        (by_rows(two_casts), (), "missing a required argument"),
        (by_rows(two_casts), "x.pt", "must be a tuple"),
        (lambda x: x.argmax(), (randn(4),), "nothing to explain"),
        (torch.sin, torch.sin, "takes no reference"),
    ],
)
def test_bad_usage_is_named(kernel, args, message):
    with pytest.raises(fkverify.CannotVerify, match=message):
        fkverify.explain(kernel, args)


def test_watching_a_program_leaves_its_results_alone(emulated):
    a = randn(16, 16)
    with explaining.watching() as accounts:
        watched = summed_products(a, torch.float32)
    assert torch.equal(watched, summed_products(a, torch.float32))
    assert [(name, account.lines[0].output, account.lines[0].kind) for name, account in accounts.items()] == [
        ("dot_kernel", "out", "TF32")
    ]


def twice_rounded(gate, up):
    silu = torch.nn.functional.silu(gate)
    return (silu.float() * up.float()).to(gate.dtype)


def test_the_command_explains_an_op_and_a_runs_finding(command, checked, tmp_path):
    code, out, _ = command("explain", "swiglu", f"{__file__}:twice_rounded", "--dtype", "fp16")
    assert code == 0 and "torch's silu in fp16" in out and "d_gate: relative RMS error" in out
    run = checked("swiglu", f"{__file__}:twice_rounded", device="cpu", json=(file := tmp_path / "run.json"))
    code, out, _ = command("explain", file, "--only", run.findings[0].id)
    assert code == 0 and "torch's silu in bf16" in out
    assert command("explain", file, "--only", "absent")[0] == command("explain", "swiglu", "--only", "a")[0] == 2


@triton.jit
def _two_casts(x, out):
    wide = tl.load(x + tl.arange(0, 64)).to(tl.float32)
    narrow = wide.to(tl.bfloat16)
    tl.store(out + tl.arange(0, 64), narrow)


def test_casts_that_the_compiler_folds_into_one_do_not_call_each_other():
    def kernel(x):
        _two_casts[(1,)](x, out := torch.empty(64))
        return out

    (line,) = fkverify.explain(kernel, (torch.arange(1000, 1064),)).lines
    assert line.kind == "narrowing cast" and not line.callers


@pytest.mark.parametrize("box", [collections.namedtuple("Box", "x"), dataclasses.make_dataclass("Box", "x")])
def test_the_callers_tensors_are_left_alone_wherever_they_sit(box):
    x = torch.ones(200)
    assert fkverify.explain(lambda given: given.x.div_(3), (box(x),)).errors
    assert bool((x == 1).all())
