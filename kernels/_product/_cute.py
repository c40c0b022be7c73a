"""A dense product of 16-bit matrices on Hopper, in CuTe DSL.

Each multiprocessor has one program, in which one warp feeds shared memory with TMA and two warpgroups multiply. The two
programs of a cluster take tiles that lie one above the other. Each loads half of `b` for both, which spares the L2
cache a third of its traffic.

The warpgroups either share each tile, or *alternate*: one multiplies a whole tile while the other finishes its last.
That hides an epilogue, but a warpgroup's registers hold only 128 x 192 sums.

Clusters take tiles in `_triton`'s order, and slice the tail as it does, for its `add_slices_kernel`.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple, Protocol

import torch
from cutlass import Float32, Int32, Int64, cute
from cutlass.cute.nvgpu import warpgroup
from cutlass.utils import hopper_helpers
from torch import Tensor

from fkverify.kernels import _cute_cluster as memory
from fkverify.kernels import _host
from fkverify.kernels._cute_formulas import WARP, Scalar, ceil_div, maximum, translated, where
from fkverify.kernels._cute_launcher import anchored, fake_anchor
from fkverify.kernels._cute_math import ptx
from fkverify.kernels._product import CLUSTER, Blocking, ProductForm, _triton
from fkverify.kernels._product._cute_tile import (
    BLOCK_ROWS,
    ELEMENT_BYTES,
    ELEMENTS,
    SWIZZLE_ALIGNMENT,
    WARPGROUP,
    BoxedMatrix,
    SumsBlock,
    SumsTile,
    TileGroup,
    TmaBox,
    column_of,
    counting,
    expect,
    in_shared_memory,
    row_of,
    when,
)

_GROUPS, _GROUP_WARPS = 2, WARPGROUP // WARP  # that multiply
_SHARED_BYTES = 227 << 10
_SWIZZLED = 64  # elements in a row of the widest swizzle, which is also a step's depth
_MMA_DEPTH = 16
_FEEDING_REGISTERS, _MULTIPLYING_REGISTERS = 24, 240  # of a multiprocessor's 512 a lane
_OWN_BARRIERS = 2  # mbarriers that each warpgroup has for its epilogue's loads
_TURNS = 3  # the first of the two named barriers at which alternating warpgroups wait
_WIDE_BATCH = 32  # values whose loads are under way at once
_schedule = translated(_triton)


class Epilogue(Protocol):
    """What becomes of the sums. It is a value, by which a compiled kernel is found again."""

    def __hash__(self) -> int: ...

    @property
    def numbers(self) -> int:
        """How many addresses and sizes it takes."""

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        """Those of the matrices that it takes."""

    def start(self, tile: SumsTile) -> None:
        """Comes before the tile is multiplied."""

    def finish(self, tile: SumsTile) -> None: ...


def _store_wide(tile: SumsTile, start: Int64, stride: Any, rows: Any, columns: Any, adds: Any) -> None:
    """Stores fp32 sums, from the registers: four lanes fill a sector. With `adds`, to what is there."""
    load = "{ .reg .pred p; setp.ne.b32 p, $3, 0; mov.b32 $0, 0; mov.b32 $1, 0; @p ld.global.v2.b32 {$0, $1}, [$2]; }"
    store = "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p st.global.v2.b32 [$0], {$2, $3}; }"
    first = tile.column + tile.group.column
    for block in tile.blocks:
        own = tile.group.rows(block)
        starts = [start + (Int64(row) * stride + Int64(first)) * memory.WORD for row in own]
        for batch in range(0, cute.size(block.values), _WIDE_BATCH):
            pairs = []
            for at in range(batch, batch + _WIDE_BATCH, 2):
                address = starts[row_of(at)] + column_of(at) * memory.WORD
                inside = (own[row_of(at)] < rows) & (column_of(at) < columns - first)
                before = None if adds is None else ptx(load, "ff", address, Int32(inside & adds), ordered=True)
                pairs.append((at, address, inside, before))
            for at, address, inside, before in pairs:
                values = [block.values[at], block.values[at + 1]]
                if before is not None:
                    values = [(Scalar(new) + Scalar(old)).value for new, old in zip(values, before, strict=True)]
                ptx(store, "", address, Int32(inside), *values, ordered=True)


class RoundedStore(NamedTuple):
    """Takes the result, and the address of a factor or 0."""

    numbers: int = 1

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        return [TmaBox(element, BLOCK_ROWS, blocking.piece, "out")]

    def start(self, tile: SumsTile) -> None:
        tile.group.open_ring()

    def finish(self, tile: SumsTile) -> None:
        (out,), (address,) = tile.matrices, tile.numbers
        factor = Scalar(memory.load(address, "f", address != 0) + Float32(address == 0))
        for block in tile.blocks:
            for column in range(0, 2 * cute.size(block.values), out.box.columns):
                values = [each * factor for each in block.piece(column, out.box.columns)]
                tile.group.put(out, values, block.row, tile.column + column)


class WideStore(NamedTuple):
    """Takes the address and the rows of a contiguous fp32 result, and whether to add to it."""

    numbers: int = 3

    def boxes(self, element: Any, blocking: Blocking) -> list[TmaBox]:
        return []

    def start(self, tile: SumsTile) -> None:
        pass

    def finish(self, tile: SumsTile) -> None:
        address, rows, adds = tile.numbers
        _store_wide(tile, address, Int64(tile.columns), Int32(rows), tile.columns, adds != 0)


class _TileJob(NamedTuple):
    """A program's tile, or its slice of one."""

    row: Int32
    column: Int32
    first_step: Int32
    steps: Int32


