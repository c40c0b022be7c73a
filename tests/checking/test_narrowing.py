"""A result that is only as good as a narrower format: a finding in an output, a warning in a gradient or in codes."""

import pytest
import torch

import fkverify
from fkverify import Contract


def step(weights, gradient, through=None):
    return (weights - 1e-4 * gradient.float()).to(through or weights.dtype).to(weights.dtype)


def quantise(_, x, through=torch.float32):
    return (x.float() * 17.3).to(through).clamp(-127, 127).round().to(torch.int8)


def compared(reference, through, dtypes=(torch.float32, torch.bfloat16), **said):
    torch.manual_seed(0)
    example = [torch.randn(8, 256, dtype=torch.float64).to(dtype) for dtype in dtypes]
    contract = Contract(other_sizes=False, like_example=True, **said)
    return fkverify.compare(
        lambda a, b: reference(a, b, through), reference, example, profile="quick", contract=contract
    )


@pytest.mark.parametrize(
    ("dtypes", "through"),
    [
        ((torch.float32, torch.bfloat16), torch.bfloat16),
        ((torch.float32, torch.float32), torch.float16),
        ((torch.float64, torch.float32), torch.float32),
    ],
)
def test_an_output_through_a_narrower_format_is_a_finding_unless_allowed(dtypes, through):
    assert compared(step, dtypes[0], dtypes).ok
    (found,) = compared(step, through, dtypes).findings
    assert "narrow=True" in found.notes[-1]
    assert compared(step, through, dtypes, narrow=True).ok


def test_codes_of_a_quotient_in_bf16_are_a_warning():
    assert not compared(quantise, torch.float32).warnings
    run = compared(quantise, torch.bfloat16)
    assert run.ok and "of its codes" in run.warnings[0].message


@pytest.mark.parametrize("budget", ["measured", "strict"])
def test_fp64_is_judged_as_fp64(budget):
    def compare(kernel):
        x = torch.randn(8, 300, dtype=torch.float64, requires_grad=True)
        return fkverify.compare(kernel, lambda x: x.softmax(-1), (x,), profile="quick", budget=budget)

    run = compare(lambda x: x.softmax(-1))
    assert run.ok and {row.dtype for row in run.rows} == {"fp64"}
    assert compare(lambda x: x.softmax(-1).float().double()).exit_code == 1
    assert [found.kind for found in compare(lambda x: x.softmax(-1).float()).findings] == ["dtype"]
