"""Functions that torch has and does not document. Benchmarks and their peers use them, and no verdict does."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def grouped_mm(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(rows, weights, ends)


def spin(cycles: int) -> None:
    """Keeps the GPU busy, in a kernel whose name has `spin_kernel`."""
    torch.cuda._sleep(cycles)


def one_compiler_thread() -> AbstractContextManager[Any]:
    """Keeps Inductor from starting a pool of processes."""
    from torch._inductor import config

    return config.patch(compile_threads=1)
