"""What each way of computing the router's logits costs in error, in time, and in tokens sent to other experts.

It writes router-precision.svg. Without a GPU it takes fewer tokens, emulated, and gives no times.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fkverify.records import text
from fkverify.running import devices
from fkverify.studies import Show
from fkverify.studies._kernels import plain_product
from fkverify.studies.benchmarks import plots, timing
from fkverify.studies.benchmarks.suites import router_logits as suite

_TOP_K = 8
_TOKENS_ON_A_GPU, _TOKENS_EMULATED = 16384, 17
_TF32_DROPPED_BITS = 13  # of fp32's 23
_LEAST_GAIN_OVER_TF32 = 70  # what the study claims for two terms


def _rounded_to_tf32(weight: Tensor) -> Tensor:
    """Rounds to nearest, as cuBLAS does. A tensor core that is given fp32 truncates."""
    unit = 1 << _TF32_DROPPED_BITS
    return ((weight.view(torch.int32) + unit // 2) & -unit).view(torch.float32)


def _methods(hidden: Tensor, weight: Tensor) -> dict[str, Callable[[], Tensor]]:
    two, three = (suite.split_once(weight, terms) for terms in (2, 3))
    high = weight.bfloat16()
    middle = (weight - high).bfloat16()
    low = (weight - high - middle).bfloat16()
    three_in_one = torch.cat([high, middle, low], 1)
    if hidden.is_cuda:
        rounded_tf32 = partial(suite.cublas, "tf32", hidden, weight)
    else:
        rounded_tf32 = partial(plain_product, hidden, _rounded_to_tf32(weight))
    return {
        "bf16": lambda: hidden @ high.T,
        "TF32, truncated": lambda: plain_product(hidden, weight),
        "TF32, rounded": rounded_tf32,
        "two terms, one accumulator": lambda: plain_product(hidden, three_in_one[:, : 2 * suite.HIDDEN]),
        "three terms, one accumulator": lambda: plain_product(hidden, three_in_one),
        "two terms (ours)": partial(two, hidden, weight),
        "three terms (ours)": partial(three, hidden, weight),
        "fp32": partial(suite.cublas, "ieee", hidden, weight),
    }


def study(show: Show) -> bool:
    where = devices.load()
    on_gpu = where.torch.type == "cuda"
    torch.manual_seed(0)
    hidden, weight = suite.inputs(_TOKENS_ON_A_GPU if on_gpu else _TOKENS_EMULATED, where.torch).values()
    exact = hidden.double() @ weight.double().T
    right_experts = exact.topk(_TOP_K).indices.sort().values
    lines, errors = [], {}
    with where.active(), torch.no_grad():
        methods = _methods(hidden, weight)
        results = {name: method() for name, method in methods.items()}
        timings = (
            timing.interleaved([timing.Timed(method) for method in methods.values()], warm_cache=True) if on_gpu else []
        )
    times = dict(zip(methods, (timed.gpu_us for timed in timings), strict=False))
    for name, got in results.items():
        error = (got - exact) / exact.square().mean().sqrt()
        errors[name] = float(error.square().mean().sqrt())
        moved = (got.topk(_TOP_K).indices.sort().values != right_experts).any(1).double().mean()
        figures = error.abs().max(), errors[name], (error * exact.sign()).mean()
        lines.append(
            [name, *(f"{float(figure):.1e}" for figure in figures), text.number(times.get(name)), f"{moved:.3%}"]
        )
    show(f"{len(hidden)} tokens, {suite.EXPERTS} x {suite.HIDDEN}, {where.label}; errors over the logits' RMS")
    show(text.table(("method", "max", "RMS", "bias", "us", f"other top {_TOP_K}"), lines, left=1))
    if on_gpu:
        points = {name: (times[name], errors[name]) for name in methods}
        plots.speed_against_error(
            {f"router logits, {len(hidden)} tokens, {where.label}": points}, Path("router-precision.svg")
        )
    return errors["three terms (ours)"] < errors["two terms (ours)"] < errors["TF32, rounded"] / _LEAST_GAIN_OVER_TF32
