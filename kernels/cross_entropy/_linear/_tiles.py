"""What `linear_cross_entropy` does with tiles of logits. Rows are in the order of `_rows.order_kernel` here.

For each row, a tile's *rivals* are its classes other than the target. A tile leaves their maximum `top` and the sum of
their terms exp(z - top). With label smoothing it also leaves `mass` and `spread`, as `_formulas` defines them.

A term that is kept is scaled to the top of fp16's range. It has 11 bits down to 2**-29 of the tile's largest, and is 0
below 2**-40 of it. With a soft cap it is kept times the cap's slope.

The plain exponential is enough: its error, 1.25 |z - top| u, is below what the summation has put into z.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fkverify.kernels._blocks import column_pieces
from fkverify.kernels._math import LOG2E_HIGH
from fkverify.kernels._product import Corner
from fkverify.kernels.cross_entropy import _formulas as formulas

TOP, OTHERS, MASS, SPREAD = (tl.constexpr(field) for field in range(4))  # of a tile's part of a row
# The planes that `_rows.factors_kernel` writes. An entry's gradient is exp(z - base) * factor - taken * share.
BASE, FACTOR, TAKEN, AT_TARGET = (tl.constexpr(plane) for plane in range(4))
KEPT_SCALE = tl.constexpr(2.0**15)


class Logits(NamedTuple):
    """What gives a product's sums their meaning."""

    end: tl.tensor  # of this launch's range. The kernel adds it, so that it is not compiled for each kind of number.
    first_class: tl.tensor
    labels: tl.tensor  # each row's target, or -1
    bias: tl.tensor
    weights: tl.tensor  # of the classes, if there is smoothing
    pitch: tl.tensor  # of the planes that have a number for each row: the rows, in whole tiles
    cap: tl.tuple
    per_class: tl.tensor  # 1 / classes, or None with no smoothing


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2E_HIGH)


@triton.jit
def _shares(logits: Logits, column: tl.tensor) -> tl.tensor:
    share = tl.cast(logits.per_class, tl.float32)
    if logits.weights is not None:
        share *= tl.load(logits.weights + column, column < logits.end, other=0.0)
    return share


@triton.jit
def _piece(logits: Logits, pieces: tl.tuple, at: tl.constexpr, corner: Corner) -> tl.tuple:
    """The classes of one of `column_pieces`, and its logits before the cap."""
    WIDTH: tl.constexpr = pieces[at].shape[1]
    column, piece = logits.first_class + corner.column + at * WIDTH + tl.arange(0, WIDTH)[None, :], pieces[at]
    if logits.bias is not None:
        piece += tl.load(logits.bias + column, column < logits.end, other=0.0)
    return column, piece


@triton.jit
def cap_of(cap: tl.tuple) -> tl.tuple:
    return None if cap is None else (tl.cast(cap[0], tl.float32), tl.cast(cap[1], tl.float32))


