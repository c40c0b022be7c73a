"""One row of cross-entropy in CuTe DSL. The arithmetic is that of `_formulas`, and `state` is as in `_triton`.

A cluster of blocks takes a row. Each copies its part into shared memory once, finds its maximum and then its sums
there, sends those to the others, and writes its part of the gradient from the same copy. One kernel serves the forward
pass, which stops before the gradient, the backward pass, which reads the row's record in place of the scan, and both.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import cutlass
from cutlass import Float32, Int32, Int64, cute

from fkverify.kernels import _cute_cluster as cluster
from fkverify.kernels._cute_cluster import REDUCTION_BYTES, WORD, load, store
from fkverify.kernels._cute_formulas import WARP, Scalar, absolute, divide, maximum, translated, where
from fkverify.kernels._host import VECTOR_BYTES
from fkverify.kernels.cross_entropy import _formulas, _triton
from fkverify.kernels.cross_entropy._cute_part import Arguments, RowPart, choose

formulas = translated(_formulas)
MOST_BLOCKS = 16  # Hopper's largest cluster
MOST_THREADS = 512  # of a block, which leaves each of them 128 registers
_FIELDS = _triton.PART_FIELDS.value
_MAXIMA = _formulas.Scan._fields.index("others")  # the fields of a scan before its sums
_RECORD = range(_triton.RECORD.value, _triton.PLANES.value)
# Offsets in shared memory, before the part: two 8-byte mbarriers, all blocks' scans, and room for four reductions.
_LOADED, _MET, _SCANS = 0, 8, 16
_SCRATCH = _SCANS + WORD * _FIELDS * MOST_BLOCKS


def state_at(args: Arguments, plane: int, row: Int64) -> Int64:
    return args.state + WORD * (_triton.HEADER.value + plane * args.rows + row)


def target_of(args: Arguments, row: Int64) -> tuple[Int32, Any, Scalar]:
    """(class, whether the row counts, its weight)."""
    target = load(args.targets + 8 * row, "l")  # an int64
    counted, readable = target != args.ignore_index, (target >= 0) & (target < args.classes)
    cluster.assert_on_device(readable | ~counted, _triton.OUT_OF_RANGE.value)
    counted &= readable
    weight = where(
        args.weights != 0, Scalar(load(args.weights + WORD * target, "f", counted & (args.weights != 0))), 1.0
    )
    return choose(counted, target, -1), counted, where(counted, weight, 0.0)


def _in_pairs(combine: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """A balanced tree, which rounds less often on the way than a chain."""
    half = len(values) // 2
    return combine(_in_pairs(combine, values[:half]), _in_pairs(combine, values[half:])) if half else values[0]


@cute.jit
def _fetch(part: cutlass.Constexpr, meets: Any) -> None:
    """Starts the copy. A row with gaps between its elements is gathered, and is there on return."""
    args, shared = part.args, part.shared
    if part.thread == 0:
        copied = choose(args.step == 1, VECTOR_BYTES * part.vectors, 0)
        cluster.expect(shared + _MET, WORD * _FIELDS * Int32(args.blocks))
        cluster.expect(shared + _LOADED, copied)
        cluster.fetch(part.place(0), part.source + Int64(part.column) * part.size, copied, shared + _LOADED)
    if args.step != 1:
        for at in cutlass.range(part.thread, part.vectors * part.width, part.threads, unroll=4):
            store(part.place(at), part.stored(part.column + at), True, part.size)
    cute.arch.sync_threads()
    if meets:  # the others may now send to this block
        cute.arch.cluster_arrive_relaxed()


@cute.jit
def _best_rival(part: cutlass.Constexpr, loose: Scalar) -> Scalar:
    """The part's largest logit but for the target's. 16-bit ones are compared two at a time, as they are stored."""
    best = Int32(part.format.lowest_word)
    for vector in cutlass.range(part.thread, part.vectors, part.threads, unroll=4):
        best = choose(vector == part.skipped, best, reduce(part.format.larger, part.words(vector), best))
    own = where(part.has_loose & (part.loose_column != part.target), loose, -math.inf)
    own = reduce(maximum, part.format.unpack(best), own)
    return cluster.block_reduce(maximum, [own], -math.inf, part.shared + _SCRATCH, MOST_THREADS // WARP)[0]


def _absorb(
    part: RowPart, sums: Sequence[Scalar], logits: Sequence[Scalar], shares: Any, frame: Any, rivals: Any, inside: Any
) -> tuple[Scalar, ...]:
    """Adds logits to (others, what rounding lost of it) if they are `rivals`, and to (mass, spread) if `inside`."""
    (others, lost, mass, spread), (base, top, n) = sums, frame
    zs = [formulas.capped(logit, part.cap)[0] - base for logit in logits]
    added = _in_pairs(operator.add, [formulas.term(z, n, part.size == WORD) for z in zs])
    others, lost = formulas.add_compensated(others, lost, where(rivals, added, 0.0))
    if part.variant.smooth:
        distances = [share * (top - z) for share, z in zip(shares, zs, strict=True)]
        mass += where(inside, _in_pairs(operator.add, shares), 0.0)
        spread += where(inside, _in_pairs(operator.add, distances), 0.0)
    return others, lost, mass, spread


@cute.jit
def _scan(part: cutlass.Constexpr, loose: Scalar, target_z: Scalar) -> tuple[Scalar, ...]:
    """(base, top, n, others), and with smoothing (mass, spread). The cap keeps the order, so it can follow the max."""
    best = formulas.capped(_best_rival(part, loose), part.cap)[0]
    top = maximum(maximum(best, target_z), formulas.LOWEST)
    base = where(absolute(top) > formulas.LARGEST_WITHOUT_BASE, top, 0.0)
    frame = base, top - base, maximum(formulas.even_exponent(best - base), formulas.NEGLIGIBLE)

    sums = _scalars([0.0] * 4)
    if part.has_loose:
        is_rival = part.loose_column != part.target
        sums = _absorb(part, sums, [loose], [part.share(part.loose_column)], frame, is_rival, True)
    for vector in cutlass.range(part.thread, part.vectors, part.threads, unroll=1):
        taken = vector != part.skipped
        sums = _absorb(part, sums, part.logits(vector), part.shares(vector), frame, taken, taken)
    others, lost, mass, spread = sums
    totals = [others + lost, mass, spread] if cutlass.const_expr(part.variant.smooth) else [others + lost]
    scratch = part.shared + _SCRATCH + REDUCTION_BYTES
    return (*frame, *cluster.block_reduce(operator.add, totals, 0.0, scratch, MOST_THREADS // WARP))


def _padded(scan: Sequence[Any]) -> list[Any]:
    """A scan's fields, padded with zeros. With no smoothing, a scan has no mass and no spread."""
    return [*scan, 0.0, 0.0][:_FIELDS]


