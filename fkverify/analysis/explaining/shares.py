"""What each origin's roundings add to an output's error, from one pass backward over the tape.

To first order the error `e` is the sum, over the origins, of what each one's roundings `d` become at the output: `J d`.
The pass carries `e` back through the steps, which gives every `<e, J d>` at once. Those add up to `|e|**2`.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from fkverify.analysis.explaining import numbered, origins
from fkverify.analysis.explaining.origins import Origin
from fkverify.analysis.explaining.steps import NoDerivative, TapeStep, finite
from fkverify.analysis.explaining.tape import Tape
from fkverify.emulation.arithmetic.formats import Array, smallest_normal

# A sum cancels if its terms are so much larger than it: 4 bits, which a sum of random signs seldom loses. A rounding is
# magnified if the output moves by so much more, in proportion, than the rounded value.
MAGNIFIED = 16.0
_SIGNIFICANT = 4.0  # standard deviations
Key = TypeVar("Key")


@dataclass
class Contribution:
    """What one origin adds to the error, as sums over its elements.

    `c` is an element's own rounding, times how far the output moves with it along `e`.
    """

    along: float = 0.0  # of c, which is <e, J d>
    squares: float = 0.0  # of c**2
    underflowed: float = 0.0  # of c**2, where the result is below its format's normal range
    leverage: float = 0.0  # of |c|, if each element's rounding were as large as its value

    def add(self, other: Contribution) -> None:
        self.along += other.along
        self.squares += other.squares
        self.underflowed += other.underflowed
        self.leverage += other.leverage


@dataclass
class Shares:
    """The contributions to one output's error, in units of `|e|`."""

    parts: dict[
        tuple[Origin, Origin | None], Contribution
    ]  # by origin, and by the cancelling sum that its errors go through
    fourth_powers: float  # the sum of e**4
    leverage: float  # that of the output itself
    blocked: list[Origin]  # through which errors could not be followed

    def sizes(self, parts: Mapping[Key, Contribution]) -> dict[Key, float]:
        """The size of the error that each contribution makes, `|J d|`.

        Errors of different lines are unrelated, so `<e, J d>` is `|J d|**2`, plus noise from the other lines whose
        variance is about `squares`. Where the noise is the larger, the size is estimated from the noise itself. It is
        never below `|<e, J d>|`, which is exact for an output of one element.
        """
        # `squares` over `|J d|**2` is `fourth_powers` for a part that is spread over the elements as `e` is. It is more
        # where many elements share one rounding, such as a row's sum, and the largest parts show by how much.
        weighed = sum(abs(part.along) * part.squares for part in parts.values())
        ratio = max(self.fourth_powers, sum(part.squares**2 for part in parts.values()) / (weighed or 1.0))

        def size(part: Contribution) -> float:
            is_clear = part.along > _SIGNIFICANT * math.sqrt(part.squares)
            return max(abs(part.along), math.sqrt(part.along if is_clear else part.squares / ratio))

        return {key: size(part) for key, part in parts.items()}


@dataclass(slots=True)
class _Arrived:
    """What has come back to a step from the later ones."""

    weights: Array  # flat: how the output moves along `e` with each element of its result
    through: Origin | None = None  # the cancelling sum by way of which the largest part of them came
    largest: float = 0.0


