"""Cross-entropy. For a row z with target t, p = softmax(z), and k[j] = label_smoothing * weight[j] / classes:

    loss   = (1 - label_smoothing) * weight[t] * (lse - z[t]) + sum of k[j] * (lse - z[j])
    z_loss = lse_square_scale * lse**2

float64 alone is not enough: `F.cross_entropy` in float64 gives 0 at a margin of 40. So the largest term stays out of
the sum and goes to `log1p`, and 1 - p[t] is the sum of the other probabilities.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mpmath
import torch
from torch import Tensor

from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, FP32, TANH, Arithmetic, Exact, Piece, U, chunks

# Where terms cancel, compensated arithmetic is as good on each as on a whole result: 8 ULP, or 12 u on average.
_COMPENSATED_TERM = 12.0


class _Options(NamedTuple):
    weight: Tensor
    weighted: bool
    smoothing: float
    softcap: float | None
    z_scale: float
    arithmetic: Arithmetic


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True)


class _Rows:
    """Some rows' softmax. Each `*_error` is in u; that of a probability is relative."""

    def __init__(self, logits: Tensor, target: Tensor, options: _Options) -> None:
        self.options, self.target, arithmetic = options, target, options.arithmetic
        self.x = logits.double()
        self.z = self.x if options.softcap is None else options.softcap * torch.tanh(self.x / options.softcap)
        self.top, leader = self.z.max(1, keepdim=True)
        self.below = self.top - self.z
        terms = torch.exp(-self.below)
        rest = _row_sum(terms.scatter(1, leader, terms.gather(1, leader) - 1))  # the leader's term is 1, or NaN
        self.log_sum = torch.log1p(rest)
        self.lse = self.top + self.log_sum
        self.nll = self.below.gather(1, target) + self.log_sum
        self.p = terms.div_(1 + rest)
        self.rivals = self.p.scatter(1, target, 0.0)
        self.miss = _row_sum(self.rivals)  # 1 - p[target]

        self.pull = (1 - options.smoothing) * options.weight[target]
        self.shares = options.smoothing * options.weight / logits.shape[1]
        self.push = self.shares.sum()
        # 1 - label_smoothing, if it is taken after that was rounded to fp32
        self.pull_error = options.smoothing * options.weight[target] * arithmetic.plain

        # Of each z, absolute; of each exp(z - top), relative; of log_sum, absolute.
        self.z_error = self.term_error = self.sum_error = torch.zeros_like(self.top)
        if options.softcap is not None:  # the division, the tanh, the product and the cap's own rounding
            relative = 6 + TANH * arithmetic.plain + 3 * arithmetic.step
            self.z_error = relative * self.z.abs() + (4 * arithmetic.plain + arithmetic.floor) * options.softcap
        if arithmetic.plain:  # an online softmax exponentiates twice: once for the term, once to move the maximum
            self.term_error = 2 * EXP + (1 + EXP_ARGUMENT) * self.below.clamp_max(1e3)
            weighted = _row_sum((self.p * self.term_error).scatter_(1, leader, 0.0))
            self.sum_error = weighted + arithmetic.summation(logits.shape[1]) * rest / (1 + rest) + 3 * self.log_sum
        if arithmetic.step:  # lse - x, with the sum, its logarithm and lse each stored
            stored = arithmetic.step * (1 + self.log_sum + self.lse.abs())
            self.sum_error = self.sum_error + stored + arithmetic.summation(logits.shape[1])
        self.overflows = (1 + rest > arithmetic.ceiling) & bool(arithmetic.step)  # the stored sum
        self.mean_z_error = _row_sum(self.p * self.z_error) if options.softcap is not None else self.z_error
        self.lse_error = self.sum_error + self.mean_z_error + _COMPENSATED_TERM + 2 * self.lse.abs()

        classes = logits.shape[1]  # how well the smoothing's sums are added
        self.depth = arithmetic.summation(classes) + 2 * arithmetic.step if arithmetic.plain else 8 + classes / 4096

    def _miss_error(self) -> Tensor:
        """How far the errors of z move lse - z[target]."""
        if self.options.softcap is None:
            return self.z_error
        return _row_sum(self.rivals * self.z_error) + self.miss * self.z_error.gather(1, self.target)

    def losses(self) -> tuple[Tensor, ...]:
        """(loss, its scale, z_loss, its scale, the largest step on the way), a column each."""
        options, arithmetic = self.options, self.options.arithmetic
        loss = self.pull * self.nll
        roundings = 3 * arithmetic.plain + options.weighted + 2 * (options.smoothing > 0) + 2 * arithmetic.step
        underflow = arithmetic.floor * (2 + self.z.shape[1]) * self.pull.clamp_min(1)
        scale = self.pull * (self.sum_error + self._miss_error()) + roundings * loss + underflow
        largest = (self.nll * self.pull.clamp_min(1)).masked_fill(self.overflows, math.inf)
        if options.smoothing:
            scale += self.pull_error * self.nll
            spread = _row_sum(self.shares * self.below) + self.push * self.log_sum
            loss = loss + spread
            scale += self.depth * spread + _row_sum(self.shares * self.z_error)
            scale += self.push * (self.sum_error + self.mean_z_error + _COMPENSATED_TERM)
            largest = torch.maximum(largest, self.below.amax(1, keepdim=True))
            if arithmetic.plain:  # a kernel that reads the row once sums z itself, and scales the sum afterwards
                size = _row_sum(self.shares * (self.z.abs() + self.lse.abs()))
                scale += (self.depth - 2 * arithmetic.step) * size
                largest = torch.maximum(largest, size * self.z.shape[1] / options.smoothing)
        z_loss = z_scale = torch.zeros_like(loss)
        if options.z_scale:
            z_loss = options.z_scale * self.lse**2
            z_scale = (4 + 3 * arithmetic.step) * z_loss + 2 * options.z_scale * self.lse.abs() * self.lse_error
            z_scale += arithmetic.floor + options.z_scale * self.lse_error**2 * U
            largest = torch.maximum(largest, self.lse**2 if arithmetic.plain else z_loss)
        return loss, scale.masked_fill(~(largest < arithmetic.ceiling), math.inf), z_loss, z_scale, largest

    def gradient(self, upstream: Tensor, z_upstream: Tensor, shared_error: float) -> tuple[Tensor, Tensor]:
        """(d_logits, its scale). `shared_error` is that of the upstream factors."""
        options, arithmetic, target = self.options, self.options.arithmetic, self.target
        pull, shares = upstream * self.pull, upstream * self.shares if options.smoothing else torch.zeros_like(upstream)
        z_push = z_upstream * 2 * options.z_scale * self.lse if options.z_scale else torch.zeros_like(upstream)
        push, push_size = upstream * self.push + z_push, upstream.abs() * self.push + z_push.abs()
        p_target, size = self.p.gather(1, target), pull.abs() + push_size
        value = (self.p * (pull + push)).scatter_(1, target, p_target * push - pull * self.miss).sub_(shares)

        error = shared_error + self.term_error + self.z_error + (self.sum_error + self.mean_z_error)
        if arithmetic.plain:  # p - onehot, which keeps an error the size of p at the target
            error = error + (DIVISION + 4) + arithmetic.step * (3 + self.below.clamp_max(1e3))
            # An error in the exponent need not be small, though it leaves p below 1.
            p_error = torch.expm1((error * U).clamp_max_(700)).mul_(self.p.clamp_min(1e-300)).clamp_max_(1) / U
            at_target = pull.abs() * (shared_error + DIVISION + 2 * arithmetic.step) + upstream.abs() * self.pull_error
            scale = p_error.mul_(size).scatter_add_(1, target, at_target)
            if options.smoothing:
                scale += self.p * (upstream.abs() * self.pull_error)
            scale += arithmetic.floor * 4 * size.clamp_min(1) * (1 + self.p * self.z.shape[1] * (options.smoothing > 0))
        else:
            own = _COMPENSATED_TERM * bool(options.smoothing or options.z_scale)
            at_target = p_target * push_size * (own + error.expand_as(value).gather(1, target))
            at_target += pull.abs() * (self.miss * (own + shared_error + self.mean_z_error) + self._miss_error())
            scale = (self.p * ((own + error) * size)).scatter_(1, target, at_target)
        if options.smoothing:
            scale += (
                self.depth * upstream.abs() * self.push * self.p
                + (4 + shared_error + 3 * arithmetic.step) * shares.abs()
            )
        if options.z_scale:
            scale += self.p * (z_upstream.abs() * 2 * options.z_scale * self.lse_error)
            size = torch.maximum(size, self.lse**2) if arithmetic.step else size
        if options.softcap is not None:
            y = (self.x / options.softcap).abs().clamp_max(350)
            slope = torch.cosh(y) ** -2
            if arithmetic.plain:  # 1 - tanh**2
                slope_error = 2 * (TANH + 4) + 6 * arithmetic.step + torch.zeros_like(y)
            else:  # 4 * e / (1 + e)**2 with e = exp(-2 * y), which is flushed to zero in the end
                slope_error = slope * (_COMPENSATED_TERM + 2 * y * (2 + EXP_ARGUMENT)) + 2.0**-100
            underflow = arithmetic.floor * (2 + 1 / options.softcap)
            value, scale = value * slope, scale * slope + (value.abs() + scale * U) * slope_error + underflow
            size = size * max(1.0, options.softcap if arithmetic.step else 1.0)
        return value, scale.masked_fill_(~(size < arithmetic.ceiling) | self.overflows, math.inf)


