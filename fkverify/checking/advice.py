"""The `Contract` line that would settle a comparison's finding, if the kernel is meant to be as it is."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from fkverify.checking.problems import SMALL
from fkverify.declaring.comparing import integers, values
from fkverify.declaring.comparing.calls import after
from fkverify.records import cases, contracts
from fkverify.records.contracts import Contract
from fkverify.records.results import Finding

AS_GOOD_AS_NARROWER = "it is only as accurate as the next narrower format"
EMPTY_NEED = "a tensor"  # in the `needs` of a finding on an empty tensor
_LEAST_APPROXIMATION = 1e-7


def _is_resized(finding: Finding) -> bool:
    return finding.case is not None and finding.case.beyond == cases.SIZES


def _of_needs(finding: Finding) -> Iterator[tuple[str, Any]]:
    """The field that leaves the finding's case out. One is enough, since it needs all that it names."""
    assert finding.case is not None
    needs = [need.split(": ", 1) for need in finding.needs]
    regimes = {name.removesuffix(" values"): value for name, value in needs if name.endswith(" values")}
    if any(name == EMPTY_NEED for name, _ in needs):
        yield "empty", False
    elif _is_resized(finding):
        yield "other_sizes", False
    elif any(name.endswith(" layout") for name, _ in needs):
        yield "strided", False
    elif finding.case.beyond == cases.SCALARS and (scalars := [name for name, _ in needs if " " not in name]):
        yield "keep", scalars[0]
    elif zeroed := [name for name in regimes if after(name) in finding.case.upstream and finding.case.beyond]:
        yield "keep", zeroed[0]
    elif any(regime not in (*values.WITHIN_RANGE, *integers.REGIMES) for regime in regimes.values()):
        yield "like_example", True
    elif kept := [name for name, regime in regimes.items() if regime != values.NORMAL]:
        yield "keep", kept[0]


def _fields(finding: Finding) -> Iterator[tuple[str, Any]]:
    if finding.kind == "input-modified":
        yield "in_place", finding.output
    elif finding.kind == "second-backward":
        yield "in_place", contracts.SAVED
    elif finding.kind == "narrowed" or AS_GOOD_AS_NARROWER in finding.notes:
        yield "narrow", True
    elif finding.kind == "overflow":
        yield "huge", False
    elif finding.kind == "budget" and finding.message.startswith(SMALL):
        yield "approximates", _LEAST_APPROXIMATION
    elif finding.kind == "stale":
        yield from (("keep", need.partition(" values")[0]) for need in finding.needs)
    elif finding.case and finding.kind not in ("race", "deadlock"):  # which no kernel means to have
        yield from _of_needs(finding)


def is_another_call(finding: Finding) -> bool:
    """Whether it needs more than the example, or than other values of the user's own sizes."""
    return bool(finding.needs) or (finding.case is not None and not finding.case.is_one_call)


def notes(findings: Sequence[Finding], contract: Contract, example_was_right: bool) -> list[str]:
    """The advice for findings that have one cause, the first of which is told."""
    settled, is_settled = contract, True
    # An alias goes with the overwritten input, and a tensor that is kept has its sizes too.
    keeps_integers = any(need.endswith(integers.REGIMES) for need in findings[0].needs)
    others = (one for one in findings[1:] if one.kind != "alias" and not (keeps_integers and _is_resized(one)))
    for fields in map(list, map(_fields, [findings[0], *others])):
        is_settled &= bool(fields)
        for name, value in fields:
            if name in ("in_place", "keep"):
                value = tuple(dict.fromkeys([*(getattr(settled, name) or ()), value]))
            settled = replace(settled, **{name: value})
    first, told = findings[0], []
    if example_was_right and is_another_call(first):
        told.append("the example itself was right")
    if is_settled and settled != contract:
        told.append(f"if that is meant, say {settled.spelled()}")
    sent = [
        need.partition(" layout")[0]
        for one in findings
        if one.kind not in ("input-modified", "alias")
        for need in one.needs
        if need.startswith("d_") and " layout" in need
    ]
    autograd = [f"autograd picks the layout of {name}, as after `.sum()`, so make it contiguous" for name in sent[:1]]
    return [*autograd, *(["; ".join(told)] if told else [])]
