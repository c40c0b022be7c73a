"""Finds a result that is far less accurate than its format, where only the yardstick's narrow steps excuse that.

Whoever asks for an fp32 output relies on its digits, so there it is a finding. In a gradient it is a warning, since
that is mostly fp32 only to match its input. So it is in the codes of a quantiser that divides in bf16.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fkverify.checking.accuracy import Accuracy
from fkverify.checking.measuring import relative_rms
from fkverify.checking.problems import Outcome, Problem
from fkverify.declaring.meaning import Role
from fkverify.records import dtypes, text
from fkverify.records.budgets import MEASURED
from fkverify.references.model import U

KIND = "narrowed"
# fp16 has 8192 times fp32's error. Approximate instructions and long sums give a few hundred at most.
_TIMES = 1000
_FLOAT64_ERROR = 2.0**-45  # the reference's own, which cannot be measured. fp32 has two million times as much.
# Ties in fp32 move about one code in a thousand. Rounding to bf16 first moves one in thirty of fp8's, or more.
_SHARE_OF_CODES, _TIMES_THE_CODES, _FEW_CODES = 0.01, 10, 4


def _of_floats(got: Tensor, exact: Tensor, as_written: Tensor) -> str | None:
    own = max(relative_rms(result, exact) for result in (as_written, exact.to(got.dtype)))
    own = max(own, _FLOAT64_ERROR if got.dtype == torch.float64 else U / 8)  # an exact result shows nothing of it
    if (times := relative_rms(got, exact) / own) > _TIMES:
        return f"is {dtypes.short_name(got.dtype)}, and has {text.times(times)} the error of the reference as written"
    return None


def _of_codes(got: Tensor, exact: Tensor, as_written: Tensor) -> str | None:
    wrong, own = (int(((codes.double() - exact).abs() > 0).sum()) for codes in (got, as_written))
    if wrong > max(_SHARE_OF_CODES * got.numel(), _TIMES_THE_CODES * own, _FEW_CODES):
        return f"differs from the reference in {text.share(wrong / got.numel())} of its codes"
    return None


@torch.no_grad()
def judge(accuracy: Accuracy, outcome: Outcome) -> None:
    """Adds to the outcome of a case that is within its budget. A derived bound leaves such room only in fp64."""
    measured = {row.output for row in outcome.rows if row.budget.arithmetic == MEASURED}
    narrow = dtypes.torch_dtype(accuracy.case.dtype)
    for name, got in accuracy.results.items():
        result, is_codes = accuracy.op.meaning.results[name], got.element_size() == 1
        if not got.numel() or got.dtype == torch.bool or result.role is Role.NUMBER:
            continue
        is_wider = got.is_floating_point() and got.element_size() > narrow.itemsize
        has_room = (is_wider or (is_codes and narrow.itemsize == 2)) if name in measured else got.dtype == torch.float64
        if not has_room or not accuracy.op.plain:
            continue
        describe, measuring = _of_codes if is_codes else _of_floats, accuracy.measuring
        if what := describe(got, measuring.exact[name].double(), measuring.as_written[name]):
            is_a_warning = is_codes or result.role is Role.GRADIENT
            (outcome.unpromised if is_a_warning else outcome.problems).append(Problem(KIND, name, f"`{name}` {what}"))
