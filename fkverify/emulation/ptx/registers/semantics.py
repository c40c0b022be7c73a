"""What an instruction on registers means."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Semantics:
    """What an instruction computes.

    `function` takes and gives `Lanes`: integers of their type's width and sign, and floats as values.

    Where a type is a pair, it is applied to each half.
    """

    function: Callable[..., Any]
    results: tuple[str, ...]  # PTX's types
    operands: tuple[str, ...]  # likewise; the last stands for any more
    # Of an integer instruction: the operands whose bits it only moves or masks. Any other chooses how.
    moves: tuple[int, ...] = ()
    selects: bool = False  # whether it moves those whole
    is_collective: bool = False  # whether a lane's result depends on the other lanes
    # Of a float instruction: the same function of doubles, for a run with its roundings off. None if it must round.
    exact: Callable[..., Any] | None = None
    formula: str = ""  # its name in `formulas.FUNCTIONS`, for `explain`
    rounding: str = "rn"  # of the function's value, to the result's type
    saturates: bool = False  # whether that gives the largest finite value for any larger one


def of_one_type(function: Callable[..., Any], kind: str, **more: Any) -> Semantics:
    return Semantics(function, (kind,), (kind,), **more)
