"""The arithmetic of cross-entropy. Errors are relative, in units of u = 2**-24.

For a row z with target t, the scan finds the sum of the other classes,

    sum over j != t of exp(z[j] - base)  =  others * 2**n

- The target stays out of the sum, so that a confident row's loss, log1p(others / target), and its target's gradient,
  -others / all, are found without cancellation.
- The running reference is the even integer n, not the running maximum. Moving it multiplies by a power of two, which
  is exact, and `exp_over_power` takes it from an unrounded product. The terms that matter are good to 3.2 u.
- `base` is 0, unless the row's maximum is past 2**16, where n cannot follow it. Such a row is scanned again with its
  maximum as the base, and that subtraction is exact for every term that matters.

With k[j] = weight[j] / classes, label smoothing needs the sum of k[j] * (lse - z[j]). It is kept as
mass * (lse - top) + spread, where mass sums k[j] and spread sums k[j] * (top - z[j]): no term is negative.

The gradient of an entry is exp(z[j] - base) / 2**n times one factor for its row, less its share of the smoothing.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fkverify.kernels._math import (
    LN2_HIGH,
    LN2_LOW,
    LOG2E_HIGH,
    add_compensated,
    even_exponent,
    exp_over_power,
    exponent_of,
    reciprocal,
    times_even_power,
    times_power,
)

LARGEST_WITHOUT_BASE = tl.constexpr(2.0**16)  # past this, the low part of log2(e) moves a term's exponent visibly
NEGLIGIBLE = tl.constexpr(-(2.0**20))  # a logit here is as good as -inf beside any maximum that needs no base
LOWEST = tl.constexpr(-3.4028234663852886e38)  # of fp32: a maximum starts here, as -inf less -inf would be NaN


class Cap(NamedTuple):
    limit: tl.tensor
    inverse: tl.tensor


class Smoothing(NamedTuple):
    epsilon: tl.tensor
    kept: tl.tensor  # 1 - epsilon
    per_class: tl.tensor  # 1 / classes


class ScanTile(NamedTuple):
    """A vector of a row for each lane, which is a thread."""

    z: tl.tensor  # less the base, and -inf outside the row
    inside: tl.tensor
    is_target: tl.tensor
    share: tl.tensor  # k


class Scan(NamedTuple):
    """The running sums of a row, or of a part of one."""

    base: tl.tensor
    top: tl.tensor  # the maximum, less the base
    n: tl.tensor
    others: tl.tensor
    mass: tl.tensor
    spread: tl.tensor


class Record(NamedTuple):
    """What a row's gradient follows from."""

    base: tl.tensor
    all_n: tl.tensor
    total: tl.tensor  # the sum with the target in it is total * 2**all_n
    n: tl.tensor
    others: tl.tensor
    pull: tl.tensor  # the weight of the target's term in the loss
    push: tl.tensor  # that of all classes alike, from the smoothing
    z_slope: tl.tensor  # the z-loss's derivative by the log of the sum


class Upstreams(NamedTuple):
    """What multiplies the gradient of a row's loss, and of its z-loss. A mean gives them different denominators."""

    loss: tl.tensor
    z_loss: tl.tensor


class RowFactors(NamedTuple):
    """What the entries of a row's gradient share."""

    base: tl.tensor
    all_n: tl.tensor
    factor: tl.tensor
    upstream: tl.tensor


@triton.jit
def capped(stored: tl.tensor, cap: Cap) -> tl.tuple:
    """z = c * tanh(x / c), good to 4 u, and dz/dx. With no `cap`, z is x.

    `tanh.approx` would be good to about 190 u, and the exponential form alone loses a small x to cancellation.
    """
    z = stored.to(tl.float32)
    slope = 1.0
    if cap is not None:
        limit, inverse = cap
        y = z * inverse
        e = tl.exp2(tl.abs(y) * (-2 * LOG2E_HIGH))
        r = reciprocal(1.0 + e)
        slope = 4.0 * (e * r) * r  # not 1 - tanh**2, which cancels
        far = tl.fma(e * r, -2.0 * limit, limit)  # |z|, for |y| >= 1
        s = y * y  # a minimax fit of (tanh(y) / y - 1) / s for |y| <= 1, good to 0.09 u
        p = tl.fma(tl.fma(tl.fma(s, -0.00035845168, 0.0023013635), s, -0.007946105), s, 0.021486657)
        p = tl.fma(tl.fma(tl.fma(p, s, -0.0538798), s, 0.13332345), s, -0.33333296)
        sign = z.to(tl.uint32, bitcast=True) & 0x80000000  # `far` takes the sign bit of x
        z = tl.where(
            s < 1.0, tl.fma(z * s, p, z), (far.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)
        )
    return z, slope


