"""Warns of a result that is far less accurate than its format, where only the yardstick's narrow steps excuse that.

A kernel that narrows to reach a tensor core is honest, so this is no finding. One that rounds fp32 weights to bf16, or
a quantiser that divides in bf16, passes in the same way.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fkverify.checking.accuracy import Accuracy
from fkverify.checking.measuring import relative_rms
from fkverify.checking.problems import Problem
from fkverify.records import dtypes, text

KIND = "narrowed"
# fp16 has 8192 times fp32's error. Approximate instructions and long sums give a few hundred at most.
_TIMES = 1000
# Ties in fp32 move about one code in a thousand. Rounding to bf16 first moves one in thirty of fp8's, or more.
_SHARE_OF_CODES, _TIMES_THE_CODES, _FEW_CODES = 0.01, 10, 4


def _of_floats(got: Tensor, exact: Tensor, as_written: Tensor) -> str | None:
    own = max(relative_rms(result, exact) for result in (as_written, exact.to(got.dtype)))
    if own and (times := relative_rms(got, exact) / own) > _TIMES:
        return f"is {dtypes.short_name(got.dtype)}, and has {text.times(times)} the error of the reference as written"
    return None


def _of_codes(got: Tensor, exact: Tensor, as_written: Tensor) -> str | None:
    wrong, own = (int(((codes.double() - exact).abs() > 0).sum()) for codes in (got, as_written))
    if wrong > max(_SHARE_OF_CODES * got.numel(), _TIMES_THE_CODES * own, _FEW_CODES):
        return f"differs from the reference in {text.share(wrong / got.numel())} of its codes"
    return None


@torch.no_grad()
def problems(accuracy: Accuracy) -> Iterator[Problem]:
    """Of a case that passes the budget `measured`."""
    measuring, narrow = accuracy.measuring, accuracy.case.dtype
    for name, got in accuracy.results.items() if narrow != "fp32" else ():
        is_codes, is_wide = got.element_size() == 1, got.is_floating_point() and got.element_size() > 2
        if got.numel() and got.dtype != torch.bool and (is_codes or is_wide):
            describe = _of_codes if is_codes else _of_floats
            if what := describe(got, measuring.exact[name].double(), measuring.as_written[name]):
                yield Problem(
                    KIND, name, f"`{name}` {what}; `measured` admits steps in {narrow}, and `strict` does not"
                )
