"""Shrinks the constant sizes of a definition that is too large at its own, as far as no code names them."""

from __future__ import annotations

import ast
import itertools
import re
from collections.abc import Callable, Collection, Mapping

from fkverify.declaring.comparing import fitting
from fkverify.declaring.comparing.fitting import Fitter, Sizes

_LEAST_SIZE, _TILES, _USUAL_TILE = 32, (1024, 512, 256, 128, 64, 32), 128
_A_COUNT = re.compile(r"experts$|vocab|position")
_ROOM = 32  # times `fitting.MOST_ELEMENTS`, for all tensors together
_MOST_FOR_A_TILE = 4  # times as many
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


def numbers_in(files: Mapping[str, str]) -> set[float]:
    """The numbers that are written in these files of Python or C++, outside their comments."""
    numbers: set[float] = set()
    for name, source in files.items():
        if name.endswith(".py"):
            values = [node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant)]
            numbers |= {value for value in values if isinstance(value, int | float)}
            source = "\n".join(value for value in values if isinstance(value, str) and "__global__" in value)
        numbers |= set(map(int, re.findall(r"\b\d+", _COMMENT.sub("", source))))
    return numbers


def shrunk(
    own: Sizes, all_sizes: Callable[[Sizes], Sizes], elements: Callable[[Sizes], int], named: Collection[float]
) -> Sizes:
    """The constants, halved until the tensors' `elements` fit. No size changes whose value is among the `named`.

    Those that are equal stay so, and so does one that is the product of two which are named.
    """
    before = all_sizes(own)
    factors = [size for size in before.values() if size in named]
    held = {*named, *(one * other for one, other in itertools.combinations(factors, 2) if min(one, other) > 1)}

    def excess(sizes: Sizes) -> float:
        changed = [name for name, size in all_sizes(sizes).items() if size != before[name]]
        if any(before[name] in held for name in changed):
            raise ValueError("the code may rely on it")
        if any(sizes[one] != sizes[other] for one, other in itertools.combinations(own, 2) if own[one] == own[other]):
            raise ValueError("they may be one size")
        return elements(sizes) / (_ROOM * fitting.MOST_ELEMENTS)

    # Counts go first, so that widths can stay whole tiles of the largest that the code may have.
    tile = max(size for size in _TILES if size in named or size <= _USUAL_TILE)
    counts = {name: size for name, size in own.items() if _A_COUNT.search(name)}
    sizes = own | Fitter(lambda fewer: excess(own | fewer), counts, _LEAST_SIZE).fitted(counts, [_LEAST_SIZE])
    sizes = (fitter := Fitter(excess, own, _LEAST_SIZE)).fitted(sizes, [tile])
    if excess(sizes) > _MOST_FOR_A_TILE:
        sizes = fitter.fitted(sizes, [size for size in _TILES if size < tile])
    for value in set(own.values()):  # shrinking some was of no use
        restored = sizes | {name: value for name in own if own[name] == value}
        sizes = restored if elements(restored) == elements(sizes) else sizes
    return sizes
