"""Error in ULPs: `(got - exact) / ulp(exact)`, fractional, in the dtype of `got`, against the unrounded value.

- Subnormals: the ULP stops shrinking at the smallest subnormal, so a flushed result is charged for all that it lost.
- Overflow: an infinity counts as the next power of two after the largest finite value. It has no error if the exact
  value is at least that large.
- NaN: no error against a NaN, an infinite one against anything else. So has a finite answer to an infinite value.
- Signed zero: +0 and -0 are equal.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fkverify.references.model import chunks


def ulp(exact: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each float64 value. For integers it is 1."""
    if not dtype.is_floating_point:
        return torch.ones_like(exact, dtype=torch.float64)
    info = torch.finfo(dtype)
    size = exact.abs().nan_to_num_(nan=1.0).clamp_(info.tiny, info.max)
    return size.view(torch.int64).bitwise_and_(0x7FF0_0000_0000_0000).view(torch.float64).mul_(info.eps)


def signed_error(got: Tensor, exact: Tensor) -> Tensor:
    """got - exact by the rules above, with its sign turned so that positive is away from zero."""
    if not got.is_floating_point():  # float64 cannot tell all int64 values apart
        return (got.long() - exact.long()).double().mul_(torch.where(exact < 0, -1.0, 1.0))
    wide = got.double()
    error = wide - exact
    if not bool(error.isfinite().all()):
        beyond = 2.0 ** math.frexp(torch.finfo(got.dtype).max)[1] if got.dtype != torch.float64 else math.inf
        error = wide.clamp(-beyond, beyond) - exact
        agree = (wide.isinf() & (exact * wide.sign() >= beyond)) | (wide.isnan() & exact.isnan())
        error = error.masked_fill_(error.isnan(), math.inf).masked_fill_(agree, 0.0)
    return torch.where(exact < 0, -error, error)


def _as_exact(got: Tensor, exact: Tensor) -> Tensor:
    if not isinstance(got, Tensor) or not isinstance(exact, Tensor):
        raise TypeError(f"got and exact must be tensors, not {type(got).__name__} and {type(exact).__name__}")
    if not got.is_floating_point():
        raise TypeError(f"ULPs need a floating-point result, and got has dtype {got.dtype}")
    if exact.dtype != torch.float64:
        raise TypeError(f"exact must be float64, not {exact.dtype}: a rounded reference hides up to half a ULP")
    if got.shape != exact.shape:
        raise ValueError(f"got has shape {list(got.shape)} but exact has {list(exact.shape)}")
    return exact.detach().to(got.device)


def ulp_error(got: Tensor, exact: Tensor) -> Tensor:
    """Each element's error in ULPs, as float64. Correct rounding scores at most 0.5."""
    exact = _as_exact(got, exact)
    return signed_error(got.detach(), exact).abs_() / ulp(exact, got.dtype)


def assert_ulp(got: Tensor, exact: Tensor, max_ulp: float = 1.0) -> None:
    """Raises AssertionError, naming the worst element, unless every element is within `max_ulp`."""
    __tracebackhide__ = True
    if isinstance(got, Tensor) and isinstance(exact, Tensor) and got.shape != exact.shape:
        raise AssertionError(f"got has shape {list(got.shape)} but exact has {list(exact.shape)}")
    exact = _as_exact(got, exact)
    if not 0 <= max_ulp < math.inf:
        raise ValueError(f"max_ulp must be finite and not negative, not {max_ulp}")
    over, worst, at = 0, 0.0, []
    for where in chunks(got.shape, got.device) if got.numel() else ():
        errors = ulp_error(got[where], exact[where])
        over += int((errors > max_ulp).sum())
        if (largest := float(errors.max())) > worst:
            worst, at = largest, locate(int(errors.argmax()), errors.shape, where)
    if over:
        raise AssertionError(
            f"{worst:.4g} ULP, limit {max_ulp:g}, in {over} of {got.numel()} elements; "
            f"worst at {at}: got {got[tuple(at)].item():.9g}, exact {exact[tuple(at)].item():.9g}"
        )


def locate(flat: int, shape: torch.Size, where: tuple[slice, ...]) -> list[int]:
    """The index in the whole tensor of a chunk's `flat`-th element."""
    index = []
    for axis in reversed(range(len(shape))):
        flat, position = divmod(flat, shape[axis])
        index.append(position + (where[axis].start if axis < len(where) else 0))
    return index[::-1]
