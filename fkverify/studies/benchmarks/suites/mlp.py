"""A whole SwiGLU MLP, forward and backward, with each library's activation between the same three cuBLAS products."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.kernels.swiglu import swiglu
from fkverify.records.files import sources
from fkverify.references.model import Exact, Piece
from fkverify.studies.benchmarks.timing import Timed
from fkverify.studies.benchmarks.workload import Workload
from fkverify.targets import pytorch

_TOKENS = 2048
_MODELS = {"Llama-3-8B": (4096, 14336), "Qwen2.5-7B": (3584, 18944), "DeepSeek-V3": (7168, 18432)}


def _mlp(activation: Callable[..., Tensor], x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return F.linear(activation(F.linear(x, gate), F.linear(x, up)), down)


def _workload(model: str, hidden: int, inner: int) -> Workload:
    shapes = (_TOKENS, hidden), (inner, hidden), (inner, hidden), (hidden, inner)
    tensors = [torch.randn(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    tensors = [each.mul_(0.02 if index else 1).requires_grad_() for index, each in enumerate(tensors)]
    d_out = torch.randn_like(tensors[0])

    def contender(activation: str | Callable[..., Tensor]) -> Timed:
        function = sources.load(activation) if isinstance(activation, str) else activation

        def call() -> dict[str, Tensor]:
            out = _mlp(function, *tensors)
            torch.autograd.grad(out, tensors, d_out)
            return {"out": out}

        return Timed(call)

    def exact() -> Iterator[Piece]:
        value = _mlp(
            pytorch.swiglu, tensors[0][:64].detach().double(), *(each.detach().double() for each in tensors[1:])
        )
        yield Piece("out", (slice(0, 64),), Exact(value, value))

    activations: dict[str, str | Callable[..., Tensor]] = {
        "ours": swiglu,
        "ours in place": partial(swiglu, inplace_backward=True),
        "eager": pytorch.swiglu,
        "liger": "fkverify.targets.liger:swiglu",
    }
    contenders = {name: partial(contender, activation) for name, activation in activations.items()}
    return Workload(
        "mlp", f"{model}, {_TOKENS} tokens", "bf16", 0, contenders, exact, flops=18 * _TOKENS * hidden * inner
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    return (_workload(model, *sizes) for model, sizes in _MODELS.items())
