"""A reference's calls of `topk` and `sort`, which have several right answers where scores tie.

If a kernel returns the indices, they say which answer it took. Where that is a right one the reference takes it too,
and every other result is then judged at those indices.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

# PyTorch does not say which of equal elements these choose. Each is given with the place of its axis.
AXIS_AT = {"topk": 2, "sort": 1, "kthvalue": 2}
_SORTED_AT = 4  # among those of `topk`
# Either of two scores may be this many times as far off as in any draw. Of 4 uniform errors, 1 in 80 are all under 1/3.
_PAST_THE_DRAWS = 3
_UNROUNDED = 2.0**-36  # a relative error under this is that of a draw's own way to break ties


class Guide(NamedTuple):
    """The first indices of a ranking, with its axis last. They count in the rows that are `followed`."""

    indices: Tensor
    followed: Tensor


class Ranking(NamedTuple):
    """One such call. Its tensors have the ranked axis last."""

    scores: Tensor
    indices: Tensor
    axis: int
    is_ordered: bool

    @staticmethod
    def of(name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> Ranking | None:
        """None if the call is no ranking, or has one answer."""
        if name not in ("topk", "sort") or kwargs.get("stable") or "indices" in kwargs:
            return None
        if not args[0].dim() or not result[1].numel():
            return None
        axis = args[AXIS_AT[name]] if len(args) > AXIS_AT[name] else kwargs.get("dim", -1)
        is_ordered = args[_SORTED_AT] if len(args) > _SORTED_AT else kwargs.get("sorted", True)
        scores = args[0].to(torch.float64 if args[0].is_floating_point() else torch.int64, copy=True)
        return Ranking(scores.movedim(axis, -1), result[1].clone().movedim(axis, -1), axis, is_ordered)

    def guided(self, guide: Guide) -> Tensor:
        """Its indices, as the op gives them. The guide's come first, and then the others in their own order."""
        if guide.indices.shape[:-1] != self.indices.shape[:-1]:  # a rounding has changed the number of rows
            return self.indices.movedim(-1, self.axis)
        width, count = self.scores.shape[-1], self.indices.shape[-1]
        places = torch.arange(width, device=self.scores.device).expand(self.scores.shape)
        order = torch.full_like(places, 2 * width).scatter(-1, self.indices, places + width)
        order = order.scatter(-1, guide.indices.clamp(0, width - 1), places)
        indices = torch.where(guide.followed, order.argsort(-1)[..., :count], self.indices)
        return indices.movedim(-1, self.axis).contiguous()

    def part_in(self, result: Tensor) -> Tensor | None:
        """Its first indices, as the op gives them, if the result is these in any shape or integer dtype."""
        count, rest = divmod(result.numel() * self.indices.shape[-1], self.indices.numel())
        if rest or not 0 < count <= self.indices.shape[-1] or result.is_floating_point():
            return None
        first = self.indices[..., :count].movedim(-1, self.axis)
        return first if torch.equal(first.flatten(), result.flatten().long()) else None

    def _are_distinct(self, taken: Tensor) -> Tensor:
        """For each row, whether its indices are distinct and in range."""
        rising = taken.sort(-1).values
        is_inside = (rising[..., :1] >= 0) & (rising[..., -1:] < self.scores.shape[-1])
        return is_inside & (rising.diff(dim=-1) > 0).all(-1, keepdim=True)

    def admits(self, taken: Tensor, errors: Tensor) -> Tensor:
        """For each row, whether `taken` is a right answer for scores that have these errors."""
        own, other = self.indices[..., : taken.shape[-1]], taken.clamp(0, self.scores.shape[-1] - 1)
        if not self.is_ordered:
            own, other = (each.gather(-1, self.scores.gather(-1, each).argsort(-1)) for each in (own, other))
        best, got = self.scores.gather(-1, own), self.scores.gather(-1, other)
        reach = _PAST_THE_DRAWS * (errors.gather(-1, own) + errors.gather(-1, other)).nan_to_num(0.0, 0.0)
        is_tied = (got == best) | (got.isnan() & best.isnan()) | ((got - best).abs() <= reach)
        return self._are_distinct(taken) & is_tied.all(-1, keepdim=True)

    def errors_in(self, draws: Sequence[Ranking | None]) -> Tensor:
        """Each score's largest error. It is infinite if a draw did not come to the same call."""
        errors = torch.zeros_like(self.scores, dtype=torch.float64)
        for drawn in draws:
            if drawn is None or drawn.scores.shape != self.scores.shape:
                return errors + torch.inf
            error = (drawn.scores - self.scores).abs().double().masked_fill_(drawn.scores == self.scores, 0.0)
            errors = torch.maximum(errors, error.nan_to_num(torch.inf, torch.inf))
        return errors

    def refutes(self, taken: Tensor, errors: Tensor) -> Tensor:
        """For each row, whether no further draw could make `taken` right."""
        has_no_error = (errors <= _UNROUNDED * self.scores.abs()).all(-1, keepdim=True)
        return ~self._are_distinct(taken) | (has_no_error & ~self.admits(taken, errors))
