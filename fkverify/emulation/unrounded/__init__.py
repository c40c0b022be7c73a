"""Runs a target with its roundings off, so that what is left of its error is its formula's.

Every float is held in float64: in registers, in memory and in torch's ops. The target sees its own dtypes, and its
tensors hold the float64 values rounded to those. Casts to integers stay, and so does a sum with a magic number.
A float that is only rounded by operations on its bits gets its value back.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Collection
from typing import Any

import ml_dtypes
import numpy as np
import torch
from torch import Tensor

from fkverify.emulation.arithmetic.formats import Array, is_float, round_to
from fkverify.emulation.core.sites import Site
from fkverify.emulation.unrounded import bits
from fkverify.emulation.unrounded.shadows import float_format
from fkverify.emulation.unrounded.torch_ops import TorchCall
from fkverify.emulation.unrounded.wide_mode import Values, WideMode
from fkverify.hooks import following
from fkverify.records.dtypes import FORMATS, Format

BY_BITS = "by bits"  # among the kept formats: roundings that are made by operations on bits
_BITS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}  # by size
# A constant such as 0.75 or 448 was written so. One with more significant bits was probably rounded to its type: one
# rounded to bf16 has so few in 1 case of 32.
_BITS_OF_A_ROUND_NUMBER = 3
_MOST_BITS_OF_AN_INPUT = 11  # in 16 bits: a value with more was computed, or given in fp32
_SMALLEST_MASK = 2.0**13  # a constant as large stands for infinity, and its digits do not matter
_REMEMBERED = 4  # arrays whose bits were read: a kernel may take several apart before it rebuilds any


def _may_have_been_rounded(x: Array, format: Format) -> Array:
    """Which of these constants were probably written with more digits than their format holds."""
    if format.bits == 32:
        return (x.astype(np.float32).view(np.uint32) & bits.LOW_BITS != 0) & (np.abs(x) < 2.0**127)
    with np.errstate(invalid="ignore"):
        is_small_integer = (x % 1 == 0) & (np.abs(x) < 128)  # which no 16-bit format makes of a fraction by chance
        return (np.abs(x) < _SMALLEST_MASK) & ~bits.has_at_most(x, _BITS_OF_A_ROUND_NUMBER) & ~is_small_integer


def _nudged(x: Array, format: Format, nudge: int) -> Array:
    """Constants, each moved by as much as its rounding may have. Bit `nudge` of a constant says which way.

    With -1 all grow, since two that are each other's inverse, as ln 2 and log2 e are, may differ in every low bit.
    """
    precision = ml_dtypes.finfo(format.torch_name).nmant + 1
    significand = np.ldexp(np.frexp(np.nan_to_num(x))[0], precision).astype(np.int64)
    step = np.where((2 * np.abs(significand) + 1) >> nudge + 1 & 1, 1.0, -1.0) * 2.0**-precision
    return x * (1 + np.where(_may_have_been_rounded(x, format), step, 0.0))


class RoundingsOff(WideMode):
    """The mode in which every operation is exact in float64, but for casts to the `kept_formats`."""

    def __init__(self, keeps: Collection[str], nudge: int | None = None) -> None:
        super().__init__()
        self.kept_formats, self.nudge = keeps, nudge
        self.has_undone_bits = False  # whether a rounding by operations on bits was switched off
        self._bits_read = collections.deque[Array](maxlen=_REMEMBERED)  # the floats, the latest first
        self._has_read_computed_bits = False

    def value(self, tensor: Tensor) -> Tensor:
        """A tensor's unrounded values, in float64."""
        with following.unwatched():
            if float_format(tensor.dtype) is None or tensor.is_cuda:  # a real GPU's memory has no shadow
                return tensor.detach().double()
            return torch.from_numpy(self.shadows.read(tensor))

    def scalar(self, value: Any, element: str) -> Array:
        return np.array([value], np.float64) if is_float(element) else super().scalar(value, element)

    def compute(self, site: Site, args: Values, as_on_a_gpu: Callable[[Values], Array]) -> Array:
        assert site.formula
        if self.kept_formats and site.format.name in self.kept_formats:
            return self.widen(as_on_a_gpu(args))
        return site.formula.function(*args)

    def _repeat(self, call: TorchCall) -> Any:
        """A copy of values that are exact as they are, as of a large input, needs nothing in float64."""
        is_a_copy = call.name in ("copy_", "clone") and len({tensor.dtype for tensor in call.tensors}) == 1
        if is_a_copy and not self.shadows.formats_of(call.tensors[-1].untyped_storage()):
            return self._as_it_is(call, call.run())
        return super()._repeat(call)

    def settle(self, call: TorchCall, args: Values, exact: list[Any], returned: Any) -> Any:
        for result, wide in zip(call.results(returned), exact, strict=True):
            if not isinstance(result, Tensor):
                return returned if isinstance(returned, tuple | list) else wide  # a number, as from `item`
            if format := float_format(result.dtype):
                stored = wide.to(result.dtype).contiguous().view(_BITS[result.element_size()]).numpy()
                self.shadows.write(result, None if format.name in self.kept_formats else wide.numpy(), rounded=stored)
            else:
                result.copy_(wide)
                self.shadows.note_write(result.untyped_storage(), None)
        return returned

    def constant(self, x: Array, format: str, where: Callable[[], str]) -> Array:
        x, kind = self.widen(x), FORMATS[format]
        if kind.bits > 32 or format in self.kept_formats:
            return x
        if kind.bits < 32 and (rounded := x[_may_have_been_rounded(x, kind)]).size:
            self.lose(f"the {format} constant {rounded[0]:g} in {where()}, which may have been rounded")
        return x if self.nudge is None else _nudged(x, kind, self.nudge)

    def read_bits(self, site: Site, x: Array) -> None:
        format = site.operand_format
        rounded = round_to(x, format.ir_name)
        is_lost = (rounded != x) & ~np.isnan(x) if format.bits < 32 else np.isinf(rounded) & np.isfinite(x)
        if is_lost.any():
            self.lose(f"the bits of a value that {format.name} cannot hold, at {site.where()}")
        self.take_for_integers(x)

    def take_for_integers(self, x: Array) -> None:
        self._bits_read.appendleft(x)
        if not self._has_read_computed_bits:
            self._has_read_computed_bits = not bits.has_at_most(x[np.isfinite(x)], _MOST_BITS_OF_AN_INPUT).all()

    def from_bits(self, site: Site, x: Array) -> Array:
        return self._rebuilt(x, self._bits_read, site.where)

    def take_for_floats(self, x: Array, format: Format, replaced: Array | None = None) -> Array:
        candidates = [*self._bits_read] if replaced is None else [replaced, *self._bits_read]
        wide = self._rebuilt(x, candidates, lambda: f"a {format.name} tensor")
        if wide is x and format.bits == 16 and self._has_read_computed_bits:  # they may be its halves, packed
            self.lose(f"{format.name} values that are written to memory as integers")
        return wide

    def _rebuilt(self, x: Array, candidates: Collection[Array], where: Callable[[], str]) -> Array:
        """Floats that were made of bits, as they were before if all that happened to them is a rounding."""
        if BY_BITS in self.kept_formats:
            return self.widen(x)
        for before in candidates:
            if bits.is_rounding(before, x):
                before = np.copysign(before.reshape(x.shape), x)
                self.has_undone_bits |= bool((before.astype(np.float32) != x).any())
                return np.where(np.isfinite(x), before, x)
        if any(bits.may_be_rounding(before, x) for before in candidates):
            self.lose(f"a rounding by operations on bits, at {where()}")
        return self.widen(x)


def roundings_off(
    keeps: Collection[str] = frozenset(), nudge: int | None = None
) -> contextlib.AbstractContextManager[RoundingsOff]:
    """A block, inside `emulate`, in which roundings are off.

    `keeps` names the quantised formats, such as "float8_e4m3fn", to which casts stay.
    With `nudge`, a small number, the kernels' constants are moved by one rounding, to show what that costs.
    """
    return RoundingsOff(keeps, nudge).active()
