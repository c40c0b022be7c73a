"""`route` in Triton.

Both scorings are written as exp(a) * r: softmax has a = x and r = 1, sigmoid a = min(x, 0) and r = 1 / (1 + exp(-|x|)).
A weight is such a term over a sum of them, each taken relative to the largest a in the sum. So no sum underflows,
however low the chosen scores are, and the subtraction's rounding error is carried into the exponential.

Without a bias the choice is made on the logits, and is exact.

Errors, in u = 2**-24: a term 4.2 (sigmoid: 7), the sum 1 for each level of its tree, the division 1.
"""

import triton
import triton.language as tl

from fkverify.kernels._math import add_compensated, even_exponent, exp_over_power, times_even_power

_FLOOR = tl.constexpr(-200.0)  # its exponential is 0 in fp32
_TAKEN = tl.constexpr(-(2**31))  # the rank of an expert that has been chosen, or does not exist
_ALL_BUT_SIGN = tl.constexpr(0x7FFFFFFF)  # also the largest int32


@triton.jit
def _exp_difference(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """exp(a - b). What the subtraction loses comes back to first order: exp(d + lost) = exp(d) * (1 + lost)."""
    difference, lost = add_compensated(a, 0.0, -b)
    near = tl.maximum(difference, _FLOOR, propagate_nan=tl.PropagateNan.ALL)
    n = even_exponent(near)
    mantissa = exp_over_power(near, n)
    return times_even_power(tl.where(difference > _FLOOR, tl.fma(mantissa, lost, mantissa), mantissa), n)


@triton.jit
def _sigmoid_denominator(x: tl.tensor) -> tl.tensor:
    return 1.0 + _exp_difference(-tl.abs(x), 0.0)


@triton.jit
def _scores(x: tl.tensor, among: tl.tensor, SIGMOID: tl.constexpr, SUM_TO_ONE: tl.constexpr) -> tl.tensor:
    """0 outside `among`."""
    a = tl.where(among, tl.where(x > 0, 0.0, x) if SIGMOID else x, float("-inf"))
    top = tl.max(a) if SUM_TO_ONE else 0.0
    terms = _exp_difference(a, top)
    if SIGMOID:
        terms = tl.div_rn(terms, _sigmoid_denominator(x))
    terms = tl.where(among, terms, 0.0)
    if SUM_TO_ONE:
        terms = tl.div_rn(terms, tl.sum(terms))
    return terms


@triton.jit
def _ordered(key: tl.tensor) -> tl.tensor:
    """Integers in the order of the floats, with both zeros equal and NaN first. None is as low as _TAKEN."""
    bits = key.to(tl.int32, bitcast=True)
    size = tl.where(key != key, _ALL_BUT_SIGN, bits & _ALL_BUT_SIGN)
    return tl.where(key < 0, -size, size)


@triton.jit
def _row(
    logits: tl.tensor, token_stride: tl.tensor, step: tl.tensor, experts: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """This program's logits in fp32, its token, the experts, and which of those exist."""
    token, expert = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    inside = expert < experts
    x = tl.load(logits + token * token_stride + expert.to(tl.int64) * step, inside, other=0.0)
    return x.to(tl.float32), token, expert, inside


# Triton would compile again for each of these that is 1, or a multiple of 16.
_UNSPECIALISED = ["token_stride", "experts", "top_k"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=["logits"])
def route_kernel(
    logits: tl.tensor,
    token_stride: tl.tensor,
    step: tl.tensor,
    bias: tl.tensor,
    weights: tl.tensor,
    indices: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    x, token, expert, inside = _row(logits, token_stride, step, experts, WIDTH)
    key = x
    if bias is not None:
        key = _scores(x, inside, SIGMOID, not SIGMOID) + tl.load(bias + expert, inside, other=0.0)
    waiting = tl.where(inside, _ordered(key), _TAKEN)
    place = tl.full((WIDTH,), -1, tl.int32)  # of each expert among the chosen
    for k in range(top_k):
        best = tl.min(tl.where(waiting == tl.max(waiting), expert, WIDTH))  # the lowest index of a tie
        place, waiting = tl.where(expert == best, k, place), tl.where(expert == best, _TAKEN, waiting)
    chosen = inside & (place >= 0)
    scores = _scores(x, chosen if RENORMALIZE else inside, SIGMOID, RENORMALIZE or not SIGMOID)
    tl.store(weights + token * top_k + place, scores, chosen)
    tl.store(indices + token * top_k + place, expert, chosen)


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=["logits", "d_weights"])
def route_gradient_kernel(
    logits: tl.tensor,
    token_stride: tl.tensor,
    step: tl.tensor,
    indices: tl.tensor,
    d_weights: tl.tensor,
    d_logits: tl.tensor,
    experts: tl.tensor,
    top_k: tl.tensor,
    SIGMOID: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """w * (g - sum of w * g) for weights that sum to 1, and otherwise w * g; for sigmoid, times sigmoid(-x)."""
    x, token, expert, inside = _row(logits, token_stride, step, experts, WIDTH)
    chosen, upstream = tl.zeros((WIDTH,), tl.int1), tl.zeros((WIDTH,), tl.float32)
    for k in range(top_k):
        here = expert == tl.load(indices + token * top_k + k)
        chosen |= here
        upstream = tl.where(here, tl.load(d_weights + token * top_k + k), upstream)
    among = chosen if RENORMALIZE or SIGMOID else inside
    scores = _scores(x, among, SIGMOID, RENORMALIZE or not SIGMOID)
    if RENORMALIZE or not SIGMOID:
        upstream -= tl.sum(scores * upstream)
    gradient = scores * upstream
    if SIGMOID:
        gradient *= _scores(-x, among, SIGMOID=True, SUM_TO_ONE=False)
    tl.store(d_logits + token * experts + expert, tl.where(among, gradient, 0.0), inside)