class _TileJobs:
    """Those of one program. The last may be a slice."""

    def __init__(self, kernel: _ProductKernel, sizes: Sequence[Int32], count: Int64, slice_sums: Int64) -> None:
        form, blocking, (rows, columns, depth) = kernel.form, kernel.blocking, map(Scalar, sizes)
        if form.counted:  # a later product reads one step of these, even of none
            counted = maximum(Scalar(memory.load(count, "r")), 1)
            rows, depth = (counted, depth) if form.counted == "rows" else (rows, counted)
        height, width = CLUSTER * blocking.rows, blocking.columns // (1 + form.paired)  # of a cluster's tile
        program, first_steps = Scalar(cute.arch.block_idx()[0]), ceil_div(depth, blocking.depth)
        self._cluster, self._clusters = program // CLUSTER, Scalar(cute.arch.grid_dim()[0]) // CLUSTER
        self._tile_rows, self._steps = blocking.rows, first_steps * kernel.products
        self._geometry = rows, columns, height, width

        tiles, self.may_slice = ceil_div(rows, height) * ceil_div(columns, width), not blocking.alternates
        tail, self._slices = _schedule.tail_of(tiles, self._clusters)
        self._tail = where(self.may_slice and slice_sums != 0, tail, Scalar(Int32(0)))
        self._whole_tiles = tiles - self._tail
        self.whole = ceil_div(self._whole_tiles - self._cluster, self._clusters).value
        self.count = self.whole + Int32((self._cluster < self._tail * self._slices).value)
        self.rank, self.rows, self.columns = (program % CLUSTER).value, rows.value, columns.value
        self.first_steps, self.steps = first_steps.value, self._steps.value

    def __getitem__(self, at: Int32) -> _TileJob:
        tile, first, stop = self._cluster + self._clusters * at, Scalar(Int32(0)), self._steps
        if self.may_slice:
            tail = maximum(self._tail, 1)
            own, sliced_tile = self._cluster // tail, self._whole_tiles + self._cluster % tail
            sliced = sliced_tile, own * stop // self._slices, (own + 1) * stop // self._slices
            tile, first, stop = map(partial(where, at < self.whole), (tile, first, stop), sliced)
        row, column, *_ = _schedule.corner_of(tile, *self._geometry)
        return _TileJob(row.value + self.rank * self._tile_rows, column.value, first.value, (stop - first).value)


