"""Runs the cases that leave the example behind, and those of other layouts that no contract has promised.

They add no rows, so they are no part of a baseline's cases.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from fkverify.checking.search import Search
from fkverify.declaring.cases import Listing
from fkverify.declaring.choice import AxisValues, Choice
from fkverify.generating.space import Space, layout_axis
from fkverify.records.cases import GIVEN, PERMUTED
from fkverify.running.storing.recording import Progress

_LAYOUTS = ("sliced", "transposed", PERMUTED)  # other row strides, other column strides, and other strides of heads
_MOST_RETRIES = 8


def _layouts(space: Space) -> Iterator[AxisValues]:
    """Neighbouring tensors get different layouts, so that one's strides used for another show too.

    A module's own tensors are as it made them. An upstream gradient is also expanded, as after `.sum()`.
    """
    axes = [name for name in space.strided_axes() if not name.startswith("self.")]
    inputs = {layout_axis(name): recipe for name, recipe in space.case(space.usual()).tensors.items()}
    if not space.op.cases.example or space.contract.strided is False or not space.op.cases.varies_layouts:
        return
    has_heads = any(len(recipe.shape) > 2 for recipe in inputs.values())
    yield {name: "contiguous" for name in axes if name in inputs and inputs[name].layout == GIVEN}
    if space.contract.strided:  # the other layouts are among its own cases
        yield from ({name: PERMUTED} for name in axes if has_heads)
        return
    layouts = _LAYOUTS if has_heads else _LAYOUTS[:2]
    for turn in range(len(layouts)):
        yield dict(zip(axes, itertools.islice(itertools.cycle(layouts), turn, None), strict=False))
    yield {name: "expanded" for name in axes if name not in inputs}
    if not space.profile.abridged:
        yield from (dict.fromkeys(axes, layout) for layout in (*layouts, "stepped"))
        yield from ({name: layout} for name in axes for layout in layouts)


def _in_place_of(space: Space, declined: Choice) -> list[AxisValues]:
    """The settings to try for a declined case: each of its changes by itself.

    A size that is declined even so is doubled, which keeps any multiple.
    """
    changes = [{name: value} for name, value in declined.items() if space.axes[name].kind in ("shape", "layout")]
    if len(declined) > 1:  # it may only insist that all tensors have one layout
        alike = [dict.fromkeys(declined, layout) for layout in _LAYOUTS if layout in declined.values()]
        return [*alike, *changes]
    return [{name: 2 * space.axes[name].base} for name in declined if space.axes[name].kind == "shape"]


def explore(search: Search, space: Space, progress: Progress) -> None:
    listing = space.op.cases.beyond(space.profile) if space.op.cases.beyond else Listing([], {})
    space.left_out.update(listing.left_out)
    for what, reason in listing.missed.items():
        search.gap(what, reason, blocking=True)
    waiting = [*listing.choices, *map(Choice, filter(None, _layouts(space)))]
    tried: set[str] = set()
    for done, changes in enumerate(waiting):  # which grows on the way
        progress(f"{space.op.name} {space.dtype}, beyond the example", done, len(waiting))
        if repr(changes) not in tried:
            tried.add(repr(changes))
            if not search.visit_beyond(changes):
                waiting += map(Choice, _in_place_of(space, changes)[:_MOST_RETRIES])
