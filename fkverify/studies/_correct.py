"""Three correct versions of each op, which share no code with our kernels or the references.

Each computes in fp32 or better and rounds once, so `strict` must pass them all.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

Sum = Callable[[Tensor], Tensor]  # over the last dimension
_LANES = 32  # of a warp


def _chain(terms: Tensor) -> Tensor:
    """One term after another, last to first. NumPy, unlike torch, keeps a running sum in the terms' own precision."""
    plain = terms.detach().flip(-1).cpu().numpy()
    with np.errstate(all="ignore"):
        value = torch.as_tensor(plain.cumsum(-1)[..., -1:].sum(-1), device=terms.device)
    return _WithValue.apply(terms.sum(-1), value)


class _WithValue(torch.autograd.Function):
    """The second tensor's value, with the first one's gradients."""

    @staticmethod
    def forward(ctx: Any, differentiable: Tensor, value: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        return upstream, None


def _lanes(terms: Tensor) -> Tensor:
    """A chain in each of 32 interleaved lanes, as a warp would, and then a tree."""
    padded = F.pad(terms, (0, -terms.shape[-1] % _LANES))
    return _chain(padded.unflatten(-1, (padded.shape[-1] // _LANES, _LANES)).mT).sum(-1)


def _tree(terms: Tensor) -> Tensor:
    return terms.sum(-1)


def _product(total: Sum, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b.T`, summed in the order of `total`."""
    if total is _tree or not len(a):
        return a @ b.T
    value = torch.stack([total(row * b.detach()) for row in a.detach()])
    return _WithValue.apply(a @ b.T, value)


def _sigmoid(x: Tensor, by_sign: bool) -> Tensor:
    if not by_sign:
        return torch.sigmoid(x)
    e = torch.exp2(torch.where(x < 0, x, -x) * math.log2(math.e))
    return torch.where(x < 0, e, 1.0) / (1 + e)


def _beside_the_largest(x: Tensor, scoring: str) -> Tensor:
    """Each row's scores, times a factor that keeps them from all underflowing."""
    exponent = torch.where(x < 0, x, 0.0) if scoring == "sigmoid" else x
    scores = torch.exp(exponent - exponent.detach().amax(1, keepdim=True))
    return scores / (1 + torch.exp(torch.where(x < 0, x, -x))) if scoring == "sigmoid" else scores


def _with_options_of(function: Callable[..., Any], other: Callable[..., Any]) -> inspect.Signature:
    """A signature in which `**options` are spelled out, since a target gets only the options that it names."""
    own = list(inspect.signature(function).parameters.values())[:-1]
    options = [each for each in inspect.signature(other).parameters.values() if each.default is not each.empty]
    return inspect.Signature(own + options)


class CorrectOps:
    """One correct version of every op. `total` is its order of summation, and `other_form` picks another formula."""

    def __init__(self, dtype: torch.dtype, total: Sum, other_form: bool) -> None:
        self.dtype, self.total, self.other_form = dtype, total, other_form

    def swiglu(self, gate: Tensor, up: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
        x, wide_up = gate.to(self.dtype) * gate_multiplier, up.to(self.dtype)
        if not self.other_form:
            return (F.silu(x) * wide_up * down_multiplier).to(gate.dtype)
        plain, factor = x.detach(), wide_up * down_multiplier
        s, rest = _sigmoid(plain, by_sign=True), _sigmoid(-plain, by_sign=True)
        # Autograd would differentiate the `where` of the sigmoid. This has silu' = s * (1 + x * (1 - s)) instead.
        with_its_gradients = x * (s * (1 + plain * rest)) * factor.detach() + factor * (s * plain)
        out = _WithValue.apply(with_its_gradients, factor.detach() * (s * plain))
        return out.to(gate.dtype)

    def cross_entropy(
        self,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        softcap: float | None = None,
        lse_square_scale: float = 0.0,
    ) -> Tensor:
        counted = target != ignore_index
        z, at = logits.to(self.dtype)[counted], target[counted, None]
        z = z if softcap is None else softcap * torch.tanh(z / softcap)
        weights = torch.ones(z.shape[1], dtype=self.dtype, device=z.device) if weight is None else weight.to(self.dtype)
        top, leader = z.detach().max(1, keepdim=True)
        terms = torch.exp2((z - top) * math.log2(math.e)) if self.other_form else torch.exp(z - top)
        log_sum = torch.log1p(self.total(terms.scatter(1, leader, terms.gather(1, leader) - 1)))[:, None]
        own = weights[at[:, 0]]
        loss = (1 - label_smoothing) * own * (top - z.gather(1, at) + log_sum)[:, 0]
        if label_smoothing:
            loss = loss + self.total(label_smoothing / z.shape[1] * weights * (top - z + log_sum))
        z_loss = lse_square_scale * (top + log_sum)[:, 0].square() if lse_square_scale else torch.zeros_like(loss)
        if reduction == "none":
            return loss.new_zeros(len(target)).masked_scatter(counted, loss + z_loss).float()
        if reduction == "sum" or not len(loss):
            return (loss.sum() + z_loss.sum()).float()
        return (loss.sum() / own.sum() + z_loss.mean()).float()

    def linear_cross_entropy(
        self, input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Tensor | None = None, **options: Any
    ) -> Tensor:
        logits = _product(self.total, input.to(self.dtype), linear_weight.to(self.dtype))
        return self.cross_entropy(
            logits if linear_bias is None else logits + linear_bias.to(self.dtype), target, **options
        )

    linear_cross_entropy.__signature__ = _with_options_of(linear_cross_entropy, cross_entropy)  # type: ignore[attr-defined]

    def _normalised(self, h: Tensor, weight: Tensor, eps: float) -> Tensor:
        root = torch.sqrt(self.total(h * h)[:, None] / h.shape[1] + eps)
        return h * weight.to(self.dtype) * (1 / root) if self.other_form else h / root * weight.to(self.dtype)

    def rms_norm(self, input: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
        return self._normalised(input.to(self.dtype), weight, eps).to(input.dtype)

    def add_rms_norm(self, input: Tensor, residual: Tensor, weight: Tensor, eps: float = 1e-6) -> tuple[Tensor, Tensor]:
        total = input.to(self.dtype) + residual.to(self.dtype)
        return self._normalised(total, weight, eps).to(input.dtype), total.to(input.dtype)

    def rope(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
        (cos1, cos2), (sin1, sin2) = (table.to(self.dtype)[:, None].chunk(2, -1) for table in (cos, sin))
        halves = (x.to(self.dtype).chunk(2, -1) for x in (q, k))
        return tuple(torch.cat([a * cos1 - b * sin1, b * cos2 + a * sin2], -1).to(q.dtype) for a, b in halves)

    def rms_norm_rope(
        self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_weight: Tensor, k_weight: Tensor, eps: float = 1e-6
    ) -> tuple[Tensor, ...]:
        pairs = (q, q_weight), (k, k_weight)
        wide_q, wide_k = (self._normalised(x.to(self.dtype).flatten(0, 2), w, eps).view(x.shape) for x, w in pairs)
        return tuple(each.to(q.dtype) for each in self.rope(wide_q, wide_k, cos, sin))

    def router_logits(self, hidden: Tensor, weight: Tensor) -> Tensor:
        return _product(self.total, hidden.to(self.dtype), weight.to(self.dtype)).float()

    def route(
        self, logits: Tensor, top_k: int, scoring: str = "softmax", renormalize: bool = True, bias: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        x = logits.to(self.dtype)
        terms = torch.exp(x - x.detach().amax(1, keepdim=True))
        scores = _sigmoid(x, self.other_form) if scoring == "sigmoid" else terms / self.total(terms)[:, None]
        key = (x if self.other_form else scores) if bias is None else scores + bias
        indices = key.argsort(dim=1, descending=True, stable=True)[:, :top_k]
        if not renormalize:
            return scores.gather(1, indices).float(), indices
        weights = _beside_the_largest(x.gather(1, indices), scoring)
        return (weights / self.total(weights)[:, None]).float(), indices

    def _activations(self, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        x = x.to(self.dtype)  # once, so that its gradient is rounded once
        gate, up = (_product(self.total, x, weight.to(self.dtype)) for weight in (w_gate, w_up))
        return gate * _sigmoid(gate, self.other_form) * up

    def gate_up(self, x: Tensor, w_gate: Tensor, w_up: Tensor) -> Tensor:
        return self._activations(x, w_gate, w_up).to(x.dtype)

    def gated_mlp(self, x: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
        return _product(self.total, self._activations(x, w_gate, w_up), w_down.to(self.dtype)).to(x.dtype)

    def moe(
        self, x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        outputs = x.new_zeros((*top_k_index.shape, x.shape[1]), dtype=self.dtype)
        wide = x.to(self.dtype)
        for expert in top_k_index.unique().tolist():
            token, k = (top_k_index == expert).nonzero(as_tuple=True)
            activations = self._activations(wide[token], *gate_up_proj[expert].chunk(2))
            rounded = activations.detach().to(x.dtype).to(self.dtype)  # its gradient is not
            stored = _WithValue.apply(activations, rounded) if self.dtype == torch.float32 else activations
            outputs[token, k] = _product(self.total, stored, down_proj[expert].to(self.dtype))
        return self.total((outputs * top_k_weights[..., None]).mT).to(x.dtype)


@functools.cache
def versions(op: str) -> dict[str, Callable[..., Any]]:
    # 262144 terms in one chain are past what `strict` admits of a sum of one sign, and no kernel adds them so.
    longest = _tree if op.endswith(("cross_entropy", "rms_norm")) else _chain
    return {
        "float64, rounded once": getattr(CorrectOps(torch.float64, total=_tree, other_form=False), op),
        "fp32, plain formula": getattr(CorrectOps(torch.float32, total=longest, other_form=False), op),
        "fp32, other formula, 32 lanes": getattr(CorrectOps(torch.float32, total=_lanes, other_form=True), op),
    }
