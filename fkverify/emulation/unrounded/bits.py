"""Recognises a float that was rounded by operations on its bits, from its values before and after."""

from __future__ import annotations

import numpy as np

from fkverify.emulation.arithmetic.formats import Array

_FEWEST_KEPT, _MOST_KEPT = 8, 16  # significant bits: bf16's, and the first two parts of an fp32 value split into three
# A float that is rebuilt from another's bits, and is so near it but not equal, is that one rounded: to fp8 at worst.
_AS_NEAR_AS_A_ROUNDING = 2.0**-3
_COMPARED = 1024  # elements, of a larger tile
_SMALLEST = 2.0**-100  # nearer to fp32's subnormal numbers, fewer bits are kept
LOW_BITS = 0xFFF  # of an fp32 value. If it was rounded to fp32, they are all zero in 1 case of 4096


def has_at_most(x: Array, bits: int) -> Array:
    """Which floats have no more significant bits than that."""
    return np.ldexp(np.frexp(x)[0], bits) % 1 == 0


def _sizes(before: Array, after: Array) -> tuple[Array, Array]:
    """The magnitudes before and after, as fp32 holds them, in the lanes where that is an ordinary number or 0."""
    with np.errstate(over="ignore"):
        before = np.abs(before.astype(np.float32)).astype(np.float64).ravel()
    is_ordinary = np.isfinite(before) & ((before == 0) | (before > _SMALLEST))
    return before[is_ordinary], np.abs(after).ravel()[is_ordinary].astype(np.float64)


def _is_counting(before: Array, after: Array) -> bool:
    """Whether a small integer was added to the bits of a sum with a magic number, in which each bit counts 1.

    A rounding to TF32 or less would have cleared the low bits, or added more than they hold.
    """
    is_shifted, has_low_bits = np.frexp(before)[1] == 24, after % (LOW_BITS + 1) != 0
    return bool((is_shifted & has_low_bits & (np.abs(after - before) <= LOW_BITS)).all())


def _is_near(before: Array, after: Array) -> bool:
    return bool((np.abs(after - before) <= before * 2.0 ** (1 - _FEWEST_KEPT)).all())


def is_rounding(before: Array, after: Array) -> bool:
    """Whether each float of `after` is that of `before`, signs aside, rounded in any direction to bf16 or better."""
    if before.size != after.size:
        return False
    if after.size > _COMPARED and not _is_near(*_sizes(before.flat[:_COMPARED], after.flat[:_COMPARED])):
        return False  # most floats that are made of bits are nothing like it, and this is quick
    before, after = _sizes(before, after)
    is_changed = before != after
    if not is_changed.any():
        return before.size > 0
    before, after = before[is_changed], after[is_changed]
    is_shorter = has_at_most(after, _MOST_KEPT) & ~has_at_most(before, _FEWEST_KEPT)
    is_an_exponent = has_at_most(after, 1).all()  # as in a scale for fp8
    return bool(is_shorter.all() and not is_an_exponent) and _is_near(before, after) and not _is_counting(before, after)


def may_be_rounding(before: Array, after: Array) -> bool:
    """Whether `after` is as near to `before` as a coarser rounding would leave it, or one that also saturates."""
    if before.size != after.size:
        return False
    some = slice(None, None, after.size // _COMPARED + 1)
    before, after = _sizes(before.ravel()[some], after.ravel()[some])
    is_nonzero = (before != 0) & (after != 0)
    before, after = before[is_nonzero], after[is_nonzero]
    change = np.abs(after / before - 1)
    if not change.any() or has_at_most(after, 1).all():
        return False
    return bool(np.median(change) <= _AS_NEAR_AS_A_ROUNDING) and not _is_counting(before, after)
