"""Times several callables in turn, so that clocks and temperature treat them alike."""

from __future__ import annotations

import itertools
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fkverify.hooks import unlisted

_CACHE_FLUSH_BYTES = 256 << 20
_SECONDS_EACH = 0.05
_CYCLES_PER_US = 2000
_GRAPH_CALLS = 20
_BURSTS = 5  # at least
_MOST_BURSTS, _BURST_CALLS = 50, 30


@dataclass
class Timed:
    call: Callable[[], object]
    restore: Callable[[], object] = lambda: None  # undoes what a call did to its inputs


@dataclass
class Timing:
    gpu_us: float  # the median, with the launches queued in advance
    low_us: float  # the first and last quartile
    high_us: float
    host_us: float  # for the call to return
    wall_us: float  # of one call among many, back to back: what a training step pays
    peak_bytes: int  # allocated beyond the inputs


def _peak_and_seconds(timed: Timed) -> tuple[int, float]:
    timed.restore()
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before, start = torch.cuda.memory_allocated(), time.perf_counter()
    timed.call()
    torch.cuda.synchronize()
    return torch.cuda.max_memory_allocated() - before, time.perf_counter() - start


def _host_side(contenders: Sequence[Timed]) -> list[tuple[float, float, int]]:
    """Host time, wall time and peak memory. The contenders take turns, with a burst of calls each."""
    once = [_peak_and_seconds(timed) for timed in contenders]
    returns: list[list[float]] = [[] for _ in contenders]
    walls: list[list[float]] = [[] for _ in contenders]
    turns, order = list(zip(contenders, once, returns, walls, strict=True)), random.Random(0)
    # A short call is all host time, which varies by several percent from burst to burst.
    bursts = int(_SECONDS_EACH * _BURSTS / _BURST_CALLS / statistics.median(seconds for _, seconds in once))
    for _ in range(max(_BURSTS, min(_MOST_BURSTS, bursts))):
        order.shuffle(turns)
        for timed, (_, seconds), own_returns, own_walls in turns:
            times = [time.perf_counter()]
            for _ in range(max(1, min(_BURST_CALLS, int(_SECONDS_EACH / _BURSTS / seconds)))):
                timed.call()
                times.append(time.perf_counter())
            torch.cuda.synchronize()
            own_walls.append((time.perf_counter() - times[0]) / (len(times) - 1))
            own_returns += [after - before for before, after in itertools.pairwise(times)]
    medians = ([statistics.median(each) * 1e6 for each in samples] for samples in (returns, walls))
    return list(zip(*medians, [peak for peak, _ in once], strict=True))


def _as_graph(timed: Timed, calls: int) -> Callable[[], None]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            timed.call()
    return graph.replay


def interleaved(contenders: Sequence[Timed], warm_cache: bool = False) -> list[Timing]:
    """Times the contenders in turn.

    With `warm_cache`, each sample is the mean of several calls in one CUDA graph. Otherwise L2 is flushed first.
    """
    # A model hands its whole backward pass to autograd's thread once, so one op's benchmark should not pay for that.
    with torch.autograd.set_multithreading_enabled(False):
        return _interleaved(contenders, warm_cache)


def _interleaved(contenders: Sequence[Timed], warm_cache: bool) -> list[Timing]:
    host = _host_side(contenders)
    calls = _GRAPH_CALLS if warm_cache else 1
    launchers = [_as_graph(timed, calls) if warm_cache else timed.call for timed in contenders]
    flush = torch.zeros(1 if warm_cache else _CACHE_FLUSH_BYTES // 4, dtype=torch.int32, device="cuda")
    rounds = max(21, min(51, int(_SECONDS_EACH * 1e6 / calls / statistics.median(wall for _, wall, _ in host))))
    events: list[list[tuple[torch.cuda.Event, torch.cuda.Event]]] = [[] for _ in contenders]
    turns, order = list(zip(contenders, launchers, host, events, strict=True)), random.Random(0)
    for _ in range(rounds):
        order.shuffle(turns)  # at its power limit, a GPU's clock depends on what ran just before
        for timed, launch, (host_us, _, _), samples in turns:
            timed.restore()
            flush.max()  # a read, which leaves the cache no dirty lines for the kernel to write back
            unlisted.spin(int(min(2 * host_us + 50, 3000) * _CYCLES_PER_US))  # so that the host gets ahead
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            launch()
            end.record()
            samples.append((start, end))
    torch.cuda.synchronize()
    timings = []
    for samples, on_host in zip(events, host, strict=True):
        low, median, high = statistics.quantiles([a.elapsed_time(b) * 1e3 / calls for a, b in samples], n=4)
        timings.append(Timing(median, low, high, *on_host))
    return timings


def ceilings() -> dict[str, float]:
    """Bytes a second of a large copy, read and written, and FLOPs a second of a large bf16 product."""
    source = torch.randn(1 << 29, device="cuda", dtype=torch.bfloat16)
    sink, square = torch.empty_like(source), source[: 8192**2].view(8192, 8192)
    copy, product = interleaved([Timed(lambda: sink.copy_(source)), Timed(lambda: square @ square)])
    return {"bytes_per_second": 2 * source.nbytes / copy.gpu_us * 1e6, "flops": 2 * 8192**3 / product.gpu_us * 1e6}