def evaluate(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    *,
    d_loss: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece]:
    """`loss` and, given `d_loss`, `d_logits`, for logits of shape [rows, classes]."""
    rows, classes = logits.shape
    weights = logits.new_ones(classes, dtype=torch.float64) if weight is None else weight.double()
    options = _Options(weights, weight is not None, label_smoothing, softcap, lse_square_scale, arithmetic)
    counted = (target != ignore_index)[:, None]
    target = target.long()[:, None] * counted
    count = int(counted.sum())

    # Our sums over rows are compensated: what is left is the last rounding, and the division's.
    sum_error = arithmetic.summation(rows) + arithmetic.step * (2 + math.log2(1 + rows)) if arithmetic.plain else 0.0
    divisor, z_divisor, divisor_error = weights.new_ones(()), 1, 0.0
    if reduction == "mean" and count:
        divisor, z_divisor = (weights[target] * counted).sum(), count
        divisor_error = DIVISION * arithmetic.plain + arithmetic.step + (3 + sum_error) * options.weighted
    undefined = bool(divisor == 0)  # only classes of weight 0 are targets

    columns = []
    for where in chunks(logits.shape, logits.device, whole=1):
        part, kept = _Rows(logits[where], target[where], options), counted[where]
        columns.append(torch.cat(part.losses(), 1).masked_fill(~kept, 0.0))
        if d_loss is not None:
            upstream = d_loss.double().expand(rows)[where][:, None]
            value, scale = part.gradient(upstream / divisor, upstream / z_divisor, divisor_error + options.weighted)
            value, scale = value.masked_fill_(~kept, 0.0), scale.masked_fill_(~kept, 0.0)
            if undefined:
                value, scale = value.zero_(), scale.fill_(math.inf)
            # 0 * NaN: an ignored row that holds a NaN may have a NaN gradient, as it has in torch.
            spoiled = ~kept & ~part.lse.isfinite() & arithmetic.plain
            yield Piece("d_logits", where, Exact(value, scale, part.z - part.top, spoiled | scale.isinf()))

    loss, scale, z_loss, z_scale, largest = torch.cat(columns).unbind(1)
    if reduction == "none":
        yield Piece("loss", (), Exact(loss + z_loss, scale + z_scale + (loss + z_loss) * (lse_square_scale > 0)))
        return
    value = loss.sum() / divisor + z_loss.sum() / z_divisor
    scale = scale.sum() / divisor + z_scale.sum() / z_divisor + (sum_error + divisor_error) * value
    underflows = 2 if arithmetic.stores_steps else rows  # the stored sum and mean, or each row's flushed share
    scale += value * (lse_square_scale > 0) + arithmetic.floor * underflows
    scale = scale.masked_fill(~((largest if arithmetic.plain else loss + z_loss).sum() < arithmetic.ceiling), math.inf)
    if undefined:
        value, scale = value.zero_(), scale.fill_(math.inf)
    nan_allowed = torch.tensor(reduction == "mean" and not count and arithmetic.plain, device=logits.device)
    yield Piece("loss", (), Exact(value, scale, nan_allowed=nan_allowed | scale.isinf()))


