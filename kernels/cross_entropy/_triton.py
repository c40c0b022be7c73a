"""Cross-entropy's kernels: which program reads what. The arithmetic is in `_formulas`.

`state` is fp32: the two denominators of a mean, then one plane of `rows` numbers for each field below.
"""

import triton
import triton.language as tl

from fkverify.kernels._math import add_compensated
from fkverify.kernels.cross_entropy import _formulas as formulas

HEADER = tl.constexpr(2)
PLANES = tl.constexpr(11)
_LOSS, _Z_LOSS, _TARGET_LOGIT, RECORD = (tl.constexpr(plane) for plane in range(4))
OUT_OF_RANGE = tl.constexpr("cross_entropy: a target is out of range and is not ignore_index")
PART_FIELDS, MOST_PARTS = tl.constexpr(6), tl.constexpr(32)
SLOTS = tl.constexpr(4096)  # in which the fused kernel's programs leave their scans: more than a GPU holds at once


@triton.jit
def _fp32(scalars: tl.tuple) -> tl.tuple:
    """torch.compile may type a float argument as fp64, which would widen all that it touches."""
    return [tl.cast(scalar, tl.float32) for scalar in scalars]


@triton.jit
def _at(state: tl.tensor, rows: tl.tensor, plane: tl.tensor, row: tl.tensor) -> tl.tensor:
    return state + HEADER + plane * rows.to(tl.int64) + row


