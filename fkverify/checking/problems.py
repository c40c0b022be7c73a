"""What can be wrong in one case, and what came of judging it."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from torch import Tensor

from fkverify.hooks.activity import Activity
from fkverify.numerics import metrics
from fkverify.records.cases import Case
from fkverify.records.results import Row, Worst
from fkverify.running.refusals import Failure

SECOND_RUN = "one of two runs"  # the variety of a problem that a case's first run does not have
SMALL = "small results"  # and of an error that is large only beside its own element


@dataclass(frozen=True)
class Problem:
    """One thing that is wrong in a case."""

    kind: str
    output: str
    message: str = field(compare=False)
    variety: str = ""  # tells apart problems of one kind that are unlikely to have one cause
    element: Worst | None = field(default=None, compare=False)  # the one that shows it, unless it is of the whole
    is_gross: bool = field(default=False, compare=False)  # of an error: far more than any rounding
    times: float = field(default=0.0, compare=False)  # the yardstick's error, if it is over the `measured` budget


@dataclass
class Outcome:
    """What came of judging a case."""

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
    overwritten: list[str] = field(default_factory=list)  # inputs, outputs and upstream gradients, even if allowed
    had_logic_test: bool = False
    case: Case | None = None  # as it ran, with the shapes that its values give the outputs
    work: float = 0.0  # as `fkverify.work` counts it
    work_of_a_run: float = 0.0  # of the costliest call of the target

    def plain(self) -> Outcome:
        """A copy without the exception, which keeps its frames' tensors alive and cannot be sent to another process."""
        return replace(self, error=None)


def first_of(mask: Tensor) -> str:
    index = metrics.locate(int(mask.flatten().byte().argmax()), mask.shape, ())
    return f"{int(mask.sum())} of {mask.numel()} elements, first at {index}"