def twin(
    logits: Sequence[Sequence[float]],
    target: Sequence[int],
    weight: Sequence[float] | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    lse_square_scale: float = 0.0,
    d_loss: Sequence[float] = (1.0,),
) -> dict[str, list[mpmath.mpf]]:
    """The textbook formula with enough bits that nothing cancels, and a difference quotient for the gradient."""
    counted = [t for t in target if t != ignore_index]
    w = weight or [1.0] * len(logits[0])

    def row_loss(row: Sequence[mpmath.mpf], t: int) -> mpmath.mpf:
        if t == ignore_index:
            return mpmath.mpf(0)
        z = row if softcap is None else [softcap * mpmath.tanh(x / softcap) for x in row]
        lse = max(z) + mpmath.log(mpmath.fsum(mpmath.exp(x - max(z)) for x in z))
        loss = (1 - mpmath.mpf(label_smoothing)) * w[t] * (lse - z[t])
        if label_smoothing:
            loss += label_smoothing * mpmath.fsum(k * (lse - x) for k, x in zip(w, z, strict=True)) / len(z)
        if reduction == "mean":
            return loss / mpmath.fsum(w[each] for each in counted) + lse_square_scale * lse**2 / len(counted)
        return loss + lse_square_scale * lse**2

    with mpmath.workprec(1200):
        rows, step = [[mpmath.mpf(x) for x in row] for row in logits], mpmath.mpf(2) ** -400
        losses = [row_loss(row, t) for row, t in zip(rows, target, strict=True)]
        gradient = [
            d_loss[i % len(d_loss)] * (row_loss([*row[:j], row[j] + step, *row[j + 1 :]], target[i]) - losses[i]) / step
            for i, row in enumerate(rows)
            for j in range(len(row))
        ]
        return {"loss": losses if reduction == "none" else [mpmath.fsum(losses)], "d_logits": gradient}