@triton.jit
def scan(sums: tl.tensor, corner: Corner, outs: tl.tuple, extras: tl.tuple, BLOCKING: tl.constexpr) -> None:
    """The forward epilogue. `parts` is [tiles across, fields, pitch]. The terms go to `outs[0]`, if there is one."""
    logits, parts, target_logits = Logits(extras[0][0] + corner.columns, *extras[0]), extras[1], extras[2]
    row, first = corner.row + tl.arange(0, BLOCKING.rows), logits.first_class + corner.column
    label, pieces = tl.load(logits.labels + row), column_pieces(sums, BLOCKING.piece)
    top, target_logit = tl.full(row.shape, formulas.LOWEST, tl.float32), tl.zeros(row.shape, tl.float32)
    rivals: tl.tuple = ()
    slopes: tl.tuple = ()
    for at in tl.static_range(len(pieces)):
        column, stored = _piece(logits, pieces, at, corner)
        is_target = column == label[:, None]
        target_logit += tl.sum(tl.where(is_target, stored, 0.0), 1)
        z, slope = formulas.capped(stored, None if logits.cap is None else cap_of(logits.cap))
        z = tl.where(is_target | (column >= logits.end), float("-inf"), z)
        top, rivals, slopes = tl.maximum(top, tl.max(z, 1)), rivals + (z,), slopes + (slope,)  # noqa: RUF005

    others, mass, spread = tl.zeros_like(top), tl.zeros_like(top), tl.zeros_like(top)
    for at in tl.static_range(len(pieces)):
        term = exp(rivals[at] - top[:, None])
        others += tl.sum(term, 1)
        if outs[0] is not None:
            kept = (term * (slopes[at] * KEPT_SCALE)).to(tl.float16)
            outs[0].store([corner.column + at * BLOCKING.piece, corner.row], kept.T)
        if logits.per_class is not None:
            column = first + at * BLOCKING.piece + tl.arange(0, BLOCKING.piece)[None, :]
            is_rival, share = (column != label[:, None]) & (column < logits.end), _shares(logits, column)
            mass += tl.sum(tl.where(is_rival, share, 0.0), 1)
            spread += tl.sum(tl.where(is_rival, share * (top[:, None] - rivals[at]), 0.0), 1)

    FIELDS: tl.constexpr = 2 if logits.per_class is None else 4
    part, fields = parts + (first // BLOCKING.columns * FIELDS).to(tl.int64) * logits.pitch, (top, others, mass, spread)
    for field in tl.static_range(FIELDS):
        tl.store(part + field * logits.pitch.to(tl.int64) + row, fields[field])
    tl.store(target_logits + row, target_logit, (label >= first) & (label < first + BLOCKING.columns))


@triton.jit
def _row_factors(logits: Logits, factors: tl.tensor, row: tl.tensor) -> tl.tuple:
    """The four planes, and the label."""
    planes: tl.tuple = [
        tl.load(factors + plane * logits.pitch.to(tl.int64) + row) for plane in (BASE, FACTOR, TAKEN, AT_TARGET)
    ]
    return planes + (tl.load(logits.labels + row),)  # noqa: RUF005


@triton.jit
def _finished(
    repulsion: tl.tensor, slope: tl.tensor, logits: Logits, column: tl.tensor, row_factors: tl.tuple
) -> tl.tensor:
    """The gradient, from its term that is proportional to the softmax."""
    _, _, taken, at_target, label = row_factors
    if logits.per_class is not None:
        repulsion -= taken * _shares(logits, column)
    return tl.where(column == label, at_target, tl.where(label >= 0, repulsion * slope, 0.0))


@triton.jit
def differentiate(sums: tl.tensor, corner: Corner, outs: tl.tuple, extras: tl.tuple, BLOCKING: tl.constexpr) -> None:
    """The epilogue that makes the gradient of logits that were computed again."""
    logits, pieces = Logits(extras[0][0] + corner.columns, *extras[0]), column_pieces(sums, BLOCKING.piece)
    row_factors = _row_factors(logits, extras[1], corner.row + tl.arange(0, BLOCKING.rows)[:, None])
    for at in tl.static_range(len(pieces)):
        column, stored = _piece(logits, pieces, at, corner)
        z, slope = formulas.capped(stored, None if logits.cap is None else cap_of(logits.cap))
        gradient = _finished(exp(z - row_factors[BASE]) * row_factors[FACTOR], slope, logits, column, row_factors)
        outs[0].store([corner.column + at * BLOCKING.piece, corner.row], gradient.to(outs[0].dtype).T)


@triton.jit(do_not_specialize=["width"])
def from_terms_kernel(
    terms: tl.tensor,
    gradient: tl.tensor,
    count: tl.tensor,
    parts: tl.tensor,
    factors: tl.tensor,
    fields: tl.tuple,
    width: tl.tensor,
    row_pitch: tl.tensor,
    TILE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The gradient of a range of `width` classes whose terms were kept. It may be written over them."""
    logits = Logits(fields[0] + width, *fields)
    across = tl.cdiv(row_pitch, ROWS)
    first_in_range, first_row = (tl.program_id(0) // across).to(tl.int64) * CLASSES, tl.program_id(0) % across * ROWS
    if first_row < tl.maximum(tl.load(count), 1):
        in_range, row = first_in_range + tl.arange(0, CLASSES)[:, None], first_row + tl.arange(0, ROWS)[None, :]
        at, inside = in_range * row_pitch + row, (in_range < width) & (row < row_pitch)
        term, row_factors = tl.load(terms + at, inside).to(tl.float32), _row_factors(logits, factors, row)
        FIELDS: tl.constexpr = 2 if logits.per_class is None else 4
        part = (logits.first_class + first_in_range) // TILE * FIELDS + TOP
        top = tl.load(parts + part * logits.pitch + row, row_factors[4] >= 0, other=0.0)
        repulsion = term * (1 / KEPT_SCALE) * (exp(top - row_factors[BASE]) * row_factors[FACTOR])
        column = logits.first_class + in_range
        tl.store(gradient + at, _finished(repulsion, 1.0, logits, column, row_factors), inside)


@triton.jit(do_not_specialize=["width"])
def bias_gradient_kernel(
    gradient: tl.tensor,
    count: tl.tensor,
    unscale: tl.tensor,
    d_bias: tl.tensor,
    width: tl.tensor,
    row_pitch: tl.tensor,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    in_range, rows = tl.program_id(0).to(tl.int64) * CLASSES + tl.arange(0, CLASSES), tl.load(count)
    total = tl.zeros((CLASSES, ROWS), tl.float32)
    for first_row in range(0, rows, ROWS):
        row = first_row + tl.arange(0, ROWS)[None, :]
        inside = (in_range[:, None] < width) & (row < row_pitch)
        values = tl.load(gradient + in_range[:, None] * row_pitch + row, inside, other=0.0)
        total += tl.where(row < rows, values.to(tl.float32), 0.0)
    tl.store(d_bias + in_range, tl.sum(total, 1) * tl.load(unscale), in_range < width)
