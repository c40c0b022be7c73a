"""Plain attention, GEMM and layer norm in fp16. Run as a module, it prints the time that each takes."""

import json
import time
from collections.abc import Callable

import torch
import triton
import triton.language as tl


@triton.jit
def _attention(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    length: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    head = tl.program_id(1) * length * WIDTH
    rows, features = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    queries = tl.load(q + head + rows[:, None] * WIDTH + features[None, :])
    largest = tl.full((BLOCK,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    weighted = tl.zeros((BLOCK, WIDTH), tl.float32)
    for start in range(0, length, BLOCK):
        at = head + (start + tl.arange(0, BLOCK))[:, None] * WIDTH + features[None, :]
        scores = tl.dot(queries, tl.trans(tl.load(k + at))) * WIDTH**-0.5
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_largest[:, None]), tl.exp(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(tl.float16), tl.load(v + at), weighted * decay[:, None])
        largest = new_largest
    tl.store(out + head + rows[:, None] * WIDTH + features[None, :], (weighted / total[:, None]).to(tl.float16))


@triton.jit
def _gemm(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, DEPTH: tl.constexpr
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, size, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(a + rows[:, None] * size + k[None, :], k[None, :] < size, 0.0)
        right = tl.load(b + k[:, None] * size + columns[None, :], k[:, None] < size, 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows[:, None] * size + columns[None, :], total.to(tl.float16))


@triton.jit
def _layer_norm(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < width, tl.program_id(0) * width + columns
    row = tl.load(x + at, inside, 0.0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row) / width, 0.0)
    normal = centred / tl.sqrt(tl.sum(centred * centred) / width + 1e-5)
    tl.store(out + at, normal * tl.load(weight + columns, inside) + tl.load(bias + columns, inside), inside)


def _halves(*shapes: tuple[int, ...]) -> list[torch.Tensor]:
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).half() for shape in shapes]


def _launches() -> dict[str, Callable[[], object]]:
    attention = _halves(*[(4, 512, 64)] * 4)
    gemm = _halves(*[(512, 512)] * 3)
    norm = _halves((512, 1000), (1000,), (1000,), (512, 1000))
    return {
        "attention, 4 heads of 512 x 64": lambda: _attention[(8, 4)](*attention, 512, 64, 64),
        "GEMM, 512 x 512 x 512": lambda: _gemm[(4, 4)](*gemm, 512, 128, 64),
        "layer norm, 512 x 1000": lambda: _layer_norm[(512,)](*norm, 1000, 1024),
    }


def seconds(repeats: int = 3) -> dict[str, float]:
    """Each kernel's least CPU time. The first launch, which compiles, is one of the repeats."""

    def timed(launch: Callable[[], object]) -> float:
        start = time.process_time()
        launch()
        return time.process_time() - start

    torch.set_num_threads(1)
    return {name: min(timed(launch) for _ in range(repeats)) for name, launch in _launches().items()}


if __name__ == "__main__":
    print(json.dumps(seconds()))