@triton.jit
def _target_of(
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
def _aligned_body(first: tl.tensor, step: tl.tensor, classes: tl.tensor, VECTOR: tl.constexpr) -> tl.tuple:
    """Cuts a row that starts at offset `first` into a head, a body of whole 16-byte vectors, and a tail.

    Returns the body's offset, first column and length, in a form from which the compiler can see the alignment.
    Without this, an odd vocabulary such as 50257 would be read one element at a time.
    """
    start = tl.where(step == 1, tl.cdiv(first, VECTOR) * VECTOR, first)  # a stride of 1 is known when compiling
    head = (start - first).to(tl.int32)
    return start, head, tl.maximum(classes - head, 0) // VECTOR * VECTOR


@triton.jit
def _edge_columns(index: tl.tensor, head: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The head's columns and then the tail's. Those past the row's end are for the caller to mask."""
    return tl.where(index < head, index, index + length)


@triton.jit
def _share(weights: tl.tensor, column: tl.tensor, inside: tl.tensor, smoothing: tl.tuple) -> tl.tensor:
    share = smoothing[2]
    if weights is not None:
        share *= tl.load(weights + column, inside, other=0.0)
    return share


@triton.jit
def _read(
    pointers: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
    row: tl.tuple,
    SMOOTH: tl.constexpr,
    KEEP: tl.constexpr = False,
) -> tl.tuple:
    """A tile for `absorb`, from vectors that start at the columns `first`."""
    target, base, weights, cap, smoothing = row
    within = tl.arange(0, pointers.shape[1])[None, :]
    # The padding is set after the cap, which would make -inf finite.
    z = formulas.capped(tl.load(pointers, inside, other=0.0), cap)[0] - tl.where(inside, base, float("inf"))
    return z, inside, within == target - first, _share(weights, first + within, inside, smoothing) if SMOOTH else 0.0


@triton.jit
def _scan_row(
    source: tl.tuple,
    target: tl.tensor,
    target_z: tl.tensor,
    part: tl.tensor,
    options: tl.tuple,
    count: tl.tensor,
    SHAPE: tl.constexpr,
) -> tl.tuple:
    """Scans every count-th tile of a row, and the edges too if `part` is 0."""
    logits, first, step, classes = source
    weights, cap, smoothing = options
    LOADS: tl.constexpr = SHAPE[0]
    SMOOTH: tl.constexpr = SHAPE[3]
    FINE: tl.constexpr = logits.dtype.element_ty == tl.float32
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    start, head, length = _aligned_body(first, step, classes, SHAPE[2])
    base, top, n, others, mass, spread = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    lane, again = tl.arange(0, SHAPE[1])[:, None], True
    while again:  # twice only if the row needs a base
        lanes, row = formulas.empty_lanes(SHAPE[1]), (target, base, weights, cap, smoothing)
        for offset in range(part * SIZE, length, count * SIZE):
            tiles: tl.tuple = ()
            for load in tl.static_range(LOADS):
                index = offset + (load * SHAPE[1] + lane) * SHAPE[2]
                pointers = logits + start + (index.to(tl.int64) + tl.arange(0, SHAPE[2])[None, :]) * step
                tiles += (_read(pointers, head + index, index < length, row, SMOOTH),)
            lanes = formulas.absorb(lanes, tiles, SMOOTH, FINE)
        if (part == 0) & (length < classes):
            column = _edge_columns(lane, head, length)
            edges = _read(logits + first + column.to(tl.int64) * step, column, column < classes, row, SMOOTH)
            lanes = formulas.absorb(lanes, (edges,), SMOOTH, FINE)
        top, n, others, mass, spread = formulas.merge_lanes(lanes, target_z - base, SMOOTH)
        again = (base == 0) & (tl.abs(top) > formulas.LARGEST_WITHOUT_BASE)
        base = tl.where(again, top, base)
    return base, top, n, others, mass, spread


@triton.jit
def _upstream(d_loss: tl.tensor, d_loss_step: tl.tensor, row: tl.tensor, state: tl.tensor) -> tl.tuple:
    """What multiplies the gradient of a row's loss, and of its z-loss. A step of -1 means that there is no `d_loss`."""
    upstream = tl.load(d_loss + row * d_loss_step, d_loss_step >= 0, other=1.0).to(tl.float32)
    return tl.div_rn(upstream, tl.load(state)), tl.div_rn(upstream, tl.load(state + 1))


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def _gradient(
    stored: tl.tensor, column: tl.tensor, inside: tl.tensor, row: tl.tuple, options: tl.tuple, SMOOTH: tl.constexpr
) -> tl.tensor:
    weights, cap, smoothing = options
    gradient = tl.zeros(stored.shape, tl.float32)
    if row[0]:  # it is counted
        FINE: tl.constexpr = stored.dtype == tl.float32 or (SMOOTH and weights is not None)
        share = _share(weights, column, inside, smoothing) if SMOOTH else None
        gradient = formulas.rival_gradient(stored, share, row[1:], cap, smoothing, FINE)
    return gradient


@triton.jit
def _write_gradient(
    source: tl.tuple,
    sink: tl.tuple,
    row: tl.tuple,
    options: tl.tuple,
    tile: tl.tensor,
    IN_PHASE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """Writes one tile of a row's gradient, and the edges with tile 0, as if no column were the target."""
    logits, first, step, classes = source
    d_logits, out_first, out_step = sink
    start, head, length = _aligned_body(first, step, classes, SHAPE[2])
    out_start = (
        _aligned_body(out_first, out_step, classes, SHAPE[2])[0]
        if IN_PHASE
        else out_first + head.to(tl.int64) * out_step
    )
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    index = tile * SIZE + tl.arange(0, SIZE)
    stored = tl.load(logits + start + index.to(tl.int64) * step, index < length, eviction_policy="evict_first")
    gradient = _gradient(stored, head + index, index < length, row, options, SHAPE[3])
    tl.store(
        d_logits + out_start + index.to(tl.int64) * out_step, gradient, index < length, eviction_policy="evict_first"
    )
    if (tile == 0) & (length < classes):
        column = _edge_columns(tl.arange(0, SHAPE[1]), head, length)
        edges = tl.load(logits + first + column.to(tl.int64) * step, column < classes)
        edge_gradient = _gradient(edges, column, column < classes, row, options, SHAPE[3])
        tl.store(d_logits + out_first + column.to(tl.int64) * out_step, edge_gradient, column < classes)


@triton.jit
def _tile_of(column: tl.tensor, source: tl.tuple, SHAPE: tl.constexpr) -> tl.tensor:
    _, head, length = _aligned_body(source[1], source[2], source[3], SHAPE[2])
    return tl.where((column >= head) & (column < head + length), (column - head) // (SHAPE[0] * SHAPE[1] * SHAPE[2]), 0)


@triton.jit
def _correct_target(
    sink: tl.tuple,
    target: tl.tensor,
    logit: tl.tensor,
    record: tl.tuple,
    upstreams: tl.tuple,
    options: tl.tuple,
    SMOOTH: tl.constexpr,
) -> None:
    """Once a row, so that the loop over its columns need not look for the target."""
    weights, cap, smoothing = options
    share = _share(weights, target, target >= 0, smoothing) if SMOOTH else None
    gradient = formulas.target_gradient(logit, share, record, upstreams, cap, smoothing)
    tl.debug_barrier()  # the tile's own store must land first
    tl.store(sink[0] + sink[1] + target.to(tl.int64) * sink[2], gradient)


_UNSPECIALISED = ["rows", "classes", "row_stride", "out_row_stride", "ignore_index", "d_loss_step", "count"]
_UNSPECIALISED += ["step", "out_step"]  # a step of 1 is passed as a constant
_ANY_ALIGNMENT = ["targets", "weights", "d_loss", "row_losses"]


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT)
def scan_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    step: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    parts: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    PARTS: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """One program for each part of each row. An ignored row is not read."""
    row, part = (tl.program_id(0) // PARTS).to(tl.int64), tl.program_id(0) % PARTS
    target, counted, readable, _ = _target_of(targets, None, row, row < rows, classes, ignore_index)
    if counted:
        options = weights, None if cap is None else _fp32(cap), _fp32(smoothing)
        target_logit = tl.load(logits + row * row_stride + target.to(tl.int64) * step, readable, other=0.0)
        target_z = formulas.capped(target_logit, options[1])[0]
        scan = _scan_row((logits, row * row_stride, step, classes), target, target_z, part, options, PARTS, SHAPE)
        for field in tl.static_range(PART_FIELDS):
            tl.store(parts + (field * rows.to(tl.int64) + row) * PARTS + part, scan[field])
        if part == 0:
            tl.store(_at(state, rows, _TARGET_LOGIT, row), target_logit)


@triton.jit(do_not_specialize=_UNSPECIALISED, do_not_specialize_on_alignment=_ANY_ALIGNMENT, debug=True)
def conclude_kernel(
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    parts: tl.tensor,
    row_losses: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    z_scale: tl.tensor,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """One thread a row, so that the logarithms are not repeated by every thread of the scan."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    exists = row < rows
    _, counted, _, weight = _target_of(targets, weights, row, exists, classes, ignore_index)
    first, plane = parts + row[:, None] * PARTS + tl.arange(0, PARTS)[None, :], rows.to(tl.int64) * PARTS
    fields = [tl.load(first + field * plane, counted[:, None], other=0.0) for field in (0, 1, 2, 3, 4, 5)]
    target_logit = tl.load(_at(state, rows, _TARGET_LOGIT, row), counted, other=0.0)
    target_z = formulas.capped(target_logit, None if cap is None else _fp32(cap))[0]
    scan = formulas.merge_parts(*fields)
    loss, z_loss, record = formulas.conclude(scan, target_z, weight, _fp32(smoothing), tl.cast(z_scale, tl.float32))
    _store_loss(state, row_losses, rows, row, exists, tl.where(counted, loss, 0.0), tl.where(counted, z_loss, 0.0))
    _store_record(state, rows, row, exists, target_logit, record)
    if tl.program_id(0) == 0:  # a reduction fills these in later
        tl.store(state + tl.arange(0, HEADER), 1.0)


@triton.jit
def _store_loss(
    state: tl.tensor,
    row_losses: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    exists: tl.tensor,
    loss: tl.tensor,
    z_loss: tl.tensor,
) -> None:
    tl.store(_at(state, rows, _LOSS, row), loss, exists)
    tl.store(_at(state, rows, _Z_LOSS, row), z_loss, exists)
    tl.store(row_losses + row, loss + z_loss, exists)


@triton.jit
def _store_record(
    state: tl.tensor, rows: tl.tensor, row: tl.tensor, exists: tl.tensor, target_logit: tl.tensor, record: tl.tuple
) -> None:
    tl.store(_at(state, rows, _TARGET_LOGIT, row), target_logit, exists)
    for field in tl.static_range(PLANES - RECORD):
        tl.store(_at(state, rows, RECORD + field, row), record[field], exists)


@triton.jit
def _finish_sum(total: tl.tensor, lost: tl.tensor) -> tl.tensor:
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
        _, counted, _, weight = _target_of(targets, weights, row, row < rows, classes, ignore_index)
        count += counted.to(tl.int32)
        weight_sum = add_compensated(*weight_sum, weight)
        if loss is not None:
            loss_sum = add_compensated(*loss_sum, tl.load(_at(state, rows, _LOSS, row), row < rows, other=0.0))
            z_loss_sum = add_compensated(*z_loss_sum, tl.load(_at(state, rows, _Z_LOSS, row), row < rows, other=0.0))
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
    row_stride: tl.tensor,
    step: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    state: tl.tensor,
    d_loss: tl.tensor,
    d_loss_step: tl.tensor,
    d_logits: tl.tensor,
    written_for: tl.tensor,
    rows: tl.tensor,
    classes: tl.tensor,
    ignore_index: tl.tensor,
    cap: tl.tuple,
    smoothing: tl.tuple,
    IN_PHASE: tl.constexpr,
    SHAPE: tl.constexpr,
) -> None:
    """One program for each tile of each row. `d_logits` may already be right for the upstream `written_for`."""
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    tiles = tl.cdiv(classes, SIZE)
    row, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    if written_for is not None:  # noqa: SIM102 (the first test is made when compiling)
        if _bits(tl.load(d_loss + row * d_loss_step)) == _bits(tl.load(written_for)):
            return
    options = weights, None if cap is None else _fp32(cap), _fp32(smoothing)
    target, counted, _, _ = _target_of(targets, None, row, row < rows, classes, ignore_index)
    record = [tl.load(_at(state, rows, RECORD + field, row)) for field in (0, 1, 2, 3, 4, 5, 6, 7)]
    upstream, z_upstream = _upstream(d_loss, d_loss_step, row, state)
    source, sink = (logits, row * row_stride, step, classes), (d_logits, row * classes, 1)
    factor = formulas.row_factor(record, upstream, z_upstream)
    _write_gradient(source, sink, (counted, record[0], record[1], factor, upstream), options, tile, IN_PHASE, SHAPE)

    if counted & (tile == _tile_of(target, source, SHAPE)):
        target_logit = tl.load(_at(state, rows, _TARGET_LOGIT, row))
        _correct_target(sink, target, target_logit, record, (upstream, z_upstream), options, SHAPE[3])


@triton.jit
def _prefetch(row: tl.tensor, classes: tl.tensor, part: tl.tensor, count: tl.tensor, SHAPE: tl.constexpr) -> None:
    """Asks for a part's share of a contiguous row, one 128-byte line a thread, and does not wait."""
    LINE: tl.constexpr = 8 * SHAPE[2]
    for first in range(part * SHAPE[1] * LINE, classes, count * SHAPE[1] * LINE):
        at = row + tl.minimum(first + tl.arange(0, SHAPE[1]) * LINE, classes - 1)
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [at], tl.int32, False, 1)


@triton.jit
def _vacated(arrivals: tl.tensor, row: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Whether the row that last had this one's slots is done with them: each of its programs has counted twice."""
    earlier = row - SLOTS // count
    return tl.load(arrivals + earlier, earlier >= 0, other=2 * count, volatile=True) == 2 * count


@triton.jit
def _meet(scan: tl.tuple, slots: tl.tensor, arrivals: tl.tensor, place: tl.tuple, vacated: tl.tensor) -> tl.tuple:
    """Waits for the scans of a row's other programs, and joins them in a fixed order.

    A GPU starts programs in the order of their numbers, so those that this waits for need no later one to end.
    """
    row, part, count = place
    while not vacated:
        vacated = _vacated(arrivals, row, count)
    parts, plane = slots + row * count % SLOTS * PART_FIELDS, count.to(tl.int64)
    for field in tl.static_range(PART_FIELDS):
        tl.store(parts + field * plane + part, scan[field])
    tl.debug_barrier()
    arrived = tl.atomic_add(arrivals + row, 1, sem="acq_rel") + 1
    while arrived < count:
        arrived = tl.atomic_add(arrivals + row, 0, sem="acquire")
    other = tl.arange(0, MOST_PARTS)[None, :]  # past the last part: its maximum again, and no sums
    fields = [
        tl.load(parts + field * plane + tl.minimum(other, count - 1), cache_modifier=".cg")
        for field in (0, 1, 2, 3, 4, 5)
    ]
    sums = [tl.where(other < count, field, 0.0) for field in fields[3:]]
    joined = [each.item() for each in formulas.merge_parts(*fields[:3], *sums)]
    tl.debug_barrier()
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
    SHAPE: tl.constexpr,
) -> None:
    """`count` programs a row. Each scans its tiles, meets the others, and reads its tiles again for the gradient,
    backwards: few enough rows are open at a time that the second reading comes from the cache."""
    row, part = (tl.program_id(0) // count).to(tl.int64), tl.program_id(0) % count
    if PREFETCH:
        _prefetch(logits + row * row_stride, classes, part, count, SHAPE)
    options = weights, None if cap is None else _fp32(cap), _fp32(smoothing)
    target, counted, readable, weight = _target_of(targets, weights, row, row < rows, classes, ignore_index)
    source, sink = (logits, row * row_stride, step, classes), (d_logits, row * out_row_stride, out_step)
    target_logit = tl.load(logits + row * row_stride + target.to(tl.int64) * step, readable, other=0.0)
    target_z = formulas.capped(target_logit, options[1])[0]
    upstream, z_upstream = _upstream(d_loss, d_loss_step, row, state)
    if parts is not None:  # asked before the scan, so that the answer is there after it
        vacated = _vacated(arrivals, row, count)
    scan = _scan_row(source, target, target_z, part, options, count, SHAPE)
    if parts is not None:
        scan = _meet(scan, parts, arrivals, (row, part, count), vacated)
    loss, z_loss, record = formulas.conclude(scan, target_z, weight, options[2], tl.cast(z_scale, tl.float32))
    _store_loss(state, row_losses, rows, row, part == 0, tl.where(counted, loss, 0.0), tl.where(counted, z_loss, 0.0))
    if part == 0:
        _store_record(state, rows, row, row < rows, target_logit, record)

    factors = counted, record[0], record[1], formulas.row_factor(record, upstream, z_upstream), upstream
    SIZE: tl.constexpr = SHAPE[0] * SHAPE[1] * SHAPE[2]
    tiles = tl.cdiv(classes, SIZE)
    for before in range((tiles - 1 - part + count) % count, tiles, count):
        tile = tiles - 1 - before
        _write_gradient(source, sink, factors, options, tile, IN_PHASE, SHAPE)
    if counted & (part == _tile_of(target, source, SHAPE) % count):
        _correct_target(sink, target, target_logit, record, (upstream, z_upstream), options, SHAPE[3])
