"""What a study knows of one kernel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fkverify.records.contracts import Contract


class Planted(NamedTuple):
    """A bug that is made by changing `old` to `new` wherever it stands in a module."""

    what: str
    old: str
    new: str
    module: str = ""  # if it is not the kernel's own


class OwnTolerance(NamedTuple):
    """The tolerance of a library's own test: `allclose`'s two, or else a relative RMS error."""

    atol: float = 0.0
    rtol: float = 0.0
    rms: float | None = None

    def admits(self, got: Tensor, expected: Tensor) -> bool:
        got, expected = got.double(), expected.double()
        if self.rms is not None:
            return bool((got - expected).norm() <= self.rms * expected.norm())
        return torch.allclose(got, expected, atol=self.atol, rtol=self.rtol)


@dataclass(frozen=True)
class OutsideKernel:
    """Somebody else's kernel, with a reference, an example and the bugs to plant in it."""

    name: str
    source: str  # "module:attribute"
    reference: Callable[..., Any]
    example: Callable[[], tuple[Any, ...]]
    kwargs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    tolerance: OwnTolerance | None = field(default=None, kw_only=True)  # by default, `assert_close`'s for the dtype
    planted: tuple[Planted, ...] = field(default=(), kw_only=True)
    # Model-labelled: what is wrong with the kernel as it is, or with our verdict on it.
    fault: str = field(default="", kw_only=True)
    false_alarm: str = field(default="", kw_only=True)
    # What it does in silence that its reference does not, and the contract that allows that.
    limit: str = field(default="", kw_only=True)
    contract: Contract | None = field(default=None, kw_only=True)

    @property
    def library(self) -> str:
        return self.name.partition(" ")[0]


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0, mean: float = 0.0) -> Tensor:
    return (torch.randn(shape) * scale + mean).to(dtype)


def trained(*shape: int, dtype: torch.dtype = torch.bfloat16, scale: float = 1.0, mean: float = 0.0) -> Tensor:
    return normal(*shape, dtype=dtype, scale=scale, mean=mean).requires_grad_()
