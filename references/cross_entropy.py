"""Cross-entropy. For a row z with target t, p = softmax(z), and k[j] = label_smoothing * weight[j] / classes:

    loss   = (1 - label_smoothing) * weight[t] * (lse - z[t]) + sum of k[j] * (lse - z[j])
    z_loss = lse_square_scale * lse**2

float64 alone is not enough: `F.cross_entropy` in float64 gives 0 at a margin of 40. So the largest term stays out of
the sum and goes to `log1p`, and 1 - p[t] is the sum of the other probabilities.

The comments call the gradient's parts by what they do. The target's term *pulls* its logit up, by `pull`. Smoothing
pulls every logit by its *share* k[j]. Their lse, and the z-loss, *push* every logit down in proportion to p:

    d_z[j] = p[j] * (pull + push) - pull * (j == t) - k[j]
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import mpmath
import torch
from torch import Tensor

from fkverify.references.model import (
    DIVISION,
    EXP,
    EXP_ARGUMENT,
    FAR_EXPONENT,
    FP32,
    SAFE_EXPONENT,
    TANH,
    Arithmetic,
    Exact,
    Piece,
    U,
    chunks,
)

# Where terms cancel, compensated arithmetic is as good on each as on a whole result: 8 ULP, or 12 u on average.
_COMPENSATED_TERM = 12.0
_LOGARITHM = 3  # an allowance for log1p, relative to its result
# A tanh that is made from an exponential, as 1 - 2 / (1 + exp(2 * y)), keeps its division's error where it is near 0.
_TANH_ABSOLUTE = DIVISION
_FLUSHED_SLOPE = 2.0**-100  # in u: 4 * e, for an e that is flushed to zero below 2**-126
_LEAST_PROBABILITY = 1e-300  # stands in for a p that float64 has lost, which a large error in its exponent brings back


class _Options(NamedTuple):
    weight: Tensor  # ones, if none was given
    weighted: bool
    smoothing: float
    softcap: float | None
    lse_square_scale: float
    arithmetic: Arithmetic


class _Losses(NamedTuple):
    """A column each."""

    loss: Tensor
    scale: Tensor
    z_loss: Tensor
    z_scale: Tensor
    largest_step: Tensor  # on the way to either, to tell where a kernel may overflow


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True)


class _Rows:
    """Some rows' softmax, and its errors in u. They are absolute unless a comment says relative."""

    def __init__(self, logits: Tensor, target: Tensor, options: _Options, x_error: Tensor | None) -> None:
        self.options, self.arithmetic, self.target, self.classes = options, options.arithmetic, target, logits.shape[1]
        self.x, self.x_error = logits.double(), x_error
        self.z_is_exact = options.softcap is None and x_error is None
        self.z = self.x if options.softcap is None else options.softcap * torch.tanh(self.x / options.softcap)
        self.top, self.leader = self.z.max(1, keepdim=True)
        self.below_top = self.top - self.z
        terms = torch.exp(-self.below_top)
        # The sum of all terms but the leader's, which is 1, or NaN.
        self.rest = _row_sum(terms.scatter(1, self.leader, terms.gather(1, self.leader) - 1))
        self.log_sum = torch.log1p(self.rest)
        self.lse = self.top + self.log_sum
        self.nll = self.below_top.gather(1, target) + self.log_sum  # lse - z[target]
        self.p = terms.div_(1 + self.rest)
        self.p_of_others = self.p.scatter(1, target, 0.0)
        self.miss = _row_sum(self.p_of_others)  # 1 - p[target]

        self.pull = (1 - options.smoothing) * options.weight[target]
        self.shares = options.smoothing * options.weight / self.classes
        self.push = self.shares.sum()
        # 1 - label_smoothing, if it is taken after that was rounded to fp32
        self.pull_error = options.smoothing * options.weight[target] * self.arithmetic.plain

        self.z_error = self._z_error() if x_error is None else self._z_error() + x_error  # the cap magnifies none
        self.mean_z_error = self.z_error if self.z_is_exact else _row_sum(self.p * self.z_error)
        self.term_error = self._term_error()  # relative
        self.log_sum_error = self._log_sum_error()
        of_adding_top = 2 * self.lse.abs()  # one rounding, and one as a margin
        self.lse_error = self.log_sum_error + self.mean_z_error + _COMPENSATED_TERM + of_adding_top
        self.smoothing_error = self._smoothing_error()  # relative
        self.stored_sum_overflows = (1 + self.rest > self.arithmetic.ceiling) & self.arithmetic.stores_steps

    def _z_error(self) -> Tensor:
        """The error of z = softcap * tanh(x / softcap). The tanh magnifies no relative error of its argument."""
        softcap, arithmetic = self.options.softcap, self.arithmetic
        if softcap is None:
            return torch.zeros_like(self.top)
        roundings = DIVISION + 1 + 1  # the division, the product, and the cap's own rounding to fp32
        stored = 3 * arithmetic.step  # the quotient, the tanh and the product
        relative = roundings + TANH * arithmetic.plain + stored
        absolute_of_tanh = _TANH_ABSOLUTE * arithmetic.plain + arithmetic.floor  # the quotient may underflow
        return relative * self.z.abs() + absolute_of_tanh * softcap

    def _term_error(self) -> Tensor:
        """The error of exp(z - top)."""
        if not self.arithmetic.plain:
            return torch.zeros_like(self.top)
        # An online softmax exponentiates twice: once for the term, once to move the maximum. The argument has one
        # rounding more than usual, that of z - top.
        return 2 * EXP + (1 + EXP_ARGUMENT) * self.below_top.clamp_max(FAR_EXPONENT)

    def _log_sum_error(self) -> Tensor:
        """The error of log1p(rest). It is also the relative error of the softmax's denominator."""
        arithmetic = self.arithmetic
        if not arithmetic.plain:
            return torch.zeros_like(self.top)
        of_terms = _row_sum((self.p * self.term_error).scatter_(1, self.leader, 0.0))  # the leader's is exactly 1
        of_adding = arithmetic.summation(self.classes) * self.rest / (1 + self.rest)
        error = of_terms + of_adding + _LOGARITHM * self.log_sum
        if arithmetic.stores_steps:  # the loss is lse - z[target], with the leader's 1 inside the sum
            stored = arithmetic.step * (1 + self.log_sum + self.lse.abs())  # the sum, its logarithm and lse
            error = error + stored + arithmetic.summation(self.classes)
        return error

    def _smoothing_error(self) -> float:
        """The error of the sums over all classes that label smoothing takes."""
        if self.arithmetic.plain:
            return self.arithmetic.summation(self.classes) + self._stored_smoothing()
        # An allowance, not a count: 8 for a tree within a tile, and a rounding for each tile of 4096 classes.
        return 8 + self.classes / 4096

    def _stored_smoothing(self) -> float:
        return 2 * self.arithmetic.step  # the terms, and their sum

    def _nll_error_from_z(self) -> Tensor:
        """How far the errors of z move lse - z[target]."""
        if self.z_is_exact:
            return self.z_error
        return _row_sum(self.p_of_others * self.z_error) + self.miss * self.z_error.gather(1, self.target)

    def losses(self) -> _Losses:
        options, arithmetic = self.options, self.arithmetic
        loss = self.pull * self.nll
        roundings = (
            3 * arithmetic.plain  # top - z[target], adding log_sum, and the product with `pull`
            + options.weighted  # the product with the weight
            + 2 * (options.smoothing > 0)  # 1 - label_smoothing, and adding the smoothing's term
            + 2 * arithmetic.step  # the log-probability, and its product
        )
        # Each term of the sum may underflow, and so may the logarithm and the product.
        underflow = arithmetic.floor * (2 + self.classes) * self.pull.clamp_min(1)
        scale = self.pull * (self.log_sum_error + self._nll_error_from_z()) + roundings * loss + underflow
        largest = (self.nll * self.pull.clamp_min(1)).masked_fill(self.stored_sum_overflows, math.inf)
        if options.smoothing:
            smoothed = _row_sum(self.shares * self.below_top) + self.push * self.log_sum  # sum of k[j] * (lse - z[j])
            loss = loss + smoothed
            scale += self.pull_error * self.nll
            scale += self.smoothing_error * smoothed + _row_sum(self.shares * self.z_error)
            scale += self.push * (self.log_sum_error + self.mean_z_error + _COMPENSATED_TERM)
            largest = torch.maximum(largest, self.below_top.amax(1, keepdim=True))
            if arithmetic.plain:  # a kernel that reads the row once sums z itself, in fp32, and scales it afterwards
                size = _row_sum(self.shares * (self.z.abs() + self.lse.abs()))
                scale += (self.smoothing_error - self._stored_smoothing()) * size
                largest = torch.maximum(largest, size * self.classes / options.smoothing)
        z_loss = z_scale = torch.zeros_like(loss)
        if options.lse_square_scale:
            z_loss, z_scale = self._z_loss()
            largest = torch.maximum(largest, self.lse**2 if arithmetic.plain else z_loss)
        scale = scale.masked_fill(~(largest < arithmetic.ceiling), math.inf)  # a NaN too
        return _Losses(loss=loss, scale=scale, z_loss=z_loss, z_scale=z_scale, largest_step=largest)

    def _z_loss(self) -> tuple[Tensor, Tensor]:
        """(lse_square_scale * lse**2, its scale)."""
        factor, arithmetic = self.options.lse_square_scale, self.arithmetic
        value = factor * self.lse**2
        # The square, the product and the sum with the loss, each of which may be stored, and the factor's own rounding.
        roundings = 3 + 1 + 3 * arithmetic.step
        scale = roundings * value + 2 * factor * self.lse.abs() * self.lse_error
        scale += arithmetic.floor + factor * self.lse_error**2 * U  # the second order is all there is at lse = 0
        return value, scale

    def gradient(self, upstream: Tensor, z_upstream: Tensor, upstream_error: float) -> tuple[Tensor, Tensor]:
        """(d_logits, its scale), from the gradients of the loss and the z-loss, whose relative error is given."""
        options, arithmetic, target = self.options, self.arithmetic, self.target
        zeros = torch.zeros_like(upstream)
        pull = upstream * self.pull
        shares = upstream * self.shares if options.smoothing else zeros
        z_push = z_upstream * 2 * options.lse_square_scale * self.lse if options.lse_square_scale else zeros
        push, push_size = upstream * self.push + z_push, upstream.abs() * self.push + z_push.abs()
        at_target = self.p.gather(1, target) * push - pull * self.miss
        value = (self.p * (pull + push)).scatter_(1, target, at_target).sub_(shares)

        size = pull.abs() + push_size  # of what multiplies p
        # Relative, of each p times the upstream gradient: its numerator's errors, and then its denominator's.
        error = upstream_error + self.term_error + self.z_error + (self.log_sum_error + self.mean_z_error)
        if arithmetic.plain:
            scale = self._plain_gradient_scale(error, upstream, upstream_error, pull=pull, size=size)
        else:
            scale = self._compensated_gradient_scale(error, upstream_error, pull=pull, push_size=push_size, size=size)
        if options.smoothing:
            # label_smoothing's own rounding, and three steps that may be stored: by classes, weight and upstream.
            share_error = 1 + 3 + upstream_error + 3 * arithmetic.step
            scale += self.smoothing_error * upstream.abs() * self.push * self.p + share_error * shares.abs()

        largest = size  # of the steps on the way
        if options.lse_square_scale:
            scale += self.p * (z_upstream.abs() * 2 * options.lse_square_scale * self.lse_error)
            if arithmetic.stores_steps:
                largest = torch.maximum(largest, self.lse**2)
        if options.softcap is not None:
            value, scale = self._through_softcap(value, scale, options.softcap)
            if arithmetic.stores_steps:  # autograd multiplies by the cap before it divides by it
                largest = largest * max(1.0, options.softcap)
        return value, scale.masked_fill_(~(largest < arithmetic.ceiling) | self.stored_sum_overflows, math.inf)

    def _plain_gradient_scale(
        self, error: Tensor, upstream: Tensor, upstream_error: float, *, pull: Tensor, size: Tensor
    ) -> Tensor:
        """The gradient's scale for p - onehot, which keeps an error the size of p at the target."""
        arithmetic, smoothed = self.arithmetic, self.options.smoothing > 0
        # The division by the sum; then pull + push, its product with p, and the two subtractions of d_z.
        roundings = DIVISION + 4
        # Stored: p, its product and the difference, and log(p), whose rounding counts `below_top` times in p.
        stored = arithmetic.step * (3 + self.below_top.clamp_max(FAR_EXPONENT))
        error = error + roundings + stored
        # An error in the exponent need not be small, though it leaves p below 1.
        growth = torch.expm1((error * U).clamp_max_(SAFE_EXPONENT))
        p_error = growth.mul_(self.p.clamp_min(_LEAST_PROBABILITY)).clamp_max_(1) / U

        # The one-hot term: a division as for p, and `pull` and the difference may be stored.
        one_hot_error = upstream_error + DIVISION + 2 * arithmetic.step
        at_target = pull.abs() * one_hot_error + upstream.abs() * self.pull_error
        scale = p_error.mul_(size).scatter_add_(1, self.target, at_target)
        if smoothed:
            scale += self.p * (upstream.abs() * self.pull_error)
        # Four steps may underflow: the term, p, the product and the difference. So may each share that `push` sums.
        scale += arithmetic.floor * 4 * size.clamp_min(1) * (1 + self.p * self.classes * smoothed)
        return scale

    def _compensated_gradient_scale(
        self, error: Tensor, upstream_error: float, *, pull: Tensor, push_size: Tensor, size: Tensor
    ) -> Tensor:
        """The gradient's scale for -pull * miss at the target.

        Without smoothing or a z-loss there is one term, so nothing cancels.
        """
        of_term = _COMPENSATED_TERM * bool(self.options.smoothing or self.options.lse_square_scale)
        error_at_target = error.expand_as(self.p).gather(1, self.target)
        at_target = self.p.gather(1, self.target) * push_size * (of_term + error_at_target)
        miss_error = self.miss * (of_term + upstream_error + self.mean_z_error) + self._nll_error_from_z()
        at_target += pull.abs() * miss_error
        return (self.p * ((of_term + error) * size)).scatter_(1, self.target, at_target)

    def _through_softcap(self, d_z: Tensor, scale: Tensor, softcap: float) -> tuple[Tensor, Tensor]:
        """The gradient of x and its scale, from those of z."""
        arithmetic = self.arithmetic
        y = (self.x / softcap).abs().clamp_max(SAFE_EXPONENT / 2)  # the slope is about exp(-2 * y)
        slope = torch.cosh(y) ** -2
        if arithmetic.plain:  # 1 - tanh**2, in which the square doubles every error of the tanh
            stored = (2 * 2 + 2) * arithmetic.step  # y and the tanh, doubled; the square and the difference
            slope_error = 2 * (TANH + _TANH_ABSOLUTE) + stored + torch.zeros_like(y)
        else:  # 4 * e / (1 + e)**2 with e = exp(-2 * y)
            argument_error = 2 + EXP_ARGUMENT  # y has the roundings of the cap and of the quotient
            slope_error = slope * (_COMPENSATED_TERM + 2 * y * argument_error) + _FLUSHED_SLOPE
        if self.x_error is not None:  # the slope's own slope is at most 0.77 / softcap
            slope_error = slope_error + self.x_error / softcap
        # Two steps may underflow as they are, and one before it is divided by the cap.
        underflow = arithmetic.floor * (2 + 1 / softcap)
        return d_z * slope, scale * slope + (d_z.abs() + scale * U) * slope_error + underflow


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
    logits_scale: Tensor | None = None,
) -> Iterator[Piece]:
    """`loss` and, given `d_loss`, `d_logits`, for logits of shape [rows, classes]. Computed ones bring their scale."""
    rows, classes = logits.shape
    weights = logits.new_ones(classes, dtype=torch.float64) if weight is None else weight.double()
    options = _Options(
        weight=weights,
        weighted=weight is not None,
        smoothing=label_smoothing,
        softcap=softcap,
        lse_square_scale=lse_square_scale,
        arithmetic=arithmetic,
    )
    counted = (target != ignore_index)[:, None]
    target = target.long()[:, None] * counted  # an ignored row takes class 0, and is masked in the end
    count = int(counted.sum())

    # The relative errors of a sum over rows, and of dividing it for a mean.
    sum_error = 0.0  # compensated: what is left is the last rounding, and the division's
    if arithmetic.plain:  # each level of a tree of partial sums may be stored, and 2 more steps are a margin
        sum_error = arithmetic.summation(rows) + arithmetic.step * (2 + math.log2(1 + rows))
    divisor, z_divisor, divisor_error = weights.new_ones(()), 1, 0.0
    if reduction == "mean" and count:
        divisor, z_divisor = (weights[target] * counted).sum(), count
        of_summed_weights = (3 + sum_error) * options.weighted  # 3 is a margin: a count is exact, and this sum is not
        divisor_error = DIVISION * arithmetic.plain + arithmetic.step + of_summed_weights
    undefined = bool(divisor == 0)  # only classes of weight 0 are targets

    columns = []
    for where in chunks(logits.shape, logits.device, whole=1):
        x_error = None if logits_scale is None else logits_scale[where]
        part, kept = _Rows(logits[where], target[where], options, x_error), counted[where]
        columns.append(torch.cat(part.losses(), 1).masked_fill(~kept, 0.0))
        if d_loss is not None:
            upstream = d_loss.double().expand(rows)[where][:, None]
            upstream_error = divisor_error + options.weighted  # and the product with the target's weight
            value, scale = part.gradient(upstream / divisor, upstream / z_divisor, upstream_error)
            value, scale = value.masked_fill_(~kept, 0.0), scale.masked_fill_(~kept, 0.0)
            if undefined:
                value, scale = value.zero_(), scale.fill_(math.inf)
            # 0 * NaN: an ignored row that holds a NaN may have a NaN gradient, as it has in torch.
            spoiled = ~kept & ~part.lse.isfinite() & arithmetic.plain
            exact = Exact(value, scale, against=part.z - part.top, nan_allowed=spoiled | scale.isinf())
            yield Piece("d_logits", where, exact)

    loss, scale, z_loss, z_scale, largest = torch.cat(columns).unbind(1)
    adding_z_loss = lse_square_scale > 0  # one rounding, or none
    if reduction == "none":
        yield Piece("loss", (), Exact(loss + z_loss, scale + z_scale + (loss + z_loss) * adding_z_loss))
        return
    value = loss.sum() / divisor + z_loss.sum() / z_divisor
    scale = scale.sum() / divisor + z_scale.sum() / z_divisor + (sum_error + divisor_error) * value
    underflows = 2 if arithmetic.stores_steps else rows  # the stored sum and mean, or each row's flushed share
    scale += value * adding_z_loss + arithmetic.floor * underflows
    largest_sum = (largest if arithmetic.plain else loss + z_loss).sum()
    scale = scale.masked_fill(~(largest_sum < arithmetic.ceiling), math.inf)
    if undefined:
        value, scale = value.zero_(), scale.fill_(math.inf)
    # The mean of no rows is 0, or the plain formula's 0 / 0.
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
            return loss / mpmath.fsum(w[label] for label in counted) + lse_square_scale * lse**2 / len(counted)
        return loss + lse_square_scale * lse**2

    # The quotient errs by about its step, 2**-400, and its difference cancels 400 of the 1200 bits.
    with mpmath.workprec(1200):
        rows, step = [[mpmath.mpf(x) for x in row] for row in logits], mpmath.mpf(2) ** -400
        losses = [row_loss(row, t) for row, t in zip(rows, target, strict=True)]
        gradient = [
            d_loss[i % len(d_loss)] * (row_loss([*row[:j], row[j] + step, *row[j + 1 :]], target[i]) - losses[i]) / step
            for i, row in enumerate(rows)
            for j in range(len(row))
        ]
        return {"loss": losses if reduction == "none" else [mpmath.fsum(losses)], "d_logits": gradient}