class _BackwardPass:
    """Carries an output's error back over the tape, one step at a time."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._starts = np.array([step.start for step in tape.steps])
        self._arrived: dict[TapeStep, _Arrived] = {}
        self._has_met_a_cancellation = False
        self.parts: dict[tuple[Origin, Origin | None], Contribution] = defaultdict(Contribution)
        self.blocked: list[Origin] = []

    def _send(self, step: TapeStep, at: Array | None, weights: Array, through: Origin | None) -> None:
        """Adds weights to those that a step has. `at` is which of its elements, or None for all in their order."""
        arrived = self._arrived.get(step)
        if arrived is None and at is None:
            arrived = self._arrived[step] = _Arrived(weights)
        elif arrived and at is None:
            arrived.weights = arrived.weights + weights  # the first may be another step's too
        else:
            sums = np.bincount(at, weights, step.result.size)  # type: ignore[arg-type]
            arrived = self._arrived.setdefault(step, _Arrived(sums))
            arrived.weights = sums if arrived.weights is sums else arrived.weights + sums
        if self._has_met_a_cancellation and (size := float(weights @ weights)) > arrived.largest:
            arrived.through, arrived.largest = through, size

    def send(self, source: TapeStep | Array, weights: Array, through: Origin | None) -> None:
        """Hands weights back to the steps that made an operand."""
        if isinstance(source, TapeStep):
            return self._send(source, None, weights.ravel(), through)
        numbers, weights = source.ravel(), weights.ravel()
        if not numbers.all():
            numbers, weights = numbers[numbers != 0], weights[numbers != 0]
        if not numbers.size:
            return None
        if (step := self._tape.step_of(numbers.min())) is self._tape.step_of(numbers.max()):
            return self._send(step, numbers - step.start, weights, through)
        order = np.argsort(numbers, kind="stable")
        numbers, weights = numbers[order], weights[order]
        ends = [*np.searchsorted(numbers, self._starts), numbers.size]
        for at in np.flatnonzero(np.diff(ends)):
            step, mine = self._tape.steps[at], slice(ends[at], ends[at + 1])
            self._send(step, numbers[mine] - step.start, weights[mine], through)
        return None

    def _charge(self, step: TapeStep, lost: Array, arrived: _Arrived) -> None:
        costs, sizes = arrived.weights * lost.ravel(), np.abs(step.result).ravel()
        tiny = costs[sizes < smallest_normal(step.origin.format.ir_name)]
        part = self.parts[step.origin, arrived.through]
        part.along += costs.sum()
        part.squares += costs @ costs
        part.underflowed += tiny @ tiny
        if arrived.through:
            part.leverage += np.abs(arrived.weights) @ finite(sizes)

    def _cancels(self, step: TapeStep, weights: Array) -> bool:
        if (term := step.term()) is None:
            return False
        return bool(np.abs(finite(weights * term)).sum() > MAGNIFIED * np.abs(finite(weights * step.result)).sum())

    def undo(self, step: TapeStep) -> None:
        if (arrived := self._arrived.pop(step, None)) is None:
            return
        if step.lost is not None:
            self._charge(step, step.lost, arrived)
        weights, through = arrived.weights.reshape(step.result.shape), arrived.through
        if step.traced() and self._cancels(step, weights):
            through, self._has_met_a_cancellation = step.origin, True
        try:
            for at, moved in step.pull(weights):
                self.send(step.operands[at].source, moved, through)  # type: ignore[arg-type]
        except NoDerivative:
            self.blocked.append(step.origin)


def of(tape: Tape, output: Array, direction: Array, size: float) -> Shares:
    """The contributions to an output, which is flat, finite and numbered.

    Its error is `size` times `direction`, whose norm is 1.
    """
    backward, weights = _BackwardPass(tape), direction / size
    backward.send(numbered.numbers(output), weights, None)
    with np.errstate(all="ignore"):
        for step in reversed(tape.steps):
            backward.undo(step)
    fourth_powers, leverage = np.square(direction * direction).sum(), np.abs(weights * numbered.values(output)).sum()
    return Shares(backward.parts, float(fourth_powers), float(leverage), backward.blocked)


@dataclass(eq=False)
class Charge:
    """The error for which one origin is blamed."""

    origin: Origin
    kind: str
    part: Contribution = field(default_factory=Contribution)
    magnifies: dict[Origin, float] = field(default_factory=dict)  # other origins, with the size of each one's error
    magnified_by: Origin | None = None


def charges(shares: Shares) -> list[Charge]:
    """A rounding at full precision that a cancellation magnifies is charged to the sum that cancels."""
    found: dict[tuple[Origin, str], Charge] = {}
    sizes = shares.sizes(shares.parts)
    for (origin, through), part in shares.parts.items():
        magnifier = through if part.leverage > MAGNIFIED * shares.leverage else None
        if magnifier and origin.kind in origins.AT_FULL_PRECISION:
            charge = found.setdefault((magnifier, origins.CANCELLATION), Charge(magnifier, origins.CANCELLATION))
            charge.magnifies[origin] = sizes[origin, through]
        else:
            kind = origins.UNDERFLOW if part.underflowed > part.squares / 2 else origin.kind
            charge = found.setdefault((origin, kind), Charge(origin, kind))
            charge.magnified_by = charge.magnified_by or magnifier
        charge.part.add(part)
    return list(found.values())
