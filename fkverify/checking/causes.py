"""One finding for each cause, across outputs and dtypes, the worst first."""

from __future__ import annotations

from collections.abc import Sequence

from fkverify.checking import advice
from fkverify.records import text
from fkverify.records.contracts import Contract
from fkverify.records.results import Finding

# From the worst. Memory comes first, since a stray access may be the cause of all else.
_ORDER = (
    *("parameter", "race", "deadlock", "out-of-bounds", "false-hint", "crash", "unwritten", "stream"),
    *("shape", "dtype", "logic", "choice", "budget", "input-modified"),
)
_WRONG_VALUES = ("logic", "nonfinite", "choice", "budget", "rms", "bias", "layout")
_EXPLAINS_VALUES = ("race", "out-of-bounds", "false-hint", "unwritten", "logic")
_BESIDE_VALUES = ("input-modified", "alias", "narrowed", "overflow")  # an example with these has the right values
# What a stride that is ignored, or a missing mask, may lead to.
_OF_ADDRESSES = {"out-of-bounds", "false-hint", "unwritten", "layout", "shape", "logic", "nonfinite", "budget"}
_MOST_TOLD = 3  # of the further cases in which it shows


def _is_beyond(finding: Finding) -> bool:
    return bool(finding.case and finding.case.beyond)


def _rank(finding: Finding) -> tuple[int, ...]:
    """The key that sorts findings, the worst first.

    Of a wrong NaN and a wrong formula, the one on more ordinary values leads. On the same, the NaN says more.
    """
    kind = "logic" if finding.kind == "nonfinite" else finding.kind
    return (
        _ORDER.index(kind) if kind in _ORDER else len(_ORDER),
        len(_conditions(finding)),
        _is_beyond(finding),
        len(finding.needs),
        finding.kind == "logic",
    )


def _conditions(finding: Finding) -> set[str]:
    """What it needs besides values: other sizes or layouts, a scalar, frozen inputs, an autotune configuration."""
    conditions = set()
    for need in finding.needs:
        axis = need.partition(": ")[0]
        if axis.endswith(" layout"):
            conditions.add("other layouts")
        elif ".shape[" in axis:
            conditions.add("other sizes")
        elif not axis.endswith(" values") and not axis.startswith("d_"):
            conditions.add(need)
    return conditions


def _explains(cause: Finding, other: Finding) -> bool:
    if cause.device != other.device and cause.kind != other.kind:
        return False
    if (cause.kind, other.kind) == ("input-modified", "alias"):
        return True
    if not _conditions(cause) <= _conditions(other) and (cause.kind != other.kind or not _conditions(other)):
        return False
    if _conditions(cause) & {"other layouts", "other sizes"} and {cause.kind, other.kind} <= _OF_ADDRESSES:
        return True
    if cause.kind == other.kind:
        return cause.kind != "crash" or cause.message[:40] == other.message[:40]
    # Other values explain no fault of the example's own, nor one of sizes or layouts.
    if cause.needs and ((_is_beyond(cause) and not _is_beyond(other)) or _conditions(other) - _conditions(cause)):
        return False
    if cause.kind not in (*_EXPLAINS_VALUES, *_WRONG_VALUES) or other.kind not in _WRONG_VALUES:
        return False
    # An ordinary error does not make a NaN, so that is a fault of its own unless the same case shows both.
    if other.kind == "nonfinite" or cause.kind == "nonfinite":
        lines = [{(line.file, line.line) for line in one.lines[:1]} for one in (cause, other)]
        return (set(cause.needs) <= set(other.needs) and cause.kind != "logic") or bool(lines[0] & lines[1])
    return True


def merged(findings: Sequence[Finding], contract: Contract, example_ran: bool = True) -> list[Finding]:
    """The findings of a comparison, one for each cause, each with the contract that would settle it."""
    example_was_right = example_ran and all(
        advice.is_another_call(one) or one.kind in _BESIDE_VALUES for one in findings
    )
    causes: list[tuple[Finding, list[Finding]]] = []
    for finding in sorted(findings, key=_rank):
        effects = next((effects for cause, effects in causes if _explains(cause, finding)), None)
        if effects is None:
            causes.append((finding, []))
        else:
            effects.append(finding)
    for cause, effects in causes:
        cause.also = list(dict.fromkeys(other.output for other in effects if other.output != cause.output))
        cause.also_in = list(dict.fromkeys(other.dtype for other in effects if other.dtype != cause.dtype))
        cause.also_on = list(dict.fromkeys(other.device for other in effects if other.device != cause.device))
        if cause.also_in:
            cause.notes.append(f"also in {', '.join(cause.also_in)}")
        if cause.also_on:
            cause.notes.append(f"also on {', '.join(map(text.device, cause.also_on))}")
        further = (", ".join(other.needs) for other in effects if not set(cause.needs) <= set(other.needs))
        if cases := list(dict.fromkeys(needs or "the example itself" for needs in further)):
            more = f"; and {len(cases) - _MOST_TOLD} more" if len(cases) > _MOST_TOLD else ""
            cause.notes.append(f"it also fails with {'; with '.join(cases[:_MOST_TOLD])}{more}")
        cause.notes += advice.notes([cause, *effects], contract, example_was_right)
    return [cause for cause, _ in causes]