def _joined(part: RowPart, fields: int) -> tuple[Any, ...]:
    lane, blocks = part.thread % WARP, Int32(part.args.blocks)
    slot = part.shared + _SCANS + WORD * _FIELDS * cutlass.min(lane, blocks - 1)
    # Past the last block: its maximum again, and no sums.
    scans = [Scalar(load(slot + WORD * at, "f", True if at < _MAXIMA else lane < blocks)) for at in range(fields)]
    return formulas.merge_parts(_padded(scans))[:fields]


@cute.jit
def _meet(part: cutlass.Constexpr, scan: Any) -> tuple[Any, ...]:
    """Joins the scans of a cluster's blocks.

    No block ends before it has heard from all, so none is written to after its end.
    """
    cute.arch.cluster_wait()
    if part.thread < part.args.blocks:
        values = [field.value for field in _scalars(_padded(scan))]
        cluster.send(part.shared + _SCANS + WORD * _FIELDS * part.rank, part.shared + _MET, part.thread, values)
    cluster.wait(part.shared + _MET)
    return _joined(part, len(scan))


def _store_row(part: RowPart, loss: Scalar, z_loss: Scalar, target_logit: Scalar, record: Sequence[Scalar]) -> None:
    args = part.args
    for plane, value in enumerate((loss, z_loss, target_logit, *record)):
        store(state_at(args, plane, part.row), value.value)
    store(args.loss + WORD * part.row, (loss + z_loss).value, args.reduces == 0)
    for at in range(_triton.HEADER.value):  # a reduction fills these in later
        store(args.state + WORD * at, 1.0, (args.reduces == 0) & (part.row == 0))