class _ProductKernel:
    def __init__(
        self, dtype: torch.dtype, form: ProductForm, blocking: Blocking, products: int, epilogue: Epilogue
    ) -> None:
        self.element, self.form, self.blocking = ELEMENTS[dtype], form, blocking
        self.products, self.epilogue = products, epilogue
        self.sharers = 1 if blocking.alternates else _GROUPS  # of a tile
        self.a_bytes, self.b_bytes = (size * blocking.depth * ELEMENT_BYTES for size in blocking[:2])
        self.staged_bytes = blocking.stages * (self.a_bytes + self.b_bytes)
        self.own_bytes = (_SHARED_BYTES // SWIZZLE_ALIGNMENT - 1) * SWIZZLE_ALIGNMENT - self.staged_bytes
        self.own_bytes = self.own_bytes // _GROUPS // SWIZZLE_ALIGNMENT * SWIZZLE_ALIGNMENT

        rows, columns, depth = blocking[:3]
        a = TmaBox(self.element, depth if form.a_transposed else rows, _SWIZZLED, "in")
        b = TmaBox(self.element, (depth if form.b_transposed else columns) // CLUSTER, _SWIZZLED, "shared")
        self.factors = [a] * products + [b] * (products + form.paired)
        self.boxes = self.factors + epilogue.boxes(self.element, blocking)

    @cute.jit
    def __call__(self, anchor: Any, matrices: Any, given: Any, stream: Any) -> None:
        """Runs on the host. `matrices` has each one's address, two sizes and stride."""
        rows, columns, depth, count, slice_sums, clusters, *numbers = given
        described = [box.describe(*matrices[4 * at : 4 * at + 4]) for at, box in enumerate(self.boxes)]
        atoms, seen = [each[0] for each in described], [each[1] for each in described]
        self.product(atoms, seen, [Int32(rows), Int32(columns), Int32(depth)], count, slice_sums, numbers).launch(
            grid=(Int32(clusters) * CLUSTER, 1, 1),
            block=((_GROUPS + 1) * WARPGROUP, 1, 1),
            cluster=(CLUSTER, 1, 1),
            smem=_SHARED_BYTES,
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def product(self, atoms: Any, seen: Any, sizes: Any, count: Int64, slice_sums: Int64, numbers: Any) -> None:
        matrices = [BoxedMatrix(*each) for each in zip(self.boxes, atoms, seen, strict=True)]
        _ProductProgram(self, matrices, _TileJobs(self, sizes, count, slice_sums), slice_sums, numbers).run()


class _ProductProgram:
    """Shared memory has the stages of `a`, those of `b`, each warpgroup's own part, and the mbarriers."""

    def __init__(
        self, kernel: _ProductKernel, matrices: list[BoxedMatrix], jobs: _TileJobs, slice_sums: Int64, numbers: Any
    ) -> None:
        self.kernel, self.matrices, self.jobs, self.stages = kernel, matrices, jobs, kernel.blocking.stages
        self.slice_sums, self.numbers = slice_sums, numbers
        self.a_start = Int32(cute.arch.get_dyn_smem(Int32, SWIZZLE_ALIGNMENT).toint())
        self.b_start, self.own_start = self.a_start + self.stages * kernel.a_bytes, self.a_start + kernel.staged_bytes
        self.full = in_shared_memory(self.own_start + _GROUPS * kernel.own_bytes, Int64)
        self.empty, self.own_barriers = self.full + self.stages, self.full + 2 * self.stages
        self.warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())

    def run(self) -> None:
        when(self.warp == 0, self._set_up)
        cute.arch.cluster_arrive_relaxed()
        cute.arch.cluster_wait()
        when(self.warp < _GROUP_WARPS, self._first_warpgroup, self._other_warpgroups)

    def _set_up(self) -> None:
        with cute.arch.elect_one():
            for stage in range(self.stages):
                cute.arch.mbarrier_init(self.full + stage, 1)
                cute.arch.mbarrier_init(self.empty + stage, CLUSTER * self.kernel.sharers * _GROUP_WARPS)
            for at in range(_GROUPS * _OWN_BARRIERS):
                cute.arch.mbarrier_init(self.own_barriers + at, 1)
        cute.arch.mbarrier_init_fence()
        for matrix in self.matrices:
            cute.nvgpu.cpasync.prefetch_descriptor(matrix.atom)

    def _stage_and_phase(self, step: Int32) -> tuple[Int32, Int32]:
        """`step` counts through all of a program's jobs."""
        return (Scalar(step) % self.stages).value, (Scalar(step) // self.stages).value & 1

    def _first_warpgroup(self) -> None:
        cute.arch.setmaxregister_decrease(_FEEDING_REGISTERS)
        when(self.warp == 0, self._feed)

    def _free_stage(self, step: Int32) -> Int32:
        stage, phase = self._stage_and_phase(step)
        cute.arch.mbarrier_wait(self.empty + stage, phase ^ 1)
        return stage

    def _feed(self) -> None:
        jobs, kernel = self.jobs, self.kernel
        for at in counting(jobs.count):
            job = jobs[at]
            for step in counting(job.steps):
                stage, k = self._free_stage(at * jobs.steps + step), job.first_step + step
                expect(self.full + stage, kernel.a_bytes + kernel.b_bytes)
                first = partial(self._load, 0, job, k, stage)
                if kernel.products == 1:
                    first()
                else:
                    when(k < jobs.first_steps, first, partial(self._load, 1, job, k - jobs.first_steps, stage))
        # The other program still signals to this one's memory.
        last = jobs.count - 1
        done = where(last < 0, 0, Scalar(last * jobs.steps + jobs[last].steps)).value
        for step in range(self.stages):
            self._free_stage(done + step)

    def _load(self, product: int, job: _TileJob, step: Int32, stage: Int32) -> None:
        kernel, form, rank, full = self.kernel, self.kernel.form, self.jobs.rank, self.full + stage
        a, b = self.matrices[product], self.matrices[kernel.products + product]
        a_stage, b_stage = self.a_start + stage * kernel.a_bytes, self.b_start + stage * kernel.b_bytes
        k, b_half = step * kernel.blocking.depth, b_stage + rank * b.box.size
        for at in range(kernel.a_bytes // a.box.size):
            where = (k, job.row + at * _SWIZZLED) if form.a_transposed else (job.row, k)
            a.load(a_stage + at * a.box.size, *where, full)
        if form.paired:
            first, second = (partial(each.load, b_half, job.column, k, full) for each in self.matrices[1:3])
            when(rank == 0, first, second)
        elif form.b_transposed:
            for at in range(kernel.blocking.columns // _SWIZZLED):
                b.load(b_half + at * CLUSTER * b.box.size, k + rank * b.box.rows, job.column + at * _SWIZZLED, full)
        else:
            b.load(b_half, job.column + rank * b.box.rows, k, full)

    def _staged(self, start: Int32, size: int, is_transposed: bool) -> Any:
        kinds, element = warpgroup.SmemLayoutAtomKind, self.kernel.element
        atom = warpgroup.make_smem_layout_atom(kinds.MN_SW128 if is_transposed else kinds.K_SW128, element)
        shape = size, self.kernel.blocking.depth, self.stages
        layout = cute.tile_to_shape(atom, shape, order=(1, 0, 2) if is_transposed else (0, 1, 2))
        pointer = in_shared_memory(start, element, SWIZZLE_ALIGNMENT)
        return cute.make_tensor(cute.recast_ptr(pointer, layout.inner, element), layout.outer)

    def _other_warpgroups(self) -> None:
        cute.arch.setmaxregister_increase(_MULTIPLYING_REGISTERS)
        kernel, jobs, index = self.kernel, self.jobs, (self.warp >> 2) - 1
        form, blocking, majors = kernel.form, kernel.blocking, cute.nvgpu.OperandMajorMode
        own = self.own_start + index * kernel.own_bytes, kernel.own_bytes, self.own_barriers + index * _OWN_BARRIERS
        group, share = TileGroup(index, self.warp & 3, *own), 0 if blocking.alternates else index
        a_major, b_major = (majors.MN if each else majors.K for each in (form.a_transposed, form.b_transposed))
        shape = (kernel.sharers, 1, 1), (BLOCK_ROWS, blocking.columns)
        mma = hopper_helpers.make_trivial_tiled_mma(kernel.element, kernel.element, a_major, b_major, Float32, *shape)
        mine = mma.get_slice(share * WARPGROUP)
        a = mma.make_fragment_A(mine.partition_A(self._staged(self.a_start, blocking.rows, form.a_transposed)))
        b = mma.make_fragment_B(mine.partition_B(self._staged(self.b_start, blocking.columns, form.b_transposed)))

        for at in counting(jobs.count, *((index, _GROUPS) if blocking.alternates else (0, 1))):
            job, sums = jobs[at], cute.make_rmem_tensor(mma.partition_shape_C(blocking[:2]), Float32)
            blocks = [
                SumsBlock(job.row + (block * kernel.sharers + share) * BLOCK_ROWS, sums[None, block, 0])
                for block in range(blocking.rows // kernel.sharers // BLOCK_ROWS)
            ]
            turn, matrices = at >> 1 if blocking.alternates else at, self.matrices[len(kernel.factors) :]
            tile = SumsTile(group, blocks, job.column, jobs.columns, turn, matrices, self.numbers)
            kernel.epilogue.start(tile)
            self._multiply(mma, sums, a, b, group, at, job.steps)
            finish = partial(kernel.epilogue.finish, tile)
            if form.counted == "rows":  # a tile past them is there only for the other program's sake
                finish = partial(when, job.row < jobs.rows, finish)
            if jobs.may_slice:
                when(at < jobs.whole, finish, partial(self._store_slice, tile, job))
            else:
                finish()
        group.finish()

    def _multiply(self, mma: Any, sums: Any, a: Any, b: Any, group: TileGroup, at: Int32, steps: Int32) -> None:
        alternates, first, both = self.kernel.blocking.alternates, at * self.jobs.steps, _GROUPS * WARPGROUP

        def release(step: Int32) -> None:
            """Tells both programs, a lane each, that this warp has read a stage."""
            empty = self.empty + self._stage_and_phase(step)[0]
            when((group.lane < CLUSTER) & (step >= first), lambda: cute.arch.mbarrier_arrive(empty, group.lane))

        atom = cute.make_mma_atom(mma.op)
        atom.set(warpgroup.Field.ACCUMULATE, True)
        sums.fill(0.0)
        if alternates:
            when(at > 0, lambda: cute.arch.barrier(barrier_id=_TURNS + group.index, number_of_threads=both))
        for step in counting(first + steps, first):
            stage, phase = self._stage_and_phase(step)
            cute.arch.mbarrier_wait(self.full + stage, phase)
            warpgroup.fence()
            for k in range(self.kernel.blocking.depth // _MMA_DEPTH):
                cute.gemm(atom, sums, a[None, None, k, stage], b[None, None, k, stage], sums)
            warpgroup.commit_group()
            warpgroup.wait_group(1)
            release(step - 1)
        if alternates:
            hand_over = partial(cute.arch.barrier_arrive, barrier_id=_TURNS + 1 - group.index, number_of_threads=both)
            when(at + 1 < self.jobs.count, hand_over)
        warpgroup.wait_group(0)
        release(first + steps - 1)

    def _store_slice(self, tile: SumsTile, job: _TileJob) -> None:
        """`slice_sums` has a tile for each program."""
        rows, columns = self.kernel.blocking[:2]
        start = self.slice_sums + Int64(cute.arch.block_idx()[0]) * (rows * columns * memory.WORD)
        blocks = [block._replace(row=block.row - job.row) for block in tile.blocks]
        _store_wide(tile._replace(blocks=blocks, column=Int32(0)), start, columns, rows, columns, None)


class ProductVariant(NamedTuple):
    dtype: torch.dtype
    form: ProductForm
    blocking: Blocking
    products: int
    epilogue: Epilogue


def build(variant: ProductVariant, options: str = "") -> Any:
    """Compiles against fake arguments, so it needs no GPU."""
    kernel = _ProductKernel(*variant)
    numbers = (tuple(Int64(0) for _ in range(count)) for count in (4 * len(kernel.boxes), 6 + variant.epilogue.numbers))
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    return cute.compile(kernel, fake_anchor(), *numbers, stream, options=f"--enable-tvm-ffi {options}".strip())


@cache
def _compiled(variant: ProductVariant, kind: type, device: int) -> Callable[..., None]:
    """Named tuples of two classes may be equal, so the epilogue's `kind` is part of the key."""
    with _host.on_device(device):
        return _host.bound_to_device(device, anchored(build(variant), device))


def launch(
    a: tuple[Tensor, ...],
    b: tuple[Tensor, ...],
    form: ProductForm,
    blocking: Blocking,
    epilogue: Epilogue,
    matrices: Sequence[Tensor] = (),
    numbers: tuple[int, ...] = (),
    count: Tensor | None = None,
    slice_sums: Tensor | None = None,
) -> None:
    """As `_product.launch`, but that the `b` of a paired product is its two matrices."""
    first = a[0]
    rows, columns, _ = sizes = form.sizes(first, b[0])
    clusters = _host.multiprocessors(first) // CLUSTER
    if slice_sums is None:
        across = _host.ceil_div(columns * (1 + form.paired), blocking.columns)
        clusters = min(clusters, _host.ceil_div(rows, CLUSTER * blocking.rows) * across)
    described: list[int] = []
    for matrix in (*a, *b, *matrices):
        described += matrix.data_ptr(), *matrix.shape, matrix.stride(0)
    given = *sizes, *(0 if each is None else each.data_ptr() for each in (count, slice_sums)), clusters, *numbers
    variant = ProductVariant(first.dtype, form, blocking, len(a), epilogue)
    _compiled(variant, type(epilogue), first.get_device())(described, given)
