"""Aligned copies of tensors whose rows are not whole 16-byte vectors. They grow by zeros, which change no sum."""

import triton
import triton.language as tl
from torch import Tensor

from fkverify.kernels import _host

_VECTOR = 8  # elements, as `_host.is_aligned` asks of every dtype
# A program's rows and columns. On an H100, strips of long rows move 2.8 to 3 TB/s and squares 2, but only squares suit
# short rows and a transposed source.
_STRIP, _SQUARE = (4, 1024), (64, 64)
_ONE = tl.constexpr(1)  # the only stride that is worth a kernel of its own

_STRIDES = ["expert_stride", "half_stride", "row_stride", "column_stride"]


@triton.jit(
    do_not_specialize=[*_STRIDES, "halves", "rows", "columns", "new_rows", "new_columns"],
    do_not_specialize_on_alignment=["source"],
)
def resize_kernel(
    source: tl.tensor,
    expert_stride: tl.tensor,
    half_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    halves: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    new_rows: tl.tensor,
    new_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    down, across = tl.cdiv(new_rows, ROWS), tl.cdiv(new_columns, COLUMNS)
    tile = tl.program_id(0)  # divided in 32 bits, which is several times as fast
    matrix = tile // across // down
    row = (tile // across % down).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    start = source + (matrix // halves).to(tl.int64) * expert_stride + (matrix % halves).to(tl.int64) * half_stride
    offsets = row * row_stride + column.to(tl.int64) * column_stride
    values = tl.load(start + offsets, (row < rows) & (column < columns), other=0.0)
    out_row = matrix.to(tl.int64) * new_rows + row
    tl.store(out + out_row * new_columns + column, values, (row < new_rows) & (column < new_columns))


def _resized(tensor: Tensor, rows: int, columns: int) -> Tensor:
    """A contiguous copy of a matrix, or of up to two dimensions of them, each cut or grown to `rows` by `columns`."""
    out, source = tensor.new_empty((*tensor.shape[:-2], rows, columns)), tensor[(None,) * (4 - tensor.dim())]
    (experts, halves, *sizes), (*outer, row_stride, column_stride) = source.shape, source.stride()
    inner = (row_stride, _ONE) if column_stride == 1 else (_ONE if row_stride == 1 else row_stride, column_stride)
    height, width = _STRIP if column_stride == 1 and columns > _STRIP[1] // 2 else _SQUARE
    grid = (experts * halves * _host.ceil_div(rows, height) * _host.ceil_div(columns, width),)
    arguments = source, *outer, *inner, halves, *sizes, out, rows, columns, height, width
    _host.launch(resize_kernel, grid, out, arguments, num_warps=8)
    return out


def size(count: int) -> int:
    return _host.round_up(count, _VECTOR)


def _grown(tensor: Tensor, rows: int) -> Tensor:
    is_ready = tensor.shape[-2] == rows and _host.is_aligned(tensor)
    return tensor if is_ready else _resized(tensor, rows, size(tensor.shape[-1]))


def rows(matrix: Tensor) -> Tensor:
    return _grown(matrix, matrix.shape[0])


def weight(matrices: Tensor) -> Tensor:
    return _grown(matrices, size(matrices.shape[-2]))


def gate_up_proj(both: Tensor) -> Tensor:
    """The gate's rows and the up projection's each grow."""
    halves = both.unflatten(1, (2, -1))
    return both if halves.shape[2] % _VECTOR == 0 and _host.is_aligned(both) else weight(halves).flatten(1, 2)


def undone(padded: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Contiguous, with the last two sizes of `shape`."""
    return padded if padded.shape[-2:] == shape[-2:] else _resized(padded, *shape[-2:])
