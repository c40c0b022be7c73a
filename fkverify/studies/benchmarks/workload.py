"""One problem, and the kernels that compete on it."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fkverify import ops
from fkverify.declaring.meaning import Call
from fkverify.numerics import metrics
from fkverify.records.files import sources
from fkverify.references.model import Arithmetic, Piece
from fkverify.studies.benchmarks.timing import Timed

PADDING_SCALES = (0.0, 1e-30)  # an input is multiplied by these, as padded tokens should cost no more than others


@dataclass
class Workload:
    op: str
    label: str  # the shape and options
    dtype: str
    bytes: int  # the least that must cross the memory bus
    contenders: Mapping[str, Callable[[], Timed]]  # each `call` returns its results by name
    exact: Callable[[], Iterable[Piece]]
    flops: int = 0
    warm_cache: bool = False
    series: str = ""  # workloads of one series are plotted together, against `size`
    size: int = 0
    _pieces: list[Piece] = field(default_factory=list)
    checked_pieces: int | None = 3  # the reference's first chunks: millions of elements, in a fraction of a second

    def errors(self, results: Mapping[str, Tensor]) -> dict[str, dict[str, float]]:
        self._pieces = self._pieces or list(itertools.islice(self.exact(), self.checked_pieces))
        figures = {}
        for name in dict.fromkeys(piece.output for piece in self._pieces if piece.output in results):
            pieces = [piece for piece in self._pieces if piece.output == name]
            got = torch.cat([results[name].detach()[piece.where].flatten() for piece in pieces])
            exact = torch.cat([piece.exact.value.flatten() for piece in pieces])
            relative = float((got - exact).norm() / exact.norm().clamp_min(1e-300))  # all may be zero
            figures[name] = {"max_ulp": float(metrics.ulp_error(got, exact).max()), "relative_rms": relative}
        return figures


def of_op(
    name: str,
    tensors: dict[str, Tensor],
    options: dict[str, Any],
    upstream: Tensor | tuple[Tensor, ...] | None,
    functions: Mapping[str, str | Callable[..., Tensor]],
    destructive: tuple[str, ...] = (),
) -> dict[str, Any]:
    """A workload's `op`, `contenders` and `exact`, for functions with an op's signature or "module:function".

    With an `upstream` gradient for each output, a call is forward and backward. `destructive` contenders get their own
    inputs and upstream gradients.
    """
    op = ops.load(name)
    upstreams = (upstream,) if isinstance(upstream, Tensor) else upstream or ()
    learned = [key for key in op.meaning.gradients if upstreams and key in tensors]

    names = [*op.meaning.output_names, *(f"d_{key}" for key in learned)]

    def contender(label: str, function: str | Callable[..., Tensor]) -> Timed:
        call = sources.load(function) if isinstance(function, str) else function
        own = {key: tensor.clone() if label in destructive else tensor.detach() for key, tensor in tensors.items()}
        own_upstreams = [each.clone() for each in upstreams] if label in destructive else upstreams
        leaves = [own[key].requires_grad_() for key in learned]

        def run() -> dict[str, Tensor]:
            result = call(*own.values(), **options)
            outputs = result if isinstance(result, tuple) else (result,)
            given = [each.to(out.dtype) for each, out in zip(own_upstreams, outputs, strict=False)]
            return dict(
                zip(names, outputs + (torch.autograd.grad(outputs, leaves, given) if given else ()), strict=True)
            )

        def restore() -> None:
            for key in tensors if label in destructive else ():
                own[key].data.copy_(tensors[key])

        return Timed(run, restore)

    sent = dict(zip(op.meaning.output_names, upstreams, strict=False))
    return {
        "op": name,
        "contenders": {
            label: lambda label=label, each=each: contender(label, each) for label, each in functions.items()
        },
        "exact": lambda: op.meaning.reference(Call({**tensors, **options}, sent, Arithmetic("compensated"), {})),
    }


def normal(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16).mul_(deviation)


def scaled(name: str, scale: float) -> str:
    """The end of the label of a workload in which one input is multiplied by `scale`."""
    return "" if scale == 1 else f", {name} times {scale:g}"


def freshly_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function compiled for fixed shapes, which is `torch.compile` at its best."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, fullgraph=True)
