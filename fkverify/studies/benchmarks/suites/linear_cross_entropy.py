"""The last layer and the loss, forward and backward. Its floor is three products over the rows that count."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.kernels.cross_entropy import linear_cross_entropy
from fkverify.references.model import Exact, Piece
from fkverify.studies.benchmarks.workload import Workload, freshly_compiled, normal, of_op
from fkverify.targets import pytorch

_CHECKED, _ROWS_AT_ONCE = 1024, 512
_QUACK_CHUNK = 2048  # rows. It fails if that is the hidden size.


def _exact(input: Tensor, linear_weight: Tensor, target: Tensor) -> Iterator[Piece]:
    """The gradients of the first rows and the first classes. The reference's scales would take a minute."""
    x, weight, first = input.double(), linear_weight.double(), slice(_CHECKED)
    d_input, d_weight = list[Tensor](), torch.zeros_like(weight[first])
    for rows, labels in zip(x.split(_ROWS_AT_ONCE), target.split(_ROWS_AT_ONCE), strict=True):
        logits = (rows @ weight.T).requires_grad_()
        (d_logits,) = torch.autograd.grad(
            F.cross_entropy(logits, labels, reduction="sum") / (target >= 0).sum(), logits
        )
        d_weight += d_logits[:, first].T @ rows
        if len(d_input) * _ROWS_AT_ONCE < _CHECKED:
            d_input.append(d_logits @ weight)
    for name, value in (("d_input", torch.cat(d_input)), ("d_linear_weight", d_weight)):
        yield Piece(name, (first,), Exact(value, value))


def _quack(input: Tensor, linear_weight: Tensor, target: Tensor) -> Tensor:
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    chunk = _QUACK_CHUNK * (2 if input.shape[1] == _QUACK_CHUNK else 1)
    return chunked_linear_cross_entropy(input, linear_weight, target, chunk_size=chunk)


def workload(rows: int, hidden: int, classes: int, ignored: float = 0.0) -> Workload:
    target = torch.randint(classes, (rows,), device="cuda").masked_fill(torch.rand(rows, device="cuda") < ignored, -100)
    weight = normal(classes, hidden, deviation=3.2 / hidden**0.5)  # logits as spread as a trained model's
    tensors = {"input": normal(rows, hidden), "linear_weight": weight, "target": target}
    functions: dict[str, Any] = {
        "ours": linear_cross_entropy,
        "ours, Triton alone": "fkverify.targets.ours:linear_cross_entropy_triton",
        "torch.compile": freshly_compiled(pytorch.linear_cross_entropy),
        "liger": "fkverify.targets.liger:linear_cross_entropy",
        "quack": _quack,
    }
    if rows > 2 * hidden:
        functions["ours, with a buffer for all"] = partial(linear_cross_entropy, buffer_bytes=2 * rows * classes)
    problem = of_op("linear_cross_entropy", tensors, {}, torch.ones((), device="cuda"), functions)
    problem["exact"] = lambda: _exact(**tensors)
    label = f"{rows} x {hidden} x {classes}{f', {ignored:.0%} ignored' if ignored else ''}"
    return Workload(
        label=label, dtype="bf16", bytes=0, flops=6 * int((target >= 0).sum()) * hidden * classes, **problem
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    yield workload(8192, 4096, 151936)
    yield workload(8192, 4096, 151936, ignored=0.5)
    yield workload(5000, 3584, 128256)
    yield workload(8192, 1024, 151936)
    yield workload(6000, 2560, 151936)
    yield workload(16384, 2048, 128256)
