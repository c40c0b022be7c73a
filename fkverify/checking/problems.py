"""What can be wrong in one case, and what came of judging it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from fkverify.hooks.activity import Activity
from fkverify.numerics import metrics
from fkverify.records.results import Row, Worst
from fkverify.running.refusals import Failure

SECOND_RUN = "one of two runs"  # the variety of a problem that a case's first run does not have


@dataclass(frozen=True)
class Problem:
    kind: str
    output: str
    message: str = field(compare=False)
    variety: str = ""  # tells apart problems of one kind that are unlikely to have one cause
    element: Worst | None = field(default=None, compare=False)  # the one that shows it, unless it is of the whole


@dataclass
class Outcome:
    problems: list[Problem] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    without_backward: list[str] = field(default_factory=list)
    error: BaseException | None = None
    failure: Failure | None = None  # what the error meant
    fatal: bool = False  # whether the case cost the process or its GPU
    activity: Activity = field(default_factory=Activity)
    unpromised: list[Problem] = field(default_factory=list)  # breaches of what the contract leaves unsaid
    notes: dict[str, str] = field(default_factory=dict)  # what was not covered, and why
    configurations: dict[str, str] = field(default_factory=dict)  # of the autotuned kernels, as they ran
    had_logic_test: bool = False

    def plain(self) -> Outcome:
        """Without the exception, which keeps its frames' tensors alive and cannot be sent to another process."""
        return replace(self, error=None)


def first_of(mask: Tensor) -> str:
    index = metrics.locate(int(mask.flatten().byte().argmax()), mask.shape, ())
    return f"{int(mask.sum())} of {mask.numel()} elements, first at {index}"
