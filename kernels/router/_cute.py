"""The router's logits on Hopper's tensor cores, in CuTe DSL.

One warp feeds tiles of the activations and of the split weight into shared memory with TMA. Each of one or two
warpgroups multiplies 64 tokens by all terms of its experts in one wgmma, so every term has its own accumulator.

The products are exact, but wgmma truncates its sum, by about one ULP for every 16 of K and always toward zero. Left
alone over K = 6144, that is three times the error of a two-term split. So after a few tiles the accumulators are added
to a rounded fp32 total, and start again from zero.
"""

from functools import cache
from typing import Any

import cutlass
import torch
from cutlass import BFloat16, Float32, Int32, Int64, cute, pipeline
from cutlass.cute.nvgpu import cpasync, warpgroup
from cutlass.utils import hopper_helpers

from fkverify.kernels import _host
from fkverify.kernels._cute_math import SmemAllocator, ptx
from fkverify.kernels.router._dispatch import K_TILE, RouterTiling
from fkverify.kernels.router._split import SECOND_SCALE, THIRD_SCALE

# By the number of terms. Over these, the truncation stays below the error that the split has anyway.
_TILES_BETWEEN_ROUNDINGS = {2: 8, 3: 2}
_SHARED_BYTES = 200 * 1024  # for the stages, of Hopper's 227 KiB
_MOST_STAGES = 8
_SWIZZLE_ALIGNMENT = 1024  # bytes: the 128-byte swizzle repeats after 8 rows
_GROUP_WARPS, _WARPGROUP = 4, 128  # a warpgroup's warps and threads
_MMA_ROWS, _MMA_DEPTH = 64, 16  # of one wgmma in bf16
_WARP_ROWS = _MMA_ROWS // _GROUP_WARPS
# Three warpgroups share a multiprocessor's 512 registers a lane. The one that only feeds gives most of its own away.
_FEEDING_REGISTERS, _MULTIPLYING_REGISTERS = 40, 232
_HELD = 4  # values that a thread holds of 8 columns: two neighbours, in each of two rows


