"""Cross-entropy's options, and their checks."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from fkverify.kernels import _host

_NAME = "cross_entropy"


class CallOptions(NamedTuple):
    ignore_index: int
    reduction: str
    label_smoothing: float
    softcap: float | None
    lse_square_scale: float
    backend: str = "auto"

    def check_types(self) -> None:
        """The checks that `torch.compile` can trace, where a float may be symbolic."""
        if isinstance(self.ignore_index, bool) or not isinstance(self.ignore_index, int | torch.SymInt):
            raise TypeError(f"{_NAME}: ignore_index must be an int, not {type(self.ignore_index).__name__}")
        if self.reduction not in ("mean", "sum", "none"):
            raise ValueError(f"{_NAME}: reduction must be 'mean', 'sum' or 'none', not {self.reduction!r}")
        _host.require_backend(_NAME, self.backend)
        _host.require_number(_NAME, "label_smoothing", self.label_smoothing)
        _host.require_number(_NAME, "lse_square_scale", self.lse_square_scale)
        if self.softcap is not None:
            _host.require_number(_NAME, "softcap", self.softcap)

    def scalars(self, classes: int) -> tuple[Any, ...]:
        """The fields of a `Cap`, or None, and those of a `Smoothing`."""
        cap, epsilon = self.softcap, float(self.label_smoothing)
        return None if cap is None else (float(cap), 1 / cap), (epsilon, 1 - epsilon, 1 / classes)

    def check_values(self) -> None:
        if not -(2**63) <= self.ignore_index < 2**63:
            raise ValueError(f"{_NAME}: ignore_index must fit in int64, and {self.ignore_index} does not")
        if not 0 <= self.label_smoothing <= 1:
            raise ValueError(f"{_NAME}: label_smoothing must be between 0 and 1, not {self.label_smoothing}")
        if self.softcap is not None and not 2**-126 <= self.softcap <= 2**126:
            raise ValueError(f"{_NAME}: softcap must be None or positive (2**-126 to 2**126), not {self.softcap}")
        if not self.lse_square_scale >= 0:
            raise ValueError(f"{_NAME}: lse_square_scale must be 0 or more, not {self.lse_square_scale}")
        _host.require_fp32_range(_NAME, "lse_square_scale", self.lse_square_scale)
        _host.require_fp32_range(_NAME, "label_smoothing", self.label_smoothing)


def check_class_weight(op: str, weight: torch.Tensor, classes: int, first_name: str, first: torch.Tensor) -> None:
    _host.require_tensor(op, "weight", weight)
    _host.require_same_device(op, "weight", weight, first_name, first)
    if weight.shape != (classes,):
        raise ValueError(f"{op}: weight must have shape [{classes}], not {list(weight.shape)}")
    if _host.needs_gradient(weight):
        raise ValueError(f"{op}: weight requires a gradient, and none is computed for it; detach it")
