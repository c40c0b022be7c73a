"""The lines of a target's source, by what their rounding costs each of its results."""

from __future__ import annotations

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from fkverify.analysis.explaining import nonfinite, numbered, shares, source
from fkverify.analysis.explaining.shares import Charge, Contribution, Shares
from fkverify.analysis.explaining.tape import MOST_ELEMENTS, Tape
from fkverify.emulation.arithmetic.formats import Array
from fkverify.emulation.core.sites import SourceLine
from fkverify.emulation.unrounded import roundings_off
from fkverify.emulation.unrounded.torch_ops import is_float_tensor
from fkverify.records import text
from fkverify.records.lines import SMALLEST_SHOWN, Line, percent, short

_MOST_SHOWN = 8  # lines of one output
_MOSTLY = 0.75  # of an error: if the lines account for less, the account says so


@dataclass
class Account:
    """What each line of source costs a call's results. It prints as a table."""

    lines: list[Line] = field(default_factory=list)  # of all results together, the costliest first
    errors: dict[str, float] = field(default_factory=dict)  # by result: the relative RMS error of its finite elements
    notes: list[str] = field(default_factory=list)  # what it leaves out
    is_all_followed: bool = True

    def of(self, output: str) -> list[Line]:
        return [line for line in self.lines if line.output == output]

    def _table(self, output: str) -> list[str]:
        lines = self.of(output)
        shown = [line for line in lines[:_MOST_SHOWN] if line.share >= SMALLEST_SHOWN]
        width = max((len(line.where) for line in shown), default=0)
        error = self.errors[output]
        table = [f"{output}: " + ("no element is finite" if math.isnan(error) else f"relative RMS error {error:.1e}")]
        for line in shown:
            figures = f"{percent(line.share):>4}  {line.error:7.1e}" if line.error < math.inf else "   not finite"
            table += [f"  {figures}  {line.where:{width}}  {line.text}", f"{'':{width + 19}}{line.cause}"]
        if rest := lines[len(shown) :]:
            error, share = math.hypot(*(line.error for line in rest)), sum(line.share for line in rest)
            table.append(f"  {percent(share):>4}  {error:7.1e}  {text.count(len(rest), 'other line')}")
        return table

    def __str__(self) -> str:
        sections = [*map(self._table, self.errors), [f"note: {note}" for note in self.notes]]
        return "\n\n".join("\n".join(text.printable(row.rstrip()) for row in rows) for rows in sections if rows)

    __repr__ = __str__


def _note(charge: Charge) -> str:
    place = charge.origin.places[0]
    if charge.magnified_by:
        return f"magnified by the cancellation at {short(str(charge.magnified_by.places[0]))}"
    largest = max(charge.magnifies.values(), default=0.0)
    sizable = [origin.places[0] for origin, size in charge.magnifies.items() if size >= largest / 4]
    others = [short(str(other)) for other in sorted(set(sizable) - {place})]
    return f"it magnifies the roundings of {', '.join(others)}" if others else ""


def _lines(name: str, found: Shares, error: float) -> list[Line]:
    by_place: dict[SourceLine, list[Charge]] = defaultdict(list)
    all_charges = found.sizes({charge: charge.part for charge in shares.charges(found)})
    for charge in all_charges:
        by_place[charge.origin.places[0]].append(charge)
    parts = {place: Contribution() for place in by_place}
    for place, charges in by_place.items():
        for charge in charges:
            parts[place].add(charge.part)
    sizes = {place: size for place, size in found.sizes(parts).items() if size}
    # The sum is 1 to first order. It is more where roundings are too large for that, and less where the trail is lost.
    explained = sum(part.along for part in parts.values())
    all_squares = sum(size**2 for size in sizes.values())
    lines = []
    for place, size in sizes.items():
        costliest, *others = sorted(by_place[place], key=all_charges.__getitem__, reverse=True)
        sizable = [costliest, *(other for other in others if all_charges[other] > all_charges[costliest] / 2)]
        line = Line(
            file=place.file,
            line=place.line,
            text=source.text_at(place),
            output=name,
            error=float(error * size / max(explained, 1.0)),
            share=float(size**2 / (all_squares if explained >= _MOSTLY else max(all_squares, 1.0))),
            operation=", and ".join(dict.fromkeys(charge.origin.operation for charge in sizable)),
            kind=costliest.kind,
            note=_note(costliest),
            callers=list(map(str, costliest.origin.places[1:])),
        )
        lines.append(line)
    return lines


def _norm(x: Array) -> float:
    """The Euclidean norm, safe from overflow and underflow."""
    largest = float(np.abs(x).max(initial=0.0))
    return largest and largest * float(np.linalg.norm(x / largest))


def _add_result(account: Account, tape: Tape, name: str, taped: Array, exact: Array) -> None:
    if line := nonfinite.first_line(tape, name, taped):
        account.lines.append(line)
    elif not np.isfinite(numbered.values(taped)).all():
        account.notes.append(f"{name} has a NaN or an infinity that is an input's or a constant")
    taped, exact = taped.ravel(), exact.ravel()
    is_finite = np.isfinite(numbered.values(taped)) & np.isfinite(exact)
    taped, exact = taped[is_finite], exact[is_finite]
    difference = numbered.values(taped) - exact
    size = _norm(difference)
    if not size:
        account.errors[name] = math.nan if is_finite.size and not is_finite.any() else 0.0
        return
    account.errors[name] = error = size / (_norm(exact) or size)
    found = shares.of(tape, taped, difference / size, size)
    account.lines += (lines := _lines(name, found, error))
    if (explained := sum(line.share for line in lines)) < _MOSTLY:
        account.notes.append(
            f"the lines account for {percent(explained)} of the error in {name}; the rest may be a choice or an "
            "integer that a rounding changed"
        )
    for origin in dict.fromkeys(found.blocked):
        account.notes.append(f"errors are not followed through {origin.operation} at {short(str(origin.places[0]))}")


def of(prepare: Callable[[], Callable[[], Mapping[str, object]]], most_elements: int = MOST_ELEMENTS) -> Account:
    """The account of one call, inside `emulate`.

    `prepare` makes fresh inputs, and gives the call on them, which returns its results by name.
    The call is made twice: with its roundings off, and then as on a GPU.
    """
    call = prepare()
    with roundings_off() as off:
        results = call()
    exact = {name: off.value(x).numpy() for name, x in results.items() if isinstance(x, Tensor) and is_float_tensor(x)}
    call = prepare()
    with Tape(sys._getframe(), most_elements).active() as tape:
        results = call()

    account = Account(is_all_followed=not (off.unfollowed or tape.unfollowed))
    for name, values in exact.items():
        result = results.get(name)
        if isinstance(result, Tensor) and result.shape == values.shape:
            _add_result(account, tape, name, tape.shadows.read(result), values)
        else:
            account.notes.append(f"{name} has another shape with roundings off, so it cannot be explained")
    account.lines.sort(key=lambda line: -line.error)
    account.notes += [f"not followed: {what}" for what in [*off.unfollowed, *tape.unfollowed]]
    account.notes = list(dict.fromkeys(account.notes))
    return account
