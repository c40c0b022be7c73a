"""What `measured` admits because an input is narrow, it warns of."""

import pytest
import torch

import fkverify


def step(weights, gradient, through=torch.float32):
    return (weights - 1e-4 * gradient.float()).to(through).float()


def quantise(_, x, through=torch.float32):
    return (x.float() * 17.3).to(through).clamp(-127, 127).round().to(torch.int8)


@pytest.mark.parametrize(("reference", "words"), [(step, "the error of the reference"), (quantise, "of its codes")])
def test_a_step_in_bf16_is_a_warning(reference, words):
    def compared(through):
        torch.manual_seed(0)
        example = torch.randn(8, 256), torch.randn(8, 256).bfloat16()
        return fkverify.compare(lambda a, b: reference(a, b, through), reference, example, profile="quick")

    assert not compared(torch.float32).warnings
    (warning,) = compared(torch.bfloat16).warnings
    assert words in warning.message
