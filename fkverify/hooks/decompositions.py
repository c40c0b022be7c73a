"""torch's own definitions of its fused ops in terms of simpler ones."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch._decomp
import torch._prims

from fkverify.errors import CannotVerify


def _variance(x: torch.Tensor, dims: list[int], correction: float | None = 1, **_: Any) -> torch.Tensor:
    squares = (x - x.mean(dims, keepdim=True)).square().sum(dims)
    return squares / (x.numel() // max(squares.numel(), 1) - (1 if correction is None else correction))


def decomposition(op: Any) -> Callable[..., Any] | None:
    if not (hasattr(torch._decomp, "decomposition_table") and hasattr(torch._prims.add, "impl_aten")):
        raise CannotVerify(f"torch {torch.__version__} is not supported: its decompositions have moved")
    if op is torch.ops.prims.var.default:  # torch defines it and its plain op by each other
        return _variance
    if getattr(op, "namespace", None) == "prims":  # the definitions' own primitives lead back to plain ops
        return getattr(op, "impl_aten", None)
    return torch._decomp.decomposition_table.get(op)
