"""A tile of sums in one warpgroup's registers, and its ways to and from memory. Epilogues in CuTe DSL work on these.

wgmma gives a warpgroup *blocks* of 64 rows. Each warp has 16 of them, and a thread has two, 8 apart. Four neighbouring
lanes share those rows, with two columns each of every 8. So a thread's value `at` lies in its row `at // 2 % 2`.

16-bit results leave in *pieces* of a block's columns, through a ring of buffers in shared memory. The copy engine takes
them from there while the next piece is computed, and clips them at the matrix's edges.

All of this is plain Python that runs while the kernel is compiled, so its branches and loops are calls.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from cutlass import AddressSpace, BFloat16, Float16, Float32, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.cutlass_dsl import LoopUnroll, for_generate, if_generate, yield_out

from fkverify.kernels._cute_formulas import Scalar
from fkverify.kernels._cute_math import ptx

ELEMENTS = {torch.bfloat16: BFloat16, torch.float16: Float16}
ELEMENT_BYTES = 2
WARPGROUP = 128  # threads
BLOCK_ROWS = 64
SWIZZLE_ALIGNMENT = 1024  # bytes: the widest swizzle repeats after 8 rows
_WARP_ROWS = 16
_CHUNK = 16  # bytes: a row of one of `stmatrix`'s matrices, and what a swizzle moves
_SWIZZLES = {64: warpgroup.SmemLayoutAtomKind.K_SW128, 32: warpgroup.SmemLayoutAtomKind.K_SW64}  # by a box's columns
_PTX_NAMES = {BFloat16: "bf16", Float16: "f16"}
_FIRST_BARRIER = 1  # of the two with which each warpgroup meets; 0 is the whole program's


def when(condition: Any, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
    def without_result(action: Callable[[], object]) -> Callable[[], None]:
        return lambda: (action(), None)[1]

    if_generate(condition, without_result(then), otherwise and without_result(otherwise))


def counting(stop: Int32, start: Any = 0, step: Any = 1) -> Iterator[Int32]:
    """A loop of the kernel's. Python runs its body once, and no value that is assigned there outlasts it."""
    for at in for_generate(Int32(start), stop, Int32(step), unroll=LoopUnroll(count=1)):
        yield Int32(at)
        yield_out()


def in_shared_memory(address: Int32, element: Any, alignment: int = 8) -> Any:
    return cute.make_ptr(element, address, AddressSpace.smem, assumed_align=alignment)


class TmaBox(NamedTuple):
    """How the copy engine moves a 16-bit matrix: so many rows and columns at a time, and one way."""

    element: Any
    rows: int
    columns: int
    way: str  # "in", "shared" by the cluster's two programs, or "out"

    @property
    def layout(self) -> Any:
        atom = warpgroup.make_smem_layout_atom(_SWIZZLES[self.columns], self.element)
        return cute.tile_to_shape(atom, (self.rows, self.columns), order=(0, 1))

    @property
    def size(self) -> int:
        return self.rows * self.columns * ELEMENT_BYTES

    def describe(self, address: Int64, rows: Int64, columns: Int64, stride: Int64) -> tuple[Any, Any]:
        """Runs on the host. The result is the TMA atom, and the matrix as TMA sees it."""
        start = cute.make_ptr(self.element, address, AddressSpace.gmem, assumed_align=_CHUNK)
        layout = cute.make_layout((Int32(rows), Int32(columns)), stride=(cute.assume(stride, divby=8), 1))
        ways = {
            "in": cpasync.CopyBulkTensorTileG2SOp,
            "shared": cpasync.CopyBulkTensorTileG2SMulticastOp,
            "out": cpasync.CopyBulkTensorTileS2GOp,
        }
        matrix, shape = cute.make_tensor(start, layout), (self.rows, self.columns)
        atom, seen = cpasync.make_tiled_tma_atom(ways[self.way](), matrix, self.layout, shape)
        return atom, seen


class BoxedMatrix(NamedTuple):
    """A matrix in a kernel. One warp calls these methods."""

    box: TmaBox
    atom: Any
    seen: Any

    def _ends(self, buffer: Int32, row: Int32, column: Int32) -> tuple[Any, Any]:
        layout, start = self.box.layout, in_shared_memory(buffer, self.box.element, SWIZZLE_ALIGNMENT)
        near = cute.make_tensor(cute.recast_ptr(start, layout.inner, self.box.element), layout.outer)
        far = cute.local_tile(cute.domain_offset((row, column), self.seen), (self.box.rows, self.box.columns), (0, 0))
        alone = cute.make_layout(1)
        return cpasync.tma_partition(self.atom, 0, alone, cute.group_modes(near, 0, 2), cute.group_modes(far, 0, 2))

    def load(self, buffer: Int32, row: Int32, column: Int32, barrier: Any) -> None:
        near, far = self._ends(buffer, row, column)
        both = Int16(0b11) if self.box.way == "shared" else None
        cute.copy(self.atom, far, near, tma_bar_ptr=barrier, mcast_mask=both)

    def store(self, buffer: Int32, row: Int32, column: Int32) -> None:
        cute.copy(self.atom, *self._ends(buffer, row, column))
        cute.arch.cp_async_bulk_commit_group()