def _multiply(mma: Any, accumulator: Any, x: Any, w: Any, stage: Any, fresh: bool) -> None:
    """Starts the product of one stage, and does not wait for it."""
    atom = cute.make_mma_atom(mma.op)
    warpgroup.fence()
    for k in range(K_TILE // _MMA_DEPTH):
        atom.set(warpgroup.Field.ACCUMULATE, not (fresh and k == 0))
        cute.gemm(atom, accumulator, x[None, None, k, stage], w[None, None, k, stage], accumulator)
    warpgroup.commit_group()


def _round_into(total: Any, accumulator: Any, terms: int) -> None:
    """Adds each logit's terms, which lie in this thread's own values of neighbouring groups of 8 columns."""
    for at in range(cute.size(total)):
        first, *later = (accumulator[(at // _HELD * terms + term) * _HELD + at % _HELD] for term in range(terms))
        rest = (
            later[0]
            if terms == 2
            else ptx("fma.rn.f32 $0, $1, $2, $3;", "f", later[1], 1 / THIRD_SCALE.value, later[0])
        )
        # Beside an infinity the later terms hold 0 * inf.
        text = (
            "{ .reg .pred p; .reg .f32 t; abs.f32 t, $1; setp.lt.f32 p, t, 0f7F800000; "
            "add.rn.f32 $0, $3, $1; @p fma.rn.f32 $0, $2, $4, $0; }"
        )
        total[at] = ptx(text, "f", first, rest, total[at], 1 / SECOND_SCALE.value)


def _store_pair(sums: Any, offset: Any, first: Any, second: Any) -> None:
    pair = cute.make_rmem_tensor(2, Float32)
    pair[0], pair[1] = first, second
    pointer = cute.make_ptr(Float32, (sums.iterator + offset).toint(), sums.memspace, assumed_align=8)
    cute.autovec_copy(pair, cute.make_tensor(pointer, cute.make_layout(2)))


class _RouterKernel:
    def __init__(self, terms: int, tokens: int, experts: int, paired: bool) -> None:
        self.terms, self.tokens, self.experts, self.columns = terms, tokens, experts, terms * experts
        self.groups, self.cluster = tokens // _MMA_ROWS, 2 if paired else 1
        self.stage_bytes = BFloat16.width // 8 * K_TILE * (self.tokens + self.columns)
        self.stages = min(_MOST_STAGES, _SHARED_BYTES // self.stage_bytes)

    def _source(self, matrix: Any, rows: int, sharers: int) -> tuple[Any, Any, Any]:
        """The TMA atom, the matrix as TMA sees it, and the layout of its stages."""
        swizzled = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, BFloat16)
        staged = cute.tile_to_shape(swizzled, (rows, K_TILE, self.stages), order=(0, 1, 2))
        copy = cpasync.CopyBulkTensorTileG2SOp() if sharers == 1 else cpasync.CopyBulkTensorTileG2SMulticastOp()
        one = cute.slice_(staged, (None, None, 0))
        atom, seen = cpasync.make_tiled_tma_atom(copy, matrix, one, (rows, K_TILE), num_multicast=sharers)
        return atom, seen, staged

    @cute.jit
    def __call__(self, hidden: Any, split: Any, sums: Any, stream: Any) -> None:
        parts, tokens, experts = sums.shape
        k_major = cute.nvgpu.OperandMajorMode.K
        mma = hopper_helpers.make_trivial_tiled_mma(
            BFloat16, BFloat16, k_major, k_major, Float32, (self.groups, 1, 1), (_MMA_ROWS, self.columns)
        )
        x_atom, x, x_layout = self._source(hidden, self.tokens, 1)
        w_atom, w, w_layout = self._source(split, self.columns, self.cluster)
        down = cute.ceil_div(tokens, self.tokens * self.cluster) * self.cluster
        tiles = cute.ceil_div(hidden.shape[1], K_TILE)
        self.router_gemm(x_atom, x, x_layout, w_atom, w, w_layout, mma, sums, tiles).launch(
            grid=(down * cute.ceil_div(experts, self.experts), parts, 1),
            block=((self.groups + 1) * _WARPGROUP, 1, 1),
            cluster=(self.cluster, 1, 1),
            min_blocks_per_mp=1,
            stream=stream,
        )

    @cute.kernel
    def router_gemm(
        self,
        x_atom: cute.CopyAtom,
        x: cute.Tensor,
        x_layout: cute.ComposedLayout,
        w_atom: cute.CopyAtom,
        w: cute.Tensor,
        w_layout: cute.ComposedLayout,
        mma: cute.TiledMma,
        sums: cute.Tensor,
        tiles: Int32,
    ) -> None:
        parts, _, experts = sums.shape
        block, part, _ = cute.arch.block_idx()
        warp = cute.arch.make_warp_uniform(cute.arch.warp_idx())
        if warp == 0:
            cpasync.prefetch_descriptor(x_atom)
            cpasync.prefetch_descriptor(w_atom)
        # Programs of the same tokens are neighbours, so the activations leave memory once.
        across, rank = cute.ceil_div(experts, self.experts), block % self.cluster
        tile_row, tile_column = block // self.cluster // across * self.cluster + rank, block // self.cluster % across
        first = tiles * part // parts  # this program's tiles of K
        count = tiles * (part + 1) // parts - first

        shared = SmemAllocator()
        barriers = shared.allocate_array(Int64, 2 * self.stages)  # "full" and "empty" for each
        x_stages = shared.allocate_tensor(BFloat16, x_layout.outer, _SWIZZLE_ALIGNMENT, x_layout.inner)
        w_stages = shared.allocate_tensor(BFloat16, w_layout.outer, _SWIZZLE_ALIGNMENT, w_layout.inner)
        queue = pipeline.PipelineTmaAsync.create(
            barrier_storage=barriers,
            num_stages=self.stages,
            producer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread),
            consumer_group=pipeline.CooperativeGroup(pipeline.Agent.Thread, self.cluster * self.groups * _GROUP_WARPS),
            tx_count=self.stage_bytes,
            cta_layout_vmnk=cute.make_layout((1, self.cluster, 1, 1)),
        )

        if warp < _GROUP_WARPS:  # the first warpgroup feeds, and the others multiply
            if cutlass.const_expr(self.groups > 1):
                cute.arch.setmaxregister_decrease(_FEEDING_REGISTERS)
            if warp == 0:
                x_tiles = cute.group_modes(cute.local_tile(x, (self.tokens, K_TILE), (tile_row, None)), 0, 2)
                w_tiles = cute.group_modes(cute.local_tile(w, (self.columns, K_TILE), (tile_column, None)), 0, 2)
                alone, sharers = cute.make_layout(1), cute.make_layout(self.cluster)
                x_to, x_from = cpasync.tma_partition(x_atom, 0, alone, cute.group_modes(x_stages, 0, 2), x_tiles)
                w_to, w_from = cpasync.tma_partition(w_atom, rank, sharers, cute.group_modes(w_stages, 0, 2), w_tiles)
                both = cutlass.Int16(0b11) if cutlass.const_expr(self.cluster > 1) else None
                state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Producer, self.stages)
                for k in cutlass.range(first, first + count, unroll=1):
                    queue.producer_acquire(state)
                    full = queue.producer_get_barrier(state)
                    cute.copy(x_atom, x_from[None, k], x_to[None, state.index], tma_bar_ptr=full)
                    cute.copy(w_atom, w_from[None, k], w_to[None, state.index], tma_bar_ptr=full, mcast_mask=both)
                    state.advance()
                if cutlass.const_expr(self.cluster > 1):  # the other program still signals to this one's memory
                    queue.producer_tail(state)
        else:
            if cutlass.const_expr(self.groups > 1):
                cute.arch.setmaxregister_increase(_MULTIPLYING_REGISTERS)
            total = self._consume(queue, mma, x_stages, w_stages, warp // _GROUP_WARPS - 1, count)
            lane = cute.arch.lane_idx()
            # In wgmma's result, four neighbouring lanes share a row, with two columns each of every 8.
            row = tile_row * self.tokens + (warp - _GROUP_WARPS) * _WARP_ROWS + lane // 4
            self._store(total, sums, part, row, tile_column * self.experts + lane % 4 * 2)

    @cute.jit
    def _consume(self, queue: Any, mma: Any, x_stages: Any, w_stages: Any, group: Int32, count: Int32) -> Any:
        mine = mma.get_slice(group * _WARPGROUP)
        x, w = mma.make_fragment_A(mine.partition_A(x_stages)), mma.make_fragment_B(mine.partition_B(w_stages))
        accumulator = cute.make_rmem_tensor(mma.partition_shape_C((self.tokens, self.columns)), Float32)
        total = cute.make_rmem_tensor(self.experts // 2, Float32)
        total.fill(0.0)
        state = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, self.stages)
        used = pipeline.make_pipeline_state(pipeline.PipelineUserType.Consumer, self.stages)
        interval = _TILES_BETWEEN_ROUNDINGS[self.terms]
        # The groups round at different tiles, so that one keeps the tensor cores busy.
        left, run = count, cutlass.min(interval - group * (interval // 2), count)
        while left > 0:
            queue.consumer_wait(state)
            _multiply(mma, accumulator, x, w, state.index, fresh=True)
            state.advance()
            for _ in cutlass.range(1, run, unroll=1):
                queue.consumer_wait(state)
                _multiply(mma, accumulator, x, w, state.index, fresh=False)
                state.advance()
                warpgroup.wait_group(1)
                queue.consumer_release(used)
                used.advance()
            warpgroup.wait_group(0)
            queue.consumer_release(used)
            used.advance()
            _round_into(total, accumulator, self.terms)
            left -= run
            run = cutlass.min(left, interval)
        return total

    @cute.jit
    def _store(self, total: Any, sums: Any, part: Int32, first_row: Int32, first_column: Int32) -> None:
        _, tokens, experts = sums.shape
        for at in cutlass.range_constexpr(0, cute.size(total), 2):
            # A thread's pairs alternate between its row and the one 8 below, and then move on by 8 columns.
            row, column = first_row + at // 2 % 2 * 8, first_column + at // _HELD * 8
            if (row < tokens) & (column < experts):
                _store_pair(sums, (Int64(part) * tokens + row) * experts + column, total[at], total[at + 1])


def build(terms: int, tokens: int, experts: int, paired: bool, options: str = "") -> Any:
    """Compiles one tiling against fake tensors, so it needs no GPU."""

    def matrix() -> Any:
        shape, strides = (cute.sym_int32(), cute.sym_int32()), (cute.sym_int64(divisibility=8), 1)
        return cute.runtime.make_fake_tensor(BFloat16, shape, strides, assumed_align=16)

    shape, strides = [cute.sym_int32() for _ in range(3)], (cute.sym_int64(), cute.sym_int64(), 1)
    sums = cute.runtime.make_fake_tensor(Float32, tuple(shape), strides, assumed_align=8)
    stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
    kernel = _RouterKernel(terms, tokens, experts, paired)
    return cute.compile(kernel, matrix(), matrix(), sums, stream, options=f"--enable-tvm-ffi {options}".strip())


@cache
def _compiled(terms: int, tokens: int, experts: int, paired: bool, device: int) -> Any:
    return build(terms, tokens, experts, paired)


def gemm(hidden: torch.Tensor, split: torch.Tensor, sums: torch.Tensor, terms: int, tiling: RouterTiling) -> None:
    row_stride, step = hidden.stride()
    # TMA reads rows that are whole, aligned vectors and do not overlap.
    if step != 1 or row_stride % 8 or row_stride < hidden.shape[1] or hidden.data_ptr() % _host.VECTOR_BYTES:
        hidden = hidden.clone(memory_format=torch.contiguous_format)
    with _host.on_device(hidden.get_device()):
        _compiled(terms, tiling.tokens, tiling.experts, tiling.paired, hidden.get_device())(
            hidden.detach(), split, sums
        )
