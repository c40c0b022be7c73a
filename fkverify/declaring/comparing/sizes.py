"""Which of the sizes that a user allows are worth a case."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from fkverify.declaring.cases import Axis
from fkverify.errors import CannotVerify

_ALL_ARE_TRIED = 12  # a list as short as this
# Each side of a tile's edge, and a few that are near none.
_EDGES = (1, 2, 3, 7, 100, 431, 1000, *(2**power + step for power in range(4, 21) for step in (-1, 0, 1)))
_USUAL = 67  # odd, and past one tile
_USUAL_COUNT, _LONGEST_COUNT = 3, 32  # a size that stays small counts batches or heads


def chosen(sizes: Mapping[str, Any] | None) -> dict[str, list[int]]:
    if not isinstance(sizes or {}, Mapping):
        raise CannotVerify(f'sizes must be a dict, such as {{"n": range(1, 3000), "d": [64, 128]}}, not {sizes!r}')
    return {name: _of_one(name, allowed) for name, allowed in (sizes or {}).items()}


def _of_one(name: str, given: Any) -> list[int]:
    is_range = isinstance(given, range)
    listed = given if is_range else list(given) if isinstance(given, Iterable) else [given]
    ends = [*listed[:1], *listed[-1:]] if is_range else listed
    if not ends or not all(isinstance(size, Integral) and int(size) >= 0 for size in ends):
        raise CannotVerify(f"the size {name} needs whole numbers to try, such as [64, 128] or range(1, 100): {given!r}")
    if not is_range or len(given) <= _ALL_ARE_TRIED:
        return sorted(set(map(int, listed)))
    allowed: Sequence[int] = given if given.step > 0 else given[::-1]
    step = allowed[1] - allowed[0]
    places = {(edge - allowed[0] + step - 1) // step for edge in _EDGES}
    return [allowed[place] for place in sorted({0, len(allowed) - 1, *places}) if 0 <= place < len(allowed)]


def listed(sizes: Mapping[str, Any] | None) -> tuple[str, ...]:
    """The names of the sizes whose values are given one by one, and not as a range."""
    return tuple(name for name, allowed in (sizes or {}).items() if not isinstance(allowed, range))


def axis(sizes: list[int], is_listed: bool) -> Axis:
    """The axis of a size. It leaves out 0, which comes with the contract."""
    values = [size for size in sizes if size] or sizes
    wanted = _USUAL if values[-1] > _LONGEST_COUNT else _USUAL_COUNT
    usual = min(values, key=lambda size: abs(size - wanted))
    return Axis("size", values, usual=usual, required=values if is_listed else ())
