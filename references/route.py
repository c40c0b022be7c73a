"""The choice of experts, and their weights.

Near a tie more than one choice is right. So the reference takes the target's own indices: it checks that no other
expert's score is higher by more than the errors of the two, and gives the weights of the experts that were chosen.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import mpmath
import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.references import products
from fkverify.references.model import (
    DIVISION,
    EXP,
    EXP_ARGUMENT,
    FAR_EXPONENT,
    FP32,
    SIGMOID,
    Arithmetic,
    Exact,
    Piece,
    U,
    Wrong,
)

_COMPENSATED_SCORE = 12.0  # the relative error of a score in compensated arithmetic: 8 ULP, or 12 u on average
_CHOICE_MARGIN = 2  # a kernel may have twice the roundings that are counted, as in `strict`
_SMALLEST_SUBNORMAL = 2.0**-149  # of fp32
_MOST_LOST = 0.25  # of a weight, by underflow. Past this a first-order bound says nothing.
_GRADIENT_STEPS = 3  # of score * (upstream - mean): the difference, the product, and one more product or division
_UNDERFLOWING_STEPS = 4  # the score, and those three


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True)


class _Weights(NamedTuple):
    value: Tensor
    error: Tensor  # relative, in u
    underflow: Tensor  # absolute, in u; one for each row


class _ExpertScores:
    """Every expert's score in some rows. `error` is relative, in u."""

    def __init__(self, logits: Tensor, sigmoid: bool, arithmetic: Arithmetic) -> None:
        self.x, self.sigmoid, self.arithmetic = logits.double(), sigmoid, arithmetic
        # `logs` are the scores' logarithms, up to a constant of the row. They are finite where scores underflow.
        if sigmoid:
            self.logs, self.scores = F.logsigmoid(self.x), torch.sigmoid(self.x)
            self.one_minus_scores = torch.sigmoid(-self.x)
            error = SIGMOID + EXP_ARGUMENT * self.x.abs().clamp_max(FAR_EXPONENT) * self.one_minus_scores
        else:
            self.logs, self.scores = self.x, torch.softmax(self.x, 1)
            below_top = (self.x.amax(1, keepdim=True) - self.x).clamp_max(FAR_EXPONENT)
            # An online softmax exponentiates twice: once for the term, once to move the maximum. The argument has
            # one rounding more than usual, that of x - top.
            of_term = 2 * EXP + (1 + EXP_ARGUMENT) * below_top
            inherited_by_sum = _row_sum(self.scores * of_term)
            error = of_term + inherited_by_sum + arithmetic.summation(logits.shape[1]) + DIVISION
        self.error = error + arithmetic.step if arithmetic.plain else torch.full_like(error, _COMPENSATED_SCORE)
        # Rows for which the op defines no choice.
        self.undefined = self.scores.isnan().any(1, keepdim=True)

    def _ranking(self, shift: Tensor, biased: bool) -> tuple[Tensor, Tensor]:
        """(what the experts are ranked by, how far a kernel's own figure may be from it)."""
        if not biased and not self.arithmetic.plain:  # the logits rank as the scores do, and they are exact
            return self.x, torch.zeros_like(self.x)
        key = self.scores + shift
        # The score's error, and the sum with the bias, which is rounded once and may be stored.
        slack = _CHOICE_MARGIN * U * (self.scores * self.error + key.abs() * (1 + self.arithmetic.step))
        underflow = max(self.arithmetic.floor * U, _CHOICE_MARGIN * _SMALLEST_SUBNORMAL)
        return key, (slack + underflow).nan_to_num_(nan=0.0, posinf=0.0)

    def wrong_choice(self, bias: Tensor | None, indices: Tensor, first_row: int) -> str | None:
        """What is wrong with `indices`, if anything. `first_row` is where these rows start in the whole tensor."""
        x, experts = self.x, self.x.shape[1]

        def describe(rows: Tensor, what: str) -> str:
            row = int(rows.byte().argmax())
            return (
                f"in {int(rows.sum())} of {len(rows)} rows, first row {first_row + row}: {indices[row].tolist()} {what}"
            )

        if (bad := ((indices < 0) | (indices >= experts)).any(1)).any():
            return describe(bad, f"is not among {experts} experts")
        chosen = torch.zeros_like(x, dtype=torch.bool).scatter_(1, indices, True)
        if (bad := chosen.sum(1) < indices.shape[1]).any():
            return describe(bad, "repeats an expert")

        shift = torch.zeros_like(x) if bias is None else bias.double().expand_as(x)
        key, slack = self._ranking(shift, biased=bias is not None)
        best_left_out, rival = (key - slack).masked_fill(chosen, -math.inf).max(1)
        worst_chosen = (key + slack).gather(1, indices).amin(1)
        if (bad := (best_left_out > worst_chosen) & ~self.undefined[:, 0]).any():
            return describe(bad, f"leaves out expert {int(rival[bad][0])}, whose score is higher beyond rounding")

        # Equal logits with equal biases tie in any arithmetic, and the lower index must win.
        passed_over = torch.zeros_like(chosen)
        for taken in indices.split(1, 1):
            equal = (x == x.gather(1, taken)) & (shift == shift.gather(1, taken))
            passed_over |= equal & (torch.arange(experts, device=x.device) < taken) & ~chosen & ~self.undefined
        if (bad := passed_over.any(1)).any():
            lower = int(passed_over[bad][0].byte().argmax())
            return describe(bad, f"leaves out expert {lower}, which ties and is lower")
        return None

    def weights(self, indices: Tensor, renormalize: bool) -> _Weights:
        arithmetic, top_k = self.arithmetic, indices.shape[1]
        scores, error = self.scores.gather(1, indices), self.error.gather(1, indices)
        if not renormalize:
            return _Weights(scores, error, underflow=torch.full_like(scores[:, :1], arithmetic.floor))
        weights, total = torch.softmax(self.logs.gather(1, indices), 1), _row_sum(scores)
        if not arithmetic.plain:
            return _Weights(weights, error, underflow=torch.zeros_like(total))
        inherited_by_sum = _row_sum(weights * error)
        stored = 2 * arithmetic.step  # the sum and the quotient
        error = error + inherited_by_sum + arithmetic.summation(top_k) + DIVISION + stored
        # The numerator may underflow, and so may each term of the denominator. The division magnifies that.
        underflow = arithmetic.floor * (1 + top_k) / total
        return _Weights(weights, error, underflow=underflow.masked_fill_(underflow * U > _MOST_LOST, math.inf))

    def gradient(self, indices: Tensor, renormalize: bool, d_weights: Tensor) -> tuple[Tensor, Tensor]:
        """(d_logits, its scale). It is first taken with respect to `logs`, which for a softmax are the logits."""
        weights, error, underflow = self.weights(indices, renormalize)
        arithmetic, top_k = self.arithmetic, indices.shape[1]

        def at_experts(values: Tensor) -> Tensor:
            """Spreads values from a column for each choice to one for each expert."""
            return torch.zeros_like(self.x).scatter_(1, indices, values)

        def after_steps(relative_error: Tensor) -> Tensor:
            return relative_error + _GRADIENT_STEPS + _GRADIENT_STEPS * arithmetic.step

        # A normalisation subtracts the weighted mean of the upstream gradients from each of them.
        mean, mean_size = _row_sum(weights * d_weights), _row_sum(weights * d_weights.abs())
        of_adding = arithmetic.summation(top_k) + 3 * arithmetic.step  # stored: a product, a quotient and the sum
        mean_error = _row_sum(weights * d_weights.abs() * error) + mean_size * of_adding
        upstream, score_error = at_experts(d_weights), after_steps(self.error)
        if renormalize:
            value = at_experts(weights * (d_weights - mean))
            scale = at_experts(weights * ((d_weights.abs() + mean_size) * after_steps(error) + mean_error))
            if arithmetic.plain and not self.sigmoid:
                # The softmax over all experts subtracts a mean too. It is 0, as the difference of 2 means like ours.
                scale += self.scores * (2 * mean_error + mean_size * score_error)
        elif self.sigmoid:
            value = self.scores * upstream
            scale = self.scores * upstream.abs() * score_error
        else:
            value = self.scores * (upstream - mean)
            scale = self.scores * ((upstream.abs() + mean_size) * score_error + mean_error)

        if self.sigmoid:  # the slope of log(s) is 1 - s, which in plain arithmetic inherits the error of s
            slope = self.one_minus_scores
            slope_error = self.scores * self.error if arithmetic.plain else slope * _COMPENSATED_SCORE
            scale = scale * slope + (value.abs() + U * scale) * slope_error
            value = value * slope

        # Even compensated arithmetic rounds a subnormal score, and the upstream gradient magnifies that.
        largest_upstream = d_weights.abs().amax(1, keepdim=True).clamp_min(1)
        scale += _UNDERFLOWING_STEPS * largest_upstream * (underflow + max(arithmetic.floor, _SMALLEST_SUBNORMAL / U))
        if arithmetic.plain and renormalize:  # the division's backward pass divides by the sum of the chosen scores
            largest_step = top_k * largest_upstream / _row_sum(self.scores.gather(1, indices))
            scale.masked_fill_(largest_step > arithmetic.ceiling, math.inf)
        return value, scale


