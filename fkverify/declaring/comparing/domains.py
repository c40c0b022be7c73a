"""What an example shows about the values that a tensor may have."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fkverify.references.model import chunks

_ENOUGH = 8  # elements, from which a pattern is no chance
_MASK_SIZE = 1e4  # a negative number as large stands for -inf
_BELOW_ONE = 1 - 2.0**-8  # the nearest in bf16
_ROWS_AT_ONCE = 256
_MANY_ZEROS = 0.05  # a share that chance does not give: padding, or a triangle
# How rows may be normalised: what is then 1 for each of them, and how to make it so.
_NORMS: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]] = {
    "sum": (lambda x: x.sum(-1), lambda x: x / x.sum(-1, keepdim=True)),
    "length": (lambda x: x.norm(dim=-1), lambda x: x / x.norm(dim=-1, keepdim=True)),
    "log": (lambda x: x.exp().sum(-1), lambda x: x.log_softmax(-1)),
}


def _exactly(example: Tensor) -> Tensor:
    """Its values in fp32 where that holds them, since an example may be large."""
    return example if example.dtype == torch.float64 else example.float()


def _rms(x: Tensor) -> float:
    return math.sqrt(sum(float(x[where].double().square().sum()) for where in chunks(x.shape, x.device)) / x.numel())


def common_sign(x: Tensor) -> int:
    """1 if no element is negative, -1 if none is positive, and otherwise 0."""
    if bool((x >= 0).all()):
        return 1
    return -1 if bool((x <= 0).all()) else 0


def _norm(x: Tensor, eps: float) -> str | None:
    if not x.dim() or x.shape[-1] < 2:
        return None
    tolerance, rows = max(4 * eps, 1e-4), x.reshape(-1, x.shape[-1]).split(_ROWS_AT_ONCE)

    def holds(of: Callable[[Tensor], Tensor]) -> bool:
        return all(bool(((of(some.double()) - 1).abs() < tolerance).all()) for some in rows)

    return next((name for name, (of, _) in _NORMS.items() if holds(of)), None)


def _axes_of_a_pattern(x: Tensor) -> Iterator[tuple[int, ...]]:
    """The axes along which each of a tensor's patterns would not survive being cut or repeated.

    The patterns are halves or pairs that repeat, as in a table of angles; symmetry; copies; and running sums.
    """
    if x.numel() < _ENOUGH:
        return
    if x.shape[-1] % 2 == 0 and (torch.equal(*x.chunk(2, -1)) or torch.equal(x[..., ::2], x[..., 1::2])):
        yield (-1,)
    if x.dim() > 1 and x.shape[-1] == x.shape[-2] > 1 and torch.equal(x, x.mT):
        yield (-1,)
    for axis in range(x.dim()):
        if x.shape[axis] > 1 and (steps := x.narrow(axis, 1, x.shape[axis] - 1)).numel() >= _ENOUGH:
            before = x.narrow(axis, 0, x.shape[axis] - 1)
            rises, falls = int((steps > before).count_nonzero()), int((steps < before).count_nonzero())
            # A running sum may start again with each chunk.
            if min(rises, falls) <= (max(rises, falls) / 12 if steps.numel() >= 8 * _ENOUGH else 0):
                yield (axis,) if rises or falls else ()


def has_a_pattern(x: Tensor) -> bool:
    return next(_axes_of_a_pattern(_exactly(x)), None) is not None


def patterned_axes(example: Tensor) -> set[int]:
    """The axes of a float tensor that must keep their sizes. A triangle's are among them."""
    x = _exactly(example)
    if not x.numel() or bool((x == x.flatten()[0]).all()):
        return set()
    is_triangle = x.dim() > 1 and min(x.shape[-2:]) > 1 and not (x.triu(1).any() and x.tril(-1).any())
    return {*([-2, -1] if is_triangle else []), *(axis for axes in _axes_of_a_pattern(x) for axis in axes)}


def has_two_values(x: Tensor) -> bool:
    """Its first elements usually settle that, which spares sorting it."""
    return len(x.flatten()[:64].double().unique()) <= 2 and len(x.double().unique()) == 2


def _is_a_code(x: Tensor, is_narrow: bool) -> bool:
    """Whether it is a mask, or whole numbers, or powers of two. fp8 has so few values that those may be chance."""
    if x.numel() >= _ENOUGH / 2 and has_two_values(x):
        return True
    is_whole = not x.flatten()[:64].frac().any() and not x.frac().any()
    is_power = bool((x > 0).all()) and bool((x.frexp().mantissa == 0.5).all())
    return x.numel() >= _ENOUGH and not is_narrow and (is_power or (is_whole and float(x.abs().max()) < 2**24))


@dataclass(frozen=True, kw_only=True)
class Domain:
    """The values that a float tensor may have, as far as its example shows."""

    size: float = 1.0  # of a typical element. A power of two, so that another random example gives the same.
    sign: int = 0
    within_one: bool = False
    norm: str | None = None
    keeps_zeros: bool = False

    @staticmethod
    def of(example: Tensor) -> Domain | None:
        """The example's domain. None if its values must stay as they are."""
        if not example.is_floating_point() or not example.numel():
            return None
        x = _exactly(example)
        ordinary = x[x.isfinite() & (x > -_MASK_SIZE)] if has_masks(x) else x
        if not ordinary.numel() or (ordinary.numel() < x.numel() and len(ordinary.unique()) == 1):
            return None
        is_constant = bool((x == x.flatten()[0]).all())  # as a new module's weights are, which shows little
        if not is_constant and (_is_a_code(x, example.element_size() == 1) or has_a_pattern(x)):
            return None
        rms, zeros = _rms(ordinary), 1 - int(x.count_nonzero()) / x.numel()
        return Domain(
            size=2.0 ** round(math.log2(rms)) if 0 < rms < math.inf else 1.0,
            sign=common_sign(ordinary) if rms else 0,
            within_one=not is_constant and -1 <= float(ordinary.min()) <= float(ordinary.max()) <= 1,
            norm=None if is_constant else _norm(x, torch.finfo(example.dtype).eps),
            keeps_zeros=_MANY_ZEROS < zeros < 1 and example.element_size() > 1,
        )

    def confine(self, values: Tensor, example: Tensor) -> Tensor:
        """The nearest values in the domain. Both tensors are float64."""
        if self.sign and self.norm != "log":
            values = self.sign * values.abs()
        if self.within_one and not self.norm:
            values = values.tanh().clamp(-_BELOW_ONE, _BELOW_ONE)
        if self.keeps_zeros:
            values = values.masked_fill(example == 0, 0.0)
        if has_masks(example):
            values = torch.where(example.isfinite() & (example > -_MASK_SIZE), values, example)
        if self.norm:
            normalised = _NORMS[self.norm][1](values)
            values = torch.where(normalised.isnan().any(-1, keepdim=True), example, normalised)
        return values


def has_masks(x: Tensor) -> bool:
    """Whether it has elements that are not finite, or that are all one hugely negative number."""
    least, largest = map(float, x.aminmax()) if x.numel() else (0.0, 0.0)
    if not -math.inf < least <= largest < math.inf:
        return True
    return least <= -_MASK_SIZE and len(low := x[x <= -_MASK_SIZE]) > 1 and len(low.unique()) == 1