@cute.jit
def _write(part: cutlass.Constexpr, gradient: cutlass.Constexpr) -> None:
    """Writes the gradient of all but the loose elements. `gradient` takes a logit and its share of the smoothing."""
    first, in_vectors = part.vector_sink()
    if in_vectors:
        for vector in cutlass.range(part.thread, part.vectors, part.threads, unroll=1):
            values = [*map(gradient, part.logits(vector), part.shares(vector))]
            cluster.store_vector(first + Int64(VECTOR_BYTES * vector), part.format.pack(values), vector != part.skipped)
    else:
        for at in cutlass.range(part.thread, part.vectors * part.width, part.threads, unroll=2):
            logit = part.format.unpack(load(part.place(at), "r", True, part.size))[0]
            value = gradient(logit, part.share(part.column + at))
            part.write(part.column + at, value, at // part.width != part.skipped)


@cute.jit
def _ignored_row(part: cutlass.Constexpr) -> None:
    zero, (first, in_vectors) = Scalar(Float32(0)), part.vector_sink()
    if (part.args.loss != 0) & (part.rank == 0) & (part.thread == 0):
        _store_row(part, zero, zero, zero, [zero] * len(_RECORD))
    if part.args.d_logits != 0:
        if in_vectors:
            for vector in cutlass.range(part.thread, part.vectors, part.threads, unroll=1):
                cluster.store_vector(first + Int64(VECTOR_BYTES * vector), [0] * (VECTOR_BYTES // WORD), True)
        else:
            for at in cutlass.range(part.thread, part.vectors * part.width, part.threads, unroll=1):
                part.write(part.column + at, zero)
        part.write(part.loose_column, zero, part.has_loose)


def _scalars(values: Sequence[Any]) -> tuple[Scalar, ...]:
    """Constants too, in a plain tuple: that is what the DSL can carry through a branch."""
    return tuple(value if isinstance(value, Scalar) else Scalar(Float32(value)) for value in values)


@cute.jit
def _counted_row(part: cutlass.Constexpr, weight: Scalar, d_loss: Scalar) -> None:
    args = part.args
    meets = (args.loss != 0) & (args.blocks > 1)
    _fetch(part, meets)
    target_logit, loose = part.logit(part.target), part.logit(part.loose_column, part.has_loose)
    record = tuple(Scalar(load(state_at(args, plane, part.row), "f", args.loss == 0)) for plane in _RECORD)
    divides = (args.mean != 0) & (args.d_logits != 0)
    denominators = [where(divides, Scalar(load(args.state + WORD * at, "f", divides)), 1.0) for at in (0, 1)]
    cluster.wait(part.shared + _LOADED)

    if args.loss != 0:  # the forward pass, alone or fused
        target_z = formulas.capped(target_logit, part.cap)[0]
        scan = _scan(part, loose, target_z)
        if meets:
            scan = _meet(part, scan)
        loss, z_loss, fields = formulas.conclude(_padded(scan), target_z, weight, part.smoothing, part.z_scale)
        record = _scalars(fields)
        if (part.rank == 0) & (part.thread == 0):
            _store_row(part, loss, z_loss, target_logit, record)

    if args.d_logits != 0:  # the backward pass, likewise
        upstreams = [divide(d_loss, denominator) for denominator in denominators]
        row = formulas.row_factors(record, upstreams)
        fine = cutlass.const_expr(part.size == WORD or part.variant.weighs_smoothing)
        rival = partial(formulas.rival_gradient, row=row, cap=part.cap, smoothing=part.smoothing, FINE=fine)
        _write(part, rival)
        if part.has_loose:
            share = part.share(part.loose_column)
            own = formulas.target_gradient(loose, share, record, upstreams, part.cap, part.smoothing)
            part.write(part.loose_column, where(part.loose_column == part.target, own, rival(loose, share)))


@cute.jit
def process(variant: cutlass.Constexpr, args: Arguments, floats: Any) -> None:
    row = Int64(cute.arch.cluster_idx()[0])
    d_loss = where(
        args.d_loss != 0, Scalar(load(args.d_loss + WORD * row * args.d_loss_step, "f", args.d_loss != 0)), 1.0
    )
    written = (args.written_for != 0) & (
        load(args.written_for, "r", args.written_for != 0) == d_loss.value.bitcast(Int32)
    )
    if ~written:
        target, counted, weight = target_of(args, row)
        part = RowPart(variant, args, floats, row, target)
        if counted:
            _counted_row(part, weight, d_loss)
        else:
            _ignored_row(part)
