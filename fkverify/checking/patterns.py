"""Says where, or how, a result is wrong."""

from __future__ import annotations

import torch
from torch import Tensor

_EXPLAINED = 0.99  # the share of the error's square that a pattern must account for
_TILES = (256, 128, 64, 32, 16)


def _factor(got: Tensor, exact: Tensor, wrong: Tensor) -> str | None:
    error = got - exact
    if int((exact != 0).sum()) < 2 or 2 * int(wrong.sum()) < int((exact != 0).sum()):
        return None
    slope = (error * exact).sum() / exact.square().sum()
    if (error - slope * exact).square().sum() > (1 - _EXPLAINED) * min(error.square().sum(), got.square().sum()):
        return None
    return f"it is the reference times a constant factor, {1 + float(slope):.7g}"


def _along(axis: int, wrong: Tensor) -> str | None:
    size = wrong.shape[axis]
    places = wrong.movedim(axis, 0).reshape(size, -1).any(1).nonzero().flatten().tolist()
    if len(places) == size:
        return None
    first, last = places[0], places[-1]
    span = f"index {first}" if first == last else f"indices {first} to {last}"
    for tile in _TILES:
        if size > tile and size % tile and first >= size // tile * tile:
            return f"only the last tile is wrong, {span} of {size} along axis {axis}"
    is_a_span, verb = last - first < len(places) < 0.9 * size, "is" if first == last else "are"
    return f"only {span} of {size} along axis {axis} {verb} wrong" if is_a_span else None


def describe(got: Tensor, exact: Tensor, wrong: Tensor) -> str:
    """`wrong` marks the elements that are further off than a right kernel's usually are."""
    if factor := _factor(got, exact, wrong):
        return factor
    if bool(wrong.any()) and not bool(exact[wrong].any()):
        return "only masked elements are wrong, where the reference is 0"
    if bool(wrong.any()) and (spans := [span for axis in range(wrong.dim()) if (span := _along(axis, wrong))]):
        return spans[0]
    rows = torch.atleast_2d(wrong).flatten(0, -2).any(1)
    if 0 < int(rows.sum()) <= len(rows) / 2:
        return f"only {int(rows.sum())} of {len(rows)} rows are wrong, the first being row {int(rows.byte().argmax())}"
    return f"{int(wrong.sum())} of {wrong.numel()} elements are wrong"
