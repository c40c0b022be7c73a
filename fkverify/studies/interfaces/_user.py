"""A user's reference, examples and program, for the `kernel.py` beside it."""

import importlib
import sys

import torch
from torch import Tensor


def reference(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def small() -> tuple[Tensor]:
    return (torch.randn(37, 300, dtype=torch.bfloat16),)


def large() -> tuple[Tensor]:
    return (torch.randn(6000, 3000, dtype=torch.bfloat16),)


if __name__ == "__main__":
    size, device, *_ = *sys.argv[1:], "cuda"
    x = {"small": small, "large": large}[size]()[0].to(device)
    got = importlib.import_module("kernel").normalise(x)
    torch.testing.assert_close(got, reference(x.float()).to(x.dtype))
