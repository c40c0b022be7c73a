"""Decides whether too little of a check ran for a pass to mean anything."""

from __future__ import annotations

from collections.abc import Iterator

from fkverify.generating.space import Space
from fkverify.numerics.samples import SMALLEST_SAMPLE
from fkverify.records.cases import Case

# What must be left of a check after a target's refusals: one shape tests no indexing, and nor do a few elements.
_FEWEST_SHAPES, _LEAST_SHARE = 4, 0.1
_LEAST_SHARE_OF_A_COMPARISON = 0.5  # it has few cases, and each is another question


def _shapes(cases: list[Case]) -> int:
    return len({repr([recipe.shape for recipe in case.tensors.values()]) for case in cases})


def _largest(cases: list[Case]) -> int:
    return max((case.elements for case in cases), default=0)


def _values_of(size: str, cases: list[Case]) -> set[int]:
    """The values that a size has in these cases. Only a comparison stores its sizes by name, so for others it is 0."""
    return {case.options.get(size, 0) for case in cases} or {0}


def _is_too_little(space: Space, visited: list[Case], ran: list[Case]) -> bool:
    least_share = _LEAST_SHARE_OF_A_COMPARISON if space.op.cases.example else _LEAST_SHARE
    sizes = [name for name, axis in space.axes.items() if axis.kind == "size"]
    return (
        _shapes(ran) < min(_FEWEST_SHAPES, _shapes(visited) / 2)
        or len(ran) < least_share * len(visited)
        or _largest(ran) < min(SMALLEST_SAMPLE, _largest(visited) / 2)
        or any(max(_values_of(name, ran)) < _LEAST_SHARE * max(_values_of(name, visited)) for name in sizes)
    )


def of(space: Space, visited: list[Case], ran: list[Case], refused: int, is_whole: bool) -> Iterator[tuple[str, str]]:
    """What is missing, and why. `ran` are the cases that the target took, with the substitutes of the others.

    A check that stopped at its findings is not `is_whole`, and need not have reached each listed size.
    """
    for name, axis in space.axes.items() if visited and is_whole else ():
        for size in (size for size in axis.required if size not in _values_of(name, ran)):
            is_declined = size in _values_of(name, visited)
            why = "the target declines it" if is_declined else "the reference rejects it, or it costs too much"
            yield f"the size {name} = {size}", f"{why}; list only sizes that can run"
    if refused and visited and _is_too_little(space, visited, ran):
        left = f"{len(ran)} cases of {_shapes(ran)} shapes are left, with at most {_largest(ran)} elements"
        yield (
            "most cases",
            f"it declined {refused} of {len(visited)}, and {left}; give `sizes` and values that it takes",
        )
