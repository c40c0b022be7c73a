"""The choice of experts, and their weights.

Near a tie more than one choice is right. So the reference takes the target's own indices: it checks that no other
expert's score is higher by more than the errors of the two, and gives the weights of the experts that were chosen.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial

import mpmath
import torch
import torch.nn.functional as F
from torch import Tensor

from fkverify.references import products
from fkverify.references.model import DIVISION, EXP, EXP_ARGUMENT, FP32, Arithmetic, Exact, Piece, U, Wrong

_SIGMOID = EXP + 1 + DIVISION
_COMPENSATED = 12.0  # of a score, in u
_MARGIN = 2  # a kernel may have twice the roundings that are counted, as in `strict`


def _row_sum(x: Tensor) -> Tensor:
    return x.sum(1, keepdim=True)


class _Scores:
    """Each `*_error` is relative, in u."""

    def __init__(self, logits: Tensor, sigmoid: bool, arithmetic: Arithmetic) -> None:
        self.x, self.sigmoid, self.arithmetic = logits.double(), sigmoid, arithmetic
        if sigmoid:
            self.logs, self.rest = F.logsigmoid(self.x), torch.sigmoid(-self.x)
            self.scores = torch.sigmoid(self.x)
            own = _SIGMOID + EXP_ARGUMENT * self.x.abs().clamp_max(1e3) * self.rest
        else:
            self.logs, self.scores = self.x, torch.softmax(self.x, 1)
            own = 2 * EXP + (1 + EXP_ARGUMENT) * (self.x.amax(1, keepdim=True) - self.x).clamp_max(1e3)
            own = own + _row_sum(self.scores * own) + arithmetic.summation(logits.shape[1]) + DIVISION
        self.error = own + arithmetic.step if arithmetic.plain else torch.full_like(own, _COMPENSATED)
        # Rows for which the op defines no choice.
        self.undefined = self.scores.isnan().any(1, keepdim=True)

    def wrong_choice(self, bias: Tensor | None, indices: Tensor, first_row: int) -> str | None:
        x, experts = self.x, self.x.shape[1]

        def tell(rows: Tensor, what: str) -> str:
            row = int(rows.byte().argmax())
            return (
                f"in {int(rows.sum())} of {len(rows)} rows, first row {first_row + row}: {indices[row].tolist()} {what}"
            )

        if (bad := ((indices < 0) | (indices >= experts)).any(1)).any():
            return tell(bad, f"is not among {experts} experts")
        chosen = torch.zeros_like(x, dtype=torch.bool).scatter_(1, indices, True)
        if (bad := chosen.sum(1) < indices.shape[1]).any():
            return tell(bad, "repeats an expert")

        shift = torch.zeros_like(x) if bias is None else bias.double().expand_as(x)
        if bias is None and not self.arithmetic.plain:
            key, slack = x, torch.zeros_like(x)
        else:
            key = self.scores + shift
            slack = _MARGIN * U * (self.scores * self.error + key.abs() * (1 + self.arithmetic.step))
            slack = (slack + max(self.arithmetic.floor * U, 2.0**-148)).nan_to_num_(0.0, 0.0)
        best_left, rival = (key - slack).masked_fill(chosen, -math.inf).max(1)
        if (bad := (best_left > (key + slack).gather(1, indices).amin(1)) & ~self.undefined[:, 0]).any():
            return tell(bad, f"leaves out expert {int(rival[bad][0])}, whose score is higher beyond rounding")
        passed_over = torch.zeros_like(chosen)
        for taken in indices.split(1, 1):
            equal = (x == x.gather(1, taken)) & (shift == shift.gather(1, taken))
            passed_over |= equal & (torch.arange(experts, device=x.device) < taken) & ~chosen & ~self.undefined
        if (bad := passed_over.any(1)).any():
            return tell(bad, f"leaves out expert {int(passed_over[bad][0].byte().argmax())}, which ties and is lower")
        return None

    def weights(self, indices: Tensor, renormalize: bool) -> tuple[Tensor, Tensor, Tensor]:
        """(weights, their error, what underflow may add to each in u)."""
        scores, error, arithmetic = self.scores.gather(1, indices), self.error.gather(1, indices), self.arithmetic
        if not renormalize:
            return scores, error, torch.full_like(scores[:, :1], arithmetic.floor)
        weights, total = torch.softmax(self.logs.gather(1, indices), 1), _row_sum(scores)
        if not arithmetic.plain:
            return weights, error, torch.zeros_like(total)
        error = (
            error + _row_sum(weights * error) + arithmetic.summation(indices.shape[1]) + DIVISION + 2 * arithmetic.step
        )
        lost = arithmetic.floor * (1 + indices.shape[1]) / total
        return weights, error, lost.masked_fill_(lost * U > 0.25, math.inf)

    def gradient(self, indices: Tensor, renormalize: bool, d_weights: Tensor) -> tuple[Tensor, Tensor]:
        weights, error, lost = self.weights(indices, renormalize)
        arithmetic, top_k = self.arithmetic, indices.shape[1]

        def spread(values: Tensor) -> Tensor:
            return torch.zeros_like(self.x).scatter_(1, indices, values)

        mean, size = _row_sum(weights * d_weights), _row_sum(weights * d_weights.abs())
        shared = _row_sum(weights * d_weights.abs() * error) + size * (
            arithmetic.summation(top_k) + 3 * arithmetic.step
        )
        upstream, own = spread(d_weights), self.error + 3 + 3 * arithmetic.step
        if renormalize:
            value = spread(weights * (d_weights - mean))
            scale = spread(weights * ((d_weights.abs() + size) * (error + 3 + 3 * arithmetic.step) + shared))
            if arithmetic.plain and not self.sigmoid:  # through the softmax of all, whose terms cancel
                scale += self.scores * (2 * shared + size * own)
        elif self.sigmoid:
            value, scale = self.scores * upstream, self.scores * upstream.abs() * own
        else:
            value, scale = self.scores * (upstream - mean), self.scores * ((upstream.abs() + size) * own + shared)
        if self.sigmoid:  # 1 - s inherits the error of s
            inherited = self.scores * self.error if arithmetic.plain else self.rest * _COMPENSATED
            scale = scale * self.rest + (value.abs() + U * scale) * inherited
            value = value * self.rest
        largest = d_weights.abs().amax(1, keepdim=True).clamp_min(1)
        # Compensated arithmetic rounds a subnormal score, and the upstream gradient magnifies that.
        scale += 4 * largest * (lost + max(arithmetic.floor, 2.0**-149 / U))
        if arithmetic.plain and renormalize:
            scale.masked_fill_(
                top_k * largest / _row_sum(self.scores.gather(1, indices)) > arithmetic.ceiling, math.inf
            )
        return value, scale


def _settled(value: Tensor, scale: Tensor, rows: _Scores, against: Tensor) -> Exact:
    """A weight that comes from a NaN must be one. With infinite logits, limits and IEEE arithmetic disagree.

    Where all chosen scores underflow, the bound is waived. But a softmax over the chosen logits is an ordinary number
    there, so only eager steps may answer 0 / 0.
    """
    open_ended = value.isnan() & ~rows.x.isnan().any(1, keepdim=True)
    undefined = rows.undefined | open_ended
    nan_allowed = None if rows.arithmetic.stores_steps else undefined
    return Exact(value.masked_fill(open_ended, 0.0), scale.masked_fill(undefined, math.inf), against, nan_allowed)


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
        rows, chosen = _Scores(logits[where], scoring == "sigmoid", arithmetic), indices[where].long()
        if message := rows.wrong_choice(bias, chosen, where[0].start):
            yield Wrong("indices", message)
            return
        weights, error, lost = rows.weights(chosen, renormalize)
        scale = weights * error * arithmetic.plain + lost
        yield Piece("weights", where, _settled(weights, scale, rows, rows.x.gather(1, chosen)))
        if d_weights is not None:
            value, scale = rows.gradient(chosen, renormalize, d_weights[where].double())
            yield Piece("d_logits", where, _settled(value.masked_fill(rows.undefined, 0.0), scale, rows, rows.x))


def twin(
    logits: Sequence[float], indices: Sequence[int], scoring: str, renormalize: bool, d_weights: Sequence[float]
) -> dict[str, list[mpmath.mpf]]:
    """One token, from the definition alone: mpmath differentiates it numerically."""

    def weights(x: Sequence[mpmath.mpf]) -> list[mpmath.mpf]:
        total = mpmath.fsum(map(mpmath.exp, x))
        scores = [mpmath.exp(x[i]) / total if scoring == "softmax" else 1 / (1 + mpmath.exp(-x[i])) for i in indices]
        return [score / mpmath.fsum(scores) if renormalize else score for score in scores]

    def loss(at: int, value: mpmath.mpf) -> mpmath.mpf:
        return mpmath.fdot(weights([value if i == at else each for i, each in enumerate(point)]), d_weights)

    with mpmath.workprec(600):
        point = [mpmath.mpf(each) for each in logits]
        return {"weights": weights(point), "d_logits": [mpmath.diff(partial(loss, i), x) for i, x in enumerate(point)]}
