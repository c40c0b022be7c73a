"""Runs a target with its roundings off, so that what is left of its error is its formula's.

Every float is held in float64: in registers, in memory and in torch's ops. The target sees its own dtypes, and its
tensors hold the float64 values rounded to those. Casts to integers stay, and so does a sum with a magic number.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array, is_float, round_to
from fkverify.emulation.core.sites import Site
from fkverify.emulation.unrounded.shadows import float_format
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.emulation.unrounded.wide_mode import Values, WideMode
from fkverify.hooks import following
from fkverify.records.dtypes import FORMATS

_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}  # by size
# A constant such as 0.75 or 448 was written so. One with more significant bits was probably rounded to its type: one
# rounded to bf16 has so few in 1 case of 32.
_BITS_OF_A_ROUND_NUMBER = 3
_SMALLEST_MASK = 2.0**13  # a constant as large stands for infinity, and its digits do not matter
# A float that is rebuilt from another's bits, and is so near it but not equal, is that one rounded: to fp8 at worst.
_AS_NEAR_AS_A_ROUNDING = 2.0**-3
_COMPARED = 1024  # elements, of a larger tile
_LOW_BITS = 0xFFF  # of an fp32 constant. If it was rounded, they are all zero in 1 case of 4096


def _nudged(x: Array, nudge: int) -> Array:
    """fp32 constants, each moved by as much as its rounding may have. Bit `nudge` of a constant says which way."""
    bits = x.astype(np.float32).view(np.uint32)
    step = np.where(bits >> nudge & 1, 2.0**-24, -(2.0**-24))
    return x.astype(np.float64) * (1 + np.where((bits & _LOW_BITS != 0) & (np.abs(x) < 2.0**127), step, 0.0))


def _is_counting(before: Array, after: Array) -> bool:
    """Whether a small integer was added to the bits of a sum with a magic number, in which each bit counts 1.

    A rounding to TF32 or less would have cleared the low bits, or added more than they hold.
    """
    is_shifted, has_low_bits = np.frexp(before)[1] == 24, after % (_LOW_BITS + 1) != 0
    return bool((is_shifted & has_low_bits & (np.abs(after - before) <= _LOW_BITS)).all())


class RoundingsOff(WideMode):
    """The mode in which every operation is exact in float64, but for casts to the `kept_formats`."""

    def __init__(self, keeps: Collection[str], nudge: int | None = None) -> None:
        super().__init__()
        self.kept_formats, self.nudge = keeps, nudge
        self._last_read = np.empty(0)  # the floats whose bits a kernel read last

    def value(self, tensor: Tensor) -> Tensor:
        """Its values in float64."""
        with following.unwatched():
            if float_format(tensor.dtype) is None:
                return tensor.detach().double()
            return torch.from_numpy(self.shadows.read(tensor))

    def scalar(self, value: Any, element: str) -> Array:
        return np.array([value], np.float64) if is_float(element) else super().scalar(value, element)

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        assert site.formula
        if self.kept_formats and site.format.name in self.kept_formats:
            return self.widen(as_on_a_gpu(args))
        return site.formula.function(*args)

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        for result, wide in zip(call.results(returned), exact, strict=True):
            if not isinstance(result, Tensor):
                return returned if isinstance(returned, tuple | list) else wide  # a number, as from `item`
            if format := float_format(result.dtype):
                bits = wide.to(result.dtype).contiguous().view(_BITS[result.element_size()]).numpy()
                self.shadows.write(result, None if format.name in self.kept_formats else wide.numpy(), rounded=bits)
            else:
                result.copy_(wide)
                self.shadows.note_write(result.untyped_storage(), None)
        return returned

    def constant(self, x: Array, format: str, where: Callable[[], str]) -> Array:
        if FORMATS[format].bits < 32 and format not in self.kept_formats:
            self._lose_if_rounded(x, format, where)
        if FORMATS[format].bits == 32 and self.nudge is not None:
            return _nudged(x, self.nudge)
        return self.widen(x)

    def _lose_if_rounded(self, x: Array, format: str, where: Callable[[], str]) -> None:
        x = x[np.abs(x) < _SMALLEST_MASK].astype(np.float64)
        is_small_integer = (x % 1 == 0) & (np.abs(x) < 128)  # which no 16-bit format makes of a fraction by chance
        rounded = x[(np.ldexp(np.frexp(x)[0], _BITS_OF_A_ROUND_NUMBER) % 1 != 0) & ~is_small_integer]
        if rounded.size:
            self.lose(f"the {format} constant {rounded[0]:g} in {where()}, which may have been rounded")

    def read_bits(self, site: Site, x: Array) -> None:
        format = site.operand_format
        self._last_read = rounded = round_to(x, format.ir_name)
        if format.bits < 32:
            is_lost = (rounded != x) & ~np.isnan(x)
        else:
            is_lost = np.isinf(rounded) & np.isfinite(x)
        if is_lost.any():
            self.lose(f"the bits of a value that {format.name} cannot hold, at {site.where()}")

    def from_bits(self, site: Site, x: Array) -> Array:
        if x.shape == self._last_read.shape:
            some = slice(None, None, x.size // _COMPARED + 1)
            before, after = np.abs(self._last_read.ravel()[some]), np.abs(x.ravel()[some])
            is_normal = np.isfinite(before) & (after != 0) & (before != 0)
            change = np.abs(after[is_normal] / before[is_normal] - 1)
            is_power_of_two = np.frexp(after[is_normal])[0] == 0.5  # an exponent was taken, and no value
            is_near = not is_power_of_two.all() and change.any() and np.median(change) <= _AS_NEAR_AS_A_ROUNDING
            if is_near and not _is_counting(before[is_normal], after[is_normal]):
                self.lose(f"a rounding by operations on bits, at {site.where()}")
        return self.widen(x)


def roundings_off(
    keeps: Collection[str] = frozenset(), nudge: int | None = None
) -> contextlib.AbstractContextManager[RoundingsOff]:
    """For use inside `emulate`. `keeps` names the quantised formats, such as "float8_e4m3fn", to which casts stay.

    With `nudge`, a small number, the kernels' fp32 constants are moved by one rounding, to show what that costs.
    """
    return RoundingsOff(keeps, nudge).active()
