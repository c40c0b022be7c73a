"""Kernels as they are commonly written, for the studies to compare with."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

# Tile sizes that such kernels often have. Nothing is tuned, and only the order of the sums depends on them.
_EXPERTS = tl.constexpr(128)  # all of them, in one tile
_TOKENS_PER_TILE = tl.constexpr(128)
_HIDDEN_PER_STEP = tl.constexpr(32)
_CLASSES_PER_STEP = tl.constexpr(4096)


@triton.jit
def _product(
    x: tl.tensor, w: tl.tensor, out: tl.tensor, tokens: tl.tensor, HIDDEN: tl.constexpr, TERMS: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64) * _TOKENS_PER_TILE + tl.arange(0, _TOKENS_PER_TILE)[:, None]
    expert = tl.arange(0, _EXPERTS)[None, :]
    total = tl.zeros((_TOKENS_PER_TILE, _EXPERTS), tl.float32)
    for first in range(0, HIDDEN, _HIDDEN_PER_STEP):
        k = first + tl.arange(0, _HIDDEN_PER_STEP)
        rows = tl.load(x + token * HIDDEN + k[None, :], token < tokens, other=0.0).to(w.dtype.element_ty)
        for term in tl.static_range(TERMS):
            total = tl.dot(rows, tl.load(w + (expert * TERMS + term) * HIDDEN + k[:, None]), total, "tf32")
    tl.store(out + token * _EXPERTS + expert, total, token < tokens)


def plain_product(x: Tensor, terms: Tensor) -> Tensor:
    """`x @ w.T` for 128 experts in one accumulator. Each row of `terms` has w's terms side by side."""
    tokens, hidden = x.shape
    out = x.new_empty((tokens, _EXPERTS.value), dtype=torch.float32)
    grid = (triton.cdiv(tokens, _TOKENS_PER_TILE.value),)
    _product[grid](x, terms.contiguous(), out, tokens, HIDDEN=hidden, TERMS=terms.shape[1] // hidden, num_warps=8)
    return out


@triton.jit
def _exp(x: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "exp2":
        y = tl.exp2(x * 1.4426950408889634)  # log2(e)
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
    """An online softmax in one pass over the row, and its gradient in a second."""
    row, top, total = tl.program_id(0).to(tl.int64), float("-inf"), 0.0
    for first in range(0, classes, _CLASSES_PER_STEP):
        column = first + tl.arange(0, _CLASSES_PER_STEP)
        x = tl.load(logits + row * classes + column, column < classes, other=float("-inf"))
        new_top = tl.maximum(top, tl.max(x))
        top, total = new_top, total * _exp(top - new_top, KIND) + tl.sum(_exp(x - new_top, KIND))
    target = tl.load(targets + row)
    tl.store(losses + row, top - tl.load(logits + row * classes + target) + tl.log(total))
    for first in range(0, classes, _CLASSES_PER_STEP):
        column = first + tl.arange(0, _CLASSES_PER_STEP)
        p = _exp(tl.load(logits + row * classes + column, column < classes) - top, KIND) / total
        tl.store(d_logits + row * classes + column, tl.where(column == target, p - 1, p), column < classes)


def plain_cross_entropy(logits: Tensor, target: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    loss, d_logits = logits.new_empty(len(logits)), torch.empty_like(logits)
    _cross_entropy[(len(logits),)](logits, target, loss, d_logits, logits.shape[1], kind)
    return loss, d_logits
