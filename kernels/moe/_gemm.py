"""The grouped product, for both of an expert's steps.

With two weights it is the gate and up projections: they share each tile of the input, which is gathered as it is
loaded, and only silu(gate) * up is stored. With one it is the down projection, whose fp32 rows are scattered back.

The plain sigmoid is enough here. Its error, 1.25 |gate| u, is below what any summation has put into the gate.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fkverify.kernels import _host
from fkverify.kernels._math import LOG2E_HIGH, in_vectors, reciprocal
from fkverify.kernels.moe._routing import BAND, FIELDS, Routing
from fkverify.kernels.moe._tiles import Plan


@triton.jit
def _rows_of(matrix: tl.tuple, rows: tl.tensor, k: tl.tensor, DEPTH: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    first, stride, step, depth = matrix
    along = k + tl.arange(0, DEPTH)[None, :]
    at = first + rows[:, None].to(tl.int64) * in_vectors(stride, ALIGNED)
    return tl.load(
        at + (along if ALIGNED else along.to(tl.int64) * step), along < in_vectors(depth, ALIGNED), other=0.0
    )


@triton.jit
def _tile(
    operands: tl.tuple,
    place: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    x, weights, out, order = operands
    expert, first_row, count, first_column = place
    columns, depth, top_k = sizes
    GATED: tl.constexpr = len(weights) == 2
    # Rows and columns past the last repeat it, and are not stored.
    row, column = first_row + tl.minimum(tl.arange(0, ROWS), count - 1), first_column + tl.arange(0, COLUMNS)
    source = row
    if GATED and order is not None:
        source = tl.load(order + row) // top_k
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    up = total
    for k in range(0, depth, DEPTH):
        x_tile = _rows_of(x, source, k, DEPTH, ALIGNED)
        if TMA:
            tiles = [weight.load([expert, first_column, k]).reshape(COLUMNS, DEPTH) for weight in weights]
        else:
            tiles = [_rows_of(weight, tl.minimum(column, columns - 1), k, DEPTH, ALIGNED) for weight in weights]
        total = tl.dot(x_tile, tiles[0].T, total, "ieee")
        if GATED:
            up = tl.dot(x_tile, tiles[1].T, up, "ieee")
    if GATED:
        total = total * reciprocal(1.0 + tl.exp2(total * -LOG2E_HIGH)) * up
    else:
        row = tl.load(order + row)
    inside = (tl.arange(0, ROWS) < count)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None].to(tl.int64) * columns + column[None, :], total, inside)


_UNSPECIALISED = ["x_stride", "x_step", "expert_stride", "stride", "step", "tokens", "top_k", "columns", "depth"]


@triton.jit(do_not_specialize=_UNSPECIALISED)
def grouped_gemm_kernel(
    x: tl.tensor,
    x_stride: tl.tensor,
    x_step: tl.tensor,
    weight: tl.tensor,
    up_weight: tl.tensor,
    expert_stride: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    out: tl.tensor,
    order: tl.tensor,
    tiles: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ALIGNED: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    """With TMA the weights are tensor descriptors. With no `tiles` there is one expert, and it has all the tokens."""
    across = tl.cdiv(columns, COLUMNS)
    tile = (tl.program_id(0) // across).to(tl.int64)
    if tiles is None:
        expert, band_tile = tl.zeros((), tl.int32), tile // BAND * BAND
        band_row = band_tile * ROWS
        band_rows = tl.minimum(tokens - band_row, BAND * ROWS)
    else:
        expert, band_tile, band_row, band_rows = [tl.load(tiles + tile * FIELDS + at) for at in (0, 1, 2, 3)]
    if band_rows > 0:
        within, height = tl.program_id(0) - band_tile.to(tl.int64) * across, tl.cdiv(band_rows, ROWS)
        skipped, first_column = within % height * ROWS, (within // height * COLUMNS).to(tl.int32)
        count = (band_rows - skipped).to(tl.int32)
        place = expert, band_row + skipped, count, first_column
        given = (weight,) if up_weight is None else (weight, up_weight)
        offset = expert.to(tl.int64) * in_vectors(expert_stride, ALIGNED)
        weights = given if TMA else [(each + offset, stride, step, depth) for each in given]
        operands, sizes = (
            ((x, x_stride, x_step, depth), weights, out, order),
            (in_vectors(columns, ALIGNED), depth, top_k),
        )
        if ROWS > 64 and count <= ROWS // 2:  # half of all experts end in such a tile
            _tile(operands, place, sizes, ROWS // 2, COLUMNS, DEPTH, ALIGNED, TMA)
        else:
            _tile(operands, place, sizes, ROWS, COLUMNS, DEPTH, ALIGNED, TMA)


def launch(x: Tensor, weights: Sequence[Tensor], out: Tensor, routing: Routing | None, plan: Plan) -> None:
    """`weights` are [experts, columns, depth] with equal strides, and `out` is contiguous."""
    (_, columns, depth), tile = weights[0].shape, plan.gate_up if len(weights) == 2 else plan.down
    block = [1, tile.columns, tile.depth]
    weight, up_weight = [*(TensorDescriptor.from_tensor(each, block) if tile.tma else each for each in weights), None][
        :2
    ]
    order, tiles, top_k = routing or (None, None, 1)
    down = _host.ceil_div(x.shape[0], plan.rows) if tiles is None else tiles.shape[0]
    tensors = x, *x.stride(), weight, up_weight, *weights[0].stride(), out, order, tiles
    arguments = *tensors, x.shape[0], top_k, columns, depth, plan.rows, tile.columns, tile.depth, plan.aligned, tile.tma
    grid = (down * _host.ceil_div(columns, tile.columns),)
    _host.launch(grouped_gemm_kernel, grid, x, arguments, num_warps=tile.warps, num_stages=tile.stages)