def _with_waivers(value: Tensor, scale: Tensor, rows: _ExpertScores, against: Tensor) -> Exact:
    """A weight that comes from a NaN must be one. With infinite logits, limits and IEEE arithmetic disagree.

    Where all chosen scores underflow, the bound is waived. But a softmax over the chosen logits is an ordinary number
    there, so only eager steps may answer 0 / 0.
    """
    nan_from_infinity = value.isnan() & ~rows.x.isnan().any(1, keepdim=True)
    undefined = rows.undefined | nan_from_infinity
    return Exact(
        value=value.masked_fill(nan_from_infinity, 0.0),
        scale=scale.masked_fill(undefined, math.inf),
        against=against,
        nan_allowed=None if rows.arithmetic.stores_steps else undefined,
    )


def evaluate(
    logits: Tensor,
    top_k: int,
    scoring: str = "softmax",
    renormalize: bool = True,
    bias: Tensor | None = None,
    *,
    indices: Tensor,
    d_weights: Tensor | None = None,
    arithmetic: Arithmetic = FP32,
) -> Iterator[Piece | Wrong]:
    """What is wrong with `indices`, or else their `weights` and, given `d_weights`, `d_logits`."""
    for where in products.row_chunks(*logits.shape, device=logits.device):
        rows, chosen = _ExpertScores(logits[where], scoring == "sigmoid", arithmetic), indices[where].long()
        if message := rows.wrong_choice(bias, chosen, where[0].start):
            yield Wrong("indices", message)
            return
        weights = rows.weights(chosen, renormalize)
        # A compensated weight is held to the budget's `max_ulp` alone.
        scale = weights.value * weights.error * arithmetic.plain + weights.underflow
        yield Piece("weights", where, _with_waivers(weights.value, scale, rows, against=rows.x.gather(1, chosen)))
        if d_weights is not None:
            value, scale = rows.gradient(chosen, renormalize, d_weights[where].double())
            value = value.masked_fill(rows.undefined, 0.0)
            yield Piece("d_logits", where, _with_waivers(value, scale, rows, against=rows.x))


def twin(
    logits: Sequence[float], indices: Sequence[int], scoring: str, renormalize: bool, d_weights: Sequence[float]
) -> dict[str, list[mpmath.mpf]]:
    """One token, from the definition alone: mpmath differentiates it numerically."""

    def weights(x: Sequence[mpmath.mpf]) -> list[mpmath.mpf]:
        total = mpmath.fsum(map(mpmath.exp, x))
        scores = [mpmath.exp(x[i]) / total if scoring == "softmax" else 1 / (1 + mpmath.exp(-x[i])) for i in indices]
        return [score / mpmath.fsum(scores) if renormalize else score for score in scores]

    def loss(at: int, value: mpmath.mpf) -> mpmath.mpf:
        return mpmath.fdot(weights([value if i == at else logit for i, logit in enumerate(point)]), d_weights)

    with mpmath.workprec(600):  # bits: a wide margin over float64's 53, for what cancels
        point = [mpmath.mpf(logit) for logit in logits]
        return {"weights": weights(point), "d_logits": [mpmath.diff(partial(loss, i), x) for i, x in enumerate(point)]}
