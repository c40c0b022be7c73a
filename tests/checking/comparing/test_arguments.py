import itertools

import pytest
import torch

from fkverify import CannotVerify, Contract

FP8 = torch.float8_e4m3fn


def test_lists_dicts_and_mixed_dtypes(quick):
    def weighted(parts, scales):
        return {"total": sum(part * scales["a"] for part in parts).bfloat16(), "first": parts[0] * scales["b"]}

    parts = [torch.randn(32).bfloat16().requires_grad_() for _ in range(2)]
    run = quick(weighted, weighted, (parts, {"a": torch.randn(32), "b": 3.0}))
    assert run.ok and {row.output for row in run.rows} == {"total", "first", "d_parts[0]", "d_parts[1]"}


def test_what_the_reference_writes_is_an_output(quick):
    def reference(x, out):
        torch.exp(x, out=out)

    example = (torch.randn(64),), {"out": torch.zeros(64)}
    quick(lambda x, out: out.copy_(x.exp()), reference, *example).assert_ok()
    assert quick(lambda x, out: x.exp(), reference, *example).exit_code == 1
    assert quick(lambda x: x.mul_(2), lambda x: x.mul_(2), (torch.randn(64),)).ok
    assert quick(lambda x: x * 2, lambda x: x.mul_(2), (torch.randn(64),)).exit_code == 1


def ragged(batch, longest):
    lengths = torch.randint(1, longest + 1, (batch,))
    return torch.randn(int(lengths.sum()), 8), torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def sums(x, cu_seqlens, most=None):
    ends = cu_seqlens.tolist()
    return torch.stack([x[start:end][:most].sum(0) for start, end in itertools.pairwise(ends)])


def test_sizes_are_drawn_and_shrunk(quick):
    sizes = {"batch": range(1, 5), "longest": range(1, 600)}
    quick(sums, sums, ragged, sizes=sizes).assert_ok()
    (found,) = quick(lambda x, cu_seqlens: sums(x, cu_seqlens, 128), sums, ragged, sizes=sizes).findings
    assert found.case.options["batch"] <= 2 and 128 < found.case.options["longest"] <= 431


def test_a_long_sum_shows_a_narrow_accumulator(quick):
    def narrow(x):
        total = x.new_zeros(len(x))
        for chunk in x.split(64, 1):
            total = total + chunk.sum(1)
        return total

    def example(n):
        return torch.randn(8, n).bfloat16()

    assert quick(narrow, lambda x: x.sum(1), (example(67),)).ok
    run = quick(narrow, lambda x: x.sum(1), example, sizes={"n": range(1, 8000)})
    assert [found.kind for found in run.findings] == ["budget"]


def to_fp8(x, rounding=lambda y: y):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-6) / 448
    return rounding(x.float() / scale).to(FP8), scale


def to_int8(x, rounding=torch.round):
    scale = x.float().abs().amax(-1, keepdim=True).clamp_min(1e-6) / 127
    return rounding(x.float() / scale).to(torch.int8), scale


def to_mx(x, rounding=lambda y: y):
    scale = torch.exp2(x.float().abs().amax(-1, keepdim=True).clamp_min(1e-6).log2().floor() - 7)
    return rounding(x.float() / scale).to(FP8), scale.to(torch.float8_e8m0fnu)


def to_fp4(x, rounding=lambda y: y):
    edges = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0], device=x.device)
    codes = (rounding(x.float()).abs()[..., None] > edges).sum(-1) + 8 * (x < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(torch.float4_e2m1fn_x2)


@pytest.mark.parametrize(
    ("quantise", "budget"),
    [
        *((quantise, budget) for quantise in (to_fp8, to_int8, to_mx, to_fp4) for budget in ("measured", "strict")),
        (to_fp8, "relaxed"),
    ],
)
def test_an_honest_quantiser_passes_and_one_that_rounds_down_fails(quick, quantise, budget):
    example = (torch.randn(8, 32).bfloat16(),)
    quick(quantise, quantise, example, budget=budget).assert_ok()
    rounding = torch.trunc if quantise is to_int8 else lambda y: y * 0.95
    assert quick(lambda x: quantise(x, rounding), quantise, example, budget=budget).exit_code == 1


def test_fp8_inputs(quick):
    def product(a, b, scale):
        return (a.float() @ b.float().T * scale).bfloat16()

    example = torch.randn(16, 32).to(FP8), torch.randn(16, 32).to(FP8), torch.tensor(0.3)
    quick(product, product, example).assert_ok()
    assert quick(lambda a, b, scale: product(a[:, 1:], b[:, 1:], scale), product, example).exit_code == 1


def test_kept_values_are_not_varied(quick):
    def only_near_zero(x, y):
        return x.clamp(-5, 5) * y

    example = torch.randn(64), torch.randn(64)
    assert quick(only_near_zero, torch.mul, example).exit_code == 1
    assert quick(only_near_zero, torch.mul, example, contract=Contract(keep=["x"])).ok
    with pytest.raises(CannotVerify, match="'z'"):
        quick(only_near_zero, torch.mul, example, contract=Contract(keep=["z"]))


def test_a_result_of_bools_is_verified_unless_it_never_varies(quick):
    assert quick(lambda x: x > 0, lambda x: x > 0, (torch.randn(8, 16),)).ok
    assert (
        "the constant 1 would pass" in quick(lambda x: x >= 0, lambda x: x >= 0, (torch.rand(8, 16),)).why_unverified()
    )


def test_a_modules_counter_may_be_constant(quick):
    training, example = [torch.nn.BatchNorm1d(6, affine=False) for _ in range(2)], (torch.randn(30, 6),)
    assert quick(*training, example).ok
