"""Cross-entropy's kernels: which program reads what. `_triton_row` goes over a row, and `_formulas` has the arithmetic.

`state` is fp32: a header with the two denominators of a mean, and then planes of one number a row. Those are the loss,
the z-loss, the target's logit, and the fields of the row's `Record`.
"""

import triton
import triton.language as tl

from fkverify.kernels._math import add_compensated
from fkverify.kernels.cross_entropy import _formulas as formulas
from fkverify.kernels.cross_entropy import _triton_row
from fkverify.kernels.cross_entropy._formulas import Cap, Record, Scan, Smoothing, Upstreams
from fkverify.kernels.cross_entropy._triton_row import LossOptions, StridedRow

HEADER = tl.constexpr(len(Upstreams._fields))
_LOSS, _Z_LOSS, TARGET_LOGIT, RECORD = (tl.constexpr(plane) for plane in range(4))
PLANES = tl.constexpr(RECORD.value + len(Record._fields))
PART_FIELDS = tl.constexpr(len(Scan._fields))
MOST_PARTS = tl.constexpr(32)  # of a row in the fused kernel, so that one warp can join their scans
SLOTS = tl.constexpr(4096)  # in which the fused kernel's programs leave their scans: more than a GPU holds at once
OUT_OF_RANGE = tl.constexpr("cross_entropy: a target is out of range and is not ignore_index")


@triton.jit
def _fp32(scalars: tl.tuple) -> tl.tuple:
    """torch.compile may type a float argument as fp64, which would widen all that it touches."""
    return [tl.cast(scalar, tl.float32) for scalar in scalars]


@triton.jit
def in_state(state: tl.tensor, rows: tl.tensor, plane: tl.tensor, row: tl.tensor) -> tl.tensor:
    return state + HEADER + plane * rows.to(tl.int64) + row


@triton.jit
def target_of(
    targets: tl.tensor,
    weights: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
) -> tl.tuple:
    """(class, whether the row counts, whether the class may be read, its weight).

    The assertion is compiled only into the kernels launched with `debug=True`.
    """
    target = tl.load(targets + row, exists, other=0)
    counted = exists & (target != ignore_index)
    readable = counted & (target >= 0) & (target < classes)
    tl.device_assert(readable == counted, OUT_OF_RANGE)
    weight = tl.where(readable, 1.0, float("nan"))
    if weights is not None:
        weight *= tl.load(weights + target, readable, other=1.0)
    return tl.where(readable, target, 0).to(tl.int32), counted, readable, tl.where(counted, weight, 0.0)


@triton.jit
def upstreams_of(d_loss: tl.tensor, d_loss_step: tl.tensor, row: tl.tensor, state: tl.tensor) -> Upstreams:
    """A step of -1 means that there is no `d_loss`."""
    upstream = tl.load(d_loss + row * d_loss_step, d_loss_step >= 0, other=1.0).to(tl.float32)
    return Upstreams(loss=tl.div_rn(upstream, tl.load(state)), z_loss=tl.div_rn(upstream, tl.load(state + 1)))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True)


