import ml_dtypes
import pytest
import torch
import triton
import triton.language as tl

import fkverify
from fkverify import Contract
from fkverify.checking import logic
from fkverify.running import devices
from fkverify.studies import _judging


@triton.jit
def _softmax(x_ptr, out_ptr, cols, LOG2E: tl.constexpr, PADDING: tl.constexpr, NARROW: tl.constexpr):
    at = tl.arange(0, 128)
    x = tl.load(x_ptr + tl.program_id(0) * cols + at, at < cols, PADDING).to(tl.float32)
    p = tl.exp2((x - tl.max(x, 0)) * LOG2E)
    if NARROW:
        p = p.to(tl.float8e5).to(tl.float32)
    tl.store(out_ptr + tl.program_id(0) * cols + at, p / tl.sum(p, 0), at < cols)


def softmax(log2e=1.4426950408889634, padding=-float("inf"), narrow=False):
    def kernel(x):
        out = torch.empty_like(x := x.contiguous())
        _softmax[(len(x),)](x, out, x.shape[1], log2e, padding, narrow)
        return out

    return kernel


def findings(kernel, reference=lambda x: x.softmax(-1), gradient=False, **options):
    torch.manual_seed(0)
    x = torch.randn(70, 100).bfloat16().requires_grad_(gradient)
    contract = Contract(keep=["x"], strided=False, empty=False, approximates=options.pop("approximates", 0))
    return fkverify.compare(kernel, reference, (x,), profile="quick", contract=contract, **options).findings


@pytest.mark.parametrize("budget", ["measured", "strict", "relaxed"])
def test_a_constant_that_bf16_hides_is_found_under_every_budget(budget):
    assert not findings(softmax(), budget=budget)
    assert [found.kind for found in findings(softmax(log2e=1.4426), budget=budget)] == ["logic"]


def test_a_lossy_rounding_is_no_fault_of_logic():
    (found,) = findings(softmax(narrow=True))
    assert found.kind == "budget" and "tl.float8e5" in found.lines[0].text


def test_a_deliberate_approximation_is_admitted_as_far_as_it_is_declared():
    assert not findings(softmax(log2e=1.4426), approximates=2e-4)
    assert findings(softmax(log2e=1.44), approximates=2e-4)


def test_a_declared_approximation_is_carried_through_a_sum_that_cancels():
    def mixed(x, error=0.0):
        weights = (x / 100).exp() * (1 + error * (37 * x).sin())
        return weights - weights.mean(-1, keepdim=True)

    def kinds(error):
        found = findings(lambda x: mixed(x.float(), error).to(x.dtype), mixed, approximates=1e-4)
        return [each.kind for each in found]

    assert kinds(1e-4) == [] and "logic" in kinds(1e-3)


def spoiled(where, by=1e-4):
    def kernel(x):
        bump = torch.zeros(x.shape, device=x.device)
        bump[where] = by
        return (x.float().triu() + bump).to(x.dtype)

    return kernel


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (lambda x: (x.float().triu() * 1.0001).to(x.dtype), "a constant factor, 1.0001"),
        (spoiled((slice(None), slice(96, None))), "only the last tile is wrong, indices 96 to 99 of 100"),
        (spoiled((slice(10, None), slice(5))), "only masked elements"),
        (spoiled((slice(0, 70, 9),)), "only 8 of 70 rows"),
    ],
)
def test_the_finding_names_the_pattern(kernel, words):
    (found,) = findings(kernel, torch.triu)
    assert found.kind == "logic" and words in found.message


def test_a_small_mistake_on_the_path_for_long_rows():
    def kernel(x):
        return (x.float() * (1.0002 if x.shape[-1] > 20_000 else 1) / 3).to(x.dtype)

    def inputs(n):
        return (torch.randn(3, n).bfloat16(),)

    contract = Contract(keep=["x"], strided=False, empty=False)
    run = fkverify.compare(
        kernel, lambda x: x / 3, inputs, sizes={"n": [64, 32768]}, contract=contract, profile="quick"
    )
    assert [found.kind for found in run.findings] == ["logic"]


def test_one_wrong_gradient():
    def kernel(x):
        return x.exp() + 1e-4 * (x - x.detach())

    (found,) = findings(kernel, torch.exp, gradient=True)
    assert (found.kind, found.output, found.also) == ("logic", "d_x", [])


