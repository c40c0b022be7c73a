"""Cross-entropy, forward and backward: the logits cross the bus three times, or twice in one fused kernel."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fkverify.declaring.regimes import torch_dtype
from fkverify.kernels.cross_entropy import cross_entropy, cross_entropy_and_grad
from fkverify.studies.benchmarks.timing import Timed
from fkverify.studies.benchmarks.workload import PADDING_SCALES, Workload, freshly_compiled, of_op, scaled
from fkverify.targets import pytorch

VOCABULARIES = (32000, 50257, 65536, 128256, 151936, 262144)
_ALL_OPTIONS = {"softcap": 30.0, "lse_square_scale": 1e-4, "label_smoothing": 0.1}


def _in_fp32(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    """The loss of logits that are widened first, as training code does it."""
    return pytorch.cross_entropy(logits.float(), target, **options)


def _inputs(rows: int, classes: int, dtype: str) -> dict[str, Tensor]:
    logits = torch.randn(rows, classes, device="cuda", dtype=torch_dtype(dtype)).mul_(3)
    return {"logits": logits, "target": torch.randint(classes, (rows,), device="cuda")}


def _workload(
    rows: int,
    classes: int,
    dtype: str = "bf16",
    options: bool = False,
    series: str = "",
    size: int = 0,
    scale: float = 1.0,
) -> Workload:
    tensors = _inputs(rows, classes, dtype)
    tensors["logits"] *= scale
    functions: dict[str, str | Callable[..., Tensor]] = {
        "ours": cross_entropy,
        "ours triton": partial(cross_entropy, backend="triton"),
        "ours, right expected_grad": partial(cross_entropy, expected_grad=1.0),
        "liger": "fkverify.targets.liger:cross_entropy",
    }
    if not options:  # quack has none of them
        functions["quack"] = "fkverify.targets.quack:cross_entropy"
    if not series:
        functions["ours, wrong expected_grad"] = partial(cross_entropy, expected_grad=0.5)
        functions |= {"eager": _in_fp32, "torch.compile": freshly_compiled(_in_fp32)}
    upstream = torch.ones((), device="cuda")
    problem = of_op(
        "cross_entropy", tensors, _ALL_OPTIONS if options else {}, upstream, functions, destructive=("liger",)
    )
    label = f"{rows} x {classes}{', softcap + z-loss + smoothing' if options else ''}{scaled('logits', scale)}"
    return Workload(label=label, dtype=dtype, bytes=3 * tensors["logits"].nbytes, series=series, size=size, **problem)


def _fused(rows: int, classes: int, dtype: str) -> Workload:
    tensors = _inputs(rows, classes, dtype)
    logits, target = tensors.values()

    def ours(inplace: bool = False, backend: str = "auto") -> Timed:
        own = logits.clone() if inplace else logits

        def call() -> dict[str, Tensor]:
            return {
                "d_logits": cross_entropy_and_grad(own, target, reduction="none", inplace=inplace, backend=backend)[1]
            }

        return Timed(call, lambda: inplace and own.copy_(logits))

    def quack() -> Timed:
        from quack.cross_entropy import cross_entropy_fwd

        return Timed(lambda: {"d_logits": cross_entropy_fwd(logits, target, return_dx=True)[-1]})

    problem = of_op("cross_entropy", tensors, {"reduction": "none"}, torch.ones(rows, device="cuda"), {})
    problem["contenders"] = {
        "ours": ours,
        "ours in place": lambda: ours(inplace=True),
        "ours triton": lambda: ours(backend="triton"),
        "quack": quack,
    }
    return Workload(
        label=f"{rows} x {classes}, loss and gradient in one kernel", dtype=dtype, bytes=2 * logits.nbytes, **problem
    )


def workloads(sweep: bool) -> Iterator[Workload]:
    for dtype in ("bf16", "fp32"):
        yield _workload(8192, 128256, dtype)
        yield _fused(8192, 128256, dtype)
    yield _workload(8192, 128256, options=True)
    yield from (_workload(8192, classes) for classes in (50257, 32000))
    yield from (_workload(8192, 32000, scale=scale) for scale in PADDING_SCALES)
    yield from (_workload(rows, 128256) for rows in (1, 64))
    if sweep:
        yield _workload(8192, 128256, "fp16")
        yield from (_workload(2**k, 32000, series="tokens", size=2**k) for k in range(10, 17))
        yield from (_workload(8192, classes, series="vocabulary", size=classes) for classes in VOCABULARIES)
