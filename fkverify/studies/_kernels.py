"""Kernels as they are commonly written, for the studies to compare with."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice


@triton.jit
def _product(
    x: tl.tensor, w: tl.tensor, out: tl.tensor, tokens: tl.tensor, SIZE: tl.constexpr, TERMS: tl.constexpr
) -> None:
    token, expert = tl.program_id(0).to(tl.int64) * 128 + tl.arange(0, 128)[:, None], tl.arange(0, 128)[None, :]
    total = tl.zeros((128, 128), tl.float32)
    for first in range(0, SIZE, 32):
        k = first + tl.arange(0, 32)
        rows = tl.load(x + token * SIZE + k[None, :], token < tokens, other=0.0).to(w.dtype.element_ty)
        for term in tl.static_range(TERMS):
            total = tl.dot(rows, tl.load(w + (expert * TERMS + term) * SIZE + k[:, None]), total, "tf32")
    tl.store(out + token * 128 + expert, total, token < tokens)


def plain_product(x: Tensor, terms: Tensor) -> Tensor:
    """`x @ w.T` for 128 experts in one accumulator. Each row of `terms` has w's terms side by side."""
    (tokens, size), out = x.shape, x.new_empty((len(x), 128), dtype=torch.float32)
    _product[(triton.cdiv(tokens, 128),)](x, terms.contiguous(), out, tokens, size, terms.shape[1] // size, num_warps=8)
    return out


@triton.jit
def _exp(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "exp2":
        y = tl.exp2(x * 1.4426950408889634)
    elif KIND == "tl.exp":
        y = tl.exp(x)
    else:
        y = libdevice.exp(x)
    return y


@triton.jit
def _cross_entropy(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    d_logits: tl.tensor,
    classes: tl.tensor,
    KIND: tl.constexpr,
) -> None:
    row, top, total = tl.program_id(0).to(tl.int64), float("-inf"), 0.0
    for first in range(0, classes, 4096):
        column = first + tl.arange(0, 4096)
        x = tl.load(logits + row * classes + column, column < classes, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x))
        top, total = new_top, total * _exp(top - new_top, KIND) + tl.sum(_exp(x - new_top, KIND))
    target = tl.load(targets + row)
    tl.store(losses + row, top - tl.load(logits + row * classes + target) + tl.log(total))
    for first in range(0, classes, 4096):
        column = first + tl.arange(0, 4096)
        p = _exp(tl.load(logits + row * classes + column, column < classes) - top, KIND) / total
        tl.store(d_logits + row * classes + column, tl.where(column == target, p - 1, p), column < classes)


def plain_cross_entropy(logits: Tensor, target: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    loss, d_logits = logits.new_empty(len(logits)), torch.empty_like(logits)
    _cross_entropy[(len(logits),)](logits, target, loss, d_logits, logits.shape[1], kind)
    return loss, d_logits