# Triton would compile again for each of these that is 1 or a multiple of 16, and for each pointer's alignment.
_UNSPECIALISED = ["rows", "classes", "row_stride", "out_row_stride", "ignore_index", "d_loss_step", "count"]
_UNSPECIALISED += ["step", "out_step"]  # a step of 1 is passed as a constant
_ANY_ALIGNMENT = ["targets", "weights", "d_loss", "row_losses", "out"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def scan_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    parts: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    PARTS: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One program for each part of each row. An ignored row is not read."""
    row, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    target, counted, readable, _ = target_of(targets, None, row, row < rows, classes, ignore_index)
    if counted:
        options = LossOptions(weights, None if cap is None else Cap(*_fp32(cap)), Smoothing(*_fp32(smoothing)))
        target_logit = tl.load(logits + row * row_stride + target.to(tl.int64) * step, readable, other=0.0)
        target_z = formulas.capped(target_logit, options.cap)[0]
        source = StridedRow(logits, row * row_stride, step, classes)
        scan = _triton_row.scan(source, target, target_z, options, part, PARTS, TILING)
        for field in tl.static_range(PART_FIELDS):
            tl.store(parts + (field * rows.to(tl.int64) + row) * PARTS + part, scan[field])
        if part == 0:
            tl.store(in_state(state, rows, TARGET_LOGIT, row), target_logit)


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT, debug=True)
def conclude_kernel(
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    parts: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    z_scale: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
    REDUCTION: tl.constexpr,
) -> None:
    """One thread a row, so that the logarithms are not repeated by every thread of the scan.

    `out` gets each row's loss if the REDUCTION is "none", and nothing if it is "later". Otherwise this is the only
    program, and `out` gets the total.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row < rows
    _, counted, _, weight = target_of(targets, weights, row, exists, classes, ignore_index)
    first, plane = parts + row[:, None] * PARTS + tl.arange(0, PARTS)[None, :], rows.to(tl.int64) * PARTS
    # One for each field of a `Scan`: Triton has comprehensions only over tuples.
    fields = [tl.load(first + field * plane, counted[:, None], other=0.0) for field in (0, 1, 2, 3, 4, 5)]
    target_logit = tl.load(in_state(state, rows, TARGET_LOGIT, row), counted, other=0.0)
    target_z = formulas.capped(target_logit, None if cap is None else _fp32(cap))[0]
    scan = formulas.merge_parts(Scan(*fields))
    loss, z_loss, record = formulas.conclude(
        scan, target_z, weight, Smoothing(*_fp32(smoothing)), tl.cast(z_scale, tl.float32)
    )
    loss, z_loss = tl.where(counted, loss, 0.0), tl.where(counted, z_loss, 0.0)
    store_loss(state, out if REDUCTION == "none" else None, rows, row, exists, loss, z_loss)
    store_record(state, rows, row, exists, target_logit, record)
    if REDUCTION == "mean" or REDUCTION == "sum":
        _store_totals(state, out, counted.to(tl.int32), (weight, 0.0), (loss, 0.0), (z_loss, 0.0), REDUCTION == "mean")
    elif tl.program_id(0) == 0:  # a later reduction fills these in
        tl.store(state + tl.arange(0, HEADER), 1.0)


@triton.jit
def store_loss(
    state: tl.tensor,
    row_losses: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    loss: tl.tensor,
    z_loss: tl.tensor,
) -> None:
    tl.store(in_state(state, rows, _LOSS, row), loss, exists)
    tl.store(in_state(state, rows, _Z_LOSS, row), z_loss, exists)
    if row_losses is not None:
        tl.store(row_losses + row, loss + z_loss, exists)


@triton.jit
def store_record(
    state: tl.tensor, rows: tl.tensor, row: tl.tensor, exists: tl.tensor, target_logit: tl.tensor, record: Record
) -> None:
    tl.store(in_state(state, rows, TARGET_LOGIT, row), target_logit, exists)
    for field in tl.static_range(PLANES - RECORD):
        tl.store(in_state(state, rows, RECORD + field, row), record[field], exists)


@triton.jit
def _finish_sum(total: tl.tensor, lost: tl.tensor) -> tl.tensor:
    """A compensated sum's total. Beside an infinity, what rounding lost is NaN."""
    return tl.sum(tl.where(tl.abs(total) < float("inf"), total + lost, total))


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT, debug=True)
def reduce_kernel(
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    loss: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    MEAN: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One program, so the order is fixed. It writes a mean's denominators, and the total if there is a `loss`."""
    zero = tl.zeros((ROWS,), tl.float32)
    count, weight_sum, loss_sum, z_loss_sum = tl.zeros((ROWS,), tl.int32), (zero, zero), (zero, zero), (zero, zero)
    for first in range(0, rows, ROWS):
        row = first + tl.arange(0, ROWS)
        _, counted, _, weight = target_of(targets, weights, row, row < rows, classes, ignore_index)
        count += counted.to(tl.int32)
        weight_sum = add_compensated(*weight_sum, weight)
        if loss is not None:
            loss_sum = add_compensated(*loss_sum, tl.load(in_state(state, rows, _LOSS, row), row < rows, other=0.0))
            z_loss_sum = add_compensated(
                *z_loss_sum, tl.load(in_state(state, rows, _Z_LOSS, row), row < rows, other=0.0)
            )
    _store_totals(state, loss, count, weight_sum, loss_sum, z_loss_sum, MEAN)


@triton.jit
def _store_totals(
    state: tl.tensor,
    loss: tl.tensor,
    count: tl.tensor,
    weight_sum: tl.tuple,
    loss_sum: tl.tuple,
    z_loss_sum: tl.tuple,
    MEAN: tl.constexpr,
) -> None:
    """Stores the loss and its denominators, from each thread's count of rows, and its compensated sums."""
    denominator, z_denominator = 1.0, 1.0
    if MEAN:
        counted_rows = tl.sum(count)
        denominator = tl.where(counted_rows == 0, 1.0, _finish_sum(*weight_sum))
        z_denominator = tl.maximum(counted_rows, 1).to(tl.float32)
    tl.store(state, denominator)
    tl.store(state + 1, z_denominator)
    if loss is not None:
        tl.store(
            loss, tl.div_rn(_finish_sum(*loss_sum), denominator) + tl.div_rn(_finish_sum(*z_loss_sum), z_denominator)
        )


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def gradient_kernel(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    d_loss: tl.tensor,
    d_logits: tl.tensor,
    written_for: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    d_loss_step: tl.tensor,
    IN_PHASE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """One program for each tile of each row. `d_logits` may already be right for the upstream `written_for`."""
    SIZE: tl.constexpr = TILING.loads * TILING.threads * TILING.vector
    tiles = tl.cdiv(classes, SIZE)
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if written_for is not None:  # noqa: SIM102 (the first test is made when compiling)
        if _bits(tl.load(d_loss + row * d_loss_step)) == _bits(tl.load(written_for)):
            return
    options = LossOptions(weights, None if cap is None else Cap(*_fp32(cap)), Smoothing(*_fp32(smoothing)))
    target, counted, _, _ = target_of(targets, None, row, row < rows, classes, ignore_index)
    record = Record(*[tl.load(in_state(state, rows, RECORD + field, row)) for field in (0, 1, 2, 3, 4, 5, 6, 7)])
    upstreams = upstreams_of(d_loss, d_loss_step, row, state)
    source, out = StridedRow(logits, row * row_stride, step, classes), StridedRow(d_logits, row * classes, 1, classes)
    factors = formulas.row_factors(record, upstreams)
    _triton_row.write_gradient(source, out, counted, factors, options, tile, IN_PHASE, TILING)

    if counted & (tile == _triton_row.tile_of(target, source, TILING)):
        target_logit = tl.load(in_state(state, rows, TARGET_LOGIT, row))
        _triton_row.correct_target(out, target, target_logit, record, upstreams, options, TILING.smooth)


@triton.jit
def _vacated(arrivals: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether the row that last had this one's slots is done with them: each of its programs has counted twice."""
    earlier = row - SLOTS // count
    return tl.load(arrivals + earlier, earlier >= 0, other=2 * count, volatile=True) == 2 * count


@triton.jit
def _meet(
    scan: Scan,
    slots: tl.tensor,
    arrivals: tl.tensor,
    row: tl.tensor,
    part: tl.tensor,
    count: tl.tensor,
    vacated: tl.tensor,
) -> Scan:
    """Waits for the scans of a row's other programs, and joins them in a fixed order.

    A GPU starts programs in the order of their numbers, so those that this waits for need no later one to end.
    """
    while not vacated:
        vacated = _vacated(arrivals, row, count)
    parts, plane = slots + row * count % SLOTS * PART_FIELDS, count.to(tl.int64)
    for field in tl.static_range(PART_FIELDS):
        tl.store(parts + field * plane + part, scan[field])
    tl.debug_barrier()  # the scan is stored before this program counts as arrived
    arrived = tl.atomic_add(arrivals + row, 1, sem="acq_rel") + 1
    while arrived < count:
        arrived = tl.atomic_add(arrivals + row, 0, sem="acquire")
    other = tl.arange(0, MOST_PARTS)[None, :]  # past the last part: its maximum again, and no sums
    base, top, n, others, mass, spread = [
        tl.load(parts + field * plane + tl.minimum(other, count - 1), cache_modifier=".cg")  # not from a stale L1
        for field in (0, 1, 2, 3, 4, 5)
    ]
    sums = [tl.where(other < count, total, 0.0) for total in (others, mass, spread)]
    joined = Scan(*[field.item() for field in formulas.merge_parts(Scan(base, top, n, *sums))])
    tl.debug_barrier()  # all threads have read the slots before the second count gives them up
    tl.atomic_add(arrivals + row, 1, sem="relaxed")
    return joined


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def fused_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    row_losses: tl.tensor,
    d_loss: tl.tensor,
    d_loss_step: tl.tensor,
    d_logits: tl.tensor,
    out_row_stride: tl.tensor,
    out_step: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    z_scale: tl.tensor,
    parts: tl.tensor,
    arrivals: tl.tensor,
    count: tl.tensor,
    PREFETCH: tl.constexpr,
    IN_PHASE: tl.constexpr,
    TILING: tl.constexpr,
) -> None:
    """`count` programs a row. Each scans its tiles, meets the others, and reads its tiles again for the gradient,
    backwards: few enough rows are open at a time that the second reading comes from the cache."""
    row, part = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count
    if PREFETCH:
        _triton_row.prefetch(logits + row * row_stride, classes, part, count, TILING)
    options = LossOptions(weights, None if cap is None else Cap(*_fp32(cap)), Smoothing(*_fp32(smoothing)))
    target, counted, readable, weight = target_of(targets, weights, row, row < rows, classes, ignore_index)
    source, out = (
        StridedRow(logits, row * row_stride, step, classes),
        StridedRow(d_logits, row * out_row_stride, out_step, classes),
    )
    target_logit = tl.load(logits + row * row_stride + target.to(tl.int64) * step, readable, other=0.0)
    target_z = formulas.capped(target_logit, options.cap)[0]
    upstreams = upstreams_of(d_loss, d_loss_step, row, state)
    if parts is not None:  # asked before the scan, so that the answer is there after it
        vacated = _vacated(arrivals, row, count)
    scan = _triton_row.scan(source, target, target_z, options, part, count, TILING)
    if parts is not None:
        scan = _meet(scan, parts, arrivals, row, part, count, vacated)
    loss, z_loss, record = formulas.conclude(scan, target_z, weight, options.smoothing, tl.cast(z_scale, tl.float32))
    store_loss(state, row_losses, rows, row, part == 0, tl.where(counted, loss, 0.0), tl.where(counted, z_loss, 0.0))
    if part == 0:
        store_record(state, rows, row, row < rows, target_logit, record)

    factors = formulas.row_factors(record, upstreams)
    SIZE: tl.constexpr = TILING.loads * TILING.threads * TILING.vector
    tiles = tl.cdiv(classes, SIZE)
    for from_end in range((tiles - 1 - part + count) % count, tiles, count):  # the tiles that this program scanned
        tile = tiles - 1 - from_end
        _triton_row.write_gradient(source, out, counted, factors, options, tile, IN_PHASE, TILING)
    if counted & (part == _triton_row.tile_of(target, source, TILING) % count):
        _triton_row.correct_target(out, target, target_logit, record, upstreams, options, TILING.smooth)
