"""Attention, a GEMM, a layer norm and a linear attention, as they are commonly written, each with its reference.

Every size is a multiple of the tile's, so there is no mask.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

_TILE = tl.constexpr(32)
_EPSILON = tl.constexpr(1e-5)
_DECAY = tl.constexpr(0.99)


@triton.jit
def attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr
) -> None:
    tile = tl.arange(0, _TILE)[:, None] * WIDTH + tl.arange(0, WIDTH)
    queries = tl.load(q + tl.program_id(0) * _TILE * WIDTH + tile)
    largest = tl.full((_TILE,), float("-inf"), tl.float32)
    total = tl.zeros((_TILE,), tl.float32)
    weighted = tl.zeros((_TILE, WIDTH), tl.float32)
    for start in range(0, length, _TILE):
        keys, values = tl.load(k + start * WIDTH + tile), tl.load(v + start * WIDTH + tile)
        products = tl.dot(queries, tl.trans(keys), input_precision="ieee")
        scores = products * WIDTH**-0.5
        new_largest = tl.maximum(largest, tl.max(scores, 1))
        weights = tl.exp(scores - new_largest[:, None])
        decay = tl.exp(largest - new_largest)
        total = total * decay + tl.sum(weights, 1)
        narrow_weights = weights.to(values.dtype)
        weighted = tl.dot(narrow_weights, values, weighted * decay[:, None], input_precision="ieee")
        largest = new_largest
    result = weighted / total[:, None]
    tl.store(out + tl.program_id(0) * _TILE * WIDTH + tile, result)


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)
    attention_kernel[(len(q) // _TILE.value,)](q, k, v, out, len(k), q.shape[1])
    return out


def attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return torch.softmax(q @ k.T * q.shape[1] ** -0.5, 1) @ v


@triton.jit
def gemm_kernel(a: tl.tensor, b: tl.tensor, out: tl.tensor, depth: tl.tensor) -> None:
    """One column of tiles, with a GELU."""
    rows, steps = tl.program_id(0) * _TILE + tl.arange(0, _TILE)[:, None], tl.arange(0, _TILE)
    total = tl.zeros((_TILE, _TILE), tl.float32)
    for start in range(0, depth, _TILE):
        left = tl.load(a + rows * depth + start + steps)
        right = tl.load(b + (start + steps[:, None]) * _TILE + steps)
        total = tl.dot(left, right, total, input_precision="ieee")
    x = total * tl.rsqrt(tl.cast(depth, tl.float32))
    inner = 0.7978845608028654 * (x + 0.044715 * x * x * x)
    tanh = libdevice.tanh(inner)
    result = 0.5 * x * (1 + tanh)
    tl.store(out + rows * _TILE + steps, result)


def gemm(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), _TILE.value)
    gemm_kernel[(len(a) // _TILE.value,)](a, b, out, len(b))
    return out


def gemm_reference(a: Tensor, b: Tensor) -> Tensor:
    return F.gelu(a @ b * len(b) ** -0.5, approximate="tanh")


@triton.jit
def norm_kernel(x: tl.tensor, weight: tl.tensor, out: tl.tensor, statistics: tl.tensor, WIDTH: tl.constexpr) -> None:
    columns, row = tl.arange(0, WIDTH), tl.program_id(0)
    values = tl.load(x + row * WIDTH + columns).to(tl.float32)
    mean = tl.sum(values) / WIDTH
    centred = values - mean
    variance = tl.sum(centred * centred) / WIDTH
    scale = 1 / tl.sqrt(variance + _EPSILON)
    normal = centred * scale
    tl.store(out + row * WIDTH + columns, normal * tl.load(weight + columns))
    tl.store(statistics + 2 * row, mean)
    tl.store(statistics + 2 * row + 1, scale)


@triton.jit
def norm_backward_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    statistics: tl.tensor,
    d_out: tl.tensor,
    d_x: tl.tensor,
    d_weight: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    """Each program takes a tile of rows, and leaves its part of the weight's gradient."""
    columns = tl.arange(0, WIDTH)
    part = tl.zeros((WIDTH,), tl.float32)
    for row in range(tl.program_id(0) * _TILE, (tl.program_id(0) + 1) * _TILE):
        mean = tl.load(statistics + 2 * row)
        scale = tl.load(statistics + 2 * row + 1)
        normal = (tl.load(x + row * WIDTH + columns).to(tl.float32) - mean) * scale
        upstream = tl.load(d_out + row * WIDTH + columns).to(tl.float32)
        d_normal = upstream * tl.load(weight + columns)
        along = tl.sum(d_normal * normal) / WIDTH
        gradient = (d_normal - normal * along - tl.sum(d_normal) / WIDTH) * scale
        tl.store(d_x + row * WIDTH + columns, gradient)
        part += upstream * normal
    tl.store(d_weight + tl.program_id(0) * WIDTH + columns, part)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(context: torch.autograd.function.FunctionCtx, x: Tensor, weight: Tensor) -> Tensor:
        out, statistics = torch.empty_like(x), x.new_empty(len(x), 2, dtype=torch.float32)
        norm_kernel[(len(x),)](x, weight, out, statistics, x.shape[1])
        context.save_for_backward(x, weight, statistics)
        return out

    @staticmethod
    def backward(context: Any, d_out: Tensor) -> tuple[Tensor, Tensor]:
        x, weight, statistics = context.saved_tensors
        d_x, parts = torch.empty_like(x), statistics.new_empty(len(x) // _TILE.value, x.shape[1])
        norm_backward_kernel[(len(parts),)](x, weight, statistics, d_out.contiguous(), d_x, parts, x.shape[1])
        return d_x, parts.sum(0).to(weight.dtype)


def norm(x: Tensor, weight: Tensor) -> Tensor:
    return _Norm.apply(x, weight)


def norm_reference(x: Tensor, weight: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, eps=_EPSILON.value)


@triton.jit
def linear_attention_kernel(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, out: tl.tensor, length: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Retention, a chunk at a time. A chunk sees the earlier ones through `state`."""
    steps = tl.arange(0, _TILE)
    tile, rate = steps[:, None] * WIDTH + tl.arange(0, WIDTH), libdevice.log2(tl.cast(_DECAY, tl.float32))
    within = tl.where(steps[:, None] >= steps, tl.exp2((steps[:, None] - steps) * rate), 0.0)
    since_start = tl.exp2((steps[:, None] + 1) * rate)
    until_end = tl.exp2((_TILE - 1 - steps[:, None]) * rate)
    whole_chunk = tl.exp2(_TILE * rate)
    state = tl.zeros((WIDTH, WIDTH), tl.float32)
    for start in range(0, length * WIDTH, _TILE * WIDTH):
        queries, keys, values = tl.load(q + start + tile), tl.load(k + start + tile), tl.load(v + start + tile)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * within
        near = tl.dot(scores.to(values.dtype), values, input_precision="ieee")
        far = tl.dot(queries, state.to(queries.dtype), input_precision="ieee") * since_start
        tl.store(out + start + tile, near + far)
        faded = keys * until_end
        update = tl.dot(tl.trans(faded.to(values.dtype)), values, input_precision="ieee")
        state = state * whole_chunk + update


def linear_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out = torch.empty_like(q)
    linear_attention_kernel[(1,)](q, k, v, out, len(q), q.shape[1])
    return out


def linear_attention_reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    steps = torch.arange(len(q), dtype=q.dtype)
    return (q @ k.T * _DECAY.value ** (steps[:, None] - steps)).tril() @ v


FUNCTIONS = (attention_kernel, gemm_kernel, norm_kernel, norm_backward_kernel, linear_attention_kernel)