@triton.jit
def term(z: tl.tensor, n: tl.tensor, FINE: tl.constexpr) -> tl.tensor:
    """exp(z) / 2**n, for a sum whose largest term is near 1.

    Where the exponential's argument is past 2, its rounding swallows the low part of log2(e), always to the same side.
    That would show in an fp32 gradient as a bias, so a `FINE` term has its own exponent, as an entry of that has.
    """
    if FINE:
        near_z = tl.maximum(z, NEGLIGIBLE, propagate_nan=tl.PropagateNan.ALL)
        own_n = even_exponent(near_z)
        result = exp_over_power(near_z, own_n) * tl.exp2(own_n - n)
    else:
        result = exp_over_power(z, n)
    return result


@triton.jit
def _lane_max(tiles: tl.tuple) -> tl.tensor:
    largest = tiles[0]
    for index in tl.static_range(1, len(tiles)):
        largest = tl.maximum(largest, tiles[index])
    return tl.max(largest, 1)


@triton.jit
def _lane_sum(tiles: tl.tuple) -> tl.tensor:
    total = tiles[0]
    for index in tl.static_range(1, len(tiles)):
        total += tiles[index]
    return tl.sum(total, 1)


@triton.jit
def empty_lanes(LANES: tl.constexpr) -> tl.tuple:
    """(top, n, others, what rounding lost of others, mass, spread) for each thread."""
    zero = tl.zeros((LANES,), tl.float32)
    return zero + LOWEST, zero + NEGLIGIBLE, zero, zero, zero, zero