def test_it_stays_sharp_through_a_long_recurrence():
    def decayed(factor):
        def function(x):
            state = x[0].float()
            for value in x.reshape(-1, 20).repeat(1, 5):
                state = state * factor + value
            return state.to(x.dtype)

        return function

    assert not findings(decayed(0.99), decayed(0.99))
    assert [found.kind for found in findings(decayed(0.99 * (1 + 3e-6)), decayed(0.99))] == ["logic"]


def test_a_formula_that_leaves_float64s_range_is_no_other_function():
    torch.manual_seed(0)
    example = (torch.randn(4, 100),)
    run = fkverify.compare(lambda x: x.softmax(-1).log(), lambda x: x.log_softmax(-1), example, profile="quick")
    assert run.findings and "logic" not in {finding.kind for finding in run.findings}


def test_a_kernel_is_no_reference():
    with pytest.raises(fkverify.CannotVerify, match="comes second"):
        findings(lambda x: x.softmax(-1), softmax())


@triton.jit
def _reads_too_far(x, out, count):
    at = tl.arange(0, 128)
    tl.store(out + at, 2 * tl.load(x + at), at < count)


def test_a_stray_read_whose_value_is_dropped_is_found_on_a_gpu_too():
    """There nothing comes of it, so only the logic test's emulated run can see it."""

    def kernel(x):
        out = torch.empty_like(x := x.contiguous())
        _reads_too_far[(1,)](x, out, len(x))
        return out

    run = fkverify.compare(
        kernel, lambda x: 2 * x, (torch.randn(100),), profile="quick", contract=Contract(empty=False)
    )
    assert [finding.kind for finding in run.findings] == ["out-of-bounds"]


def normalised(x, count=None):
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) / (count or x.shape[-1]) + 1e-6)


def through_numpy(count=None, reduced=lambda y: y):
    """Its values are rounded to bf16 where nothing can follow them."""

    def kernel(x):
        rounded = reduced(normalised(x.float(), count)).numpy().astype(ml_dtypes.bfloat16)
        return torch.from_numpy(rounded.astype("float32")).to(x)

    return kernel


def with_a_bf16_constant(count=None):
    return lambda x: (normalised(x.float(), count) * torch.tensor(0.7, dtype=x.dtype, device=x.device)).to(x.dtype)


def outcome(kernel, reference):
    torch.manual_seed(0)
    with devices.load("cpu").active():
        plan = _judging.of_comparison(kernel, reference, (torch.randn(8, 100).bfloat16(),), {})
        space = plan.space("bf16")
        return plan.judge(space.case(space.usual()))


def mean_size(y):
    return y.abs().mean()


@pytest.mark.parametrize(
    ("kernel", "reference"),
    [
        (through_numpy(), normalised),
        (through_numpy(reduced=mean_size), lambda x: mean_size(normalised(x))),
        (with_a_bf16_constant(), lambda x: normalised(x) * 0.7),
    ],
)
def test_roundings_that_cannot_be_followed_are_no_systematic_error(kernel, reference):
    found = outcome(kernel, reference)
    assert not found.problems and not found.had_logic_test and "cannot follow" in found.notes[logic.NOT_COVERED]


def test_a_systematic_error_is_found_beneath_roundings_that_cannot_be_followed():
    (found,) = outcome(through_numpy(count=100.3), normalised).problems
    assert found.kind == "logic" and "systematic error of 1.5e-03" in found.message


def test_what_is_not_followed_and_does_not_matter_costs_no_test():
    def kernel(x):
        assert x.float().numpy().size
        return normalised(x.float()).to(x.dtype)

    found = outcome(kernel, normalised)
    assert found.had_logic_test and not found.problems and not found.notes


def test_a_rounding_by_bits_that_is_the_function_stays():
    def kernel(x):
        return ((x.float() * 3).view(torch.int32) & -65536).view(torch.float32)

    def reference(x):
        fraction, exponent = torch.frexp(x.float() * 3)
        return torch.ldexp((fraction * 256).trunc() / 256, exponent)

    found = outcome(kernel, reference)
    assert found.had_logic_test and not found.problems
