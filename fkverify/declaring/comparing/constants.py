"""Shrinks the constant sizes of a definition that is too large at its own, as far as no code relies on them."""

from __future__ import annotations

import ast
import contextlib
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Mapping

from fkverify.declaring.comparing import fitting
from fkverify.declaring.comparing.fitting import Fitter, Sizes

_LEAST_SIZE, _TILES, _USUAL_TILE = 32, (1024, 512, 256, 128, 64, 32), 128
_A_COUNT = re.compile(r"experts$|vocab|position")
_ROOM = 32  # times `fitting.MOST_ELEMENTS`, for all tensors together
_MOST_FOR_A_TILE = 4  # times as many
_MAIN_BLOCK = "if __name__ == '__main__':"
_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/")


def numbers_in(files: Mapping[str, str]) -> set[float]:
    """The numbers that are written in these files of Python or C++, outside comments and a script's main block."""
    numbers: set[float] = set()
    for name, source in files.items():
        if name.endswith(".py"):
            body = [one for one in ast.parse(source).body if not ast.unparse(one).startswith(_MAIN_BLOCK)]
            values = [node.value for one in body for node in ast.walk(one) if isinstance(node, ast.Constant)]
            numbers |= {value for value in values if isinstance(value, int | float)}
            source = "\n".join(value for value in values if isinstance(value, str) and "__global__" in value)
        numbers |= set(map(int, re.findall(r"\b\d+", _COMMENT.sub("", source))))
    return numbers


def restated(files: Mapping[str, str], own: Sizes, sizes: Sizes) -> dict[str, str]:
    """The files with `sizes` where their Python repeats one of the `own`, as in `VOCAB_SIZE = 65536`. No line moves."""
    own_by_name = {name.lower(): (size, sizes[name]) for name, size in own.items()}

    def rewritten(source: str) -> str:
        lines = source.encode().splitlines(keepends=True)  # the tree counts its columns in bytes
        edits = []
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                    before, after = own_by_name.get(name.lower(), (0, 0))
                    if before != after and isinstance(value, ast.Constant) and value.value == before:
                        edits.append((value.lineno - 1, value.col_offset, value.end_col_offset, after))
        for row, start, end, size in sorted(edits, reverse=True):
            lines[row] = b"%b%d%b" % (lines[row][:start], size, lines[row][end:])
        return b"".join(lines).decode()

    return {name: rewritten(source) if name.endswith(".py") else source for name, source in files.items()}


def _products(sizes: Sizes, factors: Collection[float]) -> list[tuple[str, ...]]:
    """Each size that is the product of two others which are among the `factors`, with those, the smaller first."""
    return [
        (product, one, other)
        for product, one, other in itertools.permutations(sorted(sizes, key=sizes.__getitem__), 3)
        if sizes[product] == sizes[one] * sizes[other] and {sizes[one], sizes[other]} <= set(factors) - {1}
    ]


def _with_a_factor(own: Sizes, sizes: Sizes) -> Iterator[Sizes]:
    """Halves a size with one of its factors, as a width with its count of heads."""
    for product, factor, other in _products(own, list(own.values())):
        if sizes[factor] % 2 == 0 and sizes[product] == sizes[factor] * sizes[other]:
            yield sizes | {name: sizes[name] // 2 for name in own if own[name] in (own[product], own[factor])}


def shrunk(
    own: Sizes,
    all_sizes: Callable[[Sizes], Sizes],
    elements: Callable[[Sizes], int],
    named: Collection[float],
    held: Collection[float],
) -> Sizes:
    """The constants, halved until the tensors' `elements` fit. No size changes whose value is among the `held`.

    Those that are equal stay so, and one that is the product of two which the code has `named` stays their product.
    """
    before = all_sizes(own)
    products = _products(before, named)

    def excess(sizes: Sizes) -> float:
        after = all_sizes(sizes)
        if any(before[name] in held for name, size in after.items() if size != before[name]):
            raise ValueError("the code may rely on it")
        if any(after[product] != after[one] * after[other] for product, one, other in products):
            raise ValueError("the code may split it")
        if any(sizes[one] != sizes[other] for one, other in itertools.combinations(own, 2) if own[one] == own[other]):
            raise ValueError("they may be one size")
        return elements(sizes) / (_ROOM * fitting.MOST_ELEMENTS)

    # Counts go first, so that widths can stay whole tiles of the largest that the code may have.
    tile = max(size for size in _TILES if size in held or size <= _USUAL_TILE)
    counts = {name: size for name, size in own.items() if _A_COUNT.search(name)}
    sizes = own | Fitter(lambda fewer: excess(own | fewer), counts, _LEAST_SIZE).fitted(counts, [_LEAST_SIZE])
    sizes = (fitter := Fitter(excess, own, _LEAST_SIZE)).fitted(sizes, [tile])
    if excess(sizes) > _MOST_FOR_A_TILE:
        sizes = fitter.fitted(sizes, [size for size in _TILES if size < tile])
    while excess(sizes) > _MOST_FOR_A_TILE and (smaller := fitter.best(_with_a_factor(own, sizes), excess(sizes))):
        sizes = smaller[1]
    for value in set(own.values()):  # shrinking some was of no use
        restored = sizes | {name: value for name in own if own[name] == value}
        with contextlib.suppress(ValueError):
            sizes = restored if excess(restored) == excess(sizes) else sizes
    return sizes