def expect(barrier: Any, size: int) -> None:
    """One warp announces `size` bytes to an mbarrier."""
    with cute.arch.elect_one():
        cute.arch.mbarrier_arrive_and_expect_tx(barrier, size)


class SumsBlock(NamedTuple):
    row: Int32  # the first of its 64
    values: Any  # this thread's, in registers

    def piece(self, column: int, width: int) -> list[Scalar]:
        return [Scalar(self.values[at]) for at in range(column // 2, (column + width) // 2)]


def row_of(at: int) -> int:
    """Which of a thread's two rows has its value `at`."""
    return at // 2 % 2


def column_of(at: int) -> int:
    """The column of a thread's value `at`, less `TileGroup.column`."""
    return at // 4 * 8 + at % 2


class TileGroup:
    """The 128 threads that hold a tile, and their own shared memory: `size` bytes from `start`."""

    def __init__(self, index: Int32, warp: Int32, start: Int32, size: int, barriers: Any) -> None:
        self.index, self.start, self.size, self.barriers = index, start, size, barriers
        self.warp, self.lane = warp, cute.arch.lane_idx()
        self._ring, self._puts = (start, size), 0

    @property
    def column(self) -> Int32:
        """This thread's first."""
        return (self.lane & 3) * 2

    def rows(self, block: SumsBlock) -> tuple[Int32, Int32]:
        first = block.row + self.warp * _WARP_ROWS + (self.lane >> 2)
        return first, first + 8

    def as_leader(self, action: Callable[[], object]) -> None:
        """The first warp deals with the copy engine."""
        when(self.warp == 0, action)

    def meet(self) -> None:
        cute.arch.barrier(barrier_id=_FIRST_BARRIER + self.index, number_of_threads=WARPGROUP)

    def open_ring(self, reserved: int = 0) -> None:
        """Comes before a tile's first `put`. The ring has the memory past the first `reserved` bytes."""
        self._ring, self._puts = (self.start + reserved, self.size - reserved), 0
        self.finish()
        self.meet()

    def finish(self) -> None:
        self.as_leader(lambda: cute.arch.cp_async_bulk_wait_group(0, read=True))

    def _addresses(self, buffer: Int32, box: TmaBox, transposed: bool) -> list[Int32]:
        """This lane's row of four 8 x 8 matrices, for each 16 columns of a piece."""
        row_bytes, lane = box.columns * ELEMENT_BYTES, self.lane
        if transposed:
            offset = ((lane >> 4) * 8 + (lane & 7)) * row_bytes + (self.warp * 2 + (lane >> 3 & 1)) * _CHUNK
        else:
            offset = (self.warp * _WARP_ROWS + (lane & 15)) * row_bytes + (lane >> 4) * _CHUNK
        offset ^= offset >> 3 & (row_bytes - _CHUNK)
        if transposed:
            return [buffer + offset + column * row_bytes for column in range(0, box.rows, 16)]
        return [buffer + (offset ^ column * ELEMENT_BYTES) for column in range(0, box.columns, 16)]

    def put(
        self, out: BoxedMatrix, values: Sequence[Scalar], row: Int32, column: Int32, transposed: bool = False
    ) -> None:
        """Rounds a piece of the sums' `row` and `column`, and stores it. All warps have met when this returns."""
        (start, size), box = self._ring, out.box
        buffers = size // box.size
        buffer, self._puts = start + self._puts % buffers * box.size, self._puts + 1
        rounding = f"cvt.rn.{_PTX_NAMES[box.element]}x2.f32 $0, $2, $1;"
        words = [ptx(rounding, "r", values[at].value, values[at + 1].value) for at in range(0, len(values), 2)]
        text = f"stmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 [$0], {{$1, $2, $3, $4}};"
        for at, address in enumerate(self._addresses(buffer, box, transposed)):
            ptx(text, "", address, *words[4 * at : 4 * at + 4], ordered=True)
        ptx("fence.proxy.async.shared::cta;", "", ordered=True)
        self.as_leader(lambda: cute.arch.cp_async_bulk_wait_group(buffers - 2, read=True))  # the next buffer is free
        self.meet()
        self.as_leader(lambda: out.store(buffer, *((column, row) if transposed else (row, column))))

    def take(self, buffer: Int32, box: TmaBox) -> list[Scalar]:
        """A piece that the copy engine has brought, in the order of the sums."""
        text = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
        words = [word for at in self._addresses(buffer, box, False) for word in ptx(text, "rrrr", at, ordered=True)]
        if box.element is BFloat16:  # the high half of an fp32
            return [Scalar(half.bitcast(Float32)) for word in words for half in (word << 16, word & -(1 << 16))]
        widening = "{ .reg .b16 a, b; mov.b32 {a, b}, $2; cvt.f32.f16 $0, a; cvt.f32.f16 $1, b; }"
        return [Scalar(half) for word in words for half in ptx(widening, "ff", word)]


class SumsTile(NamedTuple):
    """What an epilogue is given."""

    group: TileGroup
    blocks: list[SumsBlock]
    column: Int32  # the first, in a product of so many `columns`
    columns: Int32
    turn: Int32  # how many tiles this warpgroup has had before
    matrices: list[BoxedMatrix]  # the epilogue's own
    numbers: tuple[Int64, ...]  # likewise
