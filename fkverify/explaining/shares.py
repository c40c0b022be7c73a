"""What each origin's roundings add to an output's error, from one pass backward over the tape.

To first order the error `e` is the sum, over the origins, of what each one's roundings `d` become at the output: `J d`.
The pass carries `e` back through the steps, which gives every `<e, J d>` at once. Those add up to `|e|**2`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np

from fkverify.emulation.formats import Array, smallest_normal
from fkverify.explaining import origins
from fkverify.explaining.origins import Origin
from fkverify.explaining.steps import NoDerivative, Step
from fkverify.explaining.tape import Tape

# A sum cancels if its terms are so much larger than it: 4 bits, which a sum of random signs seldom loses. A rounding is
# magnified if the output moves by so much more, in proportion, than the rounded value.
MAGNIFIED = 16.0
_SIGNIFICANT = 4.0  # standard deviations


@dataclass
class Part:
    """Sums over elements, of `c`: an element's own rounding, times how far the output moves with it along `e`."""

    along: float = 0.0  # of c, which is <e, J d>
    squares: float = 0.0  # of c**2
    underflowed: float = 0.0  # of c**2, where the result is below its format's normal range
    leverage: float = 0.0  # of |c|, if each element's rounding were as large as its value

    def add(self, other: Part) -> None:
        self.along += other.along
        self.squares += other.squares
        self.underflowed += other.underflowed
        self.leverage += other.leverage


@dataclass
class Shares:
    """`e` has the norm 1 here."""

    parts: dict[tuple[Origin, Origin | None], Part]  # by origin, and by the cancelling sum that its errors go through
    fourth_powers: float  # the sum of e**4
    leverage: float  # that of the output itself
    blocked: list[Origin] = field(default_factory=list)  # through which errors could not be followed

    def size(self, part: Part) -> float:
        """`|J d|`.

        Errors of different lines are unrelated, so `<e, J d>` is `|J d|**2`, plus noise from the other lines whose
        variance is about `squares`. Where the noise is the larger, the size follows from the noise itself, if `J d` is
        taken to be spread over the elements as `e` is. It is never below `|<e, J d>|`, which is exact for one element.
        """
        is_clear = part.along > _SIGNIFICANT * math.sqrt(part.squares)
        return max(abs(part.along), math.sqrt(part.along if is_clear else part.squares / self.fourth_powers))


class _Pass:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self.weights = np.zeros(tape.size)  # by number: how the output moves along `e` with that element
        self.parts: dict[tuple[Origin, Origin | None], Part] = defaultdict(Part)
        self.blocked: list[Origin] = []
        self._sums: list[Origin | None] = [None]  # those that cancel
        self._through = np.zeros(tape.size, np.int32)  # by number: which of them most of its weight came through

    def _charge(self, step: Step, weights: Array, through: int) -> None:
        assert step.lost is not None
        costs, sizes = (weights * step.lost).ravel(), np.abs(step.result.real).ravel()
        is_tiny = sizes < smallest_normal(step.origin.format.ir_name)
        tiny = costs[is_tiny]
        part = self.parts[step.origin, self._sums[through]]
        part.along += costs.sum()
        part.squares += costs @ costs
        part.underflowed += tiny @ tiny
        if through:
            part.leverage += np.nansum(np.abs(weights).ravel() * sizes)

    def _cancels(self, step: Step, weights: Array) -> bool:
        if (term := step.term()) is None:
            return False
        sizes = np.abs(weights)
        return bool((sizes * np.abs(term)).sum() > MAGNIFIED * (sizes * np.abs(step.result.real)).sum())

    def _pass_on(self, operand: Array, moved: Array, through: int) -> None:
        moved = moved.ravel()
        if not math.isfinite(moved.sum()):
            moved = np.where(np.isfinite(moved), moved, 0.0)
        source = self._tape.made_by.get(id(operand))
        at = slice(source.start, source.start + moved.size) if source else operand.imag.astype(np.intp).ravel()
        if len(self._sums) > 1:
            self._through[at] = np.where(np.abs(moved) > np.abs(self.weights[at]), through, self._through[at])
        if source:
            self.weights[at] += moved
        else:
            np.add.at(self.weights, at, moved)

    def undo(self, step: Step) -> None:
        at = slice(step.start, step.start + step.result.size)
        if not self.weights[at].any():
            return
        weights, through = self.weights[at].reshape(step.result.shape), 0
        if len(self._sums) > 1 and self._through[at].any():
            through = int(np.bincount(self._through[at], np.abs(self.weights[at])).argmax())
        if step.lost is not None:
            self._charge(step, weights, through)
        if step.traced and self._cancels(step, weights):
            if step.origin not in self._sums:
                self._sums.append(step.origin)
            through = self._sums.index(step.origin)
        try:
            for operand, moved in step.pull(weights):
                self._pass_on(step.operands[operand], moved, through)
        except NoDerivative:
            self.blocked.append(step.origin)


def of(tape: Tape, output: Array, error: Array) -> Shares:
    """`output` is flat and has its numbers. `error` has the norm 1, and is 0 where the output is not finite."""
    backward = _Pass(tape)
    np.add.at(backward.weights, output.imag.astype(np.intp), error)
    last = output.imag.max()
    with np.errstate(all="ignore"):
        for step in reversed(tape.steps):
            if step.start <= last:
                backward.undo(step)
        leverage = float(np.nansum(np.abs(error * output.real)))
    return Shares(backward.parts, float((error**4).sum()), leverage, backward.blocked)


@dataclass
class Charge:
    """What is laid at one origin's door."""

    origin: Origin
    kind: str
    part: Part = field(default_factory=Part)
    magnifies: dict[Origin, float] = field(default_factory=dict)  # other origins, with the size of each one's error
    magnified_by: Origin | None = None


def charges(shares: Shares) -> list[Charge]:
    """A rounding at full precision that a cancellation magnifies is charged to the sum that cancels."""
    found: dict[tuple[Origin, str], Charge] = {}
    for (origin, through), part in shares.parts.items():
        magnifier = through if part.leverage > MAGNIFIED * shares.leverage else None
        if magnifier and origin.kind in origins.AT_FULL_PRECISION:
            charge = found.setdefault((magnifier, origins.CANCELLATION), Charge(magnifier, origins.CANCELLATION))
            charge.magnifies[origin] = shares.size(part)
        else:
            kind = origins.UNDERFLOW if part.underflowed > part.squares / 2 else origin.kind
            charge = found.setdefault((origin, kind), Charge(origin, kind))
            charge.magnified_by = charge.magnified_by or magnifier
        charge.part.add(part)
    return list(found.values())