@triton.jit
def absorb(lanes: tl.tuple, tiles: tl.tuple, SMOOTH: tl.constexpr, FINE: tl.constexpr) -> tl.tuple:
    """Adds some `ScanTile`s.

    A lane is a thread, and reduces only its own elements, so the loop around this needs no barrier.
    """
    top, n, others, lost, mass, spread = lanes
    rivals = [tl.where(tile.is_target, float("-inf"), tile.z) for tile in tiles]
    best_rival = _lane_max(rivals)
    if SMOOTH:
        new_top = tl.maximum(top, _lane_max([tile.z for tile in tiles]))
        distances = [tl.where(tile.inside, tile.share * (new_top[:, None] - tile.z), 0.0) for tile in tiles]
        spread = tl.fma(mass, new_top - top, spread) + _lane_sum(distances)
        shares = [tl.where(tile.inside, tile.share, 0.0) for tile in tiles]  # with no weights, one for a whole vector
        mass += _lane_sum(shares) * (rivals[0].shape[1] // shares[0].shape[1])
        top = new_top
    else:
        top = tl.maximum(top, best_rival)
    new_n = tl.maximum(n, even_exponent(best_rival))
    rescale = tl.exp2(n - new_n)
    added = _lane_sum([term(z, new_n[:, None], FINE) for z in rivals])
    others, lost = add_compensated(others * rescale, lost * rescale, added)
    return top, new_n, others, lost, mass, spread


@triton.jit
def merge_lanes(lanes: tl.tuple, target_z: tl.tensor, SMOOTH: tl.constexpr) -> tl.tuple:
    """(top, n, others, mass, spread) of all threads together."""
    top, n, others, lost, mass, spread = lanes
    all_top, all_n = tl.maximum(tl.max(top), target_z), tl.max(n)
    all_mass, all_spread = 0.0, 0.0
    if SMOOTH:
        all_mass, all_spread = tl.sum(mass), tl.sum(tl.fma(mass, all_top - top, spread))
    return all_top, all_n, tl.sum((others + lost) * tl.exp2(n - all_n)), all_mass, all_spread


@triton.jit
def merge_parts(parts: Scan) -> Scan:
    """Joins the scans of a row's parts, which lie along axis 1. With equal bases, only the sums round."""
    base, top, n, others, mass, spread = parts
    all_base = tl.max(tl.where(top + base == tl.max(top + base, 1)[:, None], base, LOWEST), 1)
    shift = base - all_base[:, None]
    near_shift = tl.clamp(shift, NEGLIGIBLE, -NEGLIGIBLE)
    shift_n = even_exponent(near_shift)
    all_n = tl.max(tl.where(others == 0, NEGLIGIBLE, n + shift_n), 1)
    weights = exp_over_power(near_shift, shift_n) * tl.exp2(tl.minimum(n + shift_n - all_n[:, None], 0.0))
    all_top = tl.max(top + shift, 1)
    spread += tl.where(mass == 0, 0.0, mass * (all_top[:, None] - (top + shift)))
    return Scan(
        base=all_base,
        top=all_top,
        n=all_n,
        others=tl.sum(others * weights, 1),
        mass=tl.sum(mass, 1),
        spread=tl.sum(spread, 1),
    )


@triton.jit
def _log_ratio(mantissa: tl.tensor, n: tl.tensor, z: tl.tensor) -> tl.tensor:
    """log(mantissa * 2**n) - z. The large terms meet unrounded."""
    return tl.fma(n, LN2_HIGH, -z) + tl.fma(n, LN2_LOW, tl.log(mantissa))


@triton.jit
def conclude(
    scan: Scan, target_z: tl.tensor, target_weight: tl.tensor, smoothing: Smoothing, z_scale: tl.tensor
) -> tl.tuple:
    """A row's loss, its z-loss, and its `Record`."""
    base, top, n, others, mass, spread = scan
    z = target_z - base
    near_z = tl.maximum(z, NEGLIGIBLE, propagate_nan=tl.PropagateNan.ALL)
    target_n = even_exponent(near_z)
    target = exp_over_power(near_z, target_n)

    all_n = tl.maximum(n, target_n)
    total = others * tl.exp2(n - all_n) + target * tl.exp2(target_n - all_n)
    odds = times_even_power(tl.div_rn(others, target), n - target_n)
    # libdevice flushes subnormal values, and past 2**40 the odds may overflow while log1p is just log.
    nll = tl.where(odds < 2.0**-30, odds, tl.where(odds < 2.0**40, libdevice.log1p(odds), _log_ratio(total, all_n, z)))
    lse = tl.where(odds < 1.0, target_z + nll, base + _log_ratio(total, all_n, 0.0))

    pull = smoothing.kept * target_weight
    push = smoothing.epsilon * mass
    loss = pull * nll
    smoothed = smoothing.epsilon * tl.fma(mass, tl.where(odds < 1.0, nll, _log_ratio(total, all_n, top)), spread)
    loss = tl.where(smoothing.epsilon > 0, loss + smoothed, loss)
    z_loss = tl.where(z_scale > 0, z_scale * lse * lse, 0.0)
    z_slope = tl.where(z_scale > 0, 2.0 * z_scale * lse, 0.0)
    record = Record(base=base, all_n=all_n, total=total, n=n, others=others, pull=pull, push=push, z_slope=z_slope)
    return loss, z_loss, record


@triton.jit
def entry_gradient(z: tl.tensor, base: tl.tensor, all_n: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """factor * exp(z - base) / 2**all_n, good to 4.2 u. Every entry gets its own exponent, so none is flushed."""
    near_z = tl.maximum(z - base, NEGLIGIBLE)
    n = even_exponent(near_z)
    return times_even_power(exp_over_power(near_z, n) * factor, n - all_n)


@triton.jit
def coarse_entry_gradient(
    z: tl.tensor, base: tl.tensor, all_n: tl.tensor, factor: tl.tensor, share: tl.tensor
) -> tl.tensor:
    """`entry_gradient` in half the instructions, for a result that goes straight into 16 bits.

    The whole row has one exponent, so the exponential's argument is large, and its two roundings cost up to 0.003 ULP.
    Part of the factor's exponent moves into it: enough that only what bf16 rounds to 0 is flushed or, if a `share` of
    the smoothing will be subtracted, so that the argument is small wherever that cancels.
    """
    # At most 100 moves, so that the exponential cannot overflow. The 10 more reach from fp32's least normal number,
    # 2**-126, to past half of bf16's least subnormal one. A share below 2**-120 cancels nothing that is not flushed.
    exponent = exponent_of(factor)
    if share is None:
        moved = tl.minimum(exponent, 100) + 10
    else:
        moved = tl.minimum(tl.maximum(exponent - tl.maximum(exponent_of(share), -120), 0), 100)
    return exp_over_power(z - base, all_n - moved.to(tl.float32)) * times_power(factor, -moved)


@triton.jit
def row_factors(record: Record, upstreams: Upstreams) -> RowFactors:
    base, all_n, total, _, _, pull, push, z_slope = record
    upstream, z_upstream = upstreams
    factor = tl.div_rn(tl.fma(upstream, pull + push, z_upstream * z_slope), total)
    return RowFactors(base=base, all_n=all_n, factor=factor, upstream=upstream)


@triton.jit
def rival_gradient(
    stored: tl.tensor, share: tl.tensor, row: RowFactors, cap: Cap, smoothing: Smoothing, FINE: tl.constexpr
) -> tl.tensor:
    """The gradient of a class that is not the target.

    `share` is its k, or None with no smoothing.

    It must be `FINE` for fp32, and if k varies along the row.
    """
    base, all_n, factor, upstream = row
    z, slope = capped(stored, cap)
    if FINE:
        gradient = entry_gradient(z, base, all_n, factor)
    else:
        taken = None if share is None else upstream * smoothing.epsilon * share
        gradient = coarse_entry_gradient(z, base, all_n, factor, taken)
    if share is not None:
        gradient = tl.fma(-upstream * smoothing.epsilon, share, gradient)
    return gradient * slope


@triton.jit
def target_gradient(
    stored: tl.tensor, share: tl.tensor, record: Record, upstreams: Upstreams, cap: Cap, smoothing: Smoothing
) -> tl.tensor:
    """The gradient of the target. Its own term, p - 1, is taken as -others / all, which does not cancel."""
    base, all_n, total, n, others, pull, push, z_slope = record
    upstream, z_upstream = upstreams
    z, slope = capped(stored, cap)
    repulsion = entry_gradient(z, base, all_n, tl.div_rn(tl.fma(upstream, push, z_upstream * z_slope), total))
    gradient = repulsion - times_even_power(upstream * pull * tl.div_rn(others, total), n - all_n)
    if share is not None:
        gradient = tl.fma(-upstream * smoothing.epsilon, share, gradient)
    return gradient * slope
