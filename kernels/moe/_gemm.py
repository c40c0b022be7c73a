"""The grouped product: each sorted row times its expert's weight, summed in fp32 and handed to an epilogue.

    step          rows              weight                     epilogue
    gate and up   x, gathered       two, which share the rows  store_activations
    down          activations       down_proj                  store_by_pair
    d_activation  d_out, gathered   down_proj, backward        store_gradients
    d_x           d_gate and d_up   gate_up_proj, backward     store_by_pair

Forward that is `rows @ weight.T`, and backward `rows @ weight`.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._blocks import Matrix, halves, in_warp_order, load_rows, rows_in_warp_order
from fkverify.kernels._math import in_vectors
from fkverify.kernels.moe._epilogues import Window
from fkverify.kernels.moe._routing import Groups, Place, locate, tiles_needed
from fkverify.kernels.moe._tiles import Tile


class _Operands(NamedTuple):
    x: Matrix
    weights: tl.tuple  # of this expert's matrices, or of TMA descriptors of all experts'
    order: tl.tensor
    top_k: tl.tensor
    columns: tl.tensor
    depth: tl.tensor


class _GroupedForm(NamedTuple):
    gather: bool  # the rows of x are tokens, and not sorted
    backward: bool
    joined: bool  # one descriptor holds the gate's weight and the up projection's, so one wider product makes both


@triton.jit
def _weight_block(
    weight: tl.tensor, operands: _Operands, place: Place, k: tl.tensor, TILE: tl.constexpr, MODE: tl.constexpr
) -> tl.tensor:
    """[depth, columns] of the tile."""
    if MODE.joined:
        block = weight.load([place.expert, 0, place.first_column, k]).reshape(2 * TILE.columns, TILE.depth).T
    elif TILE.tma and MODE.backward:
        block = weight.load([place.expert, k, place.first_column]).reshape(TILE.depth, TILE.columns)
    elif TILE.tma:
        block = weight.load([place.expert, place.first_column, k]).reshape(TILE.columns, TILE.depth).T
    elif MODE.backward:
        rows = k + tl.arange(0, TILE.depth)
        block = load_rows(weight, rows, rows < operands.depth, place.first_column, TILE.columns, TILE.aligned)
    else:  # columns past the last repeat it, and are not stored
        rows = tl.minimum(place.first_column + tl.arange(0, TILE.columns), operands.columns - 1)
        block = load_rows(weight, rows, None, k, TILE.depth, TILE.aligned).T
    return block


@triton.jit
def _rows_and_pairs(operands: _Operands, place: Place, row: tl.tensor) -> tl.tuple:
    """Where each `row` of the tile lies in the sorted matrices, and its pair. Those past the last repeat it."""
    rows = place.first_row + tl.minimum(row, place.rows - 1)
    return rows, rows if operands.order is None else tl.load(operands.order + rows)


@triton.jit
def _multiply(
    operands: _Operands, x_blocks: tl.tensor, place: Place, ROWS: tl.constexpr, TILE: tl.constexpr, MODE: tl.constexpr
) -> tl.tuple:
    """The sums for each weight, and where they belong."""
    row = tl.arange(0, ROWS)
    rows, pairs = _rows_and_pairs(operands, place, row)
    x_rows = pairs // operands.top_k if MODE.gather else rows
    COLUMNS: tl.constexpr = 2 * TILE.columns if MODE.joined else TILE.columns
    first = tl.zeros((ROWS, COLUMNS), tl.float32)
    second = first
    for k in range(0, operands.depth, TILE.depth):
        if x_blocks is None:
            x = load_rows(operands.x, x_rows, None, k, TILE.depth, TILE.aligned)
        else:  # the rows past this expert's last are the next one's, and their sums are not stored
            x = x_blocks.load([place.first_row.to(tl.int32), k])
        blocks = [_weight_block(weight, operands, place, k, TILE, MODE) for weight in operands.weights]
        first = tl.dot(x, blocks[0], first, "ieee")
        if len(blocks) == 2:
            second = tl.dot(x, blocks[1], second, "ieee")
    if MODE.joined:
        first, second = halves(first)
    if TILE.tma and ROWS == 128:
        first, second, row = in_warp_order(first), in_warp_order(second), rows_in_warp_order(ROWS)
        rows, pairs = _rows_and_pairs(operands, place, row)
    exists = row < place.rows
    return (first, second), Window(rows.to(tl.int64), exists, pairs.to(tl.int64), place.first_column, operands.columns)


# Triton would compile again for each of these that is 1, or a multiple of 16. `Tile.aligned` says all that matters.
_STRIDES = ["x_row_stride", "x_column_stride", "expert_stride", "weight_row_stride", "weight_column_stride"]


@triton.jit(do_not_specialize=[*_STRIDES, "rows", "top_k", "columns", "depth"])
def grouped_gemm_kernel(
    x: tl.tensor,
    x_row_stride: tl.tensor,
    x_column_stride: tl.tensor,
    x_blocks: tl.tensor,
    weight: tl.tensor,
    second_weight: tl.tensor,
    expert_stride: tl.tensor,
    weight_row_stride: tl.tensor,
    weight_column_stride: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    rows: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    epilogue_tensors: tl.tuple,
    EPILOGUE: tl.constexpr,
    TILE: tl.constexpr,
    MODE: tl.constexpr,
) -> None:
    """Each expert's product. With TMA the weights are tensor descriptors, and `x_blocks` may be one of x."""
    x_matrix, columns = Matrix(x, x_row_stride, x_column_stride, depth), in_vectors(columns, TILE.aligned)
    given: tl.tuple = (weight,) if second_weight is None else (weight, second_weight)
    jobs = tiles_needed(tiles, rows, TILE.rows) * tl.cdiv(columns, TILE.columns)
    # Flattened, this loop and the sum's are one, so that a tile's first loads are under way during the last's epilogue.
    for job in tl.range(tl.program_id(0), jobs, tl.num_programs(0), flatten=TILE.persistent):
        place = locate(job, tiles, rows, columns, TILE.rows, TILE.columns)
        if TILE.tma:
            weights = given
        else:
            offset = place.expert.to(tl.int64) * in_vectors(expert_stride, TILE.aligned)
            width = columns if MODE.backward else depth
            weights = [Matrix(start + offset, weight_row_stride, weight_column_stride, width) for start in given]
        operands = _Operands(x_matrix, weights, order, top_k, columns, depth)
        # Half of all experts end in a tile that is at most half full. A flattened loop can have no such branch.
        if TILE.rows > 64 and not TILE.persistent and place.rows <= TILE.rows // 2:
            short_sums, short_window = _multiply(operands, None, place, TILE.rows // 2, TILE, MODE)
            EPILOGUE(short_sums, short_window, epilogue_tensors, TILE.piece)
        else:
            sums, window = _multiply(operands, x_blocks, place, TILE.rows, TILE, MODE)
            EPILOGUE(sums, window, epilogue_tensors, TILE.piece)


def _weight_arguments(weights: tuple[Tensor, ...], tile: Tile, mode: _GroupedForm) -> tuple[Any, ...]:
    """The kernel's `weight` and `second_weight`."""
    block = [tile.depth, tile.columns] if mode.backward else [tile.columns, tile.depth]
    if mode.joined:
        return TensorDescriptor.from_tensor(weights[0], [1, 2, *block]), None
    if tile.tma:
        weights = tuple(TensorDescriptor.from_tensor(weight, [1, *block]) for weight in weights)
    return weights if len(weights) == 2 else (*weights, None)


def launch(
    x: Tensor,
    weights: tuple[Tensor, ...],
    groups: Groups | None,
    tile: Tile,
    epilogue: Any,
    epilogue_tensors: tuple[Tensor | None, ...],
    *,
    gather: bool = False,
    backward: bool = False,
) -> None:
    """Launches the grouped product.

    `weights` are one or two tensors [experts, rows, columns] with equal strides, or both in one as [experts, 2, rows,
    columns]. With no `groups` there is one expert.
    """
    if weights[0].dim() == 4 and not tile.tma:
        weights = weights[0].unbind(1)
    mode = _GroupedForm(gather=gather, backward=backward, joined=weights[0].dim() == 4)
    (rows, depth), columns = x.shape, weights[0].shape[-1 if backward else -2]
    x_blocks = TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]) if tile.tma and not gather else None
    order, top_k, tiles, most_tiles = groups or Groups(None, 1, None, _host.ceil_div(rows, tile.rows))
    arguments = (
        *(x, *x.stride(), x_blocks),
        *(*_weight_arguments(weights, tile, mode), *weights[0].stride()[-3:]),
        *(order, tiles, rows, top_k, columns, depth),
        *(epilogue_tensors, epilogue, _host.constant(tile), _host.constant(mode)),
    )
    jobs = most_tiles * _host.ceil_div(columns, tile.columns)
    grid = (min(jobs, _host.multiprocessors(x)) if tile.persistent else jobs,)
    _host.launch(grouped_gemm_kernel, grid, x, arguments, num_warps=tile.warps, num_stages=tile.stages)
