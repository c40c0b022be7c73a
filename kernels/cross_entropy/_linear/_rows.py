"""The kernels of `linear_cross_entropy` that work row by row.

`order` is int32: the number of rows that count, then at `ROW_AT` each place's row, and then each place's label. Rows
that count come first, in their own order. Places past them have the label -1, up to the end of the last tile.

`state` is that of `cross_entropy`, by row and not by place, so that its `reduce_kernel` and its formulas serve here.
"""

import triton
import triton.language as tl

from fkverify.kernels._math import LOG2E_HIGH
from fkverify.kernels.cross_entropy import _formulas as formulas
from fkverify.kernels.cross_entropy import _triton as plain
from fkverify.kernels.cross_entropy._formulas import Record, Scan, Smoothing
from fkverify.kernels.cross_entropy._linear._tiles import (
    AT_TARGET,
    BASE,
    FACTOR,
    MASS,
    OTHERS,
    SPREAD,
    TAKEN,
    TOP,
    cap_of,
)

ROW_AT = tl.constexpr(4)  # past the count, at the next 16-byte boundary
_LEAST_SCALE = tl.constexpr(2.0**-100)  # for upstream gradients that are all 0

_UNSPECIALISED = ["rows", "classes", "ignore_index", "d_loss_step", "tiles"]
_ANY_ALIGNMENT = ["targets", "weights", "d_loss", "row_losses"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT, debug=True)
def order_kernel(
    targets: tl.tensor,
    order: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    """One program. The rows that do not count fill the places from the last one backwards."""
    count = 0
    for first in range(0, pitch, ROWS):
        row = first + tl.arange(0, ROWS)
        target, counted, _, _ = plain.target_of(targets, None, row, row < rows, classes, ignore_index)
        before = count + tl.cumsum(counted.to(tl.int32), 0) - counted.to(tl.int32)  # rows that count
        place = tl.where(counted, before, tl.where(row < rows, rows - 1 - (row - before), row))
        tl.store(order + ROW_AT + place, row, row < pitch)
        tl.store(order + ROW_AT + pitch + place, tl.where(counted, target, -1), row < pitch)
        count += tl.sum(counted.to(tl.int32))
    tl.store(order + tl.arange(0, ROW_AT), count)


@triton.jit(do_not_specialize=["rows"])
def move_rows_kernel(
    source: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    factor: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Puts the input's rows in their places or, with a `factor`, the scaled rows of d_input back.

    Rows that do not count are not read, and become zeros, as do the columns that `out` has more.
    """
    across = tl.cdiv(out_columns, COLUMNS)
    place = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % across).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    row, counted = tl.load(order + ROW_AT + place, place < rows).to(tl.int64), place < tl.load(order)
    source_row, out_row = (row, place) if factor is None else (place, row)
    values = tl.load(source + source_row * row_stride + column * step, counted & (column < columns), other=0.0)
    if factor is not None:
        values *= tl.load(factor)
    tl.store(out + out_row * out_columns + column, values, (place < rows) & (column < out_columns))


@triton.jit
def _smoothing_of(smoothing: tl.tuple) -> Smoothing:
    return Smoothing(*[tl.cast(each, tl.float32) for each in smoothing])


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def conclude_kernel(
    targets: tl.tensor,
    weights: tl.tensor,
    order: tl.tensor,
    parts: tl.tensor,
    target_logits: tl.tensor,
    state: tl.tensor,
    row_losses: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    tiles: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    z_scale: tl.tensor,
    SMOOTH: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Joins each row's tiles. The row's maximum is its base, so no exponent of `_formulas` is above 0."""
    FIELDS: tl.constexpr = 4 if SMOOTH else 2
    place = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    row, exists, plane = tl.load(order + ROW_AT + place), place < rows, pitch.to(tl.int64)
    _, counted, _, weight = plain.target_of(targets, weights, row, exists, classes, ignore_index)
    target_logit = tl.load(target_logits + place, counted, other=0.0)
    target_z = formulas.capped(target_logit, None if cap is None else cap_of(cap))[0]

    tops = tl.full((TILES, ROWS), formulas.LOWEST, tl.float32)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        part, inside = parts + tile * FIELDS * plane + place[None, :], (tile < tiles) & counted[None, :]
        tops = tl.maximum(tops, tl.load(part + TOP * plane, inside, other=formulas.LOWEST))
    best_rival = tl.max(tops, 0)
    base = tl.maximum(best_rival, target_z)

    others, mass, spread = tl.zeros_like(tops), tl.zeros_like(tops), tl.zeros_like(tops)
    for first in range(0, tiles, TILES):
        tile = first + tl.arange(0, TILES)[:, None]
        part, inside = parts + tile * FIELDS * plane + place[None, :], (tile < tiles) & counted[None, :]
        top = tl.load(part + TOP * plane, inside, other=formulas.LOWEST)
        others += tl.load(part + OTHERS * plane, inside, other=0.0) * tl.exp2((top - best_rival[None, :]) * LOG2E_HIGH)
        if SMOOTH:
            own_mass = tl.load(part + MASS * plane, inside, other=0.0)
            mass += own_mass
            spread += tl.load(part + SPREAD * plane, inside, other=0.0)
            spread += tl.where(own_mass == 0, 0.0, own_mass * (base[None, :] - top))

    # Where the target leads by far, the others' sum is below fp32's range, and `n` carries it.
    behind, zero = tl.maximum(best_rival - base, formulas.NEGLIGIBLE), tl.zeros_like(base)
    n, own_share = formulas.even_exponent(behind), weight * _smoothing_of(smoothing).per_class
    scan = Scan(
        base=base,
        top=zero,
        n=n,
        others=tl.sum(others, 0) * formulas.exp_over_power(behind, n),
        mass=tl.sum(mass, 0) + own_share if SMOOTH else zero,
        spread=tl.sum(spread, 0) + own_share * (base - target_z) if SMOOTH else zero,
    )
    z_scale = tl.cast(z_scale, tl.float32)
    loss, z_loss, record = formulas.conclude(scan, target_z, weight, _smoothing_of(smoothing), z_scale)
    plain.store_loss(state, row_losses, rows, row, exists, tl.where(counted, loss, 0.0), tl.where(counted, z_loss, 0.0))
    plain.store_record(state, rows, row, exists, target_logit, record)
    if tl.program_id(0) == 0:  # a reduction fills these in later
        tl.store(state + tl.arange(0, plain.HEADER), 1.0)


@triton.jit
def _recall(
    order: tl.tensor, state: tl.tensor, d_loss: tl.tensor, d_loss_step: tl.tensor, rows: tl.tensor, place: tl.tensor
) -> tl.tuple:
    """Whether each place counts, its row, and that row's `Record` and upstream gradients."""
    counted = place < tl.load(order)
    row = tl.load(order + ROW_AT + place, counted, other=0).to(tl.int64)
    fields = [tl.load(plain.in_state(state, rows, plain.RECORD + field, row)) for field in (0, 1, 2, 3, 4, 5, 6, 7)]
    return counted, row, Record(*fields), plain.upstreams_of(d_loss, d_loss_step, row, state)


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def scale_kernel(
    order: tl.tensor,
    state: tl.tensor,
    d_loss: tl.tensor,
    unscale: tl.tensor,
    d_loss_step: tl.tensor,
    rows: tl.tensor,
    LARGEST: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program. It finds what to divide the logits' gradients by, so that the most one can be is LARGEST.

    In fp16, those of a mean over thousands of rows would otherwise nearly all underflow. And a target's gradient, which
    is the largest of its row, now lies just below a power of two, where rounding costs least.
    """
    largest = tl.zeros((ROWS,), tl.float32)
    for first in range(0, rows, ROWS):
        counted, _, record, upstreams = _recall(order, state, d_loss, d_loss_step, rows, first + tl.arange(0, ROWS))
        size = tl.abs(upstreams.loss) * (tl.abs(record.pull) + tl.abs(record.push))
        size += tl.abs(upstreams.z_loss * record.z_slope)
        largest = tl.maximum(largest, tl.where(counted & (size < float("inf")), size, 0.0))
    tl.store(unscale, tl.maximum(tl.max(largest) * (1 / LARGEST), _LEAST_SCALE))


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def factors_kernel(
    weights: tl.tensor,
    order: tl.tensor,
    state: tl.tensor,
    d_loss: tl.tensor,
    unscale: tl.tensor,
    factors: tl.tensor,
    d_loss_step: tl.tensor,
    rows: tl.tensor,
    pitch: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    SMOOTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """What the entries of each row's gradient share, by place. `weights` is None without smoothing."""
    place, plane = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), pitch.to(tl.int64)
    counted, row, record, upstreams = _recall(order, state, d_loss, d_loss_step, rows, place)
    upstreams = formulas.Upstreams(*[tl.div_rn(each, tl.load(unscale)) for each in upstreams])
    options, share = _smoothing_of(smoothing), _smoothing_of(smoothing).per_class
    if weights is not None:
        share *= tl.load(weights + tl.load(order + ROW_AT + pitch + place), counted, other=0.0)
    target_logit = tl.load(plain.in_state(state, rows, plain.TARGET_LOGIT, row))
    at_target = formulas.target_gradient(
        target_logit, share if SMOOTH else None, record, upstreams, None if cap is None else cap_of(cap), options
    )
    tl.store(factors + BASE * plane + place, record.base)
    tl.store(factors + FACTOR * plane + place, formulas.row_factors(record, upstreams).factor)
    tl.store(factors + TAKEN * plane + place, upstreams.loss * options.epsilon)
    tl.store(factors + AT_TARGET * plane + place, at_target)
