"""The router's logits at 128 experts by 6144, in a CUDA graph with a warm L2 cache, and with a cold one."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.kernels.router import Router, router_logits
from fkverify.studies.benchmarks.workload import PADDING_SCALES, Workload, of_op, scaled

EXPERTS, HIDDEN = 128, 6144


@contextlib.contextmanager
def _matmul_precision(name: str) -> Iterator[None]:
    previous, torch.backends.cuda.matmul.fp32_precision = torch.backends.cuda.matmul.fp32_precision, name
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = previous


def cublas(precision: str, hidden: Tensor, weight: Tensor) -> Tensor:
    with _matmul_precision(precision):
        return F.linear(hidden.float(), weight)


def split_once(weight: Tensor, terms: int, backend: str = "auto") -> Callable[[Tensor, Tensor], Tensor]:
    router = Router.from_weight(weight, terms, backend=backend).freeze()
    return lambda hidden, _: router(hidden)


def inputs(tokens: int, device: torch.device | str = "cuda") -> dict[str, Tensor]:
    hidden = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
    return {"hidden": hidden, "weight": 0.02 * torch.randn(EXPERTS, HIDDEN, device=device)}


def _workload(tokens: int, warm: bool = True, series: str = "", scale: float = 1.0) -> Workload:
    tensors = inputs(tokens)
    tensors["hidden"] *= scale
    functions: dict[str, Callable[..., Tensor]] = {
        "ours": split_once(tensors["weight"], 2),
        "ours, 3 terms": split_once(tensors["weight"], 3),
        "ours, not frozen": partial(router_logits, terms=2),
        "ours triton": split_once(tensors["weight"], 2, "triton"),
        "cast + cuBLAS TF32": partial(cublas, "tf32"),
        "cast + cuBLAS fp32": partial(cublas, "ieee"),
    }
    return Workload(
        label=f"{tokens} tokens, L2 {'warm' if warm else 'cold'}{scaled('hidden', scale)}",
        dtype="bf16",
        bytes=sum(each.nbytes for each in tensors.values()) + 4 * tokens * EXPERTS,
        flops=2 * 2 * tokens * EXPERTS * HIDDEN,
        warm_cache=warm,
        series=series,
        size=tokens,
        **of_op("router_logits", tensors, {}, None, functions),
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    more = (1, 2, 8, 12, 17, 32, 64, 256, 512, 1500, 2048, 3000, 4096, 8192, 17000, 32768, 65536) if sweep else ()
    yield from (_workload(tokens, series="tokens") for tokens in sorted((4, 16, 128, 1024, 16384, *more)))
    yield from (_workload(tokens, warm=False) for tokens in (4, 1024))
    yield from (_workload(1024, scale=scale) for scale in PADDING_SCALES)
